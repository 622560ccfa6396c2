"""The engine for more than one machine: the local engine's blocks, on Ray actors."""

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from fedtrain.algorithms.work import ClientSetup, RoundResult, RoundWork
from fedtrain.backends.tensorflow import backend as runtime
from fedtrain.core.state import ModelWeights
from fedtrain.data.clients import Client
from fedtrain.engine.blocks import split_into_blocks
from fedtrain.engine.partial import Partial
from fedtrain.engines.ray import cluster as ray_cluster

if TYPE_CHECKING:  # The other ray_ modules import Ray, which `connect` must be first to do.
    from fedtrain.engines.ray.pool import ActorPool


class RayEngine:
    """An `Engine` whose bits are the local engine's: the same blocks, summed in the same order.

    The actors set TensorFlow up as it is in this process, so start it first.

    Args:
      setup: How clients train.
      address: The cluster to join. None starts Ray on this machine.
      workers: The most actors to keep. None is as many as the cluster has room for at the time.
    """

    def __init__(
        self, setup: ClientSetup, address: str | None = None, workers: int | None = None
    ) -> None:
        from fedtrain.backends.tensorflow.trainer import Worker

        self._worker = Worker(setup)  # For the first weights and the metrics. It runs no client.
        self._setup, self._workers = setup, workers
        self._pool: ActorPool | None = None
        self._serials = itertools.count()
        cpus = workers and workers * ray_cluster.cores_per_worker(runtime.describe())
        with contextlib.ExitStack() as stack:
            self._ray = stack.enter_context(ray_cluster.connect(address, cpus))
            from fedtrain.engines.ray.examples import SharedExamples

            self._examples = SharedExamples()
            self._cleanup = stack.pop_all()

    def initial_weights(self) -> ModelWeights:
        return self._worker.initial_weights()

    def start_workers(self, cohort: Sequence[Client]) -> None:
        """Starts enough for such a cohort, and waits until one has built the model and read data.

        The first round would do it too. Call it sooner to meet a mistake before anything is
        written, but after loading the user's algorithm, whose file is sent as well.
        """
        self._pool_for(cohort).wait_for_one(len(split_into_blocks(cohort)))

    def run_round(
        self, work: RoundWork, cohort: Sequence[Client], inputs: Mapping[str, Any] | None = None
    ) -> RoundResult:
        from fedtrain.engines.ray.dispatch import RayRound

        if not cohort:
            return self._worker.finish(work, cohort, Partial())
        serial, given = next(self._serials), inputs or {}
        stored_work = self._ray.put(work)  # Each node fetches it once, for all of its actors.

        def send(actor: Any, block: Sequence[Client]) -> Future[Any]:
            own_inputs = {client.id: given[client.id] for client in block if client.id in given}
            clients, arrays = self._examples.detach(block)
            call = actor.run_block.remote(serial, stored_work, clients, own_inputs, *arrays)
            return call.future()

        total = RayRound(self._pool_for(cohort), split_into_blocks(cohort), send).run()
        return self._worker.finish(work, cohort, total)

    def close(self) -> None:
        """Ends the actors, and Ray too if this engine started it."""
        self._cleanup.close()

    def _pool_for(self, cohort: Sequence[Client]) -> "ActorPool":
        from fedtrain.engines.ray.actor import Sample
        from fedtrain.engines.ray.pool import ActorPool
        from fedtrain.engines.ray.shipping import Parcel

        if self._pool is None:
            self._pool = ActorPool(Parcel.pack(self._setup), Sample.of(cohort), self._workers)
            self._cleanup.callback(self._pool.close)
        return self._pool
