"""Group normalisation in few passes, each of which goes along the channels as they lie."""

import math
from typing import Any

import tensorflow as tf

from fedtrain.backends.tensorflow.graphs import leading, num_rows, pad_rows, xla_function


def covers(layer: Any) -> bool:
    return bool(layer.axis == -1)


def normalize(layer: Any, inputs: tf.Tensor) -> tf.Tensor:
    """Stands in for `GroupNormalization.call`."""
    _, *sizes, channels = inputs.shape
    if None in sizes or inputs.dtype != tf.float32:
        return type(layer).call(layer, inputs)

    @tf.custom_gradient
    def normalized(*arguments: tf.Tensor) -> Any:
        x, gamma, beta = map(tf.stop_gradient, arguments)
        y, mean, scale = _forward(x, gamma, beta, layer.groups, layer.epsilon)
        return y, lambda d_y: _backward(x, gamma, mean, scale, d_y, layer.groups)

    outputs = normalized(
        tf.reshape(pad_rows(inputs), [-1, math.prod(sizes), channels]),
        tf.convert_to_tensor(layer.gamma) if layer.scale else tf.ones(channels),
        tf.convert_to_tensor(layer.beta) if layer.center else tf.zeros(channels),
    )
    return leading(tf.reshape(outputs, [-1, *sizes, channels]), num_rows(inputs))


@xla_function
def _forward(x: Any, gamma: Any, beta: Any, groups: int, epsilon: float) -> Any:
    mean = _by_group(tf.reduce_mean(x, 1), groups)
    scale = tf.math.rsqrt(_by_group(tf.reduce_mean(tf.square(x - mean), 1), groups) + epsilon)
    return (x - mean) * (scale * gamma) + beta, mean, scale


@xla_function
def _backward(x: Any, gamma: Any, mean: Any, scale: Any, d_y: Any, groups: int) -> Any:
    d_beta = tf.reduce_sum(d_y, 1)
    d_gamma = tf.reduce_sum(d_y * (x - mean), 1) * scale[:, 0]
    shift, slope = (_by_group(d * gamma, groups) * scale / x.shape[1] for d in (d_beta, d_gamma))
    d_x = d_y * (scale * gamma) - (x - mean) * (scale * slope) - shift
    return d_x, tf.reduce_sum(d_gamma, 0), tf.reduce_sum(d_beta, 0)


def _by_group(values: tf.Tensor, groups: int) -> tf.Tensor:
    """Gives each channel of each example its group's mean, with an axis for the positions."""
    channels = values.shape[-1]
    size = channels // groups
    means = tf.reduce_mean(tf.reshape(values, [-1, groups, size]), -1, keepdims=True)
    return tf.reshape(tf.tile(means, [1, 1, size]), [-1, 1, channels])
