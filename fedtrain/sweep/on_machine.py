"""Runs cells side by side on this machine."""

import concurrent.futures
import os
import queue
from collections.abc import Callable, Mapping, Sequence

from fedtrain.core.machine import usable_cores
from fedtrain.sweep.cell_process import CellProcess, Job, Outcome

_BYTES_PER_CELL = 2 << 30  # TensorFlow, with a model and data of the usual size.


def cells_that_fit(cores_per_cell: int) -> int:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(1, min(usable_cores() // cores_per_cell, memory // _BYTES_PER_CELL))


def run_locally(
    jobs: Sequence[Job], variables: Sequence[Mapping[str, str]], on_end: Callable[[Outcome], None]
) -> None:
    """Keeps a process for each entry of `variables`, which is added to its environment.

    Interrupted by an exception, it lets the cells in flight save before passing that on.
    """
    workers = [CellProcess(own) for own in variables]
    idle: queue.SimpleQueue[CellProcess] = queue.SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def run(job: Job) -> Outcome:
        worker = idle.get()
        try:
            return worker.run(job)
        finally:
            idle.put(worker)

    threads = concurrent.futures.ThreadPoolExecutor(len(workers), "fedtrain-sweep")
    try:
        for done in concurrent.futures.as_completed([threads.submit(run, job) for job in jobs]):
            on_end(done.result())
    except BaseException:
        threads.shutdown(wait=False, cancel_futures=True)
        for worker in workers:
            worker.terminate()
        raise
    finally:
        threads.shutdown()
        for worker in workers:
            worker.close()
