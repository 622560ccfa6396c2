"""A client's pass over its batches as a JAX function, whose sizes are values where they can be."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fedtrain.backends.batching import ClientBatches, padded_rows
from fedtrain.backends.jax.programs import round_up
from fedtrain.backends.passes import TrainingTotals
from fedtrain.backends.steps import LocalState, LocalSteps, ServerMessage
from fedtrain.data.clients import Examples, count_rows, take_rows

_SMALL_TABLE = 2**16  # Padding `Schedule.rows` up to this costs less than compiling another shape.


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


class Schedule(NamedTuple):
    """Clients' steps, padded to one shape and stacked along a first axis."""

    rows: Any  # For each step, its batch among the block's examples. Padding repeats the last row.
    sizes: Any  # For each step, the true size of its batch.
    num_leading_steps: Any  # Those that take the code of `BatchSizes.first`.
    num_steps: Any
    num_examples: Any
    dropout_key: Any

    @classmethod
    def of(cls, clients: Sequence[ClientBatches], sizes: BatchSizes, count: int) -> "Schedule":
        """The examples lie end to end. Places past `clients`, up to `count`, take no step."""
        width, num_steps = max((sizes.first, *sizes.later)), [len(c.sizes) for c in clients]
        steps = round_up(max(num_steps), min(_SMALL_TABLE // count, _SMALL_TABLE // 4) // width)
        shapes = (steps, width), (steps,), (), (), (), (2,)
        new, used = cls(*(np.zeros((count, *s), np.int32) for s in shapes)), slice(len(clients))
        new.num_steps[used], new.num_leading_steps[used] = num_steps, num_steps
        new.num_examples[used] = [len(client.order) for client in clients]
        new.dropout_key[used] = [client.dropout_key for client in clients]
        if not sizes.are_padded:
            leading = (itertools.takewhile(sizes.first.__eq__, client.sizes) for client in clients)
            new.num_leading_steps[used] = [len([*each]) for each in leading]

        # All of the block's steps at once, since a round may have thousands of small clients.
        is_taken = np.arange(steps) < new.num_steps[:, None]
        new.sizes[is_taken] = taken = np.array([n for client in clients for n in client.sizes])
        firsts = np.cumsum([0, *(count_rows(client.examples) for client in clients[:-1])])
        order = np.concatenate([client.order for client in clients])
        order += np.repeat(firsts, new.num_examples[used])
        ends = taken.cumsum()[:, None]
        new.rows[is_taken] = order[np.minimum(ends - taken[:, None] + np.arange(width), ends - 1)]
        return new


def run_pass(
    steps: LocalSteps, sizes: BatchSizes, message: ServerMessage, examples: Examples, data: Schedule
) -> TrainingTotals:
    """`data` is one client's. Its numbers of steps are values, so uneven clients share the code."""

    def step(size: int, index: Any, local: LocalState) -> LocalState:
        batch = take_rows(examples, data.rows[index, :size])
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
