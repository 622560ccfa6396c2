"""Keeps as many actors as there is room and work for, while nodes come and go."""

import logging
import os
import time
from concurrent.futures import Future
from typing import Any

import ray
from ray import exceptions

from fedtrain.core.errors import FedtrainError
from fedtrain.core.machine import share_of_gpu
from fedtrain.engines.ray.actor import ClientActor, DriverBackend, Sample
from fedtrain.engines.ray.cluster import gpu_fraction, sharers_of_a_gpu
from fedtrain.engines.ray.shipping import PackedSetup

_log = logging.getLogger(__name__)

Actor = Any

POLL_SECS = 0.1
_COUNT_CLUSTER_EVERY_SECS = 1
_REPORT_WAITING_EVERY_SECS = 30
_FAILED_STARTS_PER_ACTOR = 3


class WorkerLostError(Exception):
    """The process or its node is gone. What it was asked can be asked of another."""


def result_of(future: Future[Any]) -> Any:
    """Returns an actor's answer. Our own errors come back without Ray's traceback."""
    try:
        return future.result()
    except exceptions.RayTaskError as error:
        if isinstance(error.cause, FedtrainError):
            raise error.cause from None
        raise
    except (
        exceptions.RayActorError,
        exceptions.ObjectLostError,
        exceptions.OutOfMemoryError,
        exceptions.NodeDiedError,
    ) as error:
        raise WorkerLostError(str(error).strip()) from error


class _PlacedActor(ClientActor):
    """Keeps to the part of a GPU that it asked for. Ray itself only counts."""

    def __init__(self, sharers: int, stays_on_cpu: bool) -> None:
        os.environ.update({"CUDA_VISIBLE_DEVICES": ""} if stays_on_cpu else share_of_gpu(sharers))


def _passed_over_a_gpu(driver: DriverBackend) -> bool:
    """A driver on the CPU of a node that has no GPU shows nothing about the other nodes."""
    if driver.description.get("device") != "CPU":
        return False
    here = ray.get_runtime_context().get_node_id()
    return any(node["NodeID"] == here and node["Resources"].get("GPU") for node in ray.nodes())


class ActorPool:
    """`ready` holds the actors that can take work."""

    def __init__(
        self, setup: PackedSetup, sample: Sample, driver: DriverBackend, workers: int | None
    ) -> None:
        self.ready: list[Actor] = []
        self._starting: dict[Future[Any], Actor] = {}
        self._start_arguments = ray.put(setup), ray.put(sample), driver
        self._workers = workers
        self._driver = driver.description
        self._cores = driver.kernel_threads
        self._stays_on_cpu = _passed_over_a_gpu(driver)
        self._needs: dict[str, float] = {"CPU": self._cores}
        if not self._stays_on_cpu and sharers_of_a_gpu(ray, 1, self._cores):
            self._needs["GPU"] = 1
        self._actor_class: Any = ray.remote(num_cpus=self._cores)(_PlacedActor)
        self._room, self._counted_at = 0, -float("inf")
        self._reported_at = time.monotonic()
        self._failed_starts = 0  # In a row.
        self._differences_reported: set[str] = set()

    def refresh(self, most_useful: int) -> list[Actor]:
        """Returns the actors that have just started. Asks for more if more could be kept busy."""
        num_before = len(self.ready)
        wanted = min(self._workers or self._room_in_cluster(), most_useful)
        for future in [future for future in self._starting if future.done()]:
            self._admit(future, self._starting.pop(future), wanted)
        # Actors beyond the cluster's room wait for it, which tells an autoscaler to add nodes.
        if (missing := wanted - len(self.ready) - len(self._starting)) > 0:
            self._ask_for(missing, wanted)
        if self.ready:
            self._reported_at = time.monotonic()
        elif time.monotonic() > self._reported_at + _REPORT_WAITING_EVERY_SECS:
            self._reported_at = time.monotonic()
            _log.warning(
                "Waiting for a Ray worker. Each needs %s, and the cluster has %s free.",
                self._amounts(self._needs),
                self._amounts(ray.available_resources()),
            )
        return self.ready[num_before:]

    def wait_for_one(self, most_useful: int) -> None:
        while not self.ready:
            self.refresh(most_useful)
            time.sleep(POLL_SECS)

    def discard(self, actor: Actor) -> None:
        self.ready.remove(actor)
        ray.kill(actor)  # It may only be cut off, and would keep its cores.

    def close(self) -> None:
        for actor in (*self.ready, *self._starting.values()):
            ray.kill(actor)
        self.ready, self._starting = [], {}

    def _ask_for(self, count: int, wanted: int) -> None:
        sharers = 0
        if "GPU" in self._needs:
            # Only --workers makes actors share. With every card lost, they wait for a new one.
            sharers = sharers_of_a_gpu(ray, wanted if self._workers else 1, self._cores) or 1
            self._needs["GPU"] = gpu_fraction(sharers)
        placed = self._actor_class.options(num_gpus=gpu_fraction(sharers))
        for _ in range(count):
            actor = placed.remote(sharers, self._stays_on_cpu)
            self._starting[actor.start.remote(*self._start_arguments).future()] = actor

    def _admit(self, future: Future[Any], actor: Actor, wanted: int) -> None:
        try:
            description = result_of(future)
        except WorkerLostError as error:
            ray.kill(actor)
            self._failed_starts += 1
            if not self.ready and self._failed_starts >= _FAILED_STARTS_PER_ACTOR * wanted:
                raise FedtrainError(
                    "Ray's workers keep dying as they start. Every node needs the same fedtrain "
                    f"as this machine, and memory for the backend. Ray says: {error}"
                ) from error
            return
        self._failed_starts = 0
        self.ready.append(actor)
        if not self._starting or len(self.ready).bit_count() == 1:  # Few lines for many actors.
            _log.info("Ray workers ready: %d", len(self.ready))
        differences = ", ".join(
            f"{name} {description.get(name)} (here {ours})"
            for name, ours in self._driver.items()
            if description.get(name) != ours
        )
        if differences and differences not in self._differences_reported:
            self._differences_reported.add(differences)
            _log.warning("A Ray worker has %s, so its rounding may differ.", differences)

    def _room_in_cluster(self) -> int:
        if time.monotonic() > self._counted_at + _COUNT_CLUSTER_EVERY_SECS:
            resources = ray.cluster_resources()
            self._room = min(int(resources.get(name, 0) // n) for name, n in self._needs.items())
            self._counted_at = time.monotonic()
        return max(self._room, 1)

    def _amounts(self, resources: dict[str, Any]) -> str:
        return " and ".join(f"{resources.get(name, 0):g} {name}" for name in self._needs)
