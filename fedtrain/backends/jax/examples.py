"""Puts a block's examples on a device: from the host, or from a copy of all data that it keeps.

Either way the block's program gets the same array, so the choice changes no bit.
"""

import functools
import itertools
import logging
import threading
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedtrain.backends.batching import ClientBatches, bytes_a_row, pack, padded_rows, with_weights
from fedtrain.backends.jax import memory
from fedtrain.backends.jax.programs import Programs, round_up
from fedtrain.data.clients import (
    ArrayClient,
    Client,
    Examples,
    count_rows,
    join_rows,
    map_examples,
    take_rows,
)

_log = logging.getLogger(__name__)

# Padding a block up to so many bytes, or rows, costs less than compiling another shape.
_SMALL_CLIENT_BYTES, _SMALL_BLOCK_BYTES_ON_A_GPU, _SMALL_ROWS = 2**18, 2**25, 2**14
_CHUNK_BYTES = 2**25  # The host has no more than this at a time of the data that a GPU keeps.
_SHARE_FOR_DATA = 0.25  # Of the memory that the process may use on the card.
_CLIENTS_SAMPLED = 64  # To estimate the size of data that may be far too large to count.


def from_host(
    programs: Programs, clients: Sequence[ClientBatches], count: int, on_gpu: bool
) -> Examples:
    """Returns the clients' examples end to end, and padded, for a block of `count` places."""
    examples = [client.examples for client in clients]
    total = sum(map(count_rows, examples))
    if not on_gpu:
        wanted = _capacity(examples[0], total, count * _SMALL_CLIENT_BYTES)
        joined = _joined(examples, padded_rows(examples[0], total, wanted))
        return jax.device_put(joined, programs.device)
    joined = _joined(examples, padded_rows(examples[0], total, round_up(total)))
    return _gathered(programs, joined, np.arange(total))


class HeldExamples:
    """All of a population's examples on each GPU that uses them, if there is room."""

    def __init__(self, population: Sequence[Client]) -> None:
        """The clients must load the same examples each time."""
        self._population = population
        self._lock = threading.Lock()
        self._copies: dict[Any, Examples | None] = {}  # By device.
        self._firsts: dict[str, int] = {}  # Each client's first row.

    def is_on(self, programs: Programs) -> bool:
        """The first call for a device reads all the data, if it fits."""
        with self._lock:
            if programs.device not in self._copies:
                self._copies[programs.device] = self._copy_to(programs)
            return self._copies[programs.device] is not None

    def stand_in(self, client: Client, with_labels: bool) -> Client:
        """Returns the client with examples that are all zeros, and take no memory."""
        x, y, weights = with_weights(self._blanks[client.num_examples])
        return ArrayClient(
            client.id, x, client.load()[1] if with_labels else y, sample_weight=weights
        )

    def of_block(self, programs: Programs, clients: Sequence[ClientBatches]) -> Examples:
        sizes = np.array([count_rows(client.examples) for client in clients])
        firsts = np.array([self._firsts[client.client_id] for client in clients])
        rows = np.arange(sizes.sum()) + np.repeat(firsts - (sizes.cumsum() - sizes), sizes)
        return _gathered(programs, self._copies[programs.device], rows)

    def _copy_to(self, programs: Programs) -> Examples | None:
        population = self._population
        sample = population[:: max(len(population) // _CLIENTS_SAMPLED, 1)]
        if (first := next(pack(sample, 1), None)) is None:
            return None
        row = first.examples

        def fits(num_rows: float) -> bool:
            size = int(num_rows * bytes_a_row(row))
            return memory.has_room_to_keep(programs.device, size, _SHARE_FOR_DATA)

        clients: Sequence[Client] = ()
        if fits(np.mean([client.num_examples for client in sample]) * len(population)):
            clients = list(population)
        sizes = [client.num_examples for client in clients]
        if not clients or not fits(total := sum(sizes)) or total >= 2**31:
            _log.info("The data is too large to stay on the GPU, so each cohort is sent there.")
            return None
        self._firsts = dict(
            zip((c.id for c in clients), itertools.accumulate([0, *sizes]), strict=False)
        )
        blank = map_examples(
            lambda a: np.broadcast_to(np.zeros((), a.dtype), (max(sizes), *a.shape[1:])), row
        )
        self._blanks = {size: take_rows(blank, slice(size)) for size in set(sizes)}
        chunk = min(max(_CHUNK_BYTES // bytes_a_row(row), 1), total)
        zeros = functools.partial(_zeros, total + -total % chunk)
        held = programs.run(("zeros", total), zeros, row)
        for place, batch in enumerate(pack(clients, chunk)):
            rows = _joined([batch.examples], chunk)
            held = programs.run("write", _written, held, rows, place * chunk, donate_argnums=0)
        return jax.block_until_ready(held)


def _capacity(examples: Examples, total: int, small_bytes: int) -> int:
    return round_up(total, min(small_bytes // bytes_a_row(examples), _SMALL_ROWS))


def _joined(examples: Sequence[Examples], num_rows: int) -> Examples:
    spare = num_rows - sum(map(count_rows, examples))
    zeros = map_examples(lambda a: np.zeros((spare, *a.shape[1:]), a.dtype), examples[0])
    return join_rows(*examples, *[zeros] * bool(spare))


def _gathered(programs: Programs, examples: Any, rows: np.ndarray) -> Examples:
    # The dtypes are the device's, so that the host's 64-bit ones give the same shape.
    narrow = map_examples(
        lambda a: np.empty((0, *a.shape[1:]), jax.dtypes.result_type(a)), examples
    )
    padded = np.zeros(_capacity(narrow, len(rows), _SMALL_BLOCK_BYTES_ON_A_GPU), np.int32)
    padded[: len(rows)] = rows
    return programs.run("gather", take_rows, examples, padded)


def _zeros(num_rows: int, like: Examples) -> Examples:
    return map_examples(lambda array: jnp.zeros((num_rows, *array.shape[1:]), array.dtype), like)


def _written(held: Examples, rows: Examples, first: Any) -> Examples:
    write = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=first, axis=0)
    return map_examples(write, held, rows)
