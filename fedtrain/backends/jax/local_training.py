"""A client's pass over its batches as a JAX function, whose sizes are values where they can be."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fedtrain.backends.batching import ClientBatches, padded_rows
from fedtrain.backends.client import TrainingTotals
from fedtrain.backends.jax.programs import round_up
from fedtrain.backends.steps import LocalState, LocalSteps, ServerMessage
from fedtrain.data.clients import map_examples, take_rows

_SMALL_BYTES = 2**18  # Padding a client up to this costs less than compiling another shape.


class BatchSizes(NamedTuple):
    """The sizes of batch that a program has code for."""

    first: int
    later: tuple[int, ...] = ()  # Of any steps after the leading ones of size `first`.
    are_padded: bool = False  # Then every batch is filled up to `first`, and masked.

    @classmethod
    def exact(cls, client: ClientBatches) -> "BatchSizes":
        later = itertools.dropwhile(client.sizes[0].__eq__, client.sizes)
        return cls(client.sizes[0], tuple(sorted(set(later))))

    @classmethod
    def padded(cls, client: ClientBatches, usual: int) -> "BatchSizes":
        largest = max(client.sizes)
        wanted = usual if largest <= usual else round_up(largest)
        return cls(padded_rows(client.examples, largest, wanted), are_padded=True)


class ClientData(NamedTuple):
    """Clients' examples and steps, padded to one shape and stacked along a first axis."""

    examples: Any
    rows: Any  # For each step, the examples of its batch. Padding repeats the last.
    sizes: Any  # For each step, the true size of its batch.
    num_leading_steps: Any  # Those that take the code of `BatchSizes.first`.
    num_steps: Any
    num_examples: Any
    dropout_key: Any

    @classmethod
    def of(cls, clients: Sequence[ClientBatches], sizes: BatchSizes, count: int) -> "ClientData":
        """Any places past `clients`, up to `count`, are for clients that take no step."""
        row_bytes = sum(array[:1].nbytes for array in jax.tree.leaves(clients[0].examples))
        most_rows = max(len(client.examples[1]) for client in clients)
        capacity = round_up(most_rows, _SMALL_BYTES // max(row_bytes, 64))
        capacity = padded_rows(clients[0].examples, most_rows, capacity)
        # The number of steps follows the capacity, so that the two give few shapes between them.
        most_steps = max(len(client.sizes) for client in clients)
        epochs = max(-(-len(client.order) // len(client.examples[1])) for client in clients)
        steps = max(-(-capacity * round_up(epochs) // sizes.first), 1)
        steps = steps if most_steps <= steps else round_up(most_steps)
        width = max((sizes.first, *sizes.later))

        def stack(*arrays: np.ndarray) -> np.ndarray:
            stacked = np.zeros((count, capacity, *arrays[0].shape[1:]), arrays[0].dtype)
            for place, array in zip(stacked, arrays, strict=False):
                place[: len(array)] = array
            return stacked

        data = cls(
            map_examples(stack, *(client.examples for client in clients)),
            *(
                np.zeros((count, *shape), np.int32)
                for shape in [(steps, width), (steps,), (), (), (), (2,)]
            ),
        )
        for place, client in enumerate(clients):
            ends, num_steps = np.cumsum(client.sizes)[:, None], len(client.sizes)
            starts = ends - np.array(client.sizes)[:, None]
            data.rows[place, :num_steps] = client.order[
                np.minimum(starts + np.arange(width), ends - 1)
            ]
            data.sizes[place, :num_steps] = client.sizes
            leading = len([*itertools.takewhile(sizes.first.__eq__, client.sizes)])
            data.num_leading_steps[place] = num_steps if sizes.are_padded else leading
            data.num_steps[place], data.num_examples[place] = num_steps, len(client.order)
            data.dropout_key[place] = client.dropout_key
        return data


def run_pass(
    steps: LocalSteps, sizes: BatchSizes, message: ServerMessage, data: ClientData
) -> TrainingTotals:
    """`data` is one client's. Its numbers of steps are values, so uneven clients share the code."""

    def step(size: int, index: Any, local: LocalState) -> LocalState:
        batch = take_rows(data.examples, data.rows[index, :size])
        new = steps.step(message, local, batch, data.sizes[index] if sizes.are_padded else None)
        return jax.tree.map(lambda value, old: jnp.asarray(value, old.dtype), new, local)

    def later_step(index: Any, local: LocalState) -> LocalState:
        which = jnp.argmax(jnp.array(sizes.later) == data.sizes[index])
        return jax.lax.switch(
            which, [functools.partial(step, n) for n in sizes.later], index, local
        )

    local = steps.start(message, data.dropout_key)
    local = jax.lax.fori_loop(
        0, data.num_leading_steps, functools.partial(step, sizes.first), local
    )
    if sizes.later:
        local = jax.lax.fori_loop(data.num_leading_steps, data.num_steps, later_step, local)
    return steps.totals(message, local)
