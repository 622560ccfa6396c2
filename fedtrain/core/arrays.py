"""Arithmetic on lists of arrays, be they NumPy's or a backend's inside a traced program.

No reduction here goes through BLAS, whose bits vary with its number of threads.
"""

import functools
import math
import operator
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fedtrain.core.nest import children, rebuild
from fedtrain.core.state import Arrays

# From this size on, an array is worth sharing with a backend or a save instead of copying it.
LARGE_BYTES = 1 << 20
_ALIGNMENT = 64  # TensorFlow and XLA compute on an array where it lies only if it is so aligned.
_SQUARES_AT_ONCE = 1 << 20  # So that a norm needs no second copy of a huge array.
_SHRINK = 2.0**-66  # Any float32 times this can be squared without overflow.


def is_numpy(value: Any) -> bool:
    """Whether this is a NumPy array or a plain number, whose value Python can branch on."""
    return isinstance(value, np.ndarray | np.generic | int | float)


def library_of(array: Any) -> Any:
    """Returns the module whose `sqrt`, `where` and so on suit the array, without importing one."""
    if is_numpy(array):
        return np
    if hasattr(array, "__array_namespace__"):
        return array.__array_namespace__()
    return sys.modules["tensorflow"]


def scalar(value: Any) -> Any:
    """Returns a NumPy scalar as a float, which is exact and promotes no array that it meets."""
    return float(value) if is_numpy(value) else value


def read_only(array: Any) -> Any:
    """Returns a view that users' code cannot change, since others may hold the same array."""
    if not isinstance(array, np.ndarray):
        return array
    view = array.view()
    view.flags.writeable = False
    return view


def writable_copy(nest: Any) -> Any:
    """Copies a nest's arrays, so that users' code may change its own state in place."""
    if (items := children(nest)) is None:
        return np.array(nest, subok=True) if isinstance(nest, np.ndarray) else nest
    return rebuild(nest, {key: writable_copy(item) for key, item in items.items()})


def aligned_copy(array: np.ndarray) -> np.ndarray:
    memory = np.empty(array.nbytes + _ALIGNMENT, np.uint8)
    copy = np.ndarray(array.shape, array.dtype, memory, -memory.ctypes.data % _ALIGNMENT)
    copy[...] = array
    return copy


def aligned(array: Any) -> Any:
    """Returns a large NumPy array so that a backend can borrow it, and anything else as it is."""
    if not isinstance(array, np.ndarray) or array.nbytes < LARGE_BYTES:
        return array
    is_ready = array.flags.c_contiguous and not array.ctypes.data % _ALIGNMENT
    return array if is_ready else aligned_copy(array)


def l2_norm(arrays: Arrays) -> Any:
    """Returns the norm of all entries together, even where their squares overflow float32."""
    if all(map(is_numpy, arrays)):
        return math.sqrt(sum(map(_sum_of_squares, arrays)))
    library = _library_of_any(arrays)
    plain, shrunk = (
        library.sqrt(sum(library.square(array * factor).sum() for array in arrays))
        for factor in (1, _SHRINK)
    )
    return library.where(library.isinf(plain), shrunk / _SHRINK, plain)


def largest_magnitude(arrays: Arrays) -> Any:
    largest = (abs(array).max(initial=0) for array in arrays)
    return scalar(functools.reduce(_library_of_any(arrays).maximum, largest, 0.0))


def all_finite(arrays: Iterable[Any]) -> Any:
    each = (library_of(array).isfinite(array).all() for array in arrays)
    finite = functools.reduce(operator.and_, each, True)
    return bool(finite) if is_numpy(finite) else finite


def zeroed_if(condition: Any, arrays: Arrays) -> Arrays:
    if is_numpy(condition) and not condition:
        return arrays
    library = _library_of_any([condition, *arrays])
    return [library.where(condition, library.zeros_like(array), array) for array in arrays]


def clip_by_norm(arrays: Arrays, bound: Any) -> tuple[Arrays, Any]:
    """Returns the arrays scaled down to a joint norm of at most `bound`, and their norm before."""
    norm = l2_norm(arrays)
    if is_numpy(norm) and is_numpy(bound) and norm <= bound:
        return arrays, norm
    factor = bound / scalar(_library_of_any([norm, bound]).maximum(norm, bound))
    return [array * factor for array in arrays], norm


def weighted_sum(nests: Sequence[Any], factors: Any) -> Any:
    """Returns the sum of nests of arrays, each times its factor."""
    if isinstance(first := nests[0], dict):
        return {key: weighted_sum([each[key] for each in nests], factors) for key in first}
    if isinstance(first, list):
        return [weighted_sum([*same], factors) for same in zip(*nests, strict=True)]
    terms = [array * factors[place] for place, array in enumerate(nests)]
    return sum(terms[1:], terms[0])


def _library_of_any(arrays: Arrays) -> Any:
    """Returns the backend's library if any array is a backend's, since that takes NumPy's too."""
    return next((library_of(array) for array in arrays if not is_numpy(array)), np)


def _sum_of_squares(array: np.ndarray) -> float:
    if np.size(array) > _SQUARES_AT_ONCE:
        parts = np.array_split(array.ravel(), -(-array.size // _SQUARES_AT_ONCE))
        return sum(map(_sum_of_squares, parts))
    with np.errstate(over="ignore"):
        total = float(np.square(array).sum())
        return float(np.square(array, dtype=np.float64).sum()) if math.isinf(total) else total
