"""Matrix products over many rows, in the forms that XLA runs fastest."""

from typing import Any

import tensorflow as tf

from fedtrain.backends.tensorflow.internals import barrier, is_in_xla

_WIDE = 512  # A right side of this many columns repays transposing the left in memory.


def over_rows(left: tf.Tensor, right: tf.Tensor) -> tf.Tensor:
    """`left.T @ right` in XLA, which takes several times as long if `left` is the wider."""
    if left.shape[1] > right.shape[1]:
        return tf.transpose(barrier(over_rows(right, left)))
    if right.shape[1] >= _WIDE:
        return transposed(left) @ right
    return tf.matmul(left, right, transpose_a=True)


def transposed(matrix: tf.Tensor) -> tf.Tensor:
    """Transposes in memory. Left to itself, XLA would only read the matrix another way."""
    return barrier(tf.transpose(matrix))


def as_rows(tensor: tf.Tensor) -> tf.Tensor:
    return tf.reshape(tensor, [-1, tensor.shape[-1]])


def dense(layer: Any, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
    """Stands in for `Dense.call`, where each example has many positions."""
    if not is_in_xla() or inputs.shape.rank < 3 or inputs.dtype != tf.float32:
        return type(layer).call(layer, inputs, training)
    outputs = product(inputs, layer.kernel)
    return layer.activation(outputs if layer.bias is None else outputs + layer.bias)


def product(inputs: tf.Tensor, kernel: Any) -> tf.Tensor:
    """`inputs @ kernel` in XLA, with `over_rows` for the kernel's gradient."""
    outputs = _product_of_rows(as_rows(inputs), tf.convert_to_tensor(kernel))
    shape = tf.concat([tf.shape(inputs)[:-1], kernel.shape[-1:]], 0)
    return tf.ensure_shape(tf.reshape(outputs, shape), [*inputs.shape[:-1], kernel.shape[-1]])


@tf.custom_gradient
def _product_of_rows(rows: tf.Tensor, kernel: tf.Tensor) -> Any:
    def gradient(d_outputs: tf.Tensor) -> Any:
        d_outputs = tf.reshape(d_outputs, [-1, kernel.shape[-1]])
        return tf.matmul(d_outputs, kernel, transpose_b=True), over_rows(rows, d_outputs)

    return rows @ kernel, gradient
