"""Convolution and max pooling with fewer passes over the feature maps."""

from typing import Any

import keras
import tensorflow as tf

from fedtrain.backends.tensorflow.graphs import leading, num_rows, pad_rows, xla_function
from fedtrain.backends.tensorflow.internals import is_in_xla
from fedtrain.backends.tensorflow.kernels import patches, winograd
from fedtrain.models.keras_internals import num_calls

_LARGEST_WINDOW = 16  # Each place in the window adds code to compile.


def is_fast_in_xla(layer: Any, may_compile_long: bool) -> bool:
    """Whether this is a convolution or pooling for which XLA's own, slow code is not needed."""
    if num_calls(layer) != 1 or layer.compute_dtype != "float32":
        return False
    if type(layer) is keras.layers.MaxPooling2D:
        return covers_pooling(layer) and _tiles_exactly(layer, layer.input.shape)
    return (
        type(layer) is keras.layers.Conv2D
        and covers_convolution(layer)
        and patches.covers(layer, layer.input.shape)
        and (
            patches.are_small(layer)
            or winograd.tiling_for(layer, layer.input.shape) is not None
            or (may_compile_long and patches.are_worth_copying(layer))
        )
    )


def covers_convolution(layer: Any) -> bool:
    return bool(layer.data_format == "channels_last")


def convolve(layer: Any, inputs: tf.Tensor) -> tf.Tensor:
    """Stands in for `Conv2D.call`, whose plain addition TensorFlow does not fuse."""
    if tiling := winograd.tiling_for(layer, inputs.shape):
        outputs = winograd.convolve(inputs, layer.kernel, tiling)
    elif is_in_xla() and patches.covers(layer, inputs.shape):
        outputs = patches.convolve(layer, inputs)
    else:
        outputs = layer.convolution_op(inputs, layer.kernel)
    return layer.activation(tf.nn.bias_add(outputs, layer.bias) if layer.use_bias else outputs)


def covers_pooling(layer: Any) -> bool:
    height, width = layer.pool_size
    return (
        layer.strides == layer.pool_size
        and layer.data_format == "channels_last"
        and height * width <= _LARGEST_WINDOW
    )


def _tiles_exactly(layer: Any, shape: Any) -> bool:
    """Whether the sizes are known, and no window hangs over the edge."""
    _, height, width, channels = shape
    tall, wide = layer.pool_size
    return None not in (height, width, channels) and (
        layer.padding == "valid" or not (height % tall or width % wide)
    )


def max_pool(layer: Any, inputs: tf.Tensor) -> tf.Tensor:
    """Stands in for `MaxPooling2D.call`, whose gradient searches each window again."""
    _, height, width, channels = inputs.shape
    tall, wide = layer.pool_size
    if not _tiles_exactly(layer, inputs.shape) or not tf.is_symbolic_tensor(inputs):
        return type(layer).call(layer, inputs)

    # A bias and a ReLU keep the order of values, so they can wait for the smaller, pooled map.
    source = inputs.op
    if source.type == "Relu":
        return tf.nn.relu(max_pool(layer, source.inputs[0]))
    if source.type == "BiasAdd" and source.get_attr("data_format") == b"NHWC":
        return tf.nn.bias_add(max_pool(layer, source.inputs[0]), source.inputs[1])

    down, across = height // tall, width // wide
    if height % tall or width % wide:
        inputs = inputs[:, : down * tall, : across * wide]
    windows = tf.reshape(pad_rows(inputs), [-1, tall, across, wide, channels])
    pooled = tf.reshape(_largest(windows), [-1, down, across, channels])
    return leading(pooled, num_rows(inputs))


@tf.custom_gradient
def _largest(windows: tf.Tensor) -> Any:
    _, tall, _, wide, _ = windows.shape
    largest, places = _search(tf.stop_gradient(windows))
    return largest, lambda gradient: _scatter(gradient, places, tall, wide)


@xla_function
def _search(windows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns each window's largest value, and the first place that holds it."""
    _, tall, _, wide, _ = windows.shape
    largest = windows[:, 0, :, 0]
    places = tf.zeros_like(largest, tf.int8)
    for place in range(1, tall * wide):
        value = windows[:, place // wide, :, place % wide]
        places = tf.where(value > largest, tf.constant(place, tf.int8), places)
        largest = tf.maximum(largest, value)
    return largest, places


@xla_function
def _scatter(gradient: tf.Tensor, places: tf.Tensor, tall: int, wide: int) -> tf.Tensor:
    grid = tf.reshape(tf.cast(tf.range(tall * wide), tf.int8), [tall, 1, wide, 1])
    return tf.where(places[:, None, :, None] == grid, gradient[:, None, :, None], 0.0)
