"""Stochastic uniform quantisation (Suresh et al., 2017, arXiv 1611.00429)."""

import dataclasses
import math
from typing import Any, cast

import numpy as np

from fedtrain.algorithms.aggregators.base import Link
from fedtrain.core.arrays import is_numpy, library_of, scalar
from fedtrain.core.settings import setting
from fedtrain.core.state import Arrays


@dataclasses.dataclass(frozen=True)
class Quantization(Link):
    """Rounds each entry at random, without bias, to 2 ** bits levels that span its tensor.

    The update goes on as the floats that the server would decode.
    """

    name = "quantization"
    switched_on_by = ("quantization_bits",)

    bits: int | None = setting(
        None, "Round updates at random to this many bits an entry.", minimum=1, maximum=16
    )

    def prepare(self, state: None, update: Arrays, rng: Any) -> tuple[Arrays, dict[str, Any]]:
        return [
            self._round(array, rng) if self._bytes_of(array) < array.nbytes else array
            for array in update
        ], {}

    def encoded_bytes(self, update: Arrays) -> int:
        return sum(map(self._bytes_of, update))

    def _bytes_of(self, array: Any) -> int:
        """The packed levels and the two ends of the range, unless the raw values are smaller."""
        packed = math.ceil(array.size * cast(int, self.bits) / 8)
        return min(packed + 2 * array.dtype.itemsize, array.nbytes)

    def _round(self, array: Any, rng: Any) -> Any:
        library = library_of(array)
        lowest, top_level = scalar(array.min()), 2 ** cast(int, self.bits) - 1
        spacing = (scalar(array.max()) - lowest) / top_level
        is_constant = spacing < np.finfo(array.dtype).tiny
        if is_numpy(array) and is_constant:  # It draws nothing. A traced program cannot skip that.
            return np.full_like(array, lowest)
        levels = array - lowest
        levels /= spacing + is_constant
        levels += rng.random(array.shape, dtype=np.float32)
        # The sum above can round up to a level past the last.
        levels = library.minimum(library.floor(levels), top_level)
        levels *= spacing
        levels += lowest
        return levels
