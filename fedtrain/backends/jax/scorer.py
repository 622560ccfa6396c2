"""Scores batches with JAX: a program for the model, and small ones for each client's piece."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedtrain.backends import metric_values
from fedtrain.backends.batching import Batch, padded_rows
from fedtrain.backends.jax import logits
from fedtrain.backends.jax.model import JaxModel, with_mask, with_rows_masked
from fedtrain.backends.jax.programs import Programs, round_up
from fedtrain.backends.protocol import Forward, ScoringSetup
from fedtrain.backends.pure_model import ModelState
from fedtrain.core.state import Arrays
from fedtrain.data.clients import take_rows
from fedtrain.models import keras_internals, padding
from fedtrain.models.building import KERAS_LOCK, has_input_penalty

_FEWEST_ROWS = 32  # Padding up to this costs less than compiling another shape.


class JaxScorer:
    """A `Scorer`. Rows are padded to a few sizes where that is known to change nothing."""

    def __init__(self, setup: ScoringSetup) -> None:
        self._setup, self._programs = setup, Programs()
        sample = setup.sample.x, setup.sample.y
        with KERAS_LOCK:
            self._model = JaxModel(setup.model, sample, setup.seed_generator)
            jax.eval_shape(self._trace_forward, *self._variables(), *sample)
            self.empty_state = [np.zeros(v.shape, v.dtype) for v in self._model.state.metrics]
            jax.eval_shape(self._trace_results, self.empty_state)

    def forward(self, batch: Batch) -> Forward:
        examples, size = (batch.x, batch.y), len(batch.y)
        if self._model.pads_layers and self.mixes_clients:
            examples = self._padded(examples, size)
        outputs, own_logits, mask, loss, penalty, seeds = self._programs.run(
            "forward", self._trace_forward, *self._variables(), *examples
        )
        if self.draws_random_numbers:
            for variable, value in zip(self._model.state.seeds, seeds, strict=True):
                variable.assign(value)
        outputs, own_logits, mask = take_rows((outputs, own_logits, mask), slice(size))
        if self.mixes_clients:
            pieces = self._pieces((batch.y, outputs, own_logits, mask), batch.bounds)
            loss = [self._programs.run("loss", self._trace_loss, *piece) for piece in pieces]
        return Forward(outputs, () if mask is None else mask, np.ravel(loss), penalty)

    def score(
        self, state: list[Any], y: np.ndarray, forward: Forward, bounds: np.ndarray
    ) -> tuple[list[Any], np.ndarray]:
        if not self.metric_names:
            return state, np.zeros((len(bounds) - 1, 0))
        mask = None if isinstance(forward.mask, tuple) else forward.mask
        results: list[Any] = []
        for piece in self._pieces((y, forward.outputs, mask), bounds):
            start = self.empty_state if results else state
            state, values = self._programs.run("metrics", self._trace_metrics, start, *piece)
            results.append(values)
        return state, np.array(results, np.float64)

    def _variables(self) -> tuple[Arrays, ModelState]:
        values = functools.partial(jax.tree.map, lambda variable: variable.value)
        return values(self._model.trainable), values(self._model.state)

    def _pieces(self, arrays: Any, bounds: np.ndarray) -> Any:
        """Yields each piece's arrays, then its true number of rows if they are padded."""
        for start, end in itertools.pairwise(bounds):
            piece = take_rows(arrays, slice(start, end))
            if self._model.pads_objectives:
                yield *self._padded(piece, end - start), np.int32(end - start)
            else:
                yield *piece, None

    def _padded(self, arrays: Any, size: int) -> Any:
        wanted = min(round_up(int(size), _FEWEST_ROWS), self._setup.batch_size)
        full = padded_rows(arrays, int(size), wanted)
        return arrays if full == size else take_rows(arrays, np.minimum(np.arange(full), size - 1))

    def _trace_forward(self, trainable: Arrays, state: ModelState, x: Any, y: Any) -> Any:
        model, loss = self._model.model, None
        with self._model.holding(trainable, state) as read_state:
            outputs = jax.tree.leaves(keras_internals.call(model, x, training=False))[0]
            mask = y != 0 if self._setup.ignores_padding else keras_internals.mask_of(outputs)
            penalties = [jnp.sum(term).astype(jnp.float32) for term in model.losses]
            penalty = sum(penalties, jnp.zeros(()))
            # A loss of the model's own may need anything from this pass, so it is taken here.
            self.mixes_clients = padding.has_stock_compute_loss(model)
            self.mixes_clients &= not has_input_penalty(model, len(penalties))
            if not self.mixes_clients:
                masked = with_mask(outputs, mask)
                loss = keras_internals.total_loss(model, x, y, masked, training=False) - penalty
        seeds = read_state().seeds
        self.draws_random_numbers = any(a is not b for a, b in zip(seeds, state.seeds, strict=True))
        return outputs, logits.logits_of(outputs), mask, loss, penalty, seeds

    def _trace_loss(
        self, y: Any, outputs: Any, own_logits: logits.Logits, mask: Any, num_rows: Any
    ) -> Any:
        logits.attach(outputs, own_logits)
        if num_rows is None:
            outputs = with_mask(outputs, mask)
        else:
            outputs = with_rows_masked(outputs, mask, jnp.arange(len(y)) < num_rows)
        with self._model.holding(*self._variables()):  # Keras may track losses in variables.
            return keras_internals.compiled_loss(self._model.model, y, outputs).mean()

    def _trace_metrics(self, state: Arrays, y: Any, outputs: Any, mask: Any, num_rows: Any) -> Any:
        if num_rows is None:
            state = self._model.add_batch(state, y, outputs, mask)
        else:
            state = self._model.add_rows(state, y, outputs, mask, jnp.arange(len(y)) < num_rows)
        return state, self._trace_results(state)

    def _trace_results(self, state: Arrays) -> list[Any]:
        with self._model.holding_metrics(state):
            results = metric_values.of_compiled_metrics(self._model.model)
        self.metric_names = list(results)
        return list(results.values())
