"""Tells when two of a user's objects would compile to the same program."""

import pickle
import types
from collections.abc import Callable
from typing import Any

from fedtrain.core.nest import is_atom


def identity_of(instance: Any) -> Any:
    """A trace holds an object's arguments, and Ray sends a new copy of it for each round."""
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
        return getattr(self.function, "__qualname__", type(self.function).__name__)

    def _key_of(self, value: Any, depth: int = 0) -> Any:
        self._held.append(value)
        if value is self._owner:
            return identity_of(value)
        if is_atom(value):
            return type(value), value
        if isinstance(value, types.MethodType):
            return value.__func__, self._key_of(value.__self__)
        if not isinstance(value, types.FunctionType) or depth > 2:  # It may hold itself.
            return id(value)
        inner = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        inner += [cell.cell_contents for cell in value.__closure__ or ()]
        keys = tuple(self._key_of(each, depth + 1) for each in inner)
        return value.__code__, id(value.__globals__), keys
