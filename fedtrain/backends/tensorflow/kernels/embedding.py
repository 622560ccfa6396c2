"""A lookup that does not hide an id out of range. XLA would take the nearest row in its place."""

from typing import Any

import tensorflow as tf

from fedtrain.backends.tensorflow.internals import is_in_xla


def look_up(layer: Any, inputs: tf.Tensor) -> tf.Tensor:
    """Stands in for `Embedding.call`. XLA cannot raise an error, so there such an id gives NaN."""
    outputs = type(layer).call(layer, inputs)
    if not is_in_xla():
        return outputs
    ids = tf.cast(inputs, tf.float64)[..., None]
    # Keras counts a negative id from the end, and drops a fraction.
    return tf.where((ids > -layer.input_dim - 1) & (ids < layer.input_dim), outputs, float("nan"))
