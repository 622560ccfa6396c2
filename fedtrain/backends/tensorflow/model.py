"""A Keras model's loss and gradients as graph code."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from fedtrain.backends.pure_model import ModelState, PureModel
from fedtrain.core.state import Arrays
from fedtrain.data.clients import Examples
from fedtrain.models import keras_internals


class TensorFlowModel(PureModel):
    def try_out(self, function: Callable[..., Any], *arrays: Any) -> Any:
        return function(*tf.nest.map_structure(tf.convert_to_tensor, arrays))

    def loss_and_gradients(
        self, trainable: Arrays, state: ModelState, batch: Examples, num_rows: Any
    ) -> tuple[Any, Arrays, ModelState]:
        x, y = batch
        trainable = [tf.identity(weight) for weight in trainable]
        with self.holding(trainable, state) as read_state:
            outputs = keras_internals.call(self.model, x, training=True)
            if num_rows is not None:
                keras_internals.set_mask(outputs, tf.range(tf.shape(outputs)[0]) < num_rows)
            loss = keras_internals.total_loss(self.model, x, y, outputs, training=True)
            loss = tf.cast(loss, tf.float32)
            self.model.compute_metrics(x, y, outputs)
        # In pairs, because TensorFlow orders a longer sum by which buffer happens to be free.
        gradients = tf.gradients(
            loss,
            trainable,
            aggregation_method=tf.AggregationMethod.EXPERIMENTAL_TREE,
            unconnected_gradients=tf.UnconnectedGradients.ZERO,
        )
        return tf.reduce_mean(loss), [*map(tf.convert_to_tensor, gradients)], read_state()
