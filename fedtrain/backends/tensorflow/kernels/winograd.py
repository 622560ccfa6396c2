"""3x3 convolutions with a quarter of the multiplications (Lavin and Gray, arXiv 1509.09308).

The input is cut into overlapping tiles of 6x6, each of which gives 4x4 outputs. In a changed basis,
each of a tile's 36 places takes one product over the channels. Tensors in that basis have the
place's column and row as their first two axes.
"""

import functools
import operator
from typing import Any

import numpy as np
import tensorflow as tf

from fedtrain.backends.tensorflow.graphs import leading, num_rows, pad_rows, xla_function
from fedtrain.core.state import Arrays

_TILE, _STRIDE = 6, 4
# With fewer channels or more padding, changing the basis costs more than it saves.
_FEWEST_CHANNELS = 32
_MOST_PADDED_AREA = 1.4


def _evaluation(terms: int) -> np.ndarray:
    """Takes a polynomial to its values at five points and at infinity."""
    return np.vstack([np.vander([0, 1, -1, 2, -2], terms, increasing=True), np.eye(terms)[-1]])


_SCALES = np.array([4, -6, -6, 24, 24, 1])[:, None]  # They make `_INPUTS` whole numbers.
_INPUTS = np.rint(np.linalg.inv(_evaluation(_TILE)).T * _SCALES)
_KERNEL = _evaluation(3) / _SCALES
_OUTPUTS = _evaluation(_STRIDE).T


def is_faster(layer: Any, input_shape: Any) -> bool:
    _, height, width, channels = input_shape
    is_plain = (layer.kernel_size, layer.strides, layer.dilation_rate) == ((3, 3), (1, 1), (1, 1))
    if not is_plain or layer.groups != 1 or None in (height, width, channels):
        return False
    down, across = (size - 2 * (layer.padding == "valid") for size in (height, width))
    padded_area = _num_tiles(down) * _num_tiles(across) * _STRIDE**2
    return (
        min(channels, layer.filters) >= _FEWEST_CHANNELS
        and padded_area <= _MOST_PADDED_AREA * down * across
    )


def convolve(inputs: tf.Tensor, kernel: Any, padding: str) -> tf.Tensor:
    border = int(padding == "same")
    down, across = (size + 2 * border - 2 for size in inputs.shape[1:3])
    margins = [[border, border + -size % _STRIDE] for size in (down, across)]
    images = pad_rows(inputs)
    if np.any(margins):
        images = tf.pad(images, [[0, 0], *margins, [0, 0]])
    outputs = _convolve_whole_tiles(images, tf.convert_to_tensor(kernel))
    return leading(outputs, num_rows(inputs), down, across)


@tf.custom_gradient
def _convolve_whole_tiles(images: tf.Tensor, kernel: tf.Tensor) -> Any:
    outputs, tiles, filters = _forward(tf.stop_gradient(images), tf.stop_gradient(kernel))

    def gradient(d_outputs: tf.Tensor) -> Any:
        return _backward(tiles, filters, tf.ensure_shape(d_outputs, outputs.shape))

    return outputs, gradient


@xla_function
def _forward(images: tf.Tensor, kernel: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    _, height, width, channels = images.shape
    depth = kernel.shape[-1]
    rows = tf.stack(_mix(_INPUTS, _cut(images, axis=1)))
    tiles = tf.reshape(tf.stack(_mix(_INPUTS, _cut(rows, axis=3))), [_TILE, _TILE, -1, channels])
    filters = _on_both_axes(_KERNEL, kernel)
    outputs = _on_both_axes(_OUTPUTS, tiles @ filters)
    outputs = tf.reshape(outputs, [_STRIDE, _STRIDE, -1, width // _STRIDE, depth])
    outputs = tf.transpose(outputs, [2, 0, 3, 1, 4])
    return tf.reshape(outputs, [-1, height - 2, width - 2, depth]), tiles, filters


@xla_function
def _backward(tiles: tf.Tensor, filters: tf.Tensor, d_outputs: tf.Tensor) -> Any:
    _, height, width, depth = d_outputs.shape
    down, across = height // _STRIDE, width // _STRIDE
    d_outputs = tf.reshape(d_outputs, [-1, _STRIDE, across, _STRIDE, depth])
    d_rows = tf.stack(_mix(_OUTPUTS.T, tf.unstack(d_outputs, axis=1)))
    d_products = tf.stack(_mix(_OUTPUTS.T, tf.unstack(d_rows, axis=3)))
    d_products = tf.reshape(d_products, [_TILE, _TILE, -1, depth])
    d_filters = tf.matmul(tiles, d_products, transpose_a=True)
    d_tiles = tf.matmul(d_products, filters, transpose_b=True)
    d_tiles = tf.reshape(d_tiles, [_TILE, _TILE, -1, down, across, tiles.shape[-1]])
    d_rows = _overlap(_mix(_INPUTS.T, tf.unstack(d_tiles)), axis=3)
    d_images = _overlap(_mix(_INPUTS.T, tf.unstack(d_rows)), axis=1)
    return d_images[:, : height + 2, : width + 2], _on_both_axes(_KERNEL.T, d_filters)


def _mix(matrix: np.ndarray, tensors: Arrays) -> Arrays:
    """A matrix product as sums without the zeros, which XLA makes one pass over memory."""
    return [
        functools.reduce(operator.add, (c * t for c, t in zip(row, tensors, strict=True) if c))
        for row in matrix.tolist()
    ]


def _on_both_axes(matrix: np.ndarray, tensor: tf.Tensor) -> tf.Tensor:
    """Multiplies along the first two axes, and swaps them."""
    half_done = tf.stack(_mix(matrix, tf.unstack(tensor)))
    return tf.stack(_mix(matrix, tf.unstack(half_done, axis=1)))


def _cut(tensor: tf.Tensor, axis: int) -> Arrays:
    """Returns, for each place along a tile, its values in all the tiles of that axis."""
    span = tensor.shape[axis] - _TILE + 1
    before = (slice(None),) * axis
    return [tensor[(*before, slice(place, place + span, _STRIDE))] for place in range(_TILE)]


def _overlap(places: Arrays, axis: int) -> tf.Tensor:
    """The gradient of `_cut`, with two zeros more at the end."""

    def shifted(place: int) -> tf.Tensor:
        margins = [1, 0] if place >= _STRIDE else [0, 1]
        rank = places[place].shape.rank
        return tf.pad(places[place], [margins if i == axis else [0, 0] for i in range(rank)])

    sums = [
        functools.reduce(operator.add, map(shifted, range(place, _TILE, _STRIDE)))
        for place in range(_STRIDE)
    ]
    shape = tf.unstack(tf.shape(sums[0]))
    shape[axis] *= _STRIDE
    return tf.reshape(tf.stack(sums, axis + 1), shape)


def _num_tiles(size: int) -> int:
    return -(-size // _STRIDE)
