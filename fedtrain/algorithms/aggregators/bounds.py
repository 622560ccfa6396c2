"""Zeroing and clipping of large updates, with the constants of TFF's `robust_aggregator`.

An adaptive bound follows a quantile of the updates' norms (Andrew et al., 2021, arXiv 1905.03871).
"""

import dataclasses
import math
from typing import Any

from fedtrain.algorithms.aggregators.base import Link, Sizes, Updates
from fedtrain.core.arrays import clip_by_norm, largest_magnitude, zeroed_if
from fedtrain.core.settings import setting
from fedtrain.core.state import Arrays


@dataclasses.dataclass(frozen=True)
class Quantile:
    """An estimate that moves geometrically until a share `target` of norms lies below it."""

    initial: float
    target: float
    rate: float

    def step(self, estimate: float, share_below: float) -> float:
        return estimate * math.exp(-self.rate * (share_below - self.target))

    def follow(self, estimate: float, updates: Updates) -> float:
        if not updates.num_finished:
            return estimate
        return self.step(estimate, updates.counts["below"] / updates.num_finished)


def _bound(help: str) -> Any:
    return setting(None, f"{help} Default: adaptive.", minimum=0, positive=True, finite=True)


@dataclasses.dataclass(frozen=True)
class Zeroing(Link):
    """Replaces an update by zeros if any entry is too large. The client keeps its weight."""

    name = "zeroing"
    quantile = Quantile(initial=10.0, target=0.98, rate=math.log(10))

    norm: float | None = _bound("For zeroing: a fixed bound on an update's entries.")

    def initialize(self, rounds_done: int) -> float:
        return self.quantile.initial

    def prepare(self, state: float, update: Arrays, rng: Any) -> tuple[Arrays, dict[str, Any]]:
        counts = self.counts_at(state, Sizes(entry=largest_magnitude(update)))
        return zeroed_if(counts["zeroed"], update), counts

    def bounds(self, state: float) -> Sizes:
        return Sizes(entry=self.norm or 2 * state + 1)

    def counts_at(self, state: float, sizes: Sizes) -> dict[str, Any]:
        return {"below": sizes.entry <= state, "zeroed": sizes.entry > self.bounds(state).entry}

    def advance(self, state: float, updates: Updates) -> tuple[float, dict[str, float]]:
        zeroed = int(updates.counts.get("zeroed", 0))
        metrics = {"zeroing_norm": self.bounds(state).entry, "zeroed_count": zeroed}
        return self.quantile.follow(state, updates), metrics


@dataclasses.dataclass(frozen=True)
class Clipping(Link):
    """Scales an update down to a bound on its norm over all tensors."""

    name = "clipping"
    quantile = Quantile(initial=1.0, target=0.8, rate=0.2)

    norm: float | None = _bound("For clipping: a fixed bound on an update's norm.")

    def initialize(self, rounds_done: int) -> float:
        return self.quantile.initial

    def prepare(self, state: float, update: Arrays, rng: Any) -> tuple[Arrays, dict[str, Any]]:
        update, norm = clip_by_norm(update, self.bounds(state).norm)
        return update, self.counts_at(state, Sizes(norm=norm))

    def bounds(self, state: float) -> Sizes:
        return Sizes(norm=self.norm or state)

    def counts_at(self, state: float, sizes: Sizes) -> dict[str, Any]:
        return {"below": sizes.norm <= state, "clipped": sizes.norm > self.bounds(state).norm}

    def advance(self, state: float, updates: Updates) -> tuple[float, dict[str, float]]:
        clipped = int(updates.counts.get("clipped", 0))
        metrics = {"clipping_norm": self.bounds(state).norm, "clipped_count": clipped}
        return self.quantile.follow(state, updates), metrics
