"""The compiled function that trains a block of clients and sums their updates."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from fedtrain.algorithms.aggregators.base import Sizes
from fedtrain.backends.batching import ClientBatches, rows_of_padding
from fedtrain.backends.blocks import MOST_CLIENTS
from fedtrain.backends.passes import TrainingTotals
from fedtrain.backends.steps import LocalState, LocalSteps, ServerMessage
from fedtrain.backends.tensorflow import graphs, internals, xla_rule
from fedtrain.backends.tensorflow.block_data import BlockData, EachClient
from fedtrain.data.clients import Examples
from fedtrain.models import weight_layers
from fedtrain.models.building import KERAS_LOCK

# XLA compiles once for each shape, so a call is given one of these numbers of batches, and skips
# those that it does not need.
_STEPS_PER_CALL = (2, 8, 64)
# Some layers take seconds to compile, which costs far more than copying unused batches does.
_STEPS_PER_CALL_IF_SLOW_TO_COMPILE = (16,)
# A block of several small clients is trained in one call, likewise.
_FEWEST_SMALL_CLIENTS, _STEPS_OF_SMALL_CLIENTS = 4, (2, 4, 8, 16)
_HUGE_BYTES = 64 << 20  # Of the weights. Then copies of them count for more than calls do.


class BlockTotals(NamedTuple):
    totals: TrainingTotals  # Summed over the clients, all but the metrics' times their weights.
    # A row for each client, and perhaps spare ones: its loss times its examples, and its update's
    # `Sizes`, which are 0 unless measured.
    outcomes: Any


class StackedBatches(NamedTuple):
    """Batches of the run's usual size, along one or more leading axes."""

    examples: Any  # With flat rows, since XLA would copy images into a layout of its own.
    num_rows: Any  # The rows past this number repeat the last.


class BlockFunction:
    """Trains a block's clients one after another. Any number of threads may call it at once.

    Sizes are values, not shapes, so uneven clients cause no new trace. Where XLA is used, a short
    batch is padded if the model allows it and the padding costs little, and otherwise runs at its
    true size outside XLA.
    """

    def __init__(self, steps: LocalSteps, examples: Examples, measures: Sizes) -> None:
        """`measures` has a truth value for each size, and only those are held to their bounds."""
        self._steps, self._measures = steps, measures
        model, size = steps.model.model, steps.setup.local.batch_size
        uses_xla = xla_rule.uses_xla(model, size)
        self._spare_batches = rows_of_padding(examples) // abs(size)
        self._pads = (
            uses_xla
            and steps.options.may_pad
            and self._spare_batches > 0
            and xla_rule.ignores_masked_rows(model, *examples[1:])
        )
        fewest = xla_rule.fewest_rows_to_pad(model, size) if self._pads else size
        self._xla_sizes = range(fewest, size + 1) if uses_xla else range(0)
        self._convolves = xla_rule.convolves(model)
        self._looks_up_in_xla = uses_xla and xla_rule.looks_up_ids(model)
        is_slow = xla_rule.is_slow_to_compile(model)
        lengths = _STEPS_PER_CALL_IF_SLOW_TO_COMPILE if is_slow else _STEPS_PER_CALL
        longest = 1 << (max(self._spare_batches, 1).bit_length() - 1)
        self._lengths = tuple(sorted({min(length, longest) for length in lengths}))
        self._is_huge = is_huge(model)
        self._is_dense = math.isfinite(weight_layers.products_an_example(model))
        self._small_lengths = [
            length
            for length in _STEPS_OF_SMALL_CLIENTS
            if MOST_CLIENTS * length <= self._spare_batches
        ]
        self._functions: dict[Callable[..., Any], graphs.Function] = {}

    def __call__(
        self,
        message: ServerMessage,
        clients: Sequence[ClientBatches],
        weights: Sequence[float],
        bounds: Sizes,
    ) -> BlockTotals:
        found = self._call(message, BlockData.of(clients, weights, bounds, self._xla_sizes))
        if self._looks_up_in_xla and not np.isfinite(internals.view(found.outcomes)).all():
            # If an id out of range is the cause, the same steps outside XLA raise an error.
            self._call(message, BlockData.of(clients, weights, bounds, range(0)))
        return found

    def _call(self, message: ServerMessage, arrays: BlockData) -> BlockTotals:
        data = arrays.as_tensors()
        train = self._graph_code_for(arrays)
        with KERAS_LOCK:
            if train not in self._functions:
                specs = tf.nest.map_structure(tf.TensorSpec.from_tensor, message), data.specs()
                self._examples = specs[1].examples
                self._functions[train] = graphs.Function(train, *specs, convolves=self._convolves)
        return self._functions[train](message, data)

    def _graph_code_for(self, data: BlockData) -> Callable[..., BlockTotals]:
        if self._is_huge and len(data.clients.weight) == 1:
            return self._train_one_client
        return self._train_small_clients if self._are_small(data.clients) else self._train_block

    def _are_small(self, clients: EachClient) -> bool:
        """Whether starting XLA for each of these clients would cost as much as their steps."""
        return (
            self._is_dense
            and _FEWEST_SMALL_CLIENTS <= len(clients.weight) <= MOST_CLIENTS
            and clients.num_xla_steps.sum() == clients.num_steps.sum()
            and clients.num_steps.max() <= max(self._small_lengths, default=0)
        )

    def _train_block(self, message: ServerMessage, data: BlockData) -> BlockTotals:
        add_client, count = graphs.xla_function(self._add_client), tf.size(data.clients.weight)
        places = tf.range(count)[:, None]

        def client(index: tf.Tensor, so_far: BlockTotals) -> BlockTotals:
            each = at(data.clients, index)
            local = self._train_client(message, data, each)
            totals, outcome = add_client(so_far.totals, message, local, each)
            return BlockTotals(totals, tf.where(places == index, outcome, so_far.outcomes))

        return graphs.repeat(client, 0, count, self._no_clients(message, count))

    def _train_one_client(self, message: ServerMessage, data: BlockData) -> BlockTotals:
        """Saves two copies of the weights: a running sum, and XLA's output beside its input."""
        each = at(data.clients, 0)
        totals, outcome = self._weighted(message, self._train_client(message, data, each), each)
        return BlockTotals(totals, outcome[None])

    def _train_small_clients(self, message: ServerMessage, data: BlockData) -> BlockTotals:
        return self._in_one_call(self._run_clients, message, data)

    def _in_one_call(
        self, run: Callable[..., BlockTotals], message: ServerMessage, data: BlockData
    ) -> BlockTotals:
        """Gives `run` the batches by client and step, with the last of each repeated as padding."""
        count = tf.size(data.clients.weight)
        clients = gather(data.clients, tf.minimum(tf.range(MOST_CLIENTS), count - 1))
        steps = tf.range(_next_of(tf.reduce_max(clients.num_steps), self._small_lengths))
        steps = clients.first_step[:, None] + tf.minimum(steps, clients.num_steps[:, None] - 1)
        return graphs.xla_function(run)(message, self._stack_batches(data, steps), clients, count)

    def _run_clients(
        self, message: ServerMessage, batches: StackedBatches, clients: EachClient, count: tf.Tensor
    ) -> BlockTotals:
        def client(index: tf.Tensor, so_far: BlockTotals) -> BlockTotals:
            each = at(clients, index)
            local = self._steps.start(message, each.dropout_key)
            local = self._run_steps(message, local, at(batches, index), each.num_steps)
            totals, outcome = self._add_client(so_far.totals, message, local, each)
            return BlockTotals(totals, internals.with_row(so_far.outcomes, index, outcome))

        return graphs.repeat(client, 0, count, self._no_clients(message, MOST_CLIENTS))

    def _train_client(
        self, message: ServerMessage, data: BlockData, each: EachClient
    ) -> LocalState:
        local = self._steps.start(message, each.dropout_key)
        first, end = each.first_step, each.first_step + each.num_steps
        longest = self._lengths[-1]

        def call_xla(index: tf.Tensor, local: LocalState) -> LocalState:
            num_steps = tf.minimum(longest, num_xla_steps - index * longest)
            steps = tf.minimum(tf.range(_next_of(num_steps, self._lengths)), num_steps - 1)
            batches = self._stack_batches(data, first + index * longest + steps)
            return graphs.xla_function(self._run_steps)(message, local, batches, num_steps)

        def step(index: tf.Tensor, local: LocalState) -> LocalState:
            rows = data.order[data.step_starts[index] : data.step_starts[index + 1]]
            return self._steps.step(message, local, gather(data.examples, rows))

        if self._xla_sizes:
            num_xla_steps = each.num_xla_steps
            local = graphs.repeat(call_xla, 0, -(-num_xla_steps // longest), local)
            first += num_xla_steps
        return graphs.repeat(step, first, end, local)

    def _run_steps(
        self,
        message: ServerMessage,
        local: LocalState,
        batches: StackedBatches,
        num_steps: tf.Tensor,
    ) -> LocalState:
        step = functools.partial(self._step, self._steps, message, batches)
        return graphs.repeat(step, 0, num_steps, local)

    def _step(
        self,
        steps: LocalSteps,
        message: ServerMessage,
        batches: StackedBatches,
        index: tf.Tensor,
        local: LocalState,
    ) -> LocalState:
        examples, num_rows = at(batches, index)
        return steps.step(message, local, self._shaped(examples), num_rows if self._pads else None)

    def _no_clients(self, message: ServerMessage, count: Any) -> BlockTotals:
        start = self._steps.start(message, tf.zeros(2, tf.int64))
        totals = self._steps.totals(message, start)
        zeros = tf.nest.map_structure(lambda like: tf.zeros(like.shape, like.dtype), totals)
        return BlockTotals(zeros, tf.zeros([count, 3], tf.float64))

    def _add_client(
        self, totals: TrainingTotals, message: ServerMessage, local: LocalState, each: EachClient
    ) -> tuple[TrainingTotals, tf.Tensor]:
        own, outcome = self._weighted(message, local, each)
        return tf.nest.map_structure(tf.add, totals, own), outcome

    def _weighted(
        self, message: ServerMessage, local: LocalState, each: EachClient, more_squares: Any = 0.0
    ) -> tuple[TrainingTotals, tf.Tensor]:
        """Returns a client's terms of the block's totals, and its row of the outcomes.

        `more_squares` are those of a part of its update that `local` does not have.
        """
        own = self._steps.totals(message, local)
        entry = norm = tf.zeros([], tf.float64)
        if self._measures.entry:
            largest = (tf.reduce_max(tf.abs(array)) for array in own.delta)
            entry = functools.reduce(tf.maximum, map(_as_float64, largest), entry)
        if self._measures.norm:
            squares = (tf.reduce_sum(tf.square(_at_least_float32(array))) for array in own.delta)
            norm = tf.sqrt(sum(map(_as_float64, squares)) + more_squares)
        outcome = tf.stack([_as_float64(local.loss), entry, norm])
        others = _scaled(own._replace(delta=[], metric_sums=[]), each.weight)
        delta = _scaled(own.delta, self._share(each, outcome))
        return others._replace(delta=delta, metric_sums=own.metric_sums), outcome

    def _share(self, each: EachClient, outcome: tf.Tensor) -> tf.Tensor:
        """Returns what the client's update is multiplied by in the sum."""
        if not self._measures.norm:
            return each.weight
        sizes, bounds = Sizes(*tf.unstack(outcome[1:])), Sizes(*tf.unstack(each.bounds))
        clipped = tf.where(sizes.norm > bounds.norm, bounds.norm / sizes.norm, 1)
        return _as_float64(each.weight) * _as_float64(sizes.entry <= bounds.entry) * clipped

    def _stack_batches(self, data: BlockData, steps: tf.Tensor) -> StackedBatches:
        starts, ends = tf.gather(data.step_starts, steps), tf.gather(data.step_starts, steps + 1)
        places = starts[..., None] + tf.range(self._steps.setup.local.batch_size)
        rows = tf.gather(data.order, tf.minimum(places, ends[..., None] - 1))
        flat = tf.nest.map_structure(
            lambda array: tf.reshape(array, [-1, array.shape[1:].num_elements()]), data.examples
        )
        return StackedBatches(gather(flat, rows), ends - starts)

    def _shaped(self, examples: Any) -> Any:
        """Undoes the flattening of rows, and joins the leading axes."""
        return tf.nest.map_structure(
            lambda array, like: tf.reshape(array, [-1, *like.shape[1:]]), examples, self._examples
        )


def is_huge(model: Any) -> bool:
    return 4 * weight_layers.count_parameters(model.trainable_weights) >= _HUGE_BYTES


def _next_of(number: tf.Tensor, choices: Sequence[int]) -> tf.Tensor:
    return tf.reduce_min(tf.where(number <= choices, choices, choices[-1]))


def at(nest: Any, index: tf.Tensor) -> Any:
    return tf.nest.map_structure(lambda array: array[index], nest)


def gather(nest: Any, rows: tf.Tensor) -> Any:
    return tf.nest.map_structure(lambda array: tf.gather(array, rows), nest)


def _scaled(nest: Any, factor: tf.Tensor) -> Any:
    return tf.nest.map_structure(lambda array: tf.cast(factor, array.dtype) * array, nest)


def _as_float64(value: tf.Tensor) -> tf.Tensor:
    return tf.cast(value, tf.float64)


def _at_least_float32(array: tf.Tensor) -> tf.Tensor:
    return tf.cast(array, tf.float32) if array.dtype.size < 4 else array
