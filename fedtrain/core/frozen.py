"""Keeps one copy of each large weight that training leaves alone, however many models have it."""

import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any, cast

import numpy as np
import xxhash

from fedtrain.core.arrays import aligned_copy

Borrow = Callable[[np.ndarray], Any]  # Makes a backend's tensor of an array, without a copy.

_SMALLEST_BYTES = 1 << 16  # Smaller ones, such as moving statistics, are not worth the hashing.

_lock = threading.Lock()
_by_content: weakref.WeakValueDictionary[Any, np.ndarray] = weakref.WeakValueDictionary()
_by_id: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()


def is_shared(array: Any) -> bool:
    """Whether `shared` returned this very array, which nothing can then change."""
    return _by_id.get(id(array)) is array


def shared(array: Any) -> Any:
    """Returns the process's one read-only copy of a large array, and anything else as it is."""
    is_large = isinstance(array, np.ndarray) and array.nbytes >= _SMALLEST_BYTES
    if not is_large or array.dtype.hasobject or is_shared(array):
        return array
    content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    key = array.dtype.name, array.shape, xxhash.xxh3_128_digest(content.data)
    with _lock:
        if (copy := _by_content.get(key)) is None:
            copy = aligned_copy(array)
            for each in (copy, copy.base):
                cast(np.ndarray, each).flags.writeable = False
            _by_content[key] = _by_id[id(copy)] = copy
    return copy


def all_shared(weights: Mapping[str, Any]) -> dict[str, Any]:
    return {name: shared(weight) for name, weight in weights.items()}


def lent(array: Any, borrow: Borrow) -> Any:
    """Returns a value to assign to a private model's variable, which shares a large array."""
    array = shared(array)
    return borrow(array) if is_shared(array) else array


def share_value_of(variable: Any, borrow: Borrow) -> None:
    if is_shared(array := shared(variable.numpy())):
        variable.assign(borrow(array))
        weakref.finalize(variable, id, array)  # JAX would keep only the array's memory alive.
