"""`--model_<argument>`: the keyword arguments of a model function, typed by their defaults."""

from collections.abc import Callable, Mapping
from typing import Any

from fedtrain.core.errors import UsageError
from fedtrain.core.messages import did_you_mean
from fedtrain.core.parameters import REQUIRED, Parameter, parameters_of

PREFIX = "model_"

_PLAIN = (bool, int, float, str, type(None))


def is_model_flag(name: str) -> bool:
    # A run records the digest of its model's layers under this one name.
    return name.startswith(PREFIX) and name.isidentifier() and name != "model_fingerprint"


def defaults_of(function: Callable[..., Any] | None) -> dict[str, Any]:
    """Returns, by flag name, the defaults of those arguments that a flag can set."""
    return {
        PREFIX + each.name: each.default
        for each in (parameters_of(function) if function else ())
        if is_model_flag(PREFIX + each.name) and _is_plain(each.default)
    }


def parse(given: Mapping[str, Any], defaults: Mapping[str, Any], model: str) -> dict[str, Any]:
    """Returns the given flags' values in the types of their defaults."""
    for flag in given.keys() - defaults.keys():
        takes = ", ".join(f"--{name}" for name in defaults) or "none"
        raise UsageError(
            f"--{flag} is no argument of --model={model}.{did_you_mean(flag, defaults, '--')}\n"
            "Each keyword argument of a model function whose default is a number, a text, a truth "
            f"value, None or a tuple of those is a flag. This model has {takes}."
        )
    return {
        flag: Parameter(flag, defaults[flag]).parse(flag, value) for flag, value in given.items()
    }


def requires(function: Callable[..., Any], name: str) -> bool:
    """Whether the function has this argument, with no default."""
    return any(each.name == name and each.default is REQUIRED for each in parameters_of(function))


def _is_plain(value: Any) -> bool:
    items = value if type(value) in (tuple, list) else [value]
    return all(type(item) in _PLAIN for item in items)
