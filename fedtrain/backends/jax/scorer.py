"""Scores batches with JAX: a program for the model, and small ones for each client's piece."""

import collections
import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedtrain.backends import metric_values
from fedtrain.backends.batching import Batch, bytes_a_row, padded_rows
from fedtrain.backends.jax import logits, memory, widths
from fedtrain.backends.jax.model import JaxModel, masks_of, with_masks, with_rows_masked
from fedtrain.backends.jax.programs import Programs, round_up
from fedtrain.backends.protocol import Forward, ScoringSetup
from fedtrain.backends.pure_model import ModelState
from fedtrain.core.device import on_host
from fedtrain.core.state import Arrays
from fedtrain.data.clients import count_rows, map_examples, take_rows
from fedtrain.models import keras_internals, padding
from fedtrain.models.building import KERAS_LOCK

_FEWEST_ROWS = 32  # Padding up to this costs less than compiling another shape.
_SMALL_PIECE = 128  # On a GPU, pieces of up to so many rows are scored together.
_SHARE_FOR_DATA = 0.35  # Of a card's memory, with the training data.


@dataclasses.dataclass(frozen=True)
class _Rows:
    """The first rows of an array that may be padded, and stays on its device until it is read."""

    padded: Any
    size: int

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self.padded, dtype)[: self.size]


class JaxScorer:
    """A `Scorer`. Rows are padded to a few sizes where that is known to change nothing."""

    def __init__(self, setup: ScoringSetup, on_gpu: bool) -> None:
        self._setup, self._programs, self._on_gpu = setup, Programs(), on_gpu
        sample = setup.sample.examples
        with KERAS_LOCK:
            self._model = JaxModel(setup.model, sample, setup.seed_generator)
            jax.eval_shape(self._trace_forward, *self._variables(), *sample)
            self.empty_state = [np.zeros(v.shape, v.dtype) for v in self._model.state.metrics]
            jax.eval_shape(self._trace_results, self.empty_state)
        self._pads_batches = self.mixes_clients
        self.batch_size = setup.batch_size
        if on_gpu and self._pads_batches:
            self.batch_size = widths.evaluation_batch_size(setup.model, setup.batch_size)

    def hold(self, batch: Batch) -> Batch | None:
        x, device = self._padded(batch, batch.x), self._programs.device
        if not memory.has_room_to_keep(device, count_rows(x) * bytes_a_row(x), _SHARE_FOR_DATA):
            return None
        return dataclasses.replace(batch, x=jax.block_until_ready(jax.device_put(x, device)))

    def forward(self, batch: Batch) -> Forward:
        x, y, weights = (self._padded(batch, a) for a in (batch.x, batch.y, batch.sample_weight))
        outputs, own_logits, masks, losses, penalty, seeds = self._programs.run(
            "forward", self._trace_forward, *self._variables(), x, y, weights
        )
        if self.draws_random_numbers:
            for variable, value in zip(self._model.state.seeds, seeds, strict=True):
                variable.assign(value)
        if self.mixes_clients:
            arrays = y, weights, outputs, own_logits, masks
            losses = self._by_piece(self._trace_losses, arrays, batch.bounds, ())
        outputs = jax.tree.unflatten(self._structure, [_Rows(a, batch.num_rows) for a in outputs])
        losses = np.reshape(losses, (len(batch.client_ids), -1))
        return Forward(outputs, masks, losses, np.asarray(penalty))

    def score(
        self, state: list[Any], batch: Batch, forward: Forward, bounds: np.ndarray
    ) -> tuple[list[Any], np.ndarray]:
        if not self.metric_names:
            return state, np.zeros((len(bounds) - 1, 0))
        outputs = [rows.padded for rows in jax.tree.leaves(forward.outputs)]
        targets = _filled((batch.y, batch.sample_weight), len(outputs[0]))
        arrays = *targets, outputs, forward.masks
        pieces = self._by_piece(self._trace_metrics, arrays, bounds, state)
        return pieces[-1][0], np.array([values for _, values in pieces], np.float64)

    def _variables(self) -> tuple[Arrays, ModelState]:
        values = functools.partial(jax.tree.map, lambda variable: variable.value)
        return values(self._model.trainable), values(self._model.state)

    def _padded(self, batch: Batch, arrays: Any) -> Any:
        """Returns a batch's inputs or labels at the size that the model is compiled for."""
        size = batch.num_rows
        if arrays is None or not self._pads_batches or count_rows(arrays) > size:
            return arrays
        wanted = self.batch_size if self._on_gpu else self._rounded(size)
        return _filled(arrays, padded_rows(self._setup.sample.x, size, wanted))

    def _rounded(self, size: int) -> int:
        return min(round_up(size, _FEWEST_ROWS), self.batch_size)

    def _by_piece(
        self, function: Callable[..., Any], arrays: Any, bounds: np.ndarray, first_state: Any
    ) -> list[Any]:
        """Returns `function(state, *a piece's rows, their number if padded)` for each piece."""
        spans = list(itertools.pairwise(bounds.tolist()))
        states = [first_state] + [self.empty_state if first_state else ()] * (len(spans) - 1)
        if self._on_gpu and self._model.pads_objectives:
            return self._pieces_together(function, arrays, spans, states)
        arrays, results = on_host(arrays), []
        for (start, end), state in zip(spans, states, strict=True):
            piece, size = take_rows(arrays, slice(start, end)), None
            if self._model.pads_objectives:
                full = padded_rows(piece, end - start, self._rounded(end - start))
                piece, size = _filled(piece, full), np.int32(end - start)
            results.append(self._programs.run(function, function, state, *piece, size))
        return on_host(results)

    def _pieces_together(
        self, function: Callable[..., Any], arrays: Any, spans: list[Any], states: list[Any]
    ) -> list[Any]:
        """A call for each of thousands of small clients would leave a GPU idle."""

        def of_pieces(num_rows: int, arrays: Any, states: Any, spans: Any) -> Any:
            def of_piece(state: Any, span: Any) -> Any:
                rows = jnp.minimum(span[0] + jnp.arange(num_rows), span[1] - 1)
                return function(state, *take_rows(arrays, rows), span[1] - span[0])

            return jax.vmap(of_piece)(states, spans)

        whole, by_size = count_rows(arrays), collections.defaultdict(list)
        for place, (start, end) in enumerate(spans):
            by_size[_SMALL_PIECE if end - start <= _SMALL_PIECE < whole else whole].append(place)
        results: dict[int, Any] = {}
        for num_rows, places in by_size.items():
            count = 1 if num_rows == whole else 4 * whole // num_rows
            for first in range(0, len(places), count):
                some = places[first : first + count]
                filled = some + some[-1:] * (count - len(some))
                starts = jax.tree.map(lambda *a: np.stack(a), *(states[i] for i in filled))
                given = arrays, starts, np.array([spans[i] for i in filled], np.int32)
                trace = functools.partial(of_pieces, num_rows)
                stacked = on_host(self._programs.run((function, num_rows), trace, *given))
                for row, place in enumerate(some):
                    results[place] = jax.tree.map(operator.itemgetter(row), stacked)
        return [results[place] for place in range(len(spans))]

    def _trace_forward(
        self, trainable: Arrays, state: ModelState, x: Any, y: Any, weights: Any = None
    ) -> Any:
        """Here and below, the outputs and what goes with them are flat lists."""
        model, losses = self._model.model, None
        with self._model.holding(trainable, state) as read_state:
            outputs = keras_internals.call(model, x, training=False)
            masks = masks_of(outputs)
            if self._setup.ignores_padding:
                masks[0] = y != 0
            penalties = [jnp.sum(term).astype(jnp.float32) for term in model.losses]
            penalty = sum(penalties, jnp.zeros(()))
            self.mixes_clients = padding.can_mix_clients(model, len(penalties))
            # A loss of the model's own may need anything from this pass, so it is taken here.
            if not self.mixes_clients:
                with keras_internals.output_losses_diverted(model) as each:
                    loss = keras_internals.total_loss(
                        model, x, y, with_masks(outputs, masks), weights, training=False
                    )
                losses = _means([loss - penalty, *each])
        seeds = read_state().seeds
        self.draws_random_numbers = any(a is not b for a, b in zip(seeds, state.seeds, strict=True))
        arrays, self._structure = jax.tree.flatten(outputs)
        arrays = [a if a.ndim else jnp.full(count_rows(x), a) for a in arrays]
        return arrays, [*map(logits.logits_of, arrays)], masks, losses, penalty, seeds

    def _trace_losses(
        self, _: Any, y: Any, weights: Any, arrays: Any, own_logits: Any, masks: Any, num_rows: Any
    ) -> Any:
        for pair in zip(arrays, own_logits, strict=True):
            logits.attach(*pair)
        model, outputs = self._model.model, jax.tree.unflatten(self._structure, arrays)
        if num_rows is None:
            outputs = with_masks(outputs, masks)
        else:
            outputs = with_rows_masked(outputs, masks[0], jnp.arange(len(y)) < num_rows)
        with (
            self._model.holding(*self._variables()),
            keras_internals.output_losses_diverted(model) as each,
        ):
            return _means([keras_internals.compiled_loss(model, y, outputs, weights), *each])

    def _trace_metrics(
        self, state: Arrays, y: Any, weights: Any, arrays: Any, masks: Any, num_rows: Any
    ) -> Any:
        batch = y, weights, jax.tree.unflatten(self._structure, arrays), masks
        if num_rows is None:
            state = self._model.add_batch(state, *batch)
        else:
            state = self._model.add_rows(state, jnp.arange(len(y)) < num_rows, *batch)
        return state, self._trace_results(state)

    def _trace_results(self, state: Arrays) -> list[Any]:
        with self._model.holding_metrics(state):
            results = metric_values.of_compiled_metrics(self._model.model)
        self.metric_names = list(results)
        return list(results.values())


def _means(losses: list[Any]) -> Any:
    return jnp.stack([jnp.mean(loss).astype(jnp.float32) for loss in losses])


def _filled(arrays: Any, num_rows: int) -> Any:
    """Repeats the last row, which unlike zeros is sure to suit the model and the loss."""

    def fill(array: Any) -> Any:
        rows = np.minimum(np.arange(num_rows), len(array) - 1)
        return array if len(array) == num_rows else array[rows]

    return map_examples(fill, arrays)
