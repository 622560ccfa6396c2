"""Which saved results belong to which hook.

A hook's results are saved under its `name`, or else that of its class. Further hooks of the same
name get `#2`, `#3` and so on, and a restart tells them apart by the arguments they were made with.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import xxhash

from fedtrain.core.arguments import arguments_of
from fedtrain.core.errors import UsageError

# By name: what `identify` gave for the hook, and whether the last job had it.
Roster = dict[str, tuple[str, bool]]


def _base_name(hook: Any) -> str:
    return str(getattr(hook, "name", None) or getattr(hook, "__name__", type(hook).__name__))


def check_names(hooks: Sequence[Any]) -> None:
    seen = set()
    for hook in hooks:
        if getattr(hook, "name", None) in seen and hasattr(hook, "results"):
            raise UsageError(f"Two hooks are named {hook.name!r}. Give each its own `name`.")
        seen.add(_base_name(hook))


def identify(hook: Any) -> str:
    """Returns a digest of a hook's class and arguments. An argument may be a password."""
    is_ours = type(hook).__module__.startswith("fedtrain.")
    described = ascii([type(hook).__name__, {} if is_ours else arguments_of(hook)])
    return xxhash.xxh3_64_hexdigest(described.encode())


def roster_of_results(names: Iterable[str]) -> Roster:
    """Stands in for the roster of a checkpoint that has none."""
    roster: Roster = {}
    for base, number in map(_split, names):
        roster |= {_join(base, place): ("", True) for place in range(1, min(number, 999) + 1)}
    return roster


def assign(hooks: Sequence[Any], identities: Sequence[str], before: Roster) -> list[str]:
    """Returns each hook's name. A hook that cannot be matched gets a new name, and no results."""
    families: dict[str, dict[int, str]] = {}
    for place, (hook, identity) in enumerate(zip(hooks, identities, strict=True)):
        families.setdefault(_base_name(hook), {})[place] = identity
    names: dict[int, str] = {}
    for base, members in families.items():
        earlier = {name: before[name] for name in before if base in (name, _split(name)[0])}
        names |= _match(members, earlier)
        number = 1
        for place in sorted(members.keys() - names.keys()):
            while (name := _join(base, number)) in before or name in names.values():
                number += 1
            names[place] = name
    return [names[place] for place in range(len(hooks))]


def _match(members: Mapping[int, str], earlier: Roster) -> dict[int, str]:
    def pair(places: list[int], names: list[str]) -> dict[int, str]:
        """Pairs hooks with saved names by order, but only if there are as many of each."""
        for chosen in ([name for name in names if earlier[name][1]], names):
            if len(chosen) == len(places):
                return dict(zip(places, chosen, strict=True))
        return {}

    matched: dict[int, str] = {}
    for identity in dict.fromkeys(members.values()):
        places = [place for place in members if members[place] == identity]
        matched |= pair(places, [name for name in earlier if earlier[name][0] == identity])
    return matched or pair(list(members), list(earlier))


def _split(name: str) -> tuple[str, int]:
    numbered = re.fullmatch(r"(.*)#([0-9]{1,9})", name, re.DOTALL)
    return (numbered[1], int(numbered[2])) if numbered else (name, 1)


def _join(base: str, number: int) -> str:
    return base if number == 1 else f"{base}#{number}"
