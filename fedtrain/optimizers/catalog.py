"""The optimizers by name, and their open-ended flags `--<side>_<optimizer>_<argument>`."""

import ast
import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fedtrain.core.errors import UsageError
from fedtrain.optimizers.flars import FLARS
from fedtrain.optimizers.rules import SGD, Adagrad, Adam, Optimizer, Yogi

SIDES = ("client", "server")

_RULES: dict[str, type[Optimizer]] = {
    "sgd": SGD,
    "adagrad": Adagrad,
    "adam": Adam,
    "yogi": Yogi,
    "flars": FLARS,
}
_ALSO_IN_KERAS = ("sgd", "adagrad", "adam")
_ONLY_IN_KERAS = (
    *("adadelta", "adafactor", "adamax", "adamw", "ftrl"),
    *("lamb", "lion", "muon", "nadam", "rmsprop"),
)
SERVER_OPTIMIZERS = (*_RULES, *_ONLY_IN_KERAS)
CLIENT_OPTIMIZERS = (
    *(name for name, rule in _RULES.items() if "client" in rule.default_rates),
    *_ONLY_IN_KERAS,
)
_PREFIXES = tuple(f"{side}_{name}_" for side in SIDES for name in SERVER_OPTIMIZERS)

# The spellings of TFF's optimizers and of the research code's Yogi.
_ALIASES = {
    "beta1": "beta_1",
    "beta2": "beta_2",
    "initial_preconditioner_value": "initial_accumulator_value",
}


def rule_of(name: str) -> type[Optimizer]:
    """Returns the class that holds an optimizer's declarations. Keras's have the base class's."""
    return _RULES.get(name, Optimizer)


def name_of(rule: Optimizer) -> str | None:
    return next((name for name, kind in _RULES.items() if isinstance(rule, kind)), None)


def with_short_flag(argument: str) -> list[str]:
    return [name for name, rule in _RULES.items() if argument in rule.short_flags]


def is_argument_flag(flag: str) -> bool:
    return flag.startswith(_PREFIXES)


def parse_arguments(entries: Sequence[str], side: str, optimizer: str) -> dict[str, Any]:
    """Returns one side's arguments, among entries like "client_adam_beta_1=0.8"."""
    arguments, prefix = {}, f"{side}_{optimizer}_"
    for flag, _, text in (entry.partition("=") for entry in entries):
        if flag.partition("_")[0] not in SIDES:
            raise UsageError(f"--{flag} is not of the form --<client|server>_<optimizer>_<name>.")
        if flag == prefix + "learning_rate":
            raise UsageError(f"Use --{side}_learning_rate in place of --{flag}.")
        if flag.startswith(prefix):
            name = flag.removeprefix(prefix)
            arguments[_ALIASES.get(name, name)] = _parse_value(text)
        elif flag.startswith(side):
            raise UsageError(
                f"--{flag} is not an argument of --{side}_optimizer={optimizer}, whose flags "
                f"begin with --{prefix}. Remove it, or choose the optimizer that it belongs to."
            )
    return arguments


def needs_keras(side: str, name: str, arguments: Iterable[str]) -> bool:
    """Whether only Keras has this optimizer, or for clients, one of these arguments."""
    if name not in _RULES:
        return True
    return (
        side == "client"
        and name in _ALSO_IN_KERAS
        and not _defaults(_RULES[name]).keys() >= {*arguments}
    )


def build_rule(side: str, name: str, arguments: Mapping[str, Any]) -> Optimizer:
    """Returns one of our own optimizers, for which `needs_keras` is false."""
    rule: Any = _RULES[name]
    check_arguments(side, name, arguments, rule)
    # A class that Python callers give a rate ignores it here, where `next` gets each round's.
    rate = {"learning_rate": 1.0} if "learning_rate" in inspect.signature(rule).parameters else {}
    try:
        return rule(**rate, **arguments)
    except UsageError as error:
        raise UsageError(f"{error} Check the flags of --{side}_optimizer={name}.") from None


def check_arguments(side: str, name: str, arguments: Mapping[str, Any], kind: type) -> None:
    """Refuses an argument that the class `kind` lacks, or whose value is of the wrong type."""
    defaults = _defaults(kind)
    for argument, value in arguments.items():
        flag = f"--{side}_{name}_{argument}"
        if argument not in defaults:
            raise UsageError(f"{flag} is unknown. {name} takes: {', '.join(sorted(defaults))}.")
        default = defaults[argument]
        if isinstance(default, bool):
            if value not in (True, False):
                raise UsageError(f"{flag} takes true or false, not {value!r}.")
        elif type(value) not in (int, float) and value != default:
            raise UsageError(f"{flag} takes a number, not {value!r}.")


def _defaults(kind: type) -> dict[str, Any]:
    return {
        name: parameter.default
        for name, parameter in inspect.signature(kind).parameters.items()
        if name not in ("learning_rate", "name", "kwargs")
    }


def _parse_value(text: str) -> Any:
    words = {"": True, "true": True, "false": False, "none": None}
    if text.lower() in words:
        return words[text.lower()]
    try:
        return ast.literal_eval(text)
    except (SyntaxError, ValueError):
        return text
