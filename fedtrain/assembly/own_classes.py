"""The user's classes that flags name. Each argument of `MyMethod` is a flag `--my_method_<name>`.

A class's prefix follows from its name alone, so flags can be sorted before any file is imported.
"""

import dataclasses
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from fedtrain.algorithms import catalog
from fedtrain.core import user_code
from fedtrain.core.errors import UsageError
from fedtrain.core.messages import did_you_mean
from fedtrain.core.parameters import REQUIRED, Parameter, parameters_of, recorded
from fedtrain.core.user_code import FROM_PYTHON

_CLASH = "own_"  # Goes before a flag whose name is one of ours.
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Named:
    """A class or an instance of the user's, which may not be loaded yet."""

    flag: str
    given: Any  # `file.py:name`, `module:name`, or the object.

    @property
    def name(self) -> str:
        return _reference(self.given).rpartition(":")[2]

    @property
    def prefixes(self) -> tuple[str, str]:
        return prefixes_of(self.name)

    @property
    def is_placeholder(self) -> bool:
        return isinstance(self.given, str) and self.given.startswith(FROM_PYTHON)

    def load(self) -> Any:
        found, bases = self.given, catalog.OWN_CLASSES[self.flag]
        if isinstance(found, str):
            found = user_code.load(found, f"--{self.flag}")
        if not issubclass(found if isinstance(found, type) else type(found), bases):
            names = " or ".join(f"fedtrain.{base.__name__}" for base in bases)
            raise UsageError(
                f"{found!r} is not {'an' if self.flag[0] == 'a' else 'a'} {self.flag}. Give a "
                f"subclass of {names}, or an instance of one."
            )
        return found


@dataclasses.dataclass(frozen=True)
class Made:
    """The instances, and their arguments by flag name as a checkpoint records them."""

    instances: dict[str, list[Any]]  # By the flag that named them, in its order.
    values: dict[str, Any]
    defaults: dict[str, Any]  # Of those that have one.


def prefixes_of(class_name: str) -> tuple[str, str]:
    """`PerFedAvg` has `per_fed_avg_`, and `APFL` has `apfl_`. The second is for a clash."""
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", class_name)
    prefix = f"{words.strip('_').lower()}_"
    return prefix, _CLASH + prefix


def _named_in(flag: str, value: Any) -> Iterator[Named]:
    """Yields the user's classes and instances that one flag's value names, in its order."""
    for item in catalog.items_of(flag, value):
        if not isinstance(item, str) or ":" in item:
            yield Named(flag, item)


def named_by(flags: Mapping[str, Any], from_python: bool = False) -> list[Named]:
    """With `from_python`, also the text that stands for an object, which cannot be loaded."""
    found = [named for flag in catalog.OWN_CLASSES for named in _named_in(flag, flags.get(flag))]
    return [each for each in found if from_python or not each.is_placeholder]


def prefixes_in(flags: Mapping[str, Any]) -> tuple[str, ...]:
    return tuple(prefix for each in named_by(flags, from_python=True) for prefix in each.prefixes)


def as_text(flag: str, value: Any, change: Callable[[str], Any] = str) -> str:
    """Returns a flag's value as text, with `change` applied to each reference of the user's."""
    if isinstance(value, str) and ":" not in value:
        return value
    items = map(_reference, catalog.items_of(flag, value))
    return "+".join(change(item) if ":" in item else item for item in items)


def make(
    named: list[Named],
    given: Mapping[str, Any],
    is_ours: Callable[[str], bool],
    unknown: Callable[[str], str],
) -> Made:
    """Loads what is named, and calls each class with its flags.

    Args:
      named: From `named_by`.
      given: The flags that are none of ours. Each must be an argument of one of the classes.
      is_ours: Whether a name is taken by a flag or a setting of fedtrain's.
      unknown: Says of a name that we have no such flag.
    """
    loaded = [(each, each.load()) for each in named]
    flags = [flags_of(each.name, found, is_ours) for each, found in loaded]
    owners: dict[str, Any] = {}
    for (each, found), own in zip(loaded, flags, strict=True):
        for flag in own:
            if owners.setdefault(flag, found) is not found:
                raise UsageError(f"--{flag} would belong to two classes. Rename {each.name}.")
    for flag in given:
        if flag not in owners:
            is_meant = any(flag.startswith(each.prefixes) for each in named)
            hint = did_you_mean(flag, owners, "--")
            head = f"There is no flag --{flag}.{hint}" if is_meant else unknown(flag)
            lines = [_offer(*pair, own) for pair, own in zip(loaded, flags, strict=True)]
            raise UsageError("\n".join([head, *lines]))
    made = Made({}, {}, {})
    for (each, found), own in zip(loaded, flags, strict=True):
        instance = _call(each, found, own, given, made) if isinstance(found, type) else found
        made.instances.setdefault(each.flag, []).append(instance)
    return made


def _call(
    named: Named, cls: type, flags: Mapping[str, Parameter], given: Mapping[str, Any], made: Made
) -> Any:
    if missing := [f for f, p in flags.items() if p.default is REQUIRED and f not in given]:
        raise UsageError(
            f"{named.name} has no default for {', '.join(flags[f].name for f in missing)}. "
            f"Add {' '.join(f'--{flag}=VALUE' for flag in missing)}."
        )
    keywords = {}
    for flag, parameter in flags.items():
        if parameter.default is not REQUIRED:
            made.defaults[flag] = made.values[flag] = recorded(parameter.default)
        if flag in given:
            keywords[parameter.name] = parameter.parse(flag, given[flag])
            made.values[flag] = recorded(keywords[parameter.name])
        elif flag.startswith(named.prefixes[1]):
            _log.warning(
                "--%s is fedtrain's own, and does not reach %s. Its %s is %r, and --%s sets it.",
                *(flag.removeprefix(_CLASH), named.name, parameter.name, parameter.default, flag),
            )
    with user_code.blaming_a_file(f"--{named.flag}={_reference(named.given)}"):
        return cls(**keywords)


def flags_of(name: str, found: Any, is_ours: Callable[[str], bool]) -> dict[str, Parameter]:
    """Returns the flags of what was loaded under `name`. An instance has none."""
    usual, other = prefixes_of(name)
    parameters = parameters_of(found) if isinstance(found, type) else []
    return {
        (other if is_ours(usual + parameter.name) else usual) + parameter.name: parameter
        for parameter in parameters
        if parameter.can_be_a_flag
    }


def _offer(named: Named, found: Any, flags: Mapping[str, Parameter]) -> str:
    if not isinstance(found, type):
        return (
            f"--{named.flag} is given an instance of {type(found).__name__}, which has its "
            "arguments already. Set them where it is made, or give the class, whose arguments are "
            "then flags."
        )
    text = f"{named.name} has {', '.join(f'--{flag}' for flag in flags) or 'no flags'}."
    if others := [each.name for each in parameters_of(found) if not each.can_be_a_flag]:
        text += f" No flag can spell the default of {', '.join(others)}: give an instance for that."
    return text


def _reference(item: Any) -> str:
    if isinstance(item, str):
        return item
    return f"{FROM_PYTHON}:{getattr(item, '__name__', type(item).__name__)}"
