"""One round on Ray: deals blocks to actors, deals again those that are lost, and sums in order.

The driver's work on one block does not grow with the number of actors, so it can keep many busy.
"""

import collections
import copy
import dataclasses
import heapq
import logging
import queue
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from fedtrain.algorithms.results import ClientResults
from fedtrain.core.device import HOST, Device
from fedtrain.core.errors import FedtrainError
from fedtrain.data.clients import Client
from fedtrain.engines.ray.pool import POLL_SECS, Actor, ActorPool, WorkerLostError, result_of

_log = logging.getLogger(__name__)

# A finished block waits in memory until those before it are added, so their number is bounded.
_BLOCKS_AHEAD_PER_WORKER = 8
_MOST_LOSSES_OF_A_BLOCK = 4


class RayRound:
    """`send(actor, block)` starts a block on an actor, and returns the future of its results."""

    def __init__(
        self,
        pool: ActorPool,
        blocks: Sequence[Sequence[Client]],
        send: Callable[[Actor, Sequence[Client]], Future[Any]],
    ) -> None:
        self._pool, self._blocks, self._send = pool, blocks, send
        self._undealt = list(range(len(blocks)))  # A heap.
        self._held: dict[Actor, list[int]] = {}  # In the order that the actor runs them.
        # The actors that hold no block, one and two. Dicts serve as ordered sets.
        self._holding: tuple[dict[Actor, None], ...] = ({}, {}, {})
        self._answers: queue.SimpleQueue[tuple[Actor, int, Future[Any]]] = queue.SimpleQueue()
        self._finished: dict[int, ClientResults] = {}
        self._num_added = 0
        self._losses: collections.Counter[int] = collections.Counter()
        for actor in pool.ready:
            self._hold(actor, [])

    def run(self, device: Device = HOST) -> ClientResults:
        total = ClientResults(device=device)
        next_refresh = 0.0
        while self._num_added < len(self._blocks):
            if time.monotonic() >= next_refresh:
                for actor in self._pool.refresh(len(self._blocks)):
                    self._hold(actor, [])
                next_refresh = time.monotonic() + POLL_SECS
            self._deal()
            if self._num_added in self._finished:
                total.add(_copied_out_of_the_store(self._finished.pop(self._num_added)))
                self._num_added += 1
            else:
                self._collect()
        return total

    def _deal(self) -> None:
        """Gives each actor a block, and a next one to fetch meanwhile unless the end is near."""
        limit = self._num_added + _BLOCKS_AHEAD_PER_WORKER * len(self._held)
        for actors, reserve in zip(self._holding, (0, len(self._held)), strict=False):
            while actors and len(self._undealt) > reserve and self._undealt[0] < limit:
                self._give(next(iter(actors)), heapq.heappop(self._undealt))

    def _give(self, actor: Actor, index: int) -> None:
        self._hold(actor, [*self._release(actor), index])
        answers = self._answers  # A future that outlives the round must not keep its blocks.
        future = self._send(actor, self._blocks[index])
        future.add_done_callback(lambda done: answers.put((actor, index, done)))

    def _collect(self) -> None:
        try:
            # Unlike `ray.wait`, this lets the loop's signal handlers raise.
            actor, index, future = self._answers.get(timeout=POLL_SECS)
        except queue.Empty:
            return
        if actor not in self._held:  # Lost, and its blocks were dealt again.
            return
        try:
            self._finished[index] = result_of(future)
        except WorkerLostError as error:
            self._take_back(actor, error)
        else:
            self._hold(actor, [other for other in self._release(actor) if other != index])

    def _take_back(self, actor: Actor, error: WorkerLostError) -> None:
        self._pool.discard(actor)
        indices = self._release(actor)
        for index in indices:
            heapq.heappush(self._undealt, index)
        running = indices[0]
        self._losses[running] += 1
        if self._losses[running] == _MOST_LOSSES_OF_A_BLOCK:
            names = ", ".join(client.id for client in self._blocks[running])
            raise FedtrainError(
                f"{_MOST_LOSSES_OF_A_BLOCK} Ray workers died in turn on the clients {names}. If "
                "they ran out of memory, lower --workers, --client_batch_size or "
                f"--max_elements_per_client. Ray says: {error}"
            ) from error
        count = sum(len(self._blocks[index]) for index in indices)
        _log.warning("Lost a Ray worker. Clients to run again elsewhere: %d", count)

    def _hold(self, actor: Actor, indices: list[int]) -> None:
        self._held[actor] = indices
        self._holding[len(indices)][actor] = None

    def _release(self, actor: Actor) -> list[int]:
        indices = self._held.pop(actor)
        del self._holding[len(indices)][actor]
        return indices


def _copied_out_of_the_store(block: ClientResults) -> ClientResults:
    """Arrays from Ray point into its store: they would pin it, and dangle once Ray has stopped."""
    kept = ("each_delta", "each_others", "client_states", "blank_example")
    return dataclasses.replace(
        block, **{name: copy.deepcopy(getattr(block, name)) for name in kept}
    )
