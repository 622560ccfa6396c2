"""What an object was made with, as plain values that a checkpoint can record and compare."""

import enum
import inspect
import os
import types
from typing import Any

import numpy as np
import xxhash

_UNKNOWN = object()
_MAX_ITEMS = 50
_MAX_DEPTH = 3
_MAX_ITEMS_READ = 1000  # An argument may be a whole data set, which is judged by its start.


def arguments_of(instance: Any, *, every_attribute: bool = False) -> dict[str, Any]:
    """Returns the attributes that are named like the parameters of the object's constructor.

    Others may be counters or caches. `every_attribute` is for objects that keep no state.
    """
    return _arguments(instance, every_attribute, _MAX_DEPTH)


def _arguments(instance: Any, every_attribute: bool, depth: int) -> dict[str, Any]:
    if every_attribute:
        names = [name for name in dir(instance) if not name.startswith(("__", "_abc"))]
    else:
        code = getattr(type(instance).__init__, "__code__", None)
        parameters = code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount] if code else ()
        names = [prefix + name for name in parameters for prefix in ("_", "")]
    found: dict[str, Any] = {}
    for name in names:
        value = inspect.getattr_static(instance, name, _UNKNOWN)  # Runs none of the user's code.
        if isinstance(value, types.MemberDescriptorType):
            value = getattr(instance, name, _UNKNOWN)
        if type(value) is dict and len(value) <= _MAX_ITEMS and name != "results":
            # Keras numbers the names in its configs, which says nothing of the object.
            found |= {f"{name.lstrip('_')}.{k}": v for k, v in value.items() if k != "name"}
        elif name != "results" and value is not _UNKNOWN:
            found[name.lstrip("_")] = value
    described = {name: _plain(value, depth) for name, value in found.items()}
    return {name: value for name, value in described.items() if value is not _UNKNOWN}


def plain(value: Any) -> Any:
    """Returns a number, a text, None or a list of those. Any other value gives its class's name."""
    found = _plain(value, _MAX_DEPTH)
    return type(value).__name__ if found is _UNKNOWN else found


def _plain(value: Any, depth: int) -> Any:
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, np.number | np.bool_):
        value = value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, str | os.PathLike):
        return str(value)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        digest = xxhash.xxh32_hexdigest(value.flat[:_MAX_ITEMS_READ].tobytes())
        return f"array {list(value.shape)} {digest}"
    if not depth or inspect.isroutine(value) or inspect.isclass(value):
        return _UNKNOWN
    if isinstance(value, dict):
        return _items(list(value.items()), depth + 1)
    if isinstance(value, list | tuple):
        return _items(value, depth)
    if arguments := _arguments(value, False, depth - 1):
        return f"{type(value).__name__}({', '.join(f'{k}={v!r}' for k, v in arguments.items())})"
    return _UNKNOWN


def _items(values: list[Any] | tuple[Any, ...], depth: int) -> Any:
    items = [_plain(value, depth - 1) for value in values[:_MAX_ITEMS_READ]]
    if any(item is _UNKNOWN for item in items):
        return _UNKNOWN
    if len(items) > _MAX_ITEMS:
        return f"{len(values)} items {xxhash.xxh32_hexdigest(ascii(items).encode())}"
    return items
