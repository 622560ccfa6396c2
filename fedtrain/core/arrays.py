"""Reductions over lists of arrays. None goes through BLAS, whose bits vary with its threads."""

import math
from collections.abc import Iterable

import numpy as np

from fedtrain.core.state import Arrays


def l2_norm(arrays: Iterable[np.ndarray]) -> float:
    """Returns the norm of all entries together."""
    return math.sqrt(sum(_sum_of_squares(array) for array in arrays))


def largest_magnitude(arrays: Iterable[np.ndarray]) -> float:
    return max((float(np.abs(array).max(initial=0)) for array in arrays), default=0.0)


def all_finite(arrays: Iterable[np.ndarray]) -> bool:
    return all(np.isfinite(array).all() for array in arrays)


def clip_by_norm(arrays: Arrays, bound: float) -> tuple[Arrays, float]:
    """Returns the arrays scaled down to a joint norm of at most `bound`, and their norm before."""
    norm = l2_norm(arrays)
    if norm > bound:
        arrays = [array * (bound / norm) for array in arrays]
    return arrays, norm


def _sum_of_squares(array: np.ndarray) -> float:
    with np.errstate(over="ignore"):
        total = float(np.square(array).sum())
        # Entries above 1e19 overflow float32 when squared, and those are what clipping is for.
        return float(np.square(array, dtype=np.float64).sum()) if math.isinf(total) else total
