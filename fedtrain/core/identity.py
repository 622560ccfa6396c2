"""Tells when two of a user's objects would compile to the same program."""

import contextlib
import functools
import hashlib
import pickle
import types
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fedtrain.core.nest import children, is_atom

_DEEPEST = 6  # A function may hold itself.


def identity_of(instance: Any) -> Any:
    """Returns a value that is equal for two objects of one class with equal attributes.

    A trace captures an object's attributes, and Ray sends a new copy of the object in each round.
    """
    try:
        return type(instance), pickle.dumps(vars(instance))
    except (pickle.PicklingError, AttributeError, TypeError):  # It holds a local function, say.
        return type(instance), id(instance), repr(vars(instance))


class Function:
    """Equals another that wraps the same code over the same values.

    A `lambda` in a method, and a method of a new copy of its object, are new objects in each call.
    """

    def __init__(self, function: Callable[..., Any], owner: Any) -> None:
        """`owner` is the object whose method the function may be, or may be defined in."""
        self.function, self._owner = function, owner
        self._held: list[Any] = []  # So that no other object can get an id that is in the key.
        self._key = self._key_of(function)

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Function) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __str__(self) -> str:
        function = getattr(self.function, "func", self.function)  # Of a `partial`.
        name = getattr(function, "__name__", type(function).__name__)
        return f"{type(self._owner).__name__}'s {name}"

    def _key_of(self, value: Any, depth: int = 0) -> Any:
        """Goes by content where it can, since a trace would not see a later change in place."""
        self._held.append(value)
        if value is self._owner:
            return identity_of(value)
        if is_atom(value):
            return type(value), value
        if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            return value.dtype, value.shape, hashlib.blake2b(value.tobytes()).digest()
        kind, parts = _parts_of(value) if depth < _DEEPEST else (id(value), {})
        return kind, tuple((name, self._key_of(part, depth + 1)) for name, part in parts.items())


def _parts_of(value: Any) -> tuple[Any, Mapping[Any, Any]]:
    """Returns what tells a value from others, apart from the values that it holds, and those."""
    if isinstance(value, types.MethodType):
        return value.__func__, {"self": value.__self__}
    if isinstance(value, functools.partial):
        return type(value), {(): value.func, **dict(enumerate(value.args)), **value.keywords}
    if isinstance(value, types.FunctionType):
        parts = dict(enumerate(value.__defaults__ or ())) | (value.__kwdefaults__ or {})
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # It is assigned later.
                parts[name] = cell.cell_contents
        return (value.__code__, id(value.__globals__)), parts
    if type(value) in (list, tuple, dict):
        return type(value), children(value) or {}
    if isinstance(value, set | frozenset):
        return frozenset(value), {}
    # What an object refers to may be a whole library, so only its numbers and arrays count.
    attributes = {} if isinstance(value, types.ModuleType) else getattr(value, "__dict__", {})
    return id(value), {
        name: part
        for name, part in [*attributes.items()]
        if is_atom(part) or isinstance(part, np.ndarray | np.generic)
    }
