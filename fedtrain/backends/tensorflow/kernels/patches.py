"""A convolution in XLA as one product, over a copy of the pixels under each place of the kernel."""

import functools
import math
import operator
from typing import Any

import numpy as np
import tensorflow as tf

from fedtrain.backends.tensorflow.internals import barrier
from fedtrain.backends.tensorflow.kernels.products import as_rows, product

_FEWEST_CHANNELS = 8  # That fill a vector register.
_SMALL_PATCH = 32  # Values under the kernel. Each is a copy of the image.
_FEWEST_FILTERS = 32  # With fewer, a larger patch costs more to copy than to multiply.
_MOST_VALUES = 1 << 19  # In all the patches of an example, which are kept for the gradient.


def covers(layer: Any, input_shape: Any) -> bool:
    return layer.groups == 1 and None not in tuple(input_shape[1:])


def are_small(layer: Any) -> bool:
    is_plain = layer.strides == layer.dilation_rate == (1, 1)
    return is_plain and math.prod(layer.kernel.shape[:3]) <= _SMALL_PATCH


def are_worth_copying(layer: Any) -> bool:
    size = math.prod(layer.kernel.shape[:3])
    is_cheap = size <= _SMALL_PATCH or layer.filters >= _FEWEST_FILTERS
    return is_cheap and size * math.prod(layer.output.shape[1:3]) <= _MOST_VALUES


def convolve(layer: Any, inputs: tf.Tensor) -> tf.Tensor:
    axes = zip(
        inputs.shape[1:3], layer.kernel_size, layer.strides, layer.dilation_rate, strict=True
    )
    (rows, above), (columns, beside) = (_windows(*axis, layer.padding) for axis in axes)
    images = tf.pad(inputs, [[0, 0], above, beside, [0, 0]])
    down, across = len(rows[0]), len(columns[0])
    if images.shape[-1] < _FEWEST_CHANNELS:  # Then a row of the patch is copied as one pixel.
        shifted = [images[:, :, at.start : at.stop : at.step] for at in columns]
        images, columns = barrier(tf.concat(shifted, -1)), [range(across)]
    outputs = product(_patches(images, rows, columns), as_rows(tf.convert_to_tensor(layer.kernel)))
    return tf.reshape(outputs, [-1, down, across, layer.filters])


def _windows(length: int, size: int, stride: int, dilation: int, padding: str) -> Any:
    """Along one axis, returns the pixels that each place of the kernel meets, and the margins."""
    span = (size - 1) * dilation + 1
    starts = range(0, length if padding == "same" else length - span + 1, stride)
    zeros = max(starts[-1] + span - length, 0)
    met = [range(place, place + starts[-1] + 1, stride) for place in range(0, span, dilation)]
    return met, [zeros // 2, zeros - zeros // 2]


def _patches(images: tf.Tensor, rows: list[range], columns: list[range]) -> tf.Tensor:
    """Returns the patches as rows. A table names their pixels, so one loop copies them all."""
    _, height, width, channels = images.shape
    if len(rows) == len(columns) == 1:
        return as_rows(images[:, :: rows[0].step, :: columns[0].step])
    pixels = (np.transpose(rows)[:, None, :, None] * width + np.transpose(columns)[:, None]).ravel()

    @tf.custom_gradient
    def copied(images: tf.Tensor) -> Any:
        def gradient(d_copies: tf.Tensor) -> tf.Tensor:
            d_copies = tf.reshape(d_copies, [-1, len(pixels), channels])
            parts = (
                tf.where(places[:, None] >= 0, _take(d_copies, np.maximum(places, 0)), 0.0)
                for places in _occurrences(pixels, height * width)
            )
            return barrier(functools.reduce(operator.add, parts))

        # Fused with a reshape, a loop would divide to find each value's channel.
        return barrier(_take(images, pixels)), gradient

    copies = copied(tf.reshape(images, [-1, height * width, channels]))
    return tf.reshape(copies, [-1, len(rows) * len(columns) * channels])


def _take(images: tf.Tensor, pixels: np.ndarray) -> tf.Tensor:
    firsts = tf.range(tf.shape(images)[0])[:, None] * images.shape[1]
    return tf.gather(as_rows(images), firsts + pixels.astype(np.int32))


def _occurrences(pixels: np.ndarray, count: int) -> np.ndarray:
    """Returns where each pixel comes first, where second and so on, or -1 once it does not."""
    places = np.argsort(pixels, kind="stable")
    turns = np.arange(len(places)) - np.searchsorted(pixels[places], pixels[places])
    found = np.full((turns.max() + 1, count), -1)
    found[turns, pixels[places]] = places
    return found
