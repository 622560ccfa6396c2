"""The default engine: blocks of clients side by side on this machine's threads."""

import collections
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from fedtrain.algorithms.work import ClientResults, ClientWork
from fedtrain.backends.trainer import Trainer
from fedtrain.core.state import ModelWeights
from fedtrain.data.clients import Client

# A finished block waits in memory until those before it are added, so their number is bounded.
_BLOCKS_AHEAD_PER_WORKER = 6


class ThreadEngine:
    """An `Engine` on threads. Backends release the interpreter's lock while they compute."""

    def __init__(self, trainer: Trainer, workers: int) -> None:
        self._trainer, self._workers = trainer, workers
        self._threads = ThreadPoolExecutor(workers, thread_name_prefix="fedtrain-client")

    def initial_weights(self) -> ModelWeights:
        return self._trainer.initial_weights()

    def run_clients(
        self, work: ClientWork, cohort: Sequence[Client], states: Mapping[str, Any] | None = None
    ) -> ClientResults:
        self._trainer.announce(work)
        total = ClientResults()
        pending: collections.deque[Future[ClientResults]] = collections.deque()
        try:
            for block in self._trainer.split(cohort):
                if len(pending) == _BLOCKS_AHEAD_PER_WORKER * self._workers:
                    total.add(pending.popleft().result())
                pending.append(
                    self._threads.submit(self._trainer.run_block, work, block, states or {})
                )
            while pending:
                total.add(pending.popleft().result())
        finally:
            for future in pending:
                future.cancel()
        return self._trainer.finish(cohort, total)

    def close(self) -> None:
        """Does not wait for clients of a round that was given up."""
        self._threads.shutdown(wait=False, cancel_futures=True)
