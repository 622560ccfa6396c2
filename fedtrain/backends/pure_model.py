"""A Keras model as pure functions of its variables, so that all threads can share one trace."""

from typing import Any, NamedTuple

import keras
import tensorflow as tf
from keras.src.random import seed_generator

from fedtrain.algorithms.work import Tensors
from fedtrain.core.errors import UsageError


class SideState(NamedTuple):
    """What a forward pass changes."""

    non_trainable: Tensors
    seeds: Tensors
    metrics: Tensors


class PureModel:
    """Runs a compiled model on given tensors, and never changes the model's own variables."""

    def __init__(self, model: keras.Model, example: Any) -> None:
        if not model.compiled:
            raise UsageError("The model has no loss. Call model.compile(loss=...) on it.")
        self.model = model
        x, y = tf.nest.map_structure(tf.convert_to_tensor, example)
        # Metrics make their variables when first used.
        values = [(weight, weight.value) for weight in model.trainable_weights]
        with keras.StatelessScope(values, collect_losses=True) as scope:
            outputs = self._forward(x)
            model.compute_loss(x, y, outputs)
            model.compute_metrics(x, y, outputs)
        weights = {id(weight) for weight in model.weights}
        metrics = list({id(variable): variable for variable in model.metrics_variables}.values())
        known = weights | {id(variable) for variable in metrics}
        self.trainable = model.trainable_weights
        self.side = SideState(
            non_trainable=model.non_trainable_weights,
            # The last is what `keras.random` falls back on when a layer passes it no seed.
            seeds=[variable for variable in model.variables if id(variable) not in known]
            + [seed_generator.global_seed_generator().state],
            metrics=metrics,
        )
        # The non-trainable weights that training assigns, unlike frozen ones.
        self.moving = [
            position
            for position, variable in enumerate(self.side.non_trainable)
            if scope.get_current_value(variable) is not None
        ]

    def start(self, non_trainable: Tensors, seed: tf.Tensor) -> SideState:
        """Returns a client's first side state, with a stream of its own for each generator."""
        return SideState(
            non_trainable,
            [
                tf.cast(seed + [position, 0], variable.dtype)  # noqa: RUF005
                for position, variable in enumerate(self.side.seeds)
            ],
            [tf.zeros(variable.shape, variable.dtype) for variable in self.side.metrics],
        )

    def loss_and_gradients(
        self, trainable: Tensors, side: SideState, x: Any, y: Any, num_rows: Any = None
    ) -> tuple[tf.Tensor, Tensors, SideState]:
        """With `num_rows`, later rows are masked."""
        trainable = [tf.identity(weight) for weight in trainable]
        variables = self.trainable + tf.nest.flatten(self.side)
        values = zip(variables, trainable + tf.nest.flatten(side), strict=True)
        with keras.StatelessScope(list(values), collect_losses=True) as scope:
            outputs = self._forward(x)
            if num_rows is not None:
                outputs._keras_mask = tf.range(tf.shape(outputs)[0]) < num_rows
            loss = tf.cast(self.model._compute_loss(x, y, outputs), tf.float32)
            self.model.compute_metrics(x, y, outputs)
        # In pairs, because TensorFlow orders a longer sum by which buffer happens to be free.
        found = tf.gradients(
            loss,
            trainable,
            aggregation_method=tf.AggregationMethod.EXPERIMENTAL_TREE,
            unconnected_gradients=tf.UnconnectedGradients.ZERO,
        )
        gradients = [tf.convert_to_tensor(gradient) for gradient in found]
        side = tf.nest.map_structure(scope.get_current_value, self.side)
        return tf.reduce_mean(loss), gradients, side

    def constrain(self, trainable: Tensors) -> Tensors:
        return [
            variable.constraint(weight) if variable.constraint else weight
            for variable, weight in zip(self.trainable, trainable, strict=True)
        ]

    def metric_results(self, metrics: Tensors) -> dict[str, tf.Tensor]:
        with keras.StatelessScope(list(zip(self.side.metrics, metrics, strict=True))):
            return self.model.get_metrics_result()

    def _forward(self, x: Any) -> Any:
        return self.model(x, **({"training": True} if self.model._call_has_training_arg else {}))
