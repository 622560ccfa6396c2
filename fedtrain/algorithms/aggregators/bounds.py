"""Zeroing and clipping of large updates, with the constants of TFF's `robust_aggregator`.

An adaptive bound follows a quantile of the updates' norms (Andrew et al., 2021, arXiv 1905.03871).
"""

import dataclasses
import math

import numpy as np

from fedtrain.algorithms.aggregators.base import Reports, Stage
from fedtrain.core.arrays import clip_by_norm, largest_magnitude
from fedtrain.core.state import Arrays


@dataclasses.dataclass(frozen=True)
class Quantile:
    """An estimate that moves geometrically until a share `target` of norms lies below it."""

    initial: float
    target: float
    rate: float

    def step(self, estimate: float, share_below: float) -> float:
        return estimate * math.exp(-self.rate * (share_below - self.target))

    def follow(self, estimate: float, reports: Reports) -> float:
        if not reports.num_finished:
            return estimate
        return self.step(estimate, reports.sums["below"] / reports.num_finished)


@dataclasses.dataclass(frozen=True)
class Zeroing(Stage):
    """Replaces an update by zeros if any entry is too large. The client keeps its weight."""

    name = "zeroing"
    quantile = Quantile(initial=10.0, target=0.98, rate=math.log(10))
    fixed_bound: float | None = None

    def initialize(self, rounds_done: int) -> float:
        return self.quantile.initial

    def prepare(self, state: float, update: Arrays, seed: int) -> tuple[Arrays, dict[str, float]]:
        norm = largest_magnitude(update)
        too_large = norm > self._bound(state)
        if too_large:
            update = [np.zeros_like(array) for array in update]
        return update, {"below": float(norm <= state), "zeroed": float(too_large)}

    def advance(self, state: float, reports: Reports) -> tuple[float, dict[str, float]]:
        zeroed = int(reports.sums.get("zeroed", 0))
        metrics = {"zeroing_norm": self._bound(state), "zeroed_count": zeroed}
        return self.quantile.follow(state, reports), metrics

    def _bound(self, estimate: float) -> float:
        return self.fixed_bound or 2 * estimate + 1


@dataclasses.dataclass(frozen=True)
class Clipping(Stage):
    """Scales an update down to a bound on its norm over all tensors."""

    name = "clipping"
    quantile = Quantile(initial=1.0, target=0.8, rate=0.2)
    fixed_bound: float | None = None

    def initialize(self, rounds_done: int) -> float:
        return self.quantile.initial

    def prepare(self, state: float, update: Arrays, seed: int) -> tuple[Arrays, dict[str, float]]:
        bound = self.fixed_bound or state
        update, norm = clip_by_norm(update, bound)
        return update, {"below": float(norm <= state), "clipped": float(norm > bound)}

    def advance(self, state: float, reports: Reports) -> tuple[float, dict[str, float]]:
        clipped = int(reports.sums.get("clipped", 0))
        metrics = {"clipping_norm": self.fixed_bound or state, "clipped_count": clipped}
        return self.quantile.follow(state, reports), metrics
