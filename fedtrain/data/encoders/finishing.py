"""The last step to model-ready examples, taken each time that a client is loaded.

Two kinds of work wait until then. Some would multiply the memory if their results were kept, such
as turning bytes into floats. Others must differ from round to round, such as random crops.
"""

import dataclasses
import math
from typing import Any

import numpy as np

from fedtrain.data.clients import Examples, Features, map_examples


@dataclasses.dataclass(frozen=True)
class Finishing:
    mode: str  # A value of --preprocessing.
    crop_size: int = 0
    distorts: bool = False
    inverts: bool = False  # Federated EMNIST stores ink as 0, and the autoencoder expects it as 1.

    def apply(self, stored: Features, y: Any, rng: np.random.Generator | None = None) -> Examples:
        if isinstance(stored, dict | tuple):
            return map_examples(_scaled, stored), y
        if self.mode in ("characters", "words"):
            return np.ascontiguousarray(stored[:, :-1]), np.ascontiguousarray(stored[:, 1:])
        if self.mode == "crop":
            return _standardized(self._crops(stored, rng if self.distorts else None)), y
        x = _scaled(stored)
        if self.mode == "reconstruction":
            x = x.reshape(len(x), math.prod(x.shape[1:])).astype(np.float32, copy=False)
            x = y = 1 - x if self.inverts else x
        return x, y

    def input_shape(self, stored: tuple[int, ...]) -> tuple[int, ...]:
        if self.mode == "crop":
            return (self.crop_size, self.crop_size, *stored[2:])
        return (math.prod(stored),) if self.mode == "reconstruction" else stored

    def _crops(self, images: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
        count, side = len(images), self.crop_size
        spare = np.array(images.shape[1:3]) - side
        if rng is None:
            top, left = spare // 2
            return images[:, top : top + side, left : left + side]
        crops = np.empty((count, *self.input_shape(images.shape[1:])), images.dtype)
        corners = rng.integers(spare + 1, size=(count, 2)).tolist()
        directions = rng.choice((1, -1), count).tolist()
        for index, ((top, left), direction) in enumerate(zip(corners, directions, strict=True)):
            crops[index] = images[index, top : top + side, left : left + side][:, ::direction]
        return crops


@dataclasses.dataclass(frozen=True)
class ShapedReconstruction(Finishing):
    """For a compiled autoencoder whose output has the shape of its input, which is not flat."""

    def apply(self, stored: Features, y: Any, rng: np.random.Generator | None = None) -> Examples:
        x = _scaled(stored).astype(np.float32, copy=False)
        return x, x

    def input_shape(self, stored: tuple[int, ...]) -> tuple[int, ...]:
        return stored


def _scaled(array: np.ndarray) -> np.ndarray:
    if array.dtype != np.uint8:
        return array
    scaled = array.astype(np.float32)
    scaled /= 255
    return scaled


def _standardized(images: np.ndarray) -> np.ndarray:
    """Does what `tf.image.per_image_standardization` does."""
    size = math.prod(images.shape[1:])
    flat = images.astype(np.float32).reshape(len(images), size)
    flat -= flat.mean(axis=1, keepdims=True)
    flat /= np.maximum(flat.std(axis=1, keepdims=True), np.float32(size**-0.5))
    return flat.reshape(images.shape)
