"""The geometric median, as in RFA (Pillutla et al., 2022, arXiv 1912.13445)."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedtrain.algorithms.aggregators.base import LastLink, Updates
from fedtrain.core.arrays import l2_norm, weighted_sum
from fedtrain.core.settings import setting
from fedtrain.core.state import Arrays


@dataclasses.dataclass(frozen=True)
class GeometricMedian(LastLink):
    """Weiszfeld's smoothed iteration. It starts at 0, since an attacker can place the mean."""

    name = "geometric_median"
    needs_each_update = is_defence = True

    iterations: int = setting(
        3, "For geometric_median: steps of Weiszfeld's method.", minimum=1, added_later=True
    )
    smoothing: float = setting(
        1e-6,
        "For geometric_median: the least distance that an update is taken to have.",
        minimum=0,
        positive=True,
        finite=True,
        added_later=True,
    )

    def combine(self, state: None, updates: Updates) -> Arrays:
        median = [np.zeros(array.shape, array.dtype) for array in updates.each[0]]
        for _ in range(self.iterations):
            distances = np.array(updates.device.run(_distances, updates.each, median), np.float64)
            pulls = np.array(updates.each_weight) / np.maximum(distances, self.smoothing)
            shares = (pulls / pulls.sum()).astype(np.float32)
            median = updates.device.run(weighted_sum, updates.each, shares)
        return median


def _distances(updates: Sequence[Arrays], point: Arrays) -> list[Any]:
    return [l2_norm([a - b for a, b in zip(update, point, strict=True)]) for update in updates]
