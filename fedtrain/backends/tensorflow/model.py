"""A Keras model's loss and gradients as graph code."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from fedtrain.backends.pure_model import PureModel
from fedtrain.core.state import Arrays
from fedtrain.models import keras_internals


class TensorFlowModel(PureModel):
    def try_out(self, function: Callable[..., Any], *arrays: Any) -> Any:
        specs = tf.nest.map_structure(lambda a: tf.TensorSpec.from_tensor(tf.constant(a)), arrays)
        traced = tf.function(function, autograph=False).get_concrete_function(*specs)
        return traced.structured_outputs

    def differentiate(
        self, function: Callable[[Arrays], tuple[Any, Any]], weights: Arrays
    ) -> tuple[Arrays, Any]:
        weights = [tf.identity(weight) for weight in weights]
        loss, others = function(weights)
        # In pairs, because TensorFlow orders a longer sum by which buffer happens to be free.
        gradients = tf.gradients(
            loss,
            weights,
            aggregation_method=tf.AggregationMethod.EXPERIMENTAL_TREE,
            unconnected_gradients=tf.UnconnectedGradients.ZERO,
        )
        return [*map(tf.convert_to_tensor, gradients)], others

    def outputs_of(self, x: Any, num_rows: Any, training: bool = True) -> Any:
        outputs = keras_internals.call(self.model, x, training=training)
        if num_rows is not None:  # Then the model is one whose loss and metrics heed a mask.
            is_real, mask = (
                tf.range(tf.shape(outputs)[0]) < num_rows,
                keras_internals.mask_of(outputs),
            )
            keras_internals.set_mask(outputs, is_real if mask is None else is_real & mask)
        return outputs
