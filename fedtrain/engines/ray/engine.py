"""The engine for more than one machine: the local engine's blocks, on Ray actors."""

import contextlib
import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from fedtrain.algorithms.results import ClientResults
from fedtrain.algorithms.work import ClientWork
from fedtrain.backends.protocol import Backend
from fedtrain.backends.trainer import ClientSetup
from fedtrain.core import frozen
from fedtrain.core.device import on_host
from fedtrain.data.clients import Client
from fedtrain.engines.base import TrainerEngine
from fedtrain.engines.ray import cluster

if TYPE_CHECKING:  # The other modules here import Ray, which `connect` must be first to do.
    from fedtrain.engines.ray.pool import ActorPool


class RayEngine(TrainerEngine):
    """An `Engine` whose bits are the local engine's: the same blocks, summed in the same order.

    Args:
      backend: The actors set theirs up like this one.
      setup: How clients train.
      address: The cluster to join. None starts Ray on this machine.
      workers: The most actors to keep. None is as many as the cluster has room for at the time.
    """

    def __init__(
        self,
        backend: Backend,
        setup: ClientSetup,
        address: str | None = None,
        workers: int | None = None,
    ) -> None:
        # For the first weights, the blocks and the metrics. It runs no client.
        super().__init__(backend.trainer(setup))
        self._backend, self._setup, self._workers = backend, setup, workers
        self._pool: ActorPool | None = None
        self._frozen: dict[int, tuple[Any, Any]] = {}  # By id: each weight, and its reference.
        self._serials = itertools.count()
        cpus = workers and workers * (backend.kernel_threads or 1)
        with contextlib.ExitStack() as stack:
            self._ray = stack.enter_context(cluster.connect(address, cpus))
            from fedtrain.engines.ray.examples import SharedExamples

            self._examples = SharedExamples()
            self._cleanup = stack.pop_all()

    def start_workers(self, cohort: Sequence[Client]) -> None:
        """Starts enough for such a cohort, and waits until one has built the model and read data.

        The first round would do it too. Call it sooner to meet a mistake before anything is
        written, but after loading the user's algorithm, whose file is sent as well.
        """
        self._pool_for(cohort).wait_for_one(len(self._trainer.split(cohort)))

    def run_clients(
        self, work: ClientWork, cohort: Sequence[Client], states: Mapping[str, Any] | None = None
    ) -> ClientResults:
        from fedtrain.engines.ray.dispatch import RayRound

        self._trainer.announce(work)
        if not cohort:
            return self._trainer.finish(cohort, ClientResults())
        serial, given = next(self._serials), states or {}
        if self.uses_gpu:
            work, given = on_host((work, given))
        # Each node fetches it once, for all of its actors.
        stored_work = self._ray.put(self._without_frozen(work))

        def send(actor: Any, block: Sequence[Client]) -> Future[Any]:
            own_states = {client.id: given[client.id] for client in block if client.id in given}
            clients, arrays = self._examples.detach(block)
            call = actor.run_block.remote(serial, stored_work, clients, own_states, *arrays)
            return call.future()

        dealing = RayRound(self._pool_for(cohort), self._trainer.split(cohort), send)
        return self._trainer.finish(cohort, dealing.run(self._trainer.device_for(work)))

    def close(self) -> None:
        """Ends the actors, and Ray too if this engine started it."""
        self._cleanup.close()

    def _without_frozen(self, work: ClientWork) -> ClientWork:
        """Stores each large frozen weight once, and refers to it in every round."""
        others = work.weights.non_trainable
        self._frozen = {
            id(weight): self._frozen.get(id(weight)) or (weight, self._ray.put(weight))
            for weight in filter(frozen.is_shared, others.values())
        }
        sent = {name: self._frozen.get(id(w), (w, w))[1] for name, w in others.items()}
        return dataclasses.replace(work, weights=work.weights._replace(non_trainable=sent))

    def _pool_for(self, cohort: Sequence[Client]) -> "ActorPool":
        from fedtrain.engines.ray.actor import DriverBackend, Sample
        from fedtrain.engines.ray.pool import ActorPool
        from fedtrain.engines.ray.shipping import PackedSetup

        if self._pool is None:
            self._pool = ActorPool(
                PackedSetup.pack(self._setup),
                Sample.of(cohort),
                DriverBackend.of(self._backend),
                self._workers,
            )
            self._cleanup.callback(self._pool.close)
        return self._pool
