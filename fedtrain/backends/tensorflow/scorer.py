"""A Keras model's forward pass, loss and metrics as two graphs, each traced once.

`forward` changes nothing, so threads share it. `score` runs the model's own metric objects, and
takes their state in and out as values, so that one set serves both a client and the whole.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from fedtrain.backends import metric_values
from fedtrain.backends.batching import Batch
from fedtrain.backends.protocol import Forward, ScoringSetup
from fedtrain.backends.tensorflow import kernels
from fedtrain.data.clients import take_rows
from fedtrain.models import keras_internals
from fedtrain.models.building import KERAS_LOCK, has_input_penalty


class TensorFlowScorer:
    """A `Scorer`. It reads and assigns the model's variables, so it also runs on Keras 2."""

    def __init__(self, setup: ScoringSetup) -> None:
        model, batch = setup.model, setup.sample
        kernels.accelerate(model)
        self.batch_size = setup.batch_size
        self._model, self._ignore_padding = model, setup.ignores_padding
        self.mixes_clients = True
        self.metric_names: list[str] = []
        inputs = (batch.x, batch.y, batch.bounds)
        with keras_internals.unseeded_draws_from(setup.seed_generator):
            self._forward = _trace(self._trace_forward, *_specs(inputs))
        self.draws_random_numbers = any(
            op.type == "AssignVariableOp" for op in self._forward.graph.get_operations()
        )

        self._metrics = keras_internals.compiled_metrics(model)
        first = self.forward(batch)
        self._variables = []
        if self._metrics is not None:
            self._metrics.update_state(
                tf.constant(batch.y), _with_mask(first.outputs, first.mask, slice(None))
            )
            self._metrics.reset_state()
            self._variables = [v for metric in self._metrics.metrics for v in metric.variables]
        self.empty_state = self._read_state()
        self._score = _trace(
            self._trace_score,
            [tf.TensorSpec.from_tensor(value) for value in self.empty_state],
            *_specs((batch.y, first.outputs, first.mask, batch.bounds)),
        )

    def hold(self, batch: Batch) -> None:
        return None

    def forward(self, batch: Batch) -> Forward:
        inputs = tf.nest.map_structure(tf.convert_to_tensor, (batch.x, batch.y, batch.bounds))
        return self._forward(*inputs)

    def score(
        self, state: list[Any], y: np.ndarray, forward: Forward, bounds: np.ndarray
    ) -> tuple[list[Any], np.ndarray]:
        if not self.metric_names:
            return state, np.zeros((len(bounds) - 1, 0))
        state, results = self._score(
            state, tf.constant(y), forward.outputs, forward.mask, tf.constant(bounds)
        )
        return state, results.numpy()

    def _trace_forward(self, x: Any, y: Any, bounds: Any) -> Forward:
        model = self._model
        outputs = model(x, training=False)
        if tf.nest.is_nested(outputs):
            outputs = tf.nest.flatten(outputs)[0]
        mask = tf.not_equal(y, 0) if self._ignore_padding else keras_internals.mask_of(outputs)
        mask = () if mask is None else mask
        penalties = [tf.reduce_sum(tf.cast(term, tf.float32)) for term in model.losses]
        penalty = tf.add_n([tf.zeros([]), *penalties])
        self.mixes_clients = not has_input_penalty(model, len(penalties))

        def piece_loss(piece: Any) -> Any:
            rows = slice(bounds[piece], bounds[piece + 1])
            predicted = _with_mask(outputs, mask, rows)
            loss = keras_internals.total_loss(
                model, take_rows(x, rows), y[rows], predicted, training=False
            )
            return tf.cast(loss, tf.float32) - penalty

        pieces = tf.range(tf.size(bounds) - 1)
        losses = tf.map_fn(piece_loss, pieces, fn_output_signature=tf.float32)
        return Forward(outputs, mask, losses, penalty)

    def _trace_score(
        self, state: list[Any], y: Any, outputs: Any, mask: Any, bounds: Any
    ) -> tuple[list[Any], Any]:
        if self._metrics is None:
            return state, tf.zeros([])
        num_pieces = tf.size(bounds) - 1

        def step(piece: Any, start: list[Any], _: list[Any], results: Any) -> tuple[Any, ...]:
            for variable, value in zip(self._variables, start, strict=True):
                variable.assign(value)
            rows = slice(bounds[piece], bounds[piece + 1])
            self._metrics.update_state(y[rows], _with_mask(outputs, mask, rows))
            results = results.write(piece, self._read_results())
            return piece + 1, self.empty_state, self._read_state(), results

        _, _, state, results = tf.while_loop(
            lambda piece, *_: piece < num_pieces,
            step,
            (0, state, state, tf.TensorArray(tf.float64, size=num_pieces)),
            parallel_iterations=1,
        )
        return state, results.stack()

    def _read_state(self) -> list[Any]:
        return [tf.identity(tf.convert_to_tensor(variable)) for variable in self._variables]

    def _read_results(self) -> Any:
        scalars = metric_values.of_compiled_metrics(self._model)
        self.metric_names = list(scalars)
        return tf.convert_to_tensor([tf.cast(v, tf.float64) for v in scalars.values()], tf.float64)


def _trace(function: Any, *specs: Any) -> Any:
    with KERAS_LOCK:
        return tf.function(function).get_concrete_function(*specs)


def _with_mask(outputs: Any, mask: Any, rows: slice) -> Any:
    """Slices the outputs together with what Keras attaches to them for losses and metrics."""
    piece = keras_internals.slice_with_logits(outputs, rows)
    if tf.is_tensor(mask):
        keras_internals.set_mask(piece, mask[rows])
    return piece


def _specs(arrays: Any) -> Any:
    return tf.nest.map_structure(
        lambda array: tf.TensorSpec((None, *array.shape[1:]), tf.as_dtype(array.dtype)), arrays
    )
