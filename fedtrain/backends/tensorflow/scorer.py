"""A Keras model's forward pass, loss and metrics as two graphs, traced once for a shape of example.

`forward` changes nothing, so threads share it. `score` runs the model's own metric objects, and
takes their state in and out as values, so that one set serves both a client and the whole.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from fedtrain.backends import metric_values
from fedtrain.backends.batching import Batch, with_weights
from fedtrain.backends.protocol import Forward, ScoringSetup
from fedtrain.backends.tensorflow import kernels
from fedtrain.data.clients import Examples, first_array, layout_of, map_examples, take_rows
from fedtrain.models import keras_internals, padding
from fedtrain.models.building import KERAS_LOCK


class TensorFlowScorer:
    """A `Scorer`. It reads and assigns the model's variables, so it also runs on Keras 2."""

    def __init__(self, setup: ScoringSetup) -> None:
        model, batch = setup.model, setup.sample
        kernels.accelerate(model)
        self.batch_size = setup.batch_size
        self._model, self._ignore_padding = model, setup.ignores_padding
        self.mixes_clients = True
        self.metric_names: list[str] = []
        self._seed_generator = setup.seed_generator
        self._graphs: dict[tuple[Any, str], Any] = {}
        first = self.forward(batch)
        if first.losses.shape[1] <= len(keras_internals.output_losses(model)):
            self._graphs.clear()  # Only that trace made Keras pair the outputs with their losses.
            first = self.forward(batch)
        self.draws_random_numbers = any(
            op.type == "AssignVariableOp"
            for function in self._graphs.values()
            for op in function.graph.get_operations()
        )

        self._metrics = keras_internals.compiled_metrics(model)
        self._variables = []
        if self._metrics is not None:
            y, *weights = _tensors(batch.targets)
            outputs = _with_masks(first.outputs, first.masks, slice(None))
            self._metrics.update_state(y, outputs, *weights)
            self._metrics.reset_state()
            self._variables = [v for metric in self._metrics.metrics for v in metric.variables]
            self.empty_state = self._read_state()
            self._run_score(self.empty_state, batch, first, batch.bounds)  # It finds the names.
        else:
            self.empty_state = []

    def hold(self, batch: Batch) -> None:
        return None

    def forward(self, batch: Batch) -> Forward:
        inputs = _tensors((batch.examples, batch.bounds))
        key = "forward", layout_of(batch.examples)
        if key not in self._graphs:
            with KERAS_LOCK, keras_internals.unseeded_draws_from(self._seed_generator):
                self._graphs[key] = _trace(self._trace_forward, *_specs(inputs))
        return self._graphs[key](*inputs)

    def score(
        self, state: list[Any], batch: Batch, forward: Forward, bounds: np.ndarray
    ) -> tuple[list[Any], np.ndarray]:
        if not self.metric_names:
            return state, np.zeros((len(bounds) - 1, 0))
        state, results = self._run_score(state, batch, forward, bounds)
        return state, results.numpy()

    def _run_score(
        self, state: list[Any], batch: Batch, forward: Forward, bounds: np.ndarray
    ) -> tuple[list[Any], Any]:
        inputs = _tensors(batch.targets), forward.outputs, forward.masks, tf.constant(bounds)
        key = "score", layout_of(batch.examples)
        if key not in self._graphs:
            state_specs = [tf.TensorSpec.from_tensor(value) for value in self.empty_state]
            self._graphs[key] = _trace(self._trace_score, state_specs, *_specs(inputs))
        return self._graphs[key](state, *inputs)

    def _trace_forward(self, examples: Examples, bounds: Any) -> Forward:
        model, (x, y, *_) = self._model, examples
        outputs = keras_internals.call(model, x, training=False)
        masks = [*map(keras_internals.mask_of, tf.nest.flatten(outputs))]
        if self._ignore_padding:
            masks[0] = tf.not_equal(y, 0)
        masks = [() if mask is None else mask for mask in masks]
        penalties = [tf.reduce_sum(tf.cast(term, tf.float32)) for term in model.losses]
        penalty = tf.add_n([tf.zeros([]), *penalties])
        self.mixes_clients = padding.can_mix_clients(model, len(penalties))

        def piece_losses(piece: Any) -> Any:
            rows = slice(bounds[piece], bounds[piece + 1])
            x, y, weights = with_weights(take_rows(examples, rows))
            with keras_internals.output_losses_diverted(model) as each:
                loss = keras_internals.total_loss(
                    model, x, y, _with_masks(outputs, masks, rows), weights, training=False
                )
            loss, *each = (tf.reduce_mean(tf.cast(term, tf.float32)) for term in (loss, *each))
            return tf.stack([loss - penalty, *each])

        pieces = tf.range(tf.size(bounds) - 1)
        losses = tf.map_fn(piece_losses, pieces, fn_output_signature=tf.float32)
        size = tf.shape(first_array(x))[:1]
        outputs = tf.nest.map_structure(
            lambda array: tf.fill(size, array) if array.shape.rank == 0 else array, outputs
        )
        return Forward(outputs, masks, losses, penalty)

    def _trace_score(
        self, state: list[Any], targets: Any, outputs: Any, masks: Any, bounds: Any
    ) -> tuple[list[Any], Any]:
        num_pieces = tf.size(bounds) - 1

        def step(piece: Any, start: list[Any], _: list[Any], results: Any) -> tuple[Any, ...]:
            for variable, value in zip(self._variables, start, strict=True):
                variable.assign(value)
            rows = slice(bounds[piece], bounds[piece + 1])
            y, *weights = take_rows(targets, rows)
            self._metrics.update_state(y, _with_masks(outputs, masks, rows), *weights)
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
    with KERAS_LOCK:  # Only Keras 2 lets a layer branch on a tensor's value in plain Python.
        traced = tf.function(function, autograph=keras_internals.is_keras_2())
        return traced.get_concrete_function(*specs)


def _with_masks(outputs: Any, masks: Any, rows: slice) -> Any:
    """Slices the outputs together with what Keras attaches to them for losses and metrics."""
    pieces = []
    for array, mask in zip(tf.nest.flatten(outputs), masks, strict=True):
        is_scalar = array.shape.rank == 0
        pieces.append(array if is_scalar else keras_internals.slice_with_logits(array, rows))
        if tf.is_tensor(mask):
            keras_internals.set_mask(pieces[-1], mask[rows])
    return tf.nest.pack_sequence_as(outputs, pieces)


def _tensors(arrays: Any) -> Any:
    return map_examples(tf.convert_to_tensor, arrays)


def _specs(arrays: Any) -> Any:
    return tf.nest.map_structure(
        lambda array: tf.TensorSpec((None, *array.shape[1:]), tf.as_dtype(array.dtype)), arrays
    )
