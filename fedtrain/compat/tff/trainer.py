"""Trains the 2019 loop's clients in the TFF environment, where there is no Keras 3.

It trains a TFF model, or a Keras 2 model as one, in this process. Unlike TFF's own FedAvg it can
report gradients and their norms, which FLARS needs.
"""

import types
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from fedtrain.algorithms.results import ClientResults
from fedtrain.algorithms.work import ClientWork
from fedtrain.backends.batching import ClientBatches
from fedtrain.backends.passes import Start, TrainingTotals, TrainOptions
from fedtrain.backends.trainer import ClientSetup, Trainer
from fedtrain.compat.tff.model import steps_of, tff_model_fn
from fedtrain.core.state import ModelWeights
from fedtrain.data.clients import Client
from fedtrain.models.building import weights_of


class TffModelTrainer(Trainer):
    """For FedAvg and FLARS. It changes the model's variables, so only one thread may use it."""

    def __init__(self, setup: ClientSetup) -> None:
        model = setup.model_fn()
        self._keras_model = model if isinstance(model, tf.keras.Model) else None
        self._model: Any = None if self._keras_model else model  # Keras's waits for a batch.
        self._initial_weights = weights_of(
            self._keras_model
            or types.SimpleNamespace(
                name="",
                trainable_weights=model.trainable_variables,
                non_trainable_weights=model.non_trainable_variables,
            )
        )
        super().__init__(setup, self._initial_weights)
        self._step = tf.function(self._trace_step, reduce_retracing=True)

    def initial_weights(self) -> ModelWeights:
        return self._initial_weights

    def moving_statistics(self, sample: Client) -> Sequence[int]:
        """A TFF model does not tell, so all of them count."""
        return range(len(self._initial_weights.non_trainable))

    def run_pass(
        self,
        work: ClientWork,
        batches: ClientBatches,
        options: TrainOptions,
        start: Start,
    ) -> TrainingTotals:
        if options not in (TrainOptions(), TrainOptions(tracks_gradients=True)):
            raise TypeError("The 2019 loop's algorithms take plain local steps only.")
        if self._model is None:
            self._model = tff_model_fn(self._keras_model, *batches.examples)()
        received = tuple(list(part.values()) for part in work.weights)
        tf.nest.map_structure(lambda old, new: old.assign(new), self._variables, received)
        self._model.reset_metrics()

        state = tf.nest.map_structure(tf.constant, self.initial_optimizer_state)
        sums = [*map(tf.zeros_like, received[0]), tf.zeros(len(received[0])), tf.zeros(())]
        for batch in self._tensors(batches):
            state, sums = self._step(state, sums, batch)
        *gradients, norms, loss = (total.numpy() for total in sums)
        delta, changes = (
            [(new.numpy() - old) for new, old in zip(variables, arrays, strict=True)]
            for variables, arrays in zip(self._variables, received, strict=True)
        )
        statistics = {place: change for place, change in enumerate(changes) if np.any(change)}
        metric_sums = [loss, *map(np.asarray, tf.nest.flatten(self._unfinalized()))]
        return TrainingTotals(delta, gradients, [norms], statistics, metric_sums)

    def metrics(self, results: ClientResults) -> dict[str, Any]:
        sums = self._unfinalized()
        pairs = zip(results.metric_sums[1:], tf.nest.flatten(sums), strict=True)
        sums = tf.nest.pack_sequence_as(sums, [tf.cast(total, like.dtype) for total, like in pairs])
        # TFF's finalizers make variables, which a tf.function may do inside TFF's graphs alone.
        values = {
            name: getattr(finalize, "python_function", finalize)(sums[name])
            for name, finalize in self._model.metric_finalizers().items()
        }
        return tf.nest.map_structure(lambda value: np.asarray(value).tolist(), values)

    @property
    def _variables(self) -> tuple[list[Any], list[Any]]:
        return list(self._model.trainable_variables), list(self._model.non_trainable_variables)

    def _tensors(self, batches: ClientBatches) -> Iterator[Any]:
        spec = self._model.input_spec
        for first, end, seed in zip(*steps_of(batches), strict=True):
            rows = batches.order[first:end]
            arrays = [array[rows] for array in tf.nest.flatten(batches.examples)]
            arrays += [seed] if self._keras_model else []
            leaves = zip(arrays, tf.nest.flatten(spec), strict=True)
            yield tf.nest.pack_sequence_as(spec, [tf.constant(a, s.dtype) for a, s in leaves])

    def _trace_step(self, state: Any, sums: list[Any], batch: Any) -> tuple[Any, list[Any]]:
        variables = self._variables[0]
        with tf.GradientTape() as tape:
            output = self._model.forward_pass(batch, training=True)
        gradients = tape.gradient(output.loss, variables, unconnected_gradients="zero")
        gradients = [tf.convert_to_tensor(gradient) for gradient in gradients]
        weights = [variable.read_value() for variable in variables]
        state, weights = self.setup.optimizer.next(state, weights, gradients, None)
        for variable, weight in zip(variables, weights, strict=True):
            variable.assign(weight)
        norms = tf.stack([tf.cast(tf.norm(gradient), tf.float32) for gradient in gradients])
        loss = tf.cast(tf.reduce_mean(output.loss), tf.float32)
        return state, [
            total + tf.cast(output.num_examples, term.dtype) * term
            for total, term in zip(sums, [*gradients, norms, loss], strict=True)
        ]

    def _unfinalized(self) -> Any:
        return tf.nest.map_structure(
            tf.convert_to_tensor, self._model.report_local_unfinalized_metrics()
        )
