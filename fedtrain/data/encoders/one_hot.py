"""Keeping each category as one number until its rows are used, since one-hot rows can be huge."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedtrain.data.clients import Examples, Features
from fedtrain.data.encoders.finishing import Finishing

FEATURES = "features"  # The input that a table's other columns make, beside its ids.
_MOST_BYTES_AT_ONCE = 128 << 20


@dataclasses.dataclass(frozen=True)
class OneHot:
    """For each column of compact rows, its number of categories, or None for a plain number.

    A category is stored as its position, and -1 stands for none of them.
    """

    counts: Sequence[int | None]

    @property
    def width(self) -> int:
        return sum(1 if count is None else count for count in self.counts)

    def is_bulky(self, num_rows: int) -> bool:
        """Whether so many expanded rows are large, and far larger than they need be."""
        return self.width > 8 * len(self.counts) and 4 * num_rows * self.width > _MOST_BYTES_AT_ONCE

    def expand(self, compact: np.ndarray) -> np.ndarray:
        if all(count is None for count in self.counts):
            return compact
        x = np.zeros((len(compact), self.width), np.float32)
        starts = np.cumsum([0, *(1 if count is None else count for count in self.counts)])[:-1]
        is_plain = np.array([count is None for count in self.counts])
        x[:, starts[is_plain]] = compact[:, is_plain]
        for place in np.flatnonzero(~is_plain):
            rows = np.flatnonzero(compact[:, place] >= 0)
            x[rows, starts[place] + compact[rows, place].astype(np.intp)] = 1
        return x

    def apply(self, stored: Features, is_lazy: bool = False) -> Features:
        """Expands a table's inputs. With `is_lazy`, many rows wait until a few are taken."""
        if not self.counts:
            return stored
        if isinstance(stored, dict):
            return {**stored, FEATURES: self.apply(stored[FEATURES], is_lazy)}
        if is_lazy and self.is_bulky(len(stored)):
            return _LazyRows(self, stored)
        return self.expand(stored)


@dataclasses.dataclass(frozen=True)
class Expanding:
    """A `Finishing` that expands the categories first."""

    one_hot: OneHot
    finishing: Finishing
    is_lazy: bool  # For examples that are scored, which happens a batch at a time.
    distorts = False

    def apply(self, stored: Features, y: Any, rng: np.random.Generator | None = None) -> Examples:
        is_lazy = self.is_lazy and self.finishing.mode != "reconstruction"
        return self.finishing.apply(self.one_hot.apply(stored, is_lazy), y, rng)


@dataclasses.dataclass(frozen=True, eq=False)
class _LazyRows:
    """Stands for an array. A batch of its rows is a real one, and so is `np.asarray` of it."""

    one_hot: OneHot
    compact: np.ndarray
    dtype = np.dtype(np.float32)
    ndim = 2

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.one_hot.width

    def __len__(self) -> int:
        return len(self.compact)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, tuple) or (rows := self.compact[index]).ndim > 2:
            return np.asarray(self)[index]
        if rows.ndim == 1:
            return self.one_hot.expand(rows[None])[0]
        return self.one_hot.apply(rows, is_lazy=True)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.one_hot.expand(self.compact), dtype)
