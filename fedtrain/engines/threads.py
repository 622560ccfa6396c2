"""The default engine: blocks of clients side by side on this machine's threads."""

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from fedtrain.algorithms.results import ClientResults
from fedtrain.algorithms.work import ClientWork
from fedtrain.backends.trainer import LoadedBlock, Trainer
from fedtrain.data.clients import Client
from fedtrain.engines.base import TrainerEngine

# A finished block waits in memory until those before it are added, so their number is bounded.
_BLOCKS_AHEAD_PER_WORKER = 6
_BYTES_AHEAD_PER_WORKER = 192 << 20


class _Ahead(NamedTuple):
    round_num: int
    client_ids: list[str]
    loaded: dict[int, LoadedBlock]  # By the block's place.


class ThreadEngine(TrainerEngine):
    """An `Engine` on threads. Backends release the interpreter's lock while they compute.

    Args:
      trainer: Runs the blocks.
      workers: The number of threads.
      upcoming: Returns the clients that will report in a round, where that is known beforehand.
        While a GPU trains one cohort, the host then loads the next.
    """

    def __init__(
        self,
        trainer: Trainer,
        workers: int,
        upcoming: Callable[[int], Sequence[Client]] | None = None,
    ) -> None:
        super().__init__(trainer)
        self._upcoming = upcoming
        fitting = max(_BYTES_AHEAD_PER_WORKER // trainer.update_bytes, 1)
        self._most_pending = workers * min(fitting, _BLOCKS_AHEAD_PER_WORKER)
        self._threads = ThreadPoolExecutor(workers, thread_name_prefix="fedtrain-client")
        self._loader = ThreadPoolExecutor(1, thread_name_prefix="fedtrain-loader")
        self._ahead: Future[_Ahead] | None = None

    def run_clients(
        self, work: ClientWork, cohort: Sequence[Client], states: Mapping[str, Any] | None = None
    ) -> ClientResults:
        self._trainer.announce(work)
        total = ClientResults(device=self._trainer.device_for(work))
        blocks, loaded = self._trainer.split(cohort), self._loaded_ahead(work, cohort)

        def run(place: int) -> ClientResults:
            block = loaded.pop(place, None) or self._trainer.load_block(work, blocks[place], place)
            if place == len(blocks) - 1 and self._upcoming and self.uses_gpu:
                self._ahead = self._loader.submit(self._load_ahead, work, self._upcoming)
            return self._trainer.run_block(work, block, states or {})

        pending: collections.deque[Future[ClientResults]] = collections.deque()
        try:
            for place in range(len(blocks)):
                if len(pending) == self._most_pending:
                    total.add(pending.popleft().result())
                pending.append(self._threads.submit(run, place))
            while pending:
                total.add(pending.popleft().result())
        finally:
            for future in pending:
                future.cancel()
        return self._trainer.finish(cohort, total)

    def close(self) -> None:
        """Does not wait for clients of a round that was given up."""
        for threads in (self._threads, self._loader):
            threads.shutdown(wait=False, cancel_futures=True)

    def _load_ahead(self, work: ClientWork, upcoming: Callable[[int], Sequence[Client]]) -> _Ahead:
        """Loads a block for each GPU. The others are loaded while those train."""
        work = dataclasses.replace(work, round_num=work.round_num + 1)
        cohort = upcoming(work.round_num)
        blocks = enumerate(self._trainer.split(cohort)[: self._trainer.num_gpus])
        loaded = {place: self._trainer.load_block(work, block, place) for place, block in blocks}
        return _Ahead(work.round_num, [client.id for client in cohort], loaded)

    def _loaded_ahead(self, work: ClientWork, cohort: Sequence[Client]) -> dict[int, LoadedBlock]:
        future, self._ahead = self._ahead, None
        if future is None or future.exception():  # If the cause is still there, it shows again.
            return {}
        round_num, ids, loaded = future.result()
        return loaded if (round_num, ids) == (work.round_num, [c.id for c in cohort]) else {}
