"""A compiled Keras 2 model as a TFF model.

TFF builds its model anew inside each of several graphs. A user's `model_fn` may not survive that
(it may load a file or look at values), and `from_keras_model` refuses a compiled model. So the
model is built once, eagerly, and its traced step is pointed at each graph's own variables.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from fedtrain.algorithms.columns import as_columns
from fedtrain.backends.batching import ClientBatches
from fedtrain.backends.tensorflow.internals import call_unchecked
from fedtrain.core.errors import UsageError
from fedtrain.core.randomness import derive_seed
from fedtrain.data.clients import map_examples
from fedtrain.models import keras_internals


def tff_model_fn(model: Any, x: Any, y: Any, *sample_weight: Any) -> Callable[[], Any]:
    """Returns TFF's `model_fn`, for batches `(x, y, seed)` shaped like the examples given."""
    if sample_weight or tf.nest.is_nested(y):
        what = "sample weights" if sample_weight else "several targets"
        raise UsageError(
            f"--engine=tff cannot train with {what}.\n"
            "Use --engine=local in the default environment."
        )
    return functools.partial(_Model, _Traced(model, x, y))


def variable_model(functional: Any) -> Any:
    """Returns a `FunctionalModel` as a `VariableModel` that also runs outside TFF's graphs."""
    spec, weights = functional.input_spec, functional.initial_weights
    with tf.Graph().as_default():
        predict = tf.function(functional.predict_on_batch).get_concrete_function(
            tf.nest.map_structure(lambda array: tf.TensorSpec(array.shape, array.dtype), weights),
            spec["x"] if isinstance(spec, Mapping) else spec[0],
            True,
        )

    @tf.function
    def predict_on_batch(values: Any, x: Any, training: bool = True) -> Any:
        return predict(tf.nest.pack_sequence_as(weights, tf.nest.flatten(values)), x, True)

    return tff.learning.models.model_from_functional(
        tff.learning.models.FunctionalModel(
            initial_weights=weights,
            predict_on_batch_fn=predict_on_batch,
            loss_fn=functional.loss,
            input_spec=spec,
        )
    )


def steps_of(client: ClientBatches) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns where each step starts and ends in the client's order, and its seed for dropout."""
    ends = np.cumsum(client.sizes)
    seeds = [derive_seed(client.dropout_seed, step) for step in range(len(ends))]
    return ends - client.sizes, ends, np.array(seeds, np.int64)


def dataset_of(client: ClientBatches) -> Any:
    """Returns the batches that the local engine would train on."""

    @tf.autograph.experimental.do_not_convert
    def batch(start: Any, end: Any, seed: Any) -> tuple[Any, ...]:
        rows = tf.constant(client.order)[start:end]
        return *map_examples(lambda array: tf.gather(array, rows), client.examples), seed

    return tf.data.Dataset.from_tensor_slices(steps_of(client)).map(batch)


class _Traced:
    """The model's training step and the finalizer of its metrics, as concrete functions."""

    def __init__(self, model: Any, x: Any, y: Any) -> None:
        self.model = model
        self.batch_spec = (
            *tf.nest.map_structure(_batched_spec, (x, y)),
            tf.TensorSpec([], "int64"),
        )
        self.step = tf.function(self._step).get_concrete_function(*self.batch_spec)
        self.metrics = as_columns((m.name, m) for m in model.compiled_metrics.metrics)
        self.finalizers = {
            name: tf.function(_finalizer(metric)).get_concrete_function(
                [tf.TensorSpec(v.shape, v.dtype) for v in metric.variables]
            )
            for name, metric in self.metrics.items()
        }

    def _step(self, x: Any, y: Any, seed: Any) -> tuple[Any, Any]:
        _seed_random_layers(self.model, seed)
        outputs = self.model(x, training=True)
        self.model.compiled_metrics.update_state(y, outputs)
        return tf.cast(self.model.compute_loss(x, y, outputs), tf.float32), outputs


def _batched_spec(array: np.ndarray) -> Any:
    return tf.TensorSpec((None, *array.shape[1:]), tf.as_dtype(array.dtype))


def _finalizer(metric: Any) -> Callable[[list[Any]], Any]:
    def finalize(values: list[Any]) -> Any:
        for variable, value in zip(metric.variables, values, strict=True):
            variable.assign(value)
        return metric.result()

    return finalize


def _seed_random_layers(model: Any, seed: Any) -> None:
    """Keras 2 draws dropout from a generator inside TFF's worker, which no checkpoint holds."""
    draws = itertools.count()
    keras_internals.seed_keras_2_layers(model, lambda: tf.stack([seed, next(draws)]))


class _Variables:
    """One graph's copies of the eager variables."""

    def __init__(self) -> None:
        self._copies: dict[int, Any] = {}

    def copy(self, variable: Any) -> Any:
        if id(variable.handle) not in self._copies:
            # Every value is assigned before it is read, and zeros keep the graph small.
            self._copies[id(variable.handle)] = tf.Variable(
                lambda: tf.zeros(variable.shape, variable.dtype), trainable=variable.trainable
            )
        return self._copies[id(variable.handle)]

    def bind(self, function: Any) -> Callable[..., Any]:
        """Returns `function` over the copies."""
        for variable in function.variables:
            self.copy(variable)

        def call(*arguments: Any) -> Any:
            captures = [self._stand_in(tensor) for tensor in function.captured_inputs]
            return call_unchecked(function, tf.nest.flatten(arguments), captures)

        return call

    def _stand_in(self, captured: Any) -> Any:
        if id(captured) in self._copies:
            variable = self._copies[id(captured)]
            variable.value()  # Reading it makes TFF's gradient tape watch it.
            return variable.handle
        if captured.dtype == tf.resource:
            raise UsageError(
                "--engine=tff cannot send a model that holds a lookup table to TFF's worker.\n"
                "Move that preprocessing out of the model, or use --engine=local."
            )
        return tf.constant(captured.numpy())


class _Model(tff.learning.models.VariableModel):
    def __init__(self, traced: _Traced) -> None:
        self._traced = traced
        variables = _Variables()
        self._step = variables.bind(traced.step)
        self._trainable = [variables.copy(v) for v in traced.model.trainable_weights]
        self._non_trainable = [variables.copy(v) for v in traced.model.non_trainable_weights]
        self._metrics = collections.OrderedDict(
            (name, [variables.copy(v) for v in metric.variables])
            for name, metric in traced.metrics.items()
        )
        self._loss_sum = tf.Variable(0.0, trainable=False)
        self._num_examples = tf.Variable(0, dtype=tf.int64, trainable=False)

    @property
    def trainable_variables(self) -> list[Any]:
        return self._trainable

    @property
    def non_trainable_variables(self) -> list[Any]:
        return self._non_trainable

    @property
    def local_variables(self) -> list[Any]:
        return [self._loss_sum, self._num_examples, *tf.nest.flatten(self._metrics)]

    @property
    def input_spec(self) -> Any:
        return self._traced.batch_spec

    def forward_pass(self, batch_input: Any, training: bool = True) -> Any:
        loss, outputs = self._step(*batch_input)
        size = tf.shape(batch_input[1])[0]
        self._loss_sum.assign_add(loss * tf.cast(size, tf.float32))
        self._num_examples.assign_add(tf.cast(size, tf.int64))
        return tff.learning.models.BatchOutput(loss=loss, predictions=outputs, num_examples=size)

    def predict_on_batch(self, x: Any, training: bool = True) -> Any:
        raise TypeError("This model only trains. Keras itself evaluates and predicts.")

    def report_local_unfinalized_metrics(self) -> Any:
        totals = collections.OrderedDict(
            loss=[self._loss_sum, self._num_examples],
            **self._metrics,
            num_examples=[self._num_examples],
        )
        return tf.nest.map_structure(lambda variable: variable.read_value(), totals)

    def metric_finalizers(self) -> Any:
        def over_copies(function: Any) -> Callable[[list[Any]], Any]:
            return lambda values: _Variables().bind(function)(values)

        return collections.OrderedDict(
            loss=lambda values: values[0] / tf.cast(values[1], tf.float32),
            **{name: over_copies(f) for name, f in self._traced.finalizers.items()},
            num_examples=lambda values: values[0],
        )

    def reset_metrics(self) -> None:
        for variable in self.local_variables:
            variable.assign(tf.zeros_like(variable))
