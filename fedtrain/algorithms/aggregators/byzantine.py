"""Combiners that withstand a share of arbitrary updates. They hold every update of a round.

Median and trimmed mean: Yin et al., 2018, arXiv 1803.01498. Krum: Blanchard et al., 2017, arXiv
1703.02757. Every client counts the same, since an attacker could claim any number of examples.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fedtrain.algorithms.aggregators.base import LastLink, Updates
from fedtrain.core.arrays import library_of
from fedtrain.core.errors import UsageError
from fedtrain.core.settings import setting
from fedtrain.core.state import Arrays

_BLOCK_ENTRIES = 1 << 17  # Working on this many at a time stays in cache and copies no cohort.
_MOST_ROWS_TO_EXCHANGE = 14  # NumPy sorts column by column, which is slow for short ones.


class _Robust(LastLink):
    needs_each_update = needs_uniform_weights = is_defence = True


@dataclasses.dataclass(frozen=True)
class Median(_Robust):
    """The median of each coordinate."""

    name = "median"

    def combine(self, state: None, updates: Updates) -> Arrays:
        return updates.device.run(_trimmed_mean, updates.each, trimmed=(len(updates.each) - 1) // 2)


@dataclasses.dataclass(frozen=True)
class _Withstanding(_Robust):
    fraction: float = setting(
        0.2,
        "For trimmed_mean and krum: the share of bad clients to withstand.",
        flag="byzantine_fraction",
        minimum=0,
    )

    def __post_init__(self) -> None:
        if self.fraction >= 0.5:
            raise UsageError(
                "No aggregator withstands half of the clients. Lower --byzantine_fraction."
            )

    def _share_of(self, count: int) -> float:
        return round(self.fraction * count, 9)  # 0.2 * 15 is a little above 3.


@dataclasses.dataclass(frozen=True)
class TrimmedMean(_Withstanding):
    """The mean of each coordinate without a share of its largest and of its smallest values."""

    name = "trimmed_mean"

    def combine(self, state: None, updates: Updates) -> Arrays:
        count = len(updates.each)
        trimmed = min(math.ceil(self._share_of(count)), (count - 1) // 2)
        return updates.device.run(_trimmed_mean, updates.each, trimmed=trimmed)


@dataclasses.dataclass(frozen=True)
class Krum(_Withstanding):
    """The update that is closest to its n - f - 2 nearest others, or the mean of the best few."""

    name = "krum"

    selected: int = setting(1, "For krum: average this many of the best updates.", minimum=1)

    def check_cohort(self, size: int) -> None:
        whole_attackers = math.floor(self._share_of(size))
        if size < 2 * whole_attackers + 3:
            raise UsageError(
                f"Krum needs {2 * whole_attackers + 3} clients a round to withstand "
                f"{whole_attackers}, and has {size}. Raise --clients_per_round (with FedBuff, "
                "--buffer_size), or lower --byzantine_fraction."
            )
        if self.selected > (honest := size - self._attackers(size)):
            raise UsageError(
                f"--krum_selected={self.selected} would let attackers in. With {size} clients a "
                f"round, set it to {honest} or less."
            )

    def combine(self, state: None, updates: Updates) -> Arrays:
        honest = len(updates.each) - self._attackers(len(updates.each))
        distances = np.asarray(updates.device.run(_squared_distances, updates.each), np.float64)
        nearest = np.sort(distances, axis=1)[:, 1 : honest - 1]  # The first is to itself.
        ranking = np.argsort(nearest.sum(axis=1), kind="stable")
        best = [updates.each[i] for i in ranking[: min(self.selected, honest)]]
        return updates.device.run(_mean, best)

    def _attackers(self, count: int) -> int:
        """The paper's f: the share rounded up, or as many as so few clients can withstand."""
        return max(0, min(math.ceil(self._share_of(count)), (count - 3) // 2))


def _blocks(arrays: Sequence[np.ndarray]) -> Iterator[tuple[slice, np.ndarray]]:
    """Yields spans of one flattened tensor, each with a [clients, span] copy of its values."""
    rows = [array.reshape(-1) for array in arrays]
    width = max(256, _BLOCK_ENTRIES // len(rows))
    for start in range(0, rows[0].size, width):
        span = slice(start, start + width)
        yield span, np.stack([row[span] for row in rows])


def _mean(updates: Sequence[Arrays]) -> Arrays:
    return [sum(arrays[1:], arrays[0]) / len(updates) for arrays in zip(*updates, strict=True)]


def _trimmed_mean(updates: Sequence[Arrays], trimmed: int) -> Arrays:
    if (library := library_of(updates[0][0])) is not np:
        ordered = (library.sort(library.stack(same, -1)) for same in zip(*updates, strict=True))
        return [values[..., trimmed : len(updates) - trimmed].mean(-1) for values in ordered]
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


def _squared_distances(updates: Sequence[Arrays]) -> Any:
    # A Gram matrix would be quicker, but it needs BLAS and cancels badly for close updates.
    if (library := library_of(updates[0][0])) is not np:  # Its compiler stores no difference.
        stacks = (library.stack([a.ravel() for a in same]) for same in zip(*updates, strict=True))
        return sum(library.square(rows[:, None] - rows).sum(-1) for rows in stacks)
    distances = np.zeros((len(updates), len(updates)))
    for arrays in zip(*updates, strict=True):
        for _, block in _blocks(arrays):
            for index in range(1, len(block)):
                differences = block[:index] - block[index]
                distances[index, :index] += np.einsum("ij,ij->i", differences, differences)
    return distances + distances.T
