"""The compiled function that trains a block of clients and sums their updates."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from fedtrain.backends import batching
from fedtrain.backends.batching import Feed
from fedtrain.backends.steps import Broadcast, ClientSteps, Progress, Sums
from fedtrain.backends.tensorflow import graphs
from fedtrain.backends.tensorflow import xla_rule as compilation
from fedtrain.backends.tensorflow.kernels.first_dense import FirstDense
from fedtrain.engine.blocks import MOST_CLIENTS
from fedtrain.models.building import KERAS_LOCK

# XLA compiles once for each shape, so it is fed one of these numbers of batches, not all used.
_CHUNK_STEPS = (2, 8, 64)
_CONVOLUTION_CHUNK_STEPS = (16,)  # They take seconds to compile, and dwarf the unused batches.


class _Batches(NamedTuple):
    """Batches of the run's usual size, along one or more leading axes."""

    examples: Any  # With flat rows, since XLA would copy images into a layout of its own.
    num_rows: Any  # Those past this number repeat the last.


class BlockFunction:
    """Trains a block's clients one after another. Any number of threads may call it at once.

    Sizes are values, not shapes, so uneven clients cause no new trace. Where XLA is used, a ragged
    batch is padded if the model allows it, and otherwise runs at its true size outside XLA.
    """

    def __init__(self, steps: ClientSteps) -> None:
        self._steps = steps
        model, size = steps.model.model, steps.setup.batch_size
        uses_xla = compilation.uses_xla(model, size)
        self._pads = uses_xla and compilation.ignores_masked_rows(model)
        self._xla_sizes = range(1 if self._pads else size, size + 1) if uses_xla else range(0)
        self._first_dense = (
            FirstDense.find(steps.model, size) if uses_xla and steps.is_plain_sgd else None
        )
        self._convolves = compilation.convolves(model)
        self._chunk_steps = _CONVOLUTION_CHUNK_STEPS if self._convolves else _CHUNK_STEPS
        self._functions: dict[bool, graphs.Function] = {}

    def __call__(
        self, broadcast: Broadcast, schedules: Sequence[batching.Schedule], weights: Sequence[float]
    ) -> Sums:
        arrays = batching.join(schedules, weights, self._xla_sizes)
        feed = Feed(*batching.map_examples(graphs.borrow, arrays))
        is_crowd = self._is_crowd(schedules, arrays)
        with KERAS_LOCK:
            if is_crowd not in self._functions:
                specs = tf.nest.map_structure(tf.TensorSpec.from_tensor, broadcast), _specs(feed)
                self._examples = specs[1].examples
                self._functions[is_crowd] = graphs.Function(
                    self._train_crowd if is_crowd else self._train_block,
                    *specs,
                    convolves=self._convolves,
                )
        return self._functions[is_crowd](broadcast, feed)

    def _is_crowd(self, schedules: Sequence[batching.Schedule], feed: Feed) -> bool:
        """Whether these are many clients that each fit in one window of the first layer."""
        return (
            self._first_dense is not None
            and MOST_CLIENTS // 2 <= len(schedules) <= MOST_CLIENTS
            and feed.num_xla_steps.sum() == feed.client_starts[-1]
            and feed.num_xla_steps.max() <= self._first_dense.window_steps
        )

    def _train_block(self, broadcast: Broadcast, feed: Feed) -> Sums:
        add_client = graphs.xla_function(self._steps.add_client)

        def client(index: tf.Tensor, sums: Sums) -> Sums:
            progress = self._train_client(broadcast, feed, index)
            return add_client(sums, broadcast, progress, feed.weights[index])

        return graphs.repeat(client, 0, tf.size(feed.weights), self._steps.empty_sums(broadcast))

    def _train_client(self, broadcast: Broadcast, feed: Feed, client: tf.Tensor) -> Progress:
        progress = self._steps.start(broadcast, feed.dropout_seeds[client])
        first, end = feed.client_starts[client], feed.client_starts[client + 1]
        longest = self._chunk_steps[-1]

        def chunk(index: tf.Tensor, progress: Progress) -> Progress:
            num_steps = tf.minimum(longest, num_xla_steps - index * longest)
            steps = tf.minimum(tf.range(_round_up(num_steps, self._chunk_steps)), num_steps - 1)
            batches = self._batches(feed, first + index * longest + steps)
            return graphs.xla_function(self._run_chunk)(broadcast, progress, batches, num_steps)

        def step(index: tf.Tensor, progress: Progress) -> Progress:
            rows = feed.order[feed.step_starts[index] : feed.step_starts[index + 1]]
            return self._steps.step(broadcast, progress, _gather(feed.examples, rows))

        if self._xla_sizes:
            num_xla_steps = feed.num_xla_steps[client]
            progress = graphs.repeat(chunk, 0, -(-num_xla_steps // longest), progress)
            first += num_xla_steps
        return graphs.repeat(step, first, end, progress)

    def _run_chunk(
        self, broadcast: Broadcast, progress: Progress, batches: _Batches, num_steps: tf.Tensor
    ) -> Progress:
        first = self._first_dense
        if first is None:
            step = functools.partial(self._step, self._steps, broadcast, batches)
            return graphs.repeat(step, 0, num_steps, progress)

        length = tf.minimum(first.window_steps, tf.size(batches.num_rows))
        windows = tf.nest.map_structure(
            lambda array: tf.reshape(array, [-1, length, *array.shape[1:]]), batches
        )

        def window(index: tf.Tensor, progress: Progress) -> Progress:
            batches = _at(windows, index)
            x, kernel = self._first_inputs(first, batches), first.slot(progress.trainable)
            count = tf.minimum(length, num_steps - index * length)
            step = self._window_step(first, broadcast, batches)
            progress, changes = first.run_window(step, x, x @ kernel, count, progress)
            kernel += first.change_of_kernel(x, changes)
            return progress._replace(trainable=first.with_slot(progress.trainable, kernel))

        return graphs.repeat(window, 0, -(-num_steps // length), progress)

    def _train_crowd(self, broadcast: Broadcast, feed: Feed) -> Sums:
        assert self._first_dense is not None
        count = tf.size(feed.weights)
        clients = tf.minimum(tf.range(MOST_CLIENTS), count - 1)
        per_client = feed.client_starts, feed.num_xla_steps, feed.dropout_seeds, feed.weights
        firsts, num_steps, seeds, weights = _gather(per_client, clients)
        lengths = [2**power for power in range(1, self._first_dense.window_steps.bit_length())]
        steps = tf.range(_round_up(tf.reduce_max(num_steps), lengths))
        batches = self._batches(feed, firsts[:, None] + tf.minimum(steps, num_steps[:, None] - 1))
        run = graphs.xla_function(self._run_crowd)
        return run(broadcast, batches, num_steps, seeds, weights, count)

    def _run_crowd(
        self,
        broadcast: Broadcast,
        batches: _Batches,
        num_steps: tf.Tensor,
        seeds: tf.Tensor,
        weights: tf.Tensor,
        count: tf.Tensor,
    ) -> Sums:
        """All start from one first kernel, so two products serve the block, and none copies it."""
        first = self._first_dense
        assert first is not None
        x, kernel = self._first_inputs(first, batches), first.slot(broadcast.trainable)
        inputs = tf.reshape(x, [MOST_CLIENTS, -1, x.shape[-1]])
        products = tf.reshape(x @ kernel, [MOST_CLIENTS, -1, kernel.shape[-1]])
        broadcast = broadcast._replace(trainable=first.with_slot(broadcast.trainable))

        def client(index: tf.Tensor, so_far: tuple[Sums, tf.Tensor]) -> tuple[Sums, tf.Tensor]:
            sums, all_changes = so_far
            progress, changes = first.run_window(
                self._window_step(first, broadcast, _at(batches, index)),
                inputs[index],
                products[index],
                num_steps[index],
                self._steps.start(broadcast, seeds[index]),
            )
            return (
                self._steps.add_client(sums, broadcast, progress, weights[index]),
                graphs.with_row(all_changes, index, weights[index] * changes),
            )

        start = self._steps.empty_sums(broadcast), tf.zeros_like(products)
        sums, changes = graphs.repeat(client, 0, count, start)
        return sums._replace(delta=first.with_slot(sums.delta, first.change_of_kernel(x, changes)))

    def _batches(self, feed: Feed, steps: tf.Tensor) -> _Batches:
        starts, ends = tf.gather(feed.step_starts, steps), tf.gather(feed.step_starts, steps + 1)
        places = starts[..., None] + tf.range(self._steps.setup.batch_size)
        rows = tf.gather(feed.order, tf.minimum(places, ends[..., None] - 1))
        flat = tf.nest.map_structure(
            lambda array: tf.reshape(array, [-1, array.shape[1:].num_elements()]), feed.examples
        )
        return _Batches(_gather(flat, rows), ends - starts)

    def _shaped(self, examples: Any) -> Any:
        """Undoes the flattening of rows, and joins the leading axes."""
        return tf.nest.map_structure(
            lambda array, like: tf.reshape(array, [-1, *like.shape[1:]]), examples, self._examples
        )

    def _step(
        self,
        steps: ClientSteps,
        broadcast: Broadcast,
        batches: _Batches,
        index: tf.Tensor,
        progress: Progress,
    ) -> Progress:
        examples, num_rows = _at(batches, index)
        return steps.step(
            broadcast, progress, self._shaped(examples), num_rows if self._pads else None
        )

    def _window_step(self, first: FirstDense, broadcast: Broadcast, batches: _Batches) -> Any:
        steps = dataclasses.replace(self._steps, model=first.model)
        return functools.partial(self._step, steps, broadcast, batches)

    def _first_inputs(self, first: FirstDense, batches: _Batches) -> tf.Tensor:
        return first.inputs(self._shaped(batches.examples)[0])


def _round_up(number: tf.Tensor, choices: Sequence[int]) -> tf.Tensor:
    return tf.reduce_min(tf.where(number <= choices, choices, choices[-1]))


def _at(nest: Any, index: tf.Tensor) -> Any:
    return tf.nest.map_structure(lambda array: array[index], nest)


def _gather(nest: Any, rows: tf.Tensor) -> Any:
    return tf.nest.map_structure(lambda array: tf.gather(array, rows), nest)


def _specs(feed: Feed) -> Feed:
    return tf.nest.map_structure(lambda t: tf.TensorSpec([None, *t.shape[1:]], t.dtype), feed)
