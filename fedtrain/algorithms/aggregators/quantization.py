"""Stochastic uniform quantisation (Suresh et al., 2017, arXiv 1611.00429)."""

import dataclasses
import math

import numpy as np

from fedtrain.algorithms.aggregators.base import Stage
from fedtrain.core.state import Arrays


@dataclasses.dataclass(frozen=True)
class Quantization(Stage):
    """Rounds each entry at random, without bias, to 2 ** bits levels that span its tensor.

    The update goes on as the floats that the server would decode.
    """

    name = "quantization"
    bits: int

    def prepare(self, state: None, update: Arrays, seed: int) -> tuple[Arrays, dict[str, float]]:
        rng = np.random.default_rng(seed)
        return [
            self._round(array, rng) if self.encoded_bytes(array) < array.nbytes else array
            for array in update
        ], {}

    def encoded_bytes(self, array: np.ndarray) -> int:
        """The packed levels and the two ends of the range, unless the raw values are smaller."""
        return min(math.ceil(array.size * self.bits / 8) + 2 * array.itemsize, array.nbytes)

    def _round(self, array: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        lowest, top_level = float(array.min()), 2**self.bits - 1
        spacing = (float(array.max()) - lowest) / top_level
        if spacing < np.finfo(array.dtype).tiny:
            return np.full_like(array, lowest)
        levels = array - lowest
        levels /= spacing
        levels += rng.random(array.shape, dtype=np.float32)
        np.floor(levels, out=levels)
        np.minimum(levels, top_level, out=levels)  # The sum above can round up to a whole level.
        levels *= spacing
        levels += lowest
        return levels
