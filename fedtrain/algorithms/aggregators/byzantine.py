"""Combiners that withstand a share of arbitrary updates. They hold every update of a round.

Median and trimmed mean: Yin et al., 2018, arXiv 1803.01498. Krum: Blanchard et al., 2017, arXiv
1703.02757. Every client counts the same, since an attacker could claim any number of examples.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import numpy as np

from fedtrain.algorithms.aggregators.base import Combiner, Reports, Updates
from fedtrain.core.state import Arrays

_BLOCK_ENTRIES = 1 << 17  # Working on this many at a time stays in cache and copies no cohort.
_MOST_ROWS_TO_EXCHANGE = 14  # NumPy sorts column by column, which is slow for short ones.


class Median(Combiner):
    """The median of each coordinate."""

    name = "median"
    needs_each_update = True

    def combine(self, state: None, updates: Updates, reports: Reports) -> Arrays:
        return _trimmed_mean(updates.each, (len(updates.each) - 1) // 2)


@dataclasses.dataclass(frozen=True)
class TrimmedMean(Combiner):
    """The mean of each coordinate without a share of its largest and of its smallest values."""

    name = "trimmed_mean"
    needs_each_update = True
    fraction: float

    def combine(self, state: None, updates: Updates, reports: Reports) -> Arrays:
        count = len(updates.each)
        return _trimmed_mean(updates.each, min(_share(self.fraction, count), (count - 1) // 2))


@dataclasses.dataclass(frozen=True)
class Krum(Combiner):
    """The update that is closest to its n - f - 2 nearest others, or the mean of the best few."""

    name = "krum"
    needs_each_update = True
    fraction: float
    num_selected: int = 1

    def combine(self, state: None, updates: Updates, reports: Reports) -> Arrays:
        count = len(updates.each)
        # Where too few finish to withstand the whole share, withstand as many as can be.
        attackers = max(0, min(_share(self.fraction, count), (count - 3) // 2))
        # The first column is each update's distance to itself.
        nearest = np.sort(_squared_distances(updates.each), axis=1)[:, 1 : count - attackers - 1]
        ranking = np.argsort(nearest.sum(axis=1), kind="stable")
        best = [updates.each[i] for i in ranking[: min(self.num_selected, count - attackers)]]
        return [sum(arrays[1:], arrays[0]) / len(best) for arrays in zip(*best, strict=True)]


def _share(fraction: float, count: int) -> int:
    return math.ceil(round(fraction * count, 9))  # 0.2 * 15 is a little above 3.


def _blocks(arrays: Sequence[np.ndarray]) -> Iterator[tuple[slice, np.ndarray]]:
    """Yields spans of one flattened tensor, each with a [clients, span] copy of its values."""
    rows = [array.reshape(-1) for array in arrays]
    width = max(256, _BLOCK_ENTRIES // len(rows))
    for start in range(0, rows[0].size, width):
        span = slice(start, start + width)
        yield span, np.stack([row[span] for row in rows])


def _trimmed_mean(updates: Sequence[Arrays], trimmed: int) -> Arrays:
    means = []
    for arrays in zip(*updates, strict=True):
        mean = np.empty(arrays[0].size, arrays[0].dtype)
        for span, block in _blocks(arrays):
            _sort_columns(block)
            block[trimmed : len(block) - trimmed].mean(axis=0, out=mean[span])
        means.append(mean.reshape(arrays[0].shape))
    return means


def _sort_columns(block: np.ndarray) -> None:
    if len(block) > _MOST_ROWS_TO_EXCHANGE:
        block.sort(axis=0)
        return
    for step in range(len(block)):  # Odd-even transposition sort, on whole rows at once.
        upper, lower = block[step % 2 : -1 : 2], block[step % 2 + 1 :: 2]
        smaller = np.minimum(upper, lower)
        np.maximum(upper, lower, out=lower)
        upper[...] = smaller


def _squared_distances(updates: Sequence[Arrays]) -> np.ndarray:
    # A Gram matrix would be quicker, but it needs BLAS and cancels badly for close updates.
    distances = np.zeros((len(updates), len(updates)))
    for arrays in zip(*updates, strict=True):
        for _, block in _blocks(arrays):
            for index in range(1, len(block)):
                differences = block[:index] - block[index]
                distances[index, :index] += np.einsum("ij,ij->i", differences, differences)
    return distances + distances.T
