"""The parameters of a user's class or function as flags, typed by annotation or by default."""

import ast
import contextlib
import dataclasses
import enum
import inspect
import os
import pathlib
import sys
import types
import typing
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fedtrain.core.errors import UsageError
from fedtrain.core.settings import parse_as, split_items, text_of

REQUIRED = inspect.Parameter.empty

_SCALARS = (bool, int, float, str)
_BY_KEYWORD = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
_WORDS = {"": None, "none": None, "true": True, "false": False}


@dataclasses.dataclass(frozen=True)
class Parameter:
    name: str
    default: Any
    annotation: Any = None

    @property
    def can_be_a_flag(self) -> bool:
        return self.default is REQUIRED or _is_plain(self.default)

    def parse(self, flag: str, given: Any) -> Any:
        """Takes a flag's text, a keyword's value, or what `recorded` made of either."""
        if not _is_plain(given):
            raise UsageError(
                f"--{flag} takes a number, a text, a truth value, None or a list of those, not a "
                f"{type(given).__name__}. For anything else, give an instance of your class, or "
                "set it inside your model function."
            )
        kind = _kind_of(self.default)
        # `rate: int = 0.5` is a slip, and `rate: float = 1` is not.
        if _is_known(self.annotation) and (self.annotation, kind) != (int, float):
            kind = self.annotation | None if self.default is None else self.annotation
        try:
            return _typed(flag, given, kind)
        except UsageError as error:
            if self.default is REQUIRED:
                raise
            is_guess = kind is int and self.annotation is not int
            advice = f" For fractions, write its default as {self.default}.0." * is_guess
            raise UsageError(f"{error} Its default is {self.default!r}.{advice}") from None


def parameters_of(function: Callable[..., Any]) -> list[Parameter]:
    """Returns those that can be given by keyword."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    fields = getattr(function, "__dataclass_fields__", {})
    found = []
    for parameter in (each for each in parameters if each.kind in _BY_KEYWORD):
        default, annotation = parameter.default, parameter.annotation
        if repr(default) == "<factory>" and parameter.name in fields:
            default = fields[parameter.name].default_factory()
        if isinstance(annotation, str):  # It may name what only a type checker imports.
            with contextlib.suppress(Exception):
                annotation = eval(annotation, vars(sys.modules[function.__module__]))
        found.append(Parameter(parameter.name, default, annotation))
    return found


def recorded(value: Any) -> Any:
    """Returns a parameter's value as a checkpoint keeps it."""
    if isinstance(value, tuple | list):
        return [recorded(item) for item in value]
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, os.PathLike):
        return str(value)
    return value.item() if isinstance(value, np.generic) else value


def _is_plain(value: Any) -> bool:
    items = recorded(value if type(value) in (tuple, list) else [value])
    return all(item is None or type(item) in _SCALARS for item in items)


def _kind_of(default: Any) -> Any:
    """Returns the annotation that a default implies, or None if anything goes."""
    if type(default) in (tuple, list):
        kinds = set(map(_kind_of, default))
        return types.GenericAlias(type(default), (kinds.pop() if len(kinds) == 1 else None, ...))
    if default is None or default is REQUIRED:
        return None
    return type(default.item() if isinstance(default, np.generic) else default)


def _is_known(kind: Any) -> bool:
    origin = typing.get_origin(kind) or kind
    if origin in (types.UnionType, typing.Union):
        return all(each is type(None) or _is_known(each) for each in typing.get_args(kind))
    if origin in (*_SCALARS, tuple, list, Sequence, typing.Literal):
        return True
    return isinstance(origin, type) and issubclass(origin, enum.Enum | pathlib.PurePath)


def _typed(flag: str, given: Any, kind: Any) -> Any:
    if not _is_known(kind):
        return _literal(given) if isinstance(given, str) else given
    origin, inner = typing.get_origin(kind) or kind, typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        if type(None) in inner and text_of(given).lower() in ("", "none"):
            return None
        if type(given) in inner and not isinstance(given, str):
            return given
        *first, last = sorted((k for k in inner if k is not type(None)), key=lambda k: k is str)
        for each in first:
            with contextlib.suppress(UsageError):
                return _typed(flag, given, each)
        return _typed(flag, given, last)
    if origin in (tuple, list, Sequence):
        if isinstance(given, str):
            given = [item.strip() for item in split_items(given.strip("()[] ")) if item.strip()]
        items = given if isinstance(given, tuple | list) else [given]
        kinds = set(inner) - {...}
        like = kinds.pop() if len(kinds) == 1 else None
        return (list if origin is list else tuple)(_typed(flag, item, like) for item in items)
    if origin is typing.Literal or issubclass(origin, enum.Enum):
        choices = {text_of(recorded(choice)): choice for choice in inner or origin}
        return choices[parse_as(str, flag, text_of(recorded(given)), choices=list(choices))]
    if origin in _SCALARS:
        return parse_as(origin, flag, given)
    return origin(parse_as(str, flag, given))


def _literal(text: str) -> Any:
    try:
        value = _WORDS[text.lower()] if text.lower() in _WORDS else ast.literal_eval(text)
    except (SyntaxError, ValueError):
        return text
    return value if _is_plain(value) else text
