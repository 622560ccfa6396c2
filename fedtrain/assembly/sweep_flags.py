"""Which of a sweep's cells use a flag that belongs to one algorithm, model or other part."""

import contextlib
import functools
import json
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from fedtrain.algorithms import catalog
from fedtrain.assembly import own_classes
from fedtrain.assembly.config import OPTIONS, is_class_flag, is_ours, unknown_flag
from fedtrain.backends import catalog as backends
from fedtrain.core import user_code
from fedtrain.core.errors import UsageError
from fedtrain.core.machine import child_environment
from fedtrain.models.arguments import defaults_of, is_model_flag
from fedtrain.models.catalog import BUILT_IN
from fedtrain.optimizers import catalog as optimizers

Flags = Mapping[str, Any]

_MARK = "fedtrain flags: "


def idle_flags(cells: Sequence[Flags]) -> list[set[str]]:
    """Returns, for each cell, its flags that only other cells use.

    A flag that no cell uses stays with all of them, so that they say what is wrong with it.
    """
    idle = [_of_built_in_parts(cell) for cell in cells]
    names = list(cells[0])
    models = [{str(cell.get("model") or "")} for cell in cells]
    classes = [{str(each.given) for each in own_classes.named_by(cell)} for cell in cells]
    ask = functools.cache(functools.partial(_ask, str(cells[0].get("backend", "tensorflow"))))
    for name in names:
        if is_model_flag(name):
            owners, named = set().union(*models), models
        elif is_class_flag(name):
            owners, named = _classes_with_prefix(name, set().union(*classes)), classes
        else:
            continue
        if len(owners) > 1:  # Only their code can tell which of them takes it.
            taken = ask(tuple(sorted(owners)))
            owners = {each for each in owners if name in taken.get(each, [name])} or owners
        for own, references in zip(idle, named, strict=True):
            own.update(() if owners & references else [name])
    unused = set.intersection(*idle)
    return [own - unused for own in idle]


def is_harmless(name: str, value: Any) -> bool:
    """Whether a run accepts this value of a flag that it does not use."""
    with contextlib.suppress(KeyError, UsageError):
        return not (parsed := OPTIONS[name].parse(value)) or parsed == OPTIONS[name].default
    return False


def _of_built_in_parts(cell: Flags) -> set[str]:
    idle = catalog.unused_options(cell) & cell.keys()
    chosen = {
        side: str(cell.get(f"{side}_optimizer", OPTIONS[f"{side}_optimizer"].default)).lower()
        for side in optimizers.SIDES
    }
    prefixes = tuple(f"{side}_{name}_" for side, name in chosen.items())
    idle |= {n for n in cell if optimizers.is_argument_flag(n) and not n.startswith(prefixes)}
    for name in {"server_momentum", "max_ratio"} & cell.keys():
        if chosen["server"] not in optimizers.with_short_flag(OPTIONS[name].field):
            idle.add(name)
    return idle


def _classes_with_prefix(name: str, references: set[str]) -> set[str]:
    prefixes = {each: own_classes.prefixes_of(each.rpartition(":")[2]) for each in references}
    names = (name, name.removeprefix("no"))
    if found := {each for each in references if any(n.startswith(prefixes[each]) for n in names)}:
        return found
    offers = [f"\nThe flags of {each} begin with --{prefixes[each][0]}." for each in prefixes]
    raise UsageError("".join([str(unknown_flag(name, OPTIONS)), *sorted(offers)]))


def _ask(backend: str, references: tuple[str, ...]) -> dict[str, list[str]]:
    """Returns the flags of each that can be loaded. The sweep's own process loads no framework."""
    command = [sys.executable, "-P", "-m", __name__, backend, *references]
    done = subprocess.run(
        command, input="", capture_output=True, errors="replace", env=child_environment()
    )
    found: dict[str, list[str]] = {}
    for line in done.stdout.splitlines():
        if line.startswith(_MARK):  # The user's code may print too.
            found |= json.loads(line.removeprefix(_MARK))
    return found


def _flags_of(reference: str) -> list[str]:
    """It may name a model or a class, so this has the flags of either."""
    from fedtrain.models import architectures

    if reference in BUILT_IN:
        return list(defaults_of(getattr(architectures, BUILT_IN[reference].builder)))
    if reference.endswith(".keras"):
        return []
    found = user_code.load(reference, "--grid")
    flags = own_classes.flags_of(reference.rpartition(":")[2], found, is_ours)
    return [*defaults_of(found), *flags, *(f"no{flag}" for flag in flags)]


if __name__ == "__main__":
    backends.start(sys.argv[1])
    for reference in sys.argv[2:]:
        with contextlib.suppress(UsageError):  # Its cells will say so.
            print(f"\n{_MARK}{json.dumps({reference: _flags_of(reference)})}")
