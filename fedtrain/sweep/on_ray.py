"""Runs cells as Ray tasks. A cell whose node is lost is resumed on another."""

import contextlib
import logging
import socket
import sys
from collections.abc import Callable, Sequence
from typing import Any

from fedtrain.core.errors import UsageError
from fedtrain.core.machine import share_of_gpu
from fedtrain.engines.ray.cluster import connect, gpu_fraction, sharers_of_a_gpu
from fedtrain.storage.folder import open_folder
from fedtrain.sweep.cards import how_shared
from fedtrain.sweep.cell_process import Job, Outcome
from fedtrain.sweep.on_machine import run_locally
from fedtrain.sweep.plan import PLAN_FILE

_RETRIES_AFTER_A_LOSS = 20
_SECS_TO_SAVE = 60
_MOST_PENDING = 2000  # Each wait costs time for every task that it names.
_log = logging.getLogger(__name__)


def run_on_ray(
    jobs: Sequence[Job],
    parallel: int | None,
    on_end: Callable[[Outcome], None],
    *,
    address: str | None,
    cores_per_cell: int,
) -> None:
    """Without `parallel`, runs as many cells at once as the cluster has cores and GPUs for."""
    # Ray prints its news of lost nodes, and standard output is for the table.
    with contextlib.redirect_stdout(sys.stderr), connect(address) as ray:
        largest = max(node["Resources"].get("CPU", 0) for node in ray.nodes())
        if 0 < largest < cores_per_cell:
            raise UsageError(
                f"A cell would need {cores_per_cell} cores, and the cluster's largest node has "
                f"{largest:g}. Lower --workers."
            )
        if not largest:
            _log.warning("The cluster has no cores yet. The cells wait for a node to join.")
        at_once = min(parallel or 1, sum(job.can_use_gpu for job in jobs))
        if sharers := sharers_of_a_gpu(ray, at_once, cores_per_cell):
            _log.info("Cells run on the cluster's GPUs, %s", how_shared(sharers))
        task = ray.remote(num_cpus=cores_per_cell, max_retries=_RETRIES_AFTER_A_LOSS)(_run_cell)
        waiting, running = list(reversed(jobs)), dict[Any, Job]()
        try:
            while waiting or running:
                while waiting and len(running) < (parallel or _MOST_PENDING):
                    job = waiting.pop()
                    on_its_card = sharers if job.can_use_gpu else 0
                    placed = task.options(num_gpus=gpu_fraction(on_its_card))
                    running[placed.remote(job, on_its_card)] = job
                for done in ray.wait(list(running), timeout=1)[0]:
                    on_end(_outcome(ray, done, running.pop(done)))
        except BaseException:
            with contextlib.suppress(Exception):  # The cluster itself may be what failed.
                for pending in running:
                    ray.cancel(pending)
                ray.wait(list(running), num_returns=len(running), timeout=_SECS_TO_SAVE)
            raise


def _outcome(ray: Any, done: Any, job: Job) -> Outcome:
    try:
        return ray.get(done)
    except ray.exceptions.RayError as error:
        return Outcome(job.name, 1, str(error).strip().rpartition("\n")[2])


def _run_cell(job: Job, sharers: int) -> Outcome:
    """Ray has named the task's card in CUDA_VISIBLE_DEVICES, but limits no memory."""
    if not open_folder(job.sweep_dir).entry(PLAN_FILE):
        return Outcome(
            job.name,
            2,
            f"The node {socket.gethostname()} cannot see {job.sweep_dir}. Give --root_output_dir a "
            "shared folder, or an s3:// or gs:// address.",
        )
    outcomes: list[Outcome] = []
    # Cancelling the task interrupts this, which saves.
    run_locally([job], [share_of_gpu(sharers)], outcomes.append)
    return outcomes[0]
