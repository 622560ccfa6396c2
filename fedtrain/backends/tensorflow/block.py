"""The compiled function that trains a block of clients and sums their updates."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from fedtrain.backends.batching import ClientBatches, rows_of_padding
from fedtrain.backends.passes import TrainingTotals
from fedtrain.backends.steps import LocalState, LocalSteps, ServerMessage, add_scaled
from fedtrain.backends.tensorflow import graphs, internals, xla_rule
from fedtrain.data.clients import Examples, count_rows, join_rows, map_examples
from fedtrain.models.building import KERAS_LOCK

# XLA compiles once for each shape, so a call is given one of these numbers of batches, and skips
# those that it does not need.
_STEPS_PER_CALL = (2, 8, 64)
# Some layers take seconds to compile, which costs far more than copying unused batches does.
_STEPS_PER_CALL_IF_SLOW_TO_COMPILE = (16,)


class BlockData(NamedTuple):
    """The examples and steps of several clients, end to end."""

    examples: Any
    order: Any
    step_starts: Any  # Into `order`, with one more entry for the end.
    client_starts: Any  # Into `step_starts`, likewise.
    num_xla_steps: Any  # Each client's leading steps whose sizes XLA takes.
    dropout_keys: Any
    weights: Any

    @classmethod
    def of(
        cls, clients: Sequence[ClientBatches], weights: Sequence[float], xla_sizes: range
    ) -> "BlockData":
        first_rows = _starts([count_rows(one.examples) for one in clients])
        in_xla = [[*itertools.takewhile(xla_sizes.__contains__, one.sizes)] for one in clients]
        orders = [one.order + first for one, first in zip(clients, first_rows, strict=False)]
        return cls(
            examples=join_rows(*(one.examples for one in clients)),
            order=np.concatenate(orders, dtype=np.int32),
            step_starts=_starts([size for one in clients for size in one.sizes]),
            client_starts=_starts([len(one.sizes) for one in clients]),
            num_xla_steps=np.array([*map(len, in_xla)], np.int32),
            dropout_keys=np.array([one.dropout_key for one in clients]),
            weights=np.array(weights, np.float32),
        )


class BlockTotals(NamedTuple):
    totals: TrainingTotals  # Summed over the clients, all but the metrics' times their weights.
    losses: Any  # Each client's, times its examples. Spare places may follow.


class StackedBatches(NamedTuple):
    """Batches of the run's usual size, along one or more leading axes."""

    examples: Any  # With flat rows, since XLA would copy images into a layout of its own.
    num_rows: Any  # The rows past this number repeat the last.


class BlockFunction:
    """Trains a block's clients one after another. Any number of threads may call it at once.

    Sizes are values, not shapes, so uneven clients cause no new trace. Where XLA is used, a short
    batch is padded if the model allows it and its examples are not huge, and otherwise runs at its
    true size outside XLA.
    """

    def __init__(self, steps: LocalSteps, examples: Examples) -> None:
        self._steps = steps
        model, size = steps.model.model, steps.setup.local.batch_size
        uses_xla = xla_rule.uses_xla(model, size)
        self._spare_batches = rows_of_padding(examples) // abs(size)
        self._pads = (
            uses_xla
            and steps.options.may_pad
            and self._spare_batches > 0
            and xla_rule.ignores_masked_rows(model, *examples[1:])
        )
        self._xla_sizes = range(1 if self._pads else size, size + 1) if uses_xla else range(0)
        self._convolves = xla_rule.convolves(model)
        self._looks_up_in_xla = uses_xla and xla_rule.looks_up_ids(model)
        is_slow = xla_rule.is_slow_to_compile(model)
        lengths = _STEPS_PER_CALL_IF_SLOW_TO_COMPILE if is_slow else _STEPS_PER_CALL
        longest = 1 << (max(self._spare_batches, 1).bit_length() - 1)
        self._lengths = tuple(sorted({min(length, longest) for length in lengths}))
        self._functions: dict[Callable[..., Any], graphs.Function] = {}

    def __call__(
        self, message: ServerMessage, clients: Sequence[ClientBatches], weights: Sequence[float]
    ) -> BlockTotals:
        found = self._call(message, BlockData.of(clients, weights, self._xla_sizes))
        if self._looks_up_in_xla and not np.isfinite(internals.view(found.losses)).all():
            # If an id out of range is the cause, the same steps outside XLA raise an error.
            self._call(message, BlockData.of(clients, weights, range(0)))
        return found

    def _call(self, message: ServerMessage, arrays: BlockData) -> BlockTotals:
        data = BlockData(*map_examples(internals.borrow, arrays))
        train = self._graph_code_for(arrays)
        with KERAS_LOCK:
            if train not in self._functions:
                specs = tf.nest.map_structure(tf.TensorSpec.from_tensor, message), _specs(data)
                self._examples = specs[1].examples
                self._functions[train] = graphs.Function(train, *specs, convolves=self._convolves)
        return self._functions[train](message, data)

    def _graph_code_for(self, data: BlockData) -> Callable[..., BlockTotals]:
        return self._train_block

    def _train_block(self, message: ServerMessage, data: BlockData) -> BlockTotals:
        add_client, count = graphs.xla_function(self._add_client), tf.size(data.weights)
        places = tf.range(count)

        def client(index: tf.Tensor, so_far: BlockTotals) -> BlockTotals:
            local = self._train_client(message, data, index)
            return BlockTotals(
                add_client(so_far.totals, message, local, data.weights[index]),
                tf.where(places == index, local.loss, so_far.losses),
            )

        start = BlockTotals(self._no_totals(message), tf.zeros_like(data.weights))
        return graphs.repeat(client, 0, count, start)

    def _train_client(
        self, message: ServerMessage, data: BlockData, client: tf.Tensor
    ) -> LocalState:
        local = self._steps.start(message, data.dropout_keys[client])
        first, end = data.client_starts[client], data.client_starts[client + 1]
        longest = self._lengths[-1]

        def call_xla(index: tf.Tensor, local: LocalState) -> LocalState:
            num_steps = tf.minimum(longest, num_xla_steps - index * longest)
            steps = tf.minimum(tf.range(round_up(num_steps, self._lengths)), num_steps - 1)
            batches = self._stack_batches(data, first + index * longest + steps)
            return graphs.xla_function(self._run_steps)(message, local, batches, num_steps)

        def step(index: tf.Tensor, local: LocalState) -> LocalState:
            rows = data.order[data.step_starts[index] : data.step_starts[index + 1]]
            return self._steps.step(message, local, gather(data.examples, rows))

        if self._xla_sizes:
            num_xla_steps = data.num_xla_steps[client]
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

    def _no_totals(self, message: ServerMessage) -> TrainingTotals:
        start = self._steps.start(message, tf.zeros(2, tf.int64))
        totals = self._steps.totals(message, start)
        return tf.nest.map_structure(lambda like: tf.zeros(like.shape, like.dtype), totals)

    def _add_client(
        self, totals: TrainingTotals, message: ServerMessage, local: LocalState, weight: tf.Tensor
    ) -> TrainingTotals:
        client = self._steps.totals(message, local)
        weighted = tf.nest.map_structure(
            lambda total, value: add_scaled([total], [value], weight)[0],
            totals._replace(metric_sums=[]),
            client._replace(metric_sums=[]),
        )
        return weighted._replace(metric_sums=add_scaled(totals.metric_sums, client.metric_sums, 1))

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


def round_up(number: tf.Tensor, choices: Sequence[int]) -> tf.Tensor:
    return tf.reduce_min(tf.where(number <= choices, choices, choices[-1]))


def at(nest: Any, index: tf.Tensor) -> Any:
    return tf.nest.map_structure(lambda array: array[index], nest)


def gather(nest: Any, rows: tf.Tensor) -> Any:
    return tf.nest.map_structure(lambda array: tf.gather(array, rows), nest)


def _starts(sizes: Sequence[int]) -> np.ndarray:
    return np.cumsum([0, *sizes], dtype=np.int32)


def _specs(data: BlockData) -> BlockData:
    return tf.nest.map_structure(lambda t: tf.TensorSpec([None, *t.shape[1:]], t.dtype), data)
