"""Convolutions with a fraction of the multiplications (Lavin and Gray, arXiv 1509.09308).

The input is cut into overlapping tiles, each of which gives up to 4x4 outputs. In a changed basis,
each place of a tile takes one product over the channels. Tensors in that basis have the place's
column and row as their first two axes.
"""

import functools
import operator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from fedtrain.backends.tensorflow.graphs import leading, num_rows, pad_rows, xla_function
from fedtrain.core.state import Arrays

_POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)  # More would round too much.
# Costs are in multiplications for one example. These two are those of changing the basis.
_COST_OF_A_VALUE, _COST_OF_A_WEIGHT = 30, 1.5
_LEAST_COST = 1e6  # A smaller layer is not worth compiling.
_FEWEST_CHANNELS = 16


class Tiling(NamedTuple):
    size: int  # Of the kernel.
    stride: int  # From tile to tile.
    outputs: tuple[int, int]  # Their height and width.

    @property
    def tile(self) -> int:
        return self.stride + self.size - 1

    @property
    def counts(self) -> list[int]:
        return [-(-length // self.stride) for length in self.outputs]

    def cost(self, channels: int, filters: int) -> float:
        tiles, weights = self.counts[0] * self.counts[1], channels * filters
        for_a_tile = weights + _COST_OF_A_VALUE * (channels + filters)
        return self.tile**2 * (tiles * for_a_tile + _COST_OF_A_WEIGHT * weights)


def tiling_for(layer: Any, input_shape: Any) -> Tiling | None:
    """Returns the cheapest tiling, or None if the usual method costs less."""
    _, height, width, channels = input_shape
    size, filters = layer.kernel_size[0], layer.filters
    is_plain = layer.strides == layer.dilation_rate == (1, 1) and layer.groups == 1
    if not is_plain or layer.kernel_size != (size, size) or None in (height, width, channels):
        return None
    lost = 0 if layer.padding == "same" else size - 1
    outputs = height - lost, width - lost
    usual = outputs[0] * outputs[1] * size**2 * channels * filters
    if usual < _LEAST_COST or min(channels, filters) < _FEWEST_CHANNELS:
        return None
    tilings = [Tiling(size, stride, outputs) for stride in (2, 3, 4)]
    faster = [
        t for t in tilings if t.tile <= len(_POINTS) + 1 and t.cost(channels, filters) < usual
    ]
    return min(faster, key=lambda tiling: tiling.cost(channels, filters), default=None)


def convolve(inputs: tf.Tensor, kernel: Any, tiling: Tiling) -> tf.Tensor:
    @tf.custom_gradient
    def over_whole_tiles(images: tf.Tensor, kernel: tf.Tensor) -> Any:
        outputs, *kept = _forward(tiling, tf.stop_gradient(images), tf.stop_gradient(kernel))
        return outputs, lambda d: _backward(tiling, *kept, tf.ensure_shape(d, outputs.shape))

    margins = []
    for given, wanted in zip(inputs.shape[1:3], tiling.outputs, strict=True):
        zeros = wanted + tiling.size - 1 - given
        margins.append([zeros // 2, zeros - zeros // 2 + -wanted % tiling.stride])
    images = pad_rows(inputs)
    if np.any(margins):
        images = tf.pad(images, [[0, 0], *margins, [0, 0]])
    outputs = over_whole_tiles(images, tf.convert_to_tensor(kernel))
    return leading(outputs, num_rows(inputs), *tiling.outputs)


@xla_function
def _forward(tiling: Tiling, images: tf.Tensor, kernel: tf.Tensor) -> Any:
    of_inputs, of_kernel, of_outputs = _bases(tiling)
    (down, across), tile, stride = tiling.counts, tiling.tile, tiling.stride
    *_, channels, depth = kernel.shape
    rows = tf.stack(_mix(of_inputs, _cut(images, tiling, axis=1)))
    tiles = tf.stack(_mix(of_inputs, _cut(rows, tiling, axis=3)))
    tiles = tf.reshape(tiles, [tile, tile, -1, channels])
    filters = _on_both_axes(of_kernel, kernel)
    rows = tf.stack(_mix(of_outputs, tf.unstack(tiles @ filters)))
    outputs = tf.stack(_mix(of_outputs, tf.unstack(rows, axis=1)))
    outputs = tf.transpose(
        tf.reshape(outputs, [stride, stride, -1, across, depth]), [2, 0, 3, 1, 4]
    )
    return tf.reshape(outputs, [-1, down * stride, across * stride, depth]), tiles, filters


@xla_function
def _backward(tiling: Tiling, tiles: tf.Tensor, filters: tf.Tensor, d_outputs: tf.Tensor) -> Any:
    of_inputs, of_kernel, of_outputs = _bases(tiling)
    (down, across), tile, stride = tiling.counts, tiling.tile, tiling.stride
    *_, channels, depth = filters.shape
    d_outputs = tf.reshape(d_outputs, [-1, stride, across, stride, depth])
    d_rows = tf.stack(_mix(of_outputs.T, tf.unstack(d_outputs, axis=1)))
    d_products = tf.stack(_mix(of_outputs.T, tf.unstack(d_rows, axis=3)))
    d_products = tf.reshape(d_products, [tile, tile, -1, depth])
    d_filters = tf.matmul(tiles, d_products, transpose_a=True)
    d_tiles = tf.matmul(d_products, filters, transpose_b=True)
    d_tiles = tf.reshape(d_tiles, [tile, tile, -1, down, across, channels])
    d_rows = _overlap(_mix(of_inputs.T, tf.unstack(d_tiles)), stride, axis=3)
    d_images = _overlap(_mix(of_inputs.T, tf.unstack(d_rows)), stride, axis=1)
    height, width = ((count - 1) * stride + tile for count in tiling.counts)
    return d_images[:, :height, :width], _on_both_axes(of_kernel.T, d_filters)


def _bases(tiling: Tiling) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the matrices that change the basis of the inputs, the kernel and the outputs."""

    def evaluation(terms: int) -> np.ndarray:
        """Takes a polynomial to its values at the points and at infinity."""
        powers = np.vander(_POINTS[: tiling.tile - 1], terms, increasing=True)
        return np.vstack([powers, np.eye(terms)[-1]])

    inputs = np.linalg.inv(evaluation(tiling.tile)).T
    # Scaled so that each row ends in 1, it holds only numbers that float32 has exactly.
    scales = np.array([row[np.abs(row) > 1e-9][-1:] for row in inputs])
    return (inputs / scales).round(9), evaluation(tiling.size) * scales, evaluation(tiling.stride).T


def _mix(matrix: np.ndarray, tensors: Arrays) -> Arrays:
    """A matrix product as sums without the zeros, which XLA makes one pass over memory."""
    return [
        functools.reduce(operator.add, (c * t for c, t in zip(row, tensors, strict=True) if c))
        for row in matrix.tolist()
    ]


def _on_both_axes(matrix: np.ndarray, tensor: tf.Tensor) -> tf.Tensor:
    """Multiplies along the first two axes, and swaps them. It compiles faster than `_mix`."""
    both = np.einsum("ik,jl->jikl", matrix, matrix).astype(np.float32)
    return tf.tensordot(both, tensor, 2)


def _cut(tensor: tf.Tensor, tiling: Tiling, axis: int) -> Arrays:
    """Returns, for each place along a tile, its values in all the tiles of that axis."""
    span = tensor.shape[axis] - tiling.tile + 1
    before = (slice(None),) * axis
    return [tensor[(*before, slice(at, at + span, tiling.stride))] for at in range(tiling.tile)]


def _overlap(places: Arrays, stride: int, axis: int) -> tf.Tensor:
    """The gradient of `_cut`, perhaps with more zeros at the end."""

    def shifted(place: int) -> tf.Tensor:
        margins = [place // stride, (len(places) - 1) // stride - place // stride]
        rank = places[place].shape.rank
        return tf.pad(places[place], [margins if i == axis else [0, 0] for i in range(rank)])

    sums = [
        functools.reduce(operator.add, map(shifted, range(place, len(places), stride)))
        for place in range(stride)
    ]
    shape = tf.unstack(tf.shape(sums[0]))
    shape[axis] *= stride
    return tf.reshape(tf.stack(sums, axis + 1), shape)
