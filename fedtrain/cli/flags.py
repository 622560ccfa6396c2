"""Turns settings classes (see `fedtrain.settings`) into absl flags, and flags into settings."""

import csv
import dataclasses
import functools
import inspect
import io
import itertools
import math
import shutil
import textwrap
import types
import typing
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

from absl import flags

from fedtrain.core.errors import UsageError
from fedtrain.core.messages import did_you_mean
from fedtrain.core.settings import OnChange

Settings = TypeVar("Settings")

# A field of this name collects the open-ended flags `--<client|server>_<optimizer>_<argument>`.
OPTIMIZER_ARGUMENTS = "optimizer_arguments"
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


@dataclasses.dataclass(frozen=True)
class Option:
    """One field of a settings class, as a flag."""

    name: str
    kind: type  # bool, int, float, str or tuple.
    optional: bool
    default: Any
    help: str
    on_change: OnChange
    choices: tuple[str, ...]
    aliases: tuple[str, ...]
    minimum: float | None
    maximum: float | None

    def parse(self, given: Any) -> Any:
        """Returns the value that a flag's text, or a value from Python, stands for."""
        if given is None or (self.optional and given == ""):
            if self.optional:
                return None
            raise UsageError(f"--{self.name} needs a value.")
        if self.kind is tuple:
            items = next(csv.reader([given]), []) if isinstance(given, str) else given
            return tuple(self._choose(str(item).strip()) for item in items if str(item).strip())
        if self.kind is str:
            return self._choose(str(given))
        try:
            value = (
                flags.BooleanParser().parse(given) if self.kind is bool else self.kind(str(given))
            )
            if math.isnan(value):
                raise ValueError(value)
        except (TypeError, ValueError):
            raise UsageError(f"--{self.name} takes {_KINDS[self.kind]}, not {given!r}.") from None
        if self.minimum is not None and value < self.minimum:
            raise UsageError(f"--{self.name} must be at least {self.minimum}, not {given}.")
        if self.maximum is not None and value > self.maximum:
            raise UsageError(f"--{self.name} must be at most {self.maximum}, not {given}.")
        return value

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


@functools.cache
def options_of(*classes: type) -> dict[str, Option]:
    """Returns the flags that the classes declare, by name."""
    options = {}
    for cls in classes:
        hints = typing.get_type_hints(cls)
        for field in dataclasses.fields(cls):
            hint = hints[field.name]
            is_union = typing.get_origin(hint) in (types.UnionType, typing.Union)
            kind = typing.get_args(hint)[0] if is_union else hint
            kind = typing.get_origin(kind) or kind
            options[field.name] = Option(
                field.name, kind, is_union, field.default, **field.metadata
            )
    return options


def text_of(value: Any) -> str:
    """Returns a setting's value as it is written after the flag's equals sign."""
    if isinstance(value, tuple | list):
        line = io.StringIO()
        csv.writer(line, lineterminator="").writerow(value)
        return line.getvalue()
    if isinstance(value, bool):
        return str(value).lower()
    return "" if value is None else str(value)


def build(cls: type[Settings], values: Mapping[str, Any]) -> Settings:
    """Makes a settings object from those of `values` that it declares."""
    options = options_of(typing.cast(type, cls))
    return cls(**{name: options[name].parse(values[name]) for name in options if name in values})


def is_optimizer_argument(name: str, options: Mapping[str, Option]) -> bool:
    if name in options or OPTIMIZER_ARGUMENTS not in options:
        return False
    return any(
        name.startswith(f"{side}_{optimizer}_")
        for side in ("client", "server")
        for optimizer in options[f"{side}_optimizer"].choices
    )


def unknown_flag(name: str, options: Mapping[str, Option]) -> UsageError:
    known = [known for option in options.values() for known in (option.name, *option.aliases)]
    hint = did_you_mean(name, known, prefix="--") or " --help lists the flags."
    return UsageError(f"There is no flag --{name}.{hint}")


class _Parser(flags.ArgumentParser):
    def __init__(self, option: Option) -> None:
        self._option = option
        self.syntactic_help = "|".join(option.choices)

    def parse(self, argument: Any) -> Any:
        return self._option.parse(argument)


class _Serializer(flags.ArgumentSerializer):
    def serialize(self, value: Any) -> str:
        return text_of(value)


def define(options: Mapping[str, Option], registry: flags.FlagValues, argv: Sequence[str]) -> None:
    """Defines the flags in `registry`, with the open-ended ones that `argv` uses."""
    for option in options.values():
        flag = flags.Flag(
            _Parser(option),
            _Serializer(),
            option.name,
            option.default,
            option.help,
            boolean=option.kind is bool,
        )
        flags.DEFINE_flag(flag, registry, module_name="fedtrain")
        for alias in option.aliases:
            flags.DEFINE_alias(alias, option.name, registry, module_name="fedtrain")
    try:
        expanded = registry.read_flags_from_files(list(argv), force_gnu=True)
    except (flags.Error, UnicodeDecodeError) as error:
        raise UsageError(f"Cannot read the --flagfile: {_cause(error)}") from None
    for argument, following in itertools.pairwise([*expanded, "--"]):
        name, equals, _ = argument.lstrip("-").partition("=")
        is_switch = not equals and following.startswith("--")
        name = name.removeprefix("no") if is_switch else name
        if argument[:1] == "-" and name not in registry and is_optimizer_argument(name, options):
            text = "An optimizer's argument."
            flag = flags.Flag(
                flags.ArgumentParser(), _Serializer(), name, None, text, None, is_switch
            )
            flags.DEFINE_flag(flag, registry, module_name="fedtrain")


def given_values(options: Mapping[str, Option], registry: flags.FlagValues) -> dict[str, Any]:
    """Returns the values that differ from having said nothing, by flag name."""
    return {
        name: registry[name].value
        for name in registry
        if (name in options or is_optimizer_argument(name, options))
        and (registry[name].present or not registry[name].using_default_value)
    }


@dataclasses.dataclass(frozen=True)
class Arguments:
    """A parsed command line."""

    given: dict[str, Any]  # Only the flags that were given, by name and never by alias.
    positional: list[str]

    def settings(self, cls: type[Settings]) -> Settings:
        return build(cls, self.given)


def parse(
    argv: Sequence[str], *classes: type, usage: str = "", positional: Sequence[str] = ()
) -> Arguments:
    """Parses a subcommand's arguments, or shows its help and exits.

    Args:
      argv: What follows the subcommand.
      classes: The settings classes whose fields are its flags.
      usage: The head of its help. The first line is like "fedtrain status RUN [--json]".
      positional: The names of its other arguments, like `["RUN", "FILE"]`. The last may be
        "RUN..." for one or more, or "[FILE]" if it can be left out.
    """
    options = options_of(*classes)
    if {"--help", "-help", "-h", "--helpfull"} & set(argv):
        print(help_text(usage, classes))
        raise SystemExit(0)
    registry = flags.FlagValues()
    registry.set_gnu_getopt()
    define(options, registry, argv)
    try:
        found = registry(["fedtrain", *argv])[1:]
    except flags.UnrecognizedFlagError as error:
        raise unknown_flag(error.flagname, options) from None
    except flags.Error as error:
        raise UsageError(_cause(error)) from None
    _check_count(found, positional, usage.strip().partition("\n")[0])
    return Arguments(given_values(options, registry), found)


def _cause(error: BaseException) -> str:
    """Returns the message of the error that absl wrapped in its own."""
    wrapped = error.__context__
    return str(wrapped if isinstance(wrapped, UsageError | OSError) else error)


def _check_count(found: list[str], names: Sequence[str], usage: str) -> None:
    required = [name for name in names if not name.startswith("[")]
    if len(found) < len(required):
        raise UsageError(f"{required[len(found)].rstrip('.')} is missing.\nusage: {usage}")
    if len(found) > len(names) and not any("..." in name for name in names):
        raise UsageError(
            f"Did not expect {found[len(names)]!r}. A flag is written as --name=value.\n"
            f"usage: {usage}"
        )


def help_text(usage: str, classes: Iterable[type]) -> str:
    width = min(shutil.get_terminal_size().columns, 100)
    lines = [f"usage: {inspect.cleandoc(usage)}"]
    for cls in classes:
        lines += ["", inspect.cleandoc(cls.__doc__ or "").partition("\n")[0]]
        for option in options_of(cls).values():
            default = f"={text_of(option.default)}" if option.default is not False else ""
            aliases = "".join(f", --{alias}" for alias in option.aliases)
            choices = f" One of: {', '.join(option.choices)}." if option.choices else ""
            lines.append(f"  --{option.name}{default}{aliases}")
            lines += textwrap.wrap(
                option.help + choices, width, initial_indent=" " * 6, subsequent_indent=" " * 6
            )
    lines += ["", "--flagfile=FILE reads more flags from a file, one a line. Later flags win."]
    return "\n".join(lines)
