"""How a part declares its settings, and the one check of their values, from flags or from Python.

A settings class is a frozen dataclass whose fields are made by `setting`. A field's flag has the
field's name, after the class's `name` if it has one: `selected` of `krum` is `--krum_selected`.
"""

import contextlib
import csv
import dataclasses
import enum
import functools
import inspect
import io
import math
import numbers
import sys
import types
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from fedtrain.core.errors import UsageError
from fedtrain.core.messages import did_you_mean

Settings = TypeVar("Settings")
Function = TypeVar("Function", bound=Callable[..., Any])

_KINDS = {bool: "true or false", int: "a whole number", float: "a number"}
_TRUTHS = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}


class OnChange(enum.Enum):
    """What happens when a run is resumed with another value."""

    FREE = "free"  # Cannot alter the result.
    ANNOUNCED = "announced"  # Gets a warning, and is recorded.
    NEEDS_CONSENT = "needs_consent"  # Needs --allow_config_change, and is recorded.
    NEEDS_NEW_RUN = "needs_new_run"  # Needs a new run, perhaps with --init_from.


def setting(
    default: Any,
    help: str,
    *,
    on_change: OnChange = OnChange.NEEDS_CONSENT,
    choices: Sequence[str] = (),
    flag: str | None = None,
    aliases: Sequence[str] = (),
    minimum: float | None = None,
    maximum: float | None = None,
    positive: bool = False,
    finite: bool = False,
    added_later: bool = False,
) -> Any:
    """Declares a field that is a bool, int, float, str or tuple[str, ...], or one of those or None.

    Args:
      default: Also what a checkpoint that lacks the setting is taken to have used.
      help: What `--help` and the manual say.
      on_change: What resuming with another value needs.
      choices: The texts that are allowed, in any letter case.
      flag: The flag's name, where it is not the usual one.
      aliases: Other names of the flag.
      minimum: The least value that is allowed.
      maximum: The greatest.
      positive: Whether 0 is refused, even though it is the minimum.
      finite: Whether infinity is refused.
      added_later: Whether release 0.1.0 lacked it, so that a binary may have a flag of that name.
    """
    rules = {
        "help": help,
        "on_change": on_change,
        "choices": tuple(choices),
        "aliases": tuple(aliases),
        "minimum": minimum,
        "maximum": maximum,
        "positive": positive,
        "finite": finite,
        "added_later": added_later,
    }
    return dataclasses.field(default=default, metadata={"flag": flag, "rules": rules})


@dataclasses.dataclass(frozen=True)
class Option:
    """One field of a settings class, as a flag."""

    name: str
    field: str
    kind: type  # bool, int, float, str or tuple.
    optional: bool
    default: Any
    help: str
    on_change: OnChange
    choices: tuple[str, ...]
    aliases: tuple[str, ...]
    minimum: float | None
    maximum: float | None
    positive: bool
    finite: bool
    added_later: bool

    def parse(self, given: Any) -> Any:
        """Like `check`, but it also takes a number or a truth value as a flag spells it."""
        if given is None or (self.optional and given == ""):
            if self.optional:
                return None
            raise UsageError(f"--{self.name} needs a value.")
        if isinstance(given, str) and self.kind in _KINDS:
            with contextlib.suppress(KeyError, ValueError):  # `check` says what is wrong.
                given = _TRUTHS[given.lower()] if self.kind is bool else self.kind(given)
        return self.check(given)

    def check(self, given: Any) -> Any:
        """Returns the value in the field's own type, if the declaration allows it."""
        if given is None:
            return None if self.optional else self.default
        if self.kind is tuple:
            if isinstance(given, str):
                given = split_items(given)
            items = map(str, given if isinstance(given, Iterable) else [given])
            return tuple(self._choose(item.strip()) for item in items if item.strip())
        if self.kind is str:
            return self._choose(str(given))
        if isinstance(given, str) or not hasattr(given, "__float__") or math.isnan(given):
            raise self._wrong_kind(given)
        return bool(given) if self.kind is bool else self._within_bounds(given)

    def _within_bounds(self, given: Any) -> int | float:
        if self.minimum is not None and given < self.minimum:
            raise UsageError(f"--{self.name} must be at least {self.minimum}, not {given}.")
        if self.maximum is not None and given > self.maximum:
            raise UsageError(f"--{self.name} must be at most {self.maximum}, not {given}.")
        if self.positive and given == 0:
            raise UsageError(f"--{self.name}=0 must be above 0. Leave it out for its default.")
        if self.finite and math.isinf(given):
            raise UsageError(f"--{self.name} must be a finite number, not {given}.")
        if self.kind is float:
            # By way of its text, a float32 of 0.1 becomes the 0.1 that a flag would give.
            is_fraction = isinstance(given, numbers.Real) and given % 1
            return float(str(given) if is_fraction and hasattr(given, "dtype") else given)
        if given == math.inf:
            return sys.maxsize
        if given % 1:
            raise self._wrong_kind(given)
        return int(given)

    def _wrong_kind(self, given: Any) -> UsageError:
        return UsageError(f"--{self.name} takes {_KINDS[self.kind]}, not {given!r}.")

    def _choose(self, text: str) -> str:
        if not self.choices:
            return text
        for choice in self.choices:
            if choice.casefold() == text.casefold():
                return choice
        raise UsageError(
            f"--{self.name} cannot be {text!r}.{did_you_mean(text, self.choices)}\n"
            f"The choices are {', '.join(self.choices)}."
        )


Options = Mapping[str, Option]


def parse_as(kind: type, name: str, given: Any, choices: Sequence[str] = ()) -> Any:
    """Returns the value of a flag that has only a name and a type."""
    rules = setting(None, "", choices=choices).metadata["rules"]
    return Option(name, name, kind, optional=False, default=None, **rules).parse(given)


def split_items(text: str) -> list[str]:
    """Splits at commas outside quotes. A line break is part of its item."""
    if '"' not in text:
        return text.split(",")
    return [item for row in csv.reader(io.StringIO(text, newline="")) for item in row]


class Section(NamedTuple):
    """Settings classes that `--help` and the manual list under one heading."""

    title: str
    classes: tuple[type, ...]

    @classmethod
    def of(cls, part: "type | Section") -> "Section":
        """A class on its own is headed by the first line of its docstring."""
        if isinstance(part, Section):
            return part
        return cls(inspect.cleandoc(part.__doc__ or "").partition("\n")[0], (part,))


def options_of(*parts: type | Section) -> Options:
    """Returns the flags that the classes declare, by name."""
    return _options_of(parts)


@functools.cache
def _options_of(parts: tuple[type | Section, ...]) -> Options:
    options = {}
    for cls in (cls for part in parts for cls in Section.of(part).classes):
        fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
        for field in (field for field in fields if "rules" in field.metadata):
            hint: Any = field.type
            is_union = typing.get_origin(hint) in (types.UnionType, typing.Union)
            kind = typing.get_args(hint)[0] if is_union else hint
            prefix = f"{cls.name}_" if hasattr(cls, "name") else ""
            name = field.metadata["flag"] or prefix + field.name
            options[name] = Option(
                name,
                field.name,
                typing.get_origin(kind) or kind,
                is_union,
                field.default,
                **field.metadata["rules"],
            )
    return options


def build(cls: type[Settings], values: Mapping[str, Any], **others: Any) -> Settings:
    """Makes a settings object from those of `values` that it declares, by flag name.

    `others` are for its fields that are no flags. Those that it does not have are passed over.
    """
    options = options_of(cls)
    fields = getattr(cls, "__dataclass_fields__", ())
    given = {o.field: o.parse(values[name]) for name, o in options.items() if name in values}
    return cls(**given, **{name: value for name, value in others.items() if name in fields})


def values_of(*parts: Any) -> dict[str, Any]:
    """Undoes `build`: returns the settings of these objects, by flag name."""
    return {
        name: getattr(part, option.field)
        for part in parts
        for name, option in options_of(type(part)).items()
    }


def flag_names(options: Options) -> dict[str, str]:
    """Returns the flag that each name or alias stands for."""
    return {alias: name for name, option in options.items() for alias in (name, *option.aliases)}


def checked_keywords(options: Options, keywords: Mapping[str, Any], caller: str) -> dict[str, Any]:
    """Returns the keyword arguments of the public function `caller`, checked and by flag name."""
    names = flag_names(options)
    if unknown := [name for name in keywords if name not in names]:
        hint = did_you_mean(unknown[0], names) or f" help({caller}) lists them."
        raise UsageError(f"{caller} has no argument {unknown[0]!r}.{hint}")
    return {names[name]: options[names[name]].check(value) for name, value in keywords.items()}


def takes_flags(options: Options) -> Callable[[Function], Function]:
    """Makes `help()` and editors show the flags that a function takes as `**keywords`."""

    def show(function: Any) -> Any:
        signature = inspect.signature(function)
        *named, others = signature.parameters.values()
        flags = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=option.default)
            for name, option in options.items()
            if name not in signature.parameters
        ]
        function.__signature__ = signature.replace(parameters=[*named, *flags, others])
        return function

    return show


def text_of(value: Any) -> str:
    """Returns a setting's value as it is written after the flag's equals sign."""
    if isinstance(value, tuple | list):
        line = io.StringIO()
        csv.writer(line).writerow(value)
        return line.getvalue().removesuffix("\r\n")
    if isinstance(value, bool):
        return str(value).lower()
    return "" if value is None else str(value)
