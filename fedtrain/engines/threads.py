"""The default engine: whole clients side by side on this machine's threads."""

import collections
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from fedtrain.algorithms.work import ClientSetup, RoundResult, RoundWork
from fedtrain.backends.tensorflow import backend as runtime
from fedtrain.core.state import ModelWeights
from fedtrain.data.clients import Client
from fedtrain.engine.blocks import split_into_blocks
from fedtrain.engine.partial import Partial

# A finished block waits in memory until those before it are added, so their number is bounded.
_BLOCKS_AHEAD_PER_WORKER = 6


class LocalEngine:
    """An `Engine` on threads. TensorFlow releases the interpreter's lock while they compute."""

    def __init__(self, setup: ClientSetup, workers: int | None = None) -> None:
        from fedtrain.backends.tensorflow.trainer import Worker

        self._worker = Worker(setup)
        self._num_threads = workers or runtime.default_workers()
        self._threads = ThreadPoolExecutor(self._num_threads, thread_name_prefix="fedtrain-client")

    def initial_weights(self) -> ModelWeights:
        return self._worker.initial_weights()

    def run_round(
        self, work: RoundWork, cohort: Sequence[Client], inputs: Mapping[str, Any] | None = None
    ) -> RoundResult:
        total = Partial()
        pending: collections.deque[Future[Partial]] = collections.deque()
        try:
            for block in split_into_blocks(cohort):
                if len(pending) == _BLOCKS_AHEAD_PER_WORKER * self._num_threads:
                    total.add(pending.popleft().result())
                pending.append(self._threads.submit(self._worker.run_block, work, block, inputs))
            while pending:
                total.add(pending.popleft().result())
        finally:
            for future in pending:
                future.cancel()
        return self._worker.finish(work, cohort, total)

    def close(self) -> None:
        """Does not wait for clients of a round that was given up."""
        self._threads.shutdown(wait=False, cancel_futures=True)
