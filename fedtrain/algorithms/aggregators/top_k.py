"""Top-k sparsification with error feedback (Stich et al., 2018, arXiv 1809.07599)."""

import dataclasses
import itertools
import math
from typing import Any

import numpy as np

from fedtrain.algorithms.aggregators.base import Link, Sender
from fedtrain.core.arrays import library_of
from fedtrain.core.settings import setting
from fedtrain.core.state import Arrays


@dataclasses.dataclass(frozen=True)
class TopK(Link):
    """Sends the largest entries of the whole update. The client adds the rest to its next one."""

    name = "top_k"

    fraction: float = setting(
        0.01,
        "For top_k: the share of an update's entries that is sent.",
        minimum=0,
        maximum=1,
        positive=True,
        added_later=True,
    )

    def initial_client_state(self, weights: Arrays) -> Arrays:
        return [np.zeros(weight.shape, weight.dtype) for weight in weights]

    def prepare_for(
        self, sender: Sender, state: None, update: Arrays, own: Arrays
    ) -> tuple[Arrays, dict[str, Any], Arrays]:
        owed = [change + residual for change, residual in zip(update, own, strict=True)]
        if not (count := self._count(owed)):
            return owed, {}, own
        library = library_of(max(owed, key=lambda array: array.size))
        is_sent = _is_among_largest(library.concatenate([abs(a).ravel() for a in owed]), count)
        ends = itertools.accumulate(array.size for array in owed)
        sent = [
            library.where(is_sent[end - array.size : end].reshape(array.shape), array, 0)
            for array, end in zip(owed, ends, strict=True)
        ]
        return sent, {}, [array - part for array, part in zip(owed, sent, strict=True)]

    def encoded_bytes(self, update: Arrays) -> int:
        """A value and an index for each entry that is sent."""
        index_bits = (sum(array.size for array in update) - 1).bit_length()
        value_bits = 8 * max(array.dtype.itemsize for array in update)
        return math.ceil(self._count(update) * (value_bits + index_bits) / 8)

    def _count(self, update: Arrays) -> int:
        size = sum(array.size for array in update)
        return min(max(math.ceil(round(self.fraction * size, 6)), 1), size)


def _is_among_largest(values: Any, count: int) -> Any:
    """Of equal values, the first are taken."""
    library = library_of(values)
    ordered = np.partition(values, -count) if library is np else library.sort(values)
    is_above, is_level = values > ordered[-count], values == ordered[-count]
    return is_above | (is_level & (is_level.cumsum() <= count - is_above.sum()))
