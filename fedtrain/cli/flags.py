"""Turns settings classes (see `core.settings`) into absl flags, and flags into values."""

import dataclasses
import inspect
import itertools
import json
import logging
import re
import shutil
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

from absl import flags

from fedtrain.algorithms.catalog import OWN_CLASSES
from fedtrain.algorithms.settings import OPTIMIZER_ARGUMENTS
from fedtrain.assembly import own_classes
from fedtrain.assembly.config import ESCAPED, is_open_ended, unknown_flag
from fedtrain.core.errors import UsageError
from fedtrain.core.settings import Option, Options, Section, Settings, build, options_of, text_of
from fedtrain.models.arguments import is_model_flag
from fedtrain.optimizers.catalog import is_argument_flag

_log = logging.getLogger(__name__)


class _OurFlag(flags.Flag):
    """Tells our flags from a binary's own of the same name."""


class _EscapedFlag(flags.Flag):
    """Sets another flag to a text that a line of a flagfile could not hold."""

    def __init__(self, registry: flags.FlagValues) -> None:
        text = 'NAME="TEXT", with the escapes of JSON, for a text with a line break.'
        super().__init__(flags.ArgumentParser(), _Serializer(), ESCAPED, None, text)
        self._registry, self.allow_override = registry, True

    def parse(self, argument: Any) -> None:
        name, _, text = argument.partition("=")
        try:
            if name in self._registry:  # It may be a binary's own.
                self._registry[name].parse(json.loads(text))
        except json.JSONDecodeError as error:
            raise flags.IllegalFlagValueError(f"--{ESCAPED} takes {self.help}") from error


class _Parser(flags.ArgumentParser):
    def __init__(self, option: Option) -> None:
        self._option = option
        self.syntactic_help = "|".join(option.choices)

    def parse(self, argument: Any) -> Any:
        return self._option.parse(argument)


class _Serializer(flags.ArgumentSerializer):
    def serialize(self, value: Any) -> str:
        return text_of(value)


def define(
    options: Options,
    registry: flags.FlagValues,
    argv: Sequence[str],
    prefixes: tuple[str, ...] | None = None,
    has_own_classes: bool = False,
) -> None:
    """Defines the flags in `registry`, with the open-ended ones that `argv` uses.

    A binary written for an earlier release may have a flag with the name of a later one of ours.
    Its own then stands, whether it is defined before or after.

    A binary gives the `prefixes` of the user's classes, and leaves other names to absl. A command
    with such a class takes any name, since the class's real flags are the best answer to a slip.
    """
    for option in options.values():
        if option.added_later and option.name in registry:
            continue
        flag = _OurFlag(
            _Parser(option),
            _Serializer(),
            option.name,
            option.default,
            option.help,
            boolean=option.kind is bool,
            allow_override=option.added_later,
        )
        flags.DEFINE_flag(flag, registry, module_name="fedtrain")
        for alias in option.aliases:
            flags.DEFINE_alias(alias, option.name, registry, module_name="fedtrain")
    if ESCAPED not in registry:
        flags.DEFINE_flag(_EscapedFlag(registry), registry, module_name="fedtrain")
    try:
        expanded = registry.read_flags_from_files(list(argv), force_gnu=True)
    except (flags.Error, UnicodeDecodeError) as error:
        raise UsageError(f"Cannot read the --flagfile: {_cause(error)}") from None
    named = _prefixes_in(expanded) if options.keys() & OWN_CLASSES else ()
    takes_any = prefixes is None and (has_own_classes or bool(named))
    passed_over = {"undefok", *_undefined_ok(expanded)}

    def is_open(name: str) -> bool:
        is_of_a_class = name.startswith((*named, *(prefixes or ()))) and name not in passed_over
        return is_of_a_class or _is_open_ended(name, options)

    for argument, following in itertools.pairwise([*expanded, "--"]):
        name, equals, _ = argument.lstrip("-").removeprefix(f"{ESCAPED}=").partition("=")
        is_switch, positive = not equals and following.startswith("--"), name.removeprefix("no")
        if not equals and positive in registry and registry[positive].boolean:
            continue
        if is_switch and is_open(positive) and not is_open(name) and positive not in registry:
            name = positive
        is_other = takes_any and name.isidentifier() and not {name, positive} & passed_over
        if argument[:1] == "-" and name not in registry and (is_open(name) or is_other):
            text = "An argument of an optimizer, of the model or of a class of your own."
            flag = _OurFlag(
                flags.ArgumentParser(),
                _Serializer(),
                name,
                None,
                text,
                None,
                is_switch,
                allow_override=not is_argument_flag(name),
            )
            flags.DEFINE_flag(flag, registry, module_name="fedtrain")


def _prefixes_in(words: Sequence[str]) -> tuple[str, ...]:
    """Returns those of the classes that the words name, in a flag or in a sweep's grid."""
    names = "|".join(OWN_CLASSES)
    pattern = rf"^--?(?:(?:grid|{ESCAPED})[= ][\w+ -]*?)?\b(?:{names})\b(.*)"
    lines = re.sub(r"\n(?!-)", " ", "\n".join(words))  # A value may be a word of its own.
    values = " ".join(re.findall(pattern, lines, re.MULTILINE))
    return tuple(p for name in re.findall(r":(\w+)", values) for p in own_classes.prefixes_of(name))


def _undefined_ok(words: Sequence[str]) -> list[str]:
    lists = [word.partition("=")[2] for word in words if word.startswith("--undefok=")]
    return [name for text in lists for name in text.split(",")]


def _is_open_ended(name: str, options: Options) -> bool:
    return OPTIMIZER_ARGUMENTS in options and is_open_ended(name)


def is_ours(name: str, registry: flags.FlagValues) -> bool:
    return name in registry and isinstance(registry[name], _OurFlag)


def given_values(options: Options, registry: flags.FlagValues) -> dict[str, Any]:
    """Returns the values that differ from having said nothing, by flag name."""
    return {
        name: registry[name].value
        for name in registry
        if is_ours(name, registry) or (OPTIMIZER_ARGUMENTS in options and is_argument_flag(name))
        if registry[name].present or not registry[name].using_default_value
    }


@dataclasses.dataclass(frozen=True)
class Arguments:
    """A parsed command line."""

    given: dict[str, Any]  # Only the flags that were given, by name and never by alias.
    positional: list[str]

    def settings(self, cls: type[Settings]) -> Settings:
        return build(cls, self.given)


def parse(
    argv: Sequence[str],
    *classes: type | Section,
    usage: str = "",
    positional: Sequence[str] = (),
    has_own_classes: bool = False,
) -> Arguments:
    """Parses a subcommand's arguments, or shows its help and exits.

    Args:
      argv: What follows the subcommand.
      classes: The settings classes whose fields are its flags.
      usage: The head of its help. The first line is like "fedtrain status RUN [--json]".
      positional: The names of its other arguments, like `["RUN", "FILE"]`. The last may be
        "RUN..." for one or more, or "[FILE]" if it can be left out.
      has_own_classes: Whether the user's classes may be named elsewhere than in `argv`.
    """
    options = options_of(*classes)
    if {"--help", "-help", "-h", "--helpfull"} & set(argv):
        print(help_text(usage, classes))
        raise SystemExit(0)
    registry = flags.FlagValues()
    registry.set_gnu_getopt()
    define(options, registry, argv, has_own_classes=has_own_classes)
    try:
        found = registry(["fedtrain", *argv])[1:]
    except flags.UnrecognizedFlagError as error:
        raise unknown_flag(error.flagname, options) from None
    except flags.Error as error:
        raise UsageError(_cause(error)) from None
    _check_count(found, positional, usage.strip().partition("\n")[0])
    given = given_values(options, registry)
    _pass_over_a_binarys_flags(registry.read_flags_from_files(argv), registry, given)
    return Arguments(given, found)


def _pass_over_a_binarys_flags(
    words: Sequence[str], registry: flags.FlagValues, given: dict[str, Any]
) -> None:
    """The config.flags of a binary's run names that binary's own flags after --undefok."""
    names = _undefined_ok(words)
    if ignored := [name for name in names if name not in registry or is_model_flag(name)]:
        _log.warning("Passing over a binary's own flags: --%s.", ", --".join(ignored))
    for name in ignored:
        given.pop(name, None)


def _cause(error: BaseException) -> str:
    """Returns the message of the error that absl wrapped in its own."""
    wrapped = error.__context__
    return str(wrapped if isinstance(wrapped, UsageError | OSError) else error)


def _check_count(found: list[str], names: Sequence[str], usage: str) -> None:
    required = [name for name in names if not name.startswith("[")]
    if len(found) < len(required):
        raise UsageError(f"{required[len(found)].rstrip('.')} is missing.\nusage: {usage}")
    if any(word.startswith("\ufeff") for word in found):
        raise UsageError(
            "The --flagfile begins with a byte-order mark. Save it as UTF-8 without one, which "
            'editors list apart from "UTF-8 with BOM".'
        )
    if len(found) > len(names) and not any("..." in name for name in names):
        raise UsageError(
            f"Did not expect {found[len(names)]!r}. A flag is written as --name=value.\n"
            f"usage: {usage}"
        )


def help_text(usage: str, classes: Iterable[type | Section]) -> str:
    width = min(shutil.get_terminal_size().columns, 100)
    lines = [f"usage: {inspect.cleandoc(usage)}"]
    for cls in classes:
        lines += ["", Section.of(cls).title]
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
