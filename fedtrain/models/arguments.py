"""`--model_<argument>`: the keyword arguments of a model function, typed by their defaults."""

import ast
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from fedtrain.core.errors import UsageError
from fedtrain.core.messages import did_you_mean
from fedtrain.core.settings import parse_as

PREFIX = "model_"

_PLAIN = (bool, int, float, str, type(None))
_BY_KEYWORD = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


def is_model_flag(name: str) -> bool:
    # A run records the digest of its model's layers under this one name.
    return name.startswith(PREFIX) and name.isidentifier() and name != "model_fingerprint"


def defaults_of(function: Callable[..., Any] | None) -> dict[str, Any]:
    """Returns, by flag name, the defaults of those arguments that a flag can set."""
    parameters = _parameters(function)
    return {
        PREFIX + name: parameter.default
        for name, parameter in parameters.items()
        if parameter.kind in _BY_KEYWORD
        and is_model_flag(PREFIX + name)
        and _is_plain(parameter.default)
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
    return {flag: _typed(flag, value, defaults[flag]) for flag, value in given.items()}


def requires(function: Callable[..., Any], name: str) -> bool:
    """Whether the function has this argument, with no default."""
    parameter = _parameters(function).get(name)
    return parameter is not None and parameter.default is parameter.empty


def _parameters(function: Callable[..., Any] | None) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters if function else {}
    except (TypeError, ValueError):
        return {}


def _is_plain(value: Any) -> bool:
    items = value if type(value) in (tuple, list) else [value]
    return all(type(item) in _PLAIN for item in items)


def _typed(flag: str, given: Any, default: Any) -> Any:
    if type(default) in (tuple, list):
        if isinstance(given, str):
            given = [item.strip() for item in given.strip("()[] ").split(",") if item.strip()]
        items = given if isinstance(given, tuple | list) else [given]
        like = default[0] if len(set(map(type, default))) == 1 else None
        return type(default)(_typed(flag, item, like) for item in items)
    if default is None:
        return _literal(given) if isinstance(given, str) else given
    try:
        return parse_as(type(default), flag, given)
    except UsageError as error:
        advice = f" For fractions, write its default as {default}.0." * (type(default) is int)
        raise UsageError(f"{error} Its default is {default!r}.{advice}") from None


def _literal(text: str) -> Any:
    words = {"": None, "none": None, "true": True, "false": False}
    try:
        return words[text.lower()] if text.lower() in words else ast.literal_eval(text)
    except (SyntaxError, ValueError):
        return text
