"""Times a run at ten times the columns or the kept checkpoints, and a sweep at ten times the cells.

    python -m experiments.benchmark.growth [--folder=DIR] [--repeats=3] [--cells=1600]

Nothing is trained, so all of the time is fedtrain's own. It fails if any ratio is above 11.
"""

import argparse
import contextlib
import functools
import io
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import fedtrain
from experiments.benchmark import reporting
from fedtrain.assembly.sweep_cells import make_cells
from fedtrain.cli.main import run_command
from fedtrain.storage.folder import open_folder
from fedtrain.storage.ownership import OwnFiles
from fedtrain.sweep.finished_cells import FinishedCells

LIMIT = 11
Work = Callable[[], object]


class Process:
    """Gives a metric for each of ten clients a round, or else a loss."""

    def __init__(self, num_clients: int = 0) -> None:
        self._num_clients = num_clients

    def initialize(self) -> np.ndarray:
        return np.zeros(1000, np.float32)

    def next(self, state: np.ndarray, round_num: int) -> tuple[np.ndarray, dict[str, float]]:
        if not self._num_clients:
            return state + 1, {"loss": 1 / round_num}
        cohort = np.random.default_rng(round_num).choice(self._num_clients, 10, replace=False)
        return state + 1, {f"client_{client}": 1 / round_num for client in cohort}


def columns(scratch: Path, num_clients: int, rounds: int) -> Work:
    return lambda: fedtrain.run(Process(num_clients), int, rounds, tempfile.mkdtemp(dir=scratch))


def checkpoints(scratch: Path, count: int) -> Work:
    flags = {"rounds_per_checkpoint": 1, "keep_checkpoints": count}
    run = functools.partial(fedtrain.run, Process(), int, count, **flags)  # type: ignore[arg-type]
    return lambda: run(tempfile.mkdtemp(dir=scratch))


def cells(scratch: Path, count: int) -> Work:
    """Returns the command of a finished sweep, which checks each cell and makes the table."""
    sweep, sample = open_folder(scratch / f"sweep{count}"), scratch / f"sample{count}"
    fedtrain.run(Process(), int, 3, sample)
    grid = "client_learning_rate=" + ",".join(str(1 + number) for number in range(count))
    finished = FinishedCells(OwnFiles(sweep))
    for cell in make_cells(sweep, [grid], (), {}):
        os.makedirs(Path(sweep.path(cell.name), "ckpt_000003"))
        for file in [sample / "results.csv", *(sample / "ckpt_000003").iterdir()]:
            os.link(file, Path(sweep.path(cell.name), file.relative_to(sample)))
        finished.note(cell.name, cell.asked, cell.inputs)

    def run_again() -> None:
        words = [f"--root_output_dir={scratch}", f"--exp_name=sweep{count}", f"--grid={grid}"]
        output = io.StringIO()
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            status = run_command(["sweep", *words])
        if status or ", 0 to run" not in output.getvalue():
            raise RuntimeError(output.getvalue()[:2000])

    return run_again


def compare(small: Work, large: Work, repeats: int) -> tuple[float, float]:
    """In turns, and the small ten times over, so that both meet the same machine."""

    def secs(work: Work, times: int) -> float:
        started = time.perf_counter()
        for _ in range(times):
            work()
        return (time.perf_counter() - started) / times

    small()
    pairs = [(secs(small, 10), secs(large, 1)) for _ in range(repeats)]
    return statistics.median(p[0] for p in pairs), statistics.median(p[1] for p in pairs)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default=".")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cells", type=int, default=1600, help="in the smaller sweep")
    options = parser.parse_args()
    count = options.cells
    cases = {
        "Columns for 500 and 5,000 clients, over 500 rounds": (columns, (500, 500), (5000, 500)),
        "Columns for 5,000 clients, over 50 and 500 rounds": (columns, (5000, 50), (5000, 500)),
        "200 and 2,000 kept checkpoints": (checkpoints, (200,), (2000,)),
        f"{count:,} and {10 * count:,} finished cells": (cells, (count,), (10 * count,)),
    }
    rows, ratios = [], []
    with tempfile.TemporaryDirectory(prefix="growth-benchmark-", dir=options.folder) as scratch:
        for name, (make, *sizes) in cases.items():
            small, large = (make(Path(scratch), *size) for size in sizes)  # type: ignore[operator]
            secs = compare(small, large, options.repeats)
            ratios.append(secs[1] / secs[0])
            rows.append([name, *(f"{each:.3g}" for each in (*secs, ratios[-1]))])
    header = ["", "Smaller, s", "Larger, s", "Ratio"]
    reporting.print_table(f"Medians of {options.repeats}, on {reporting.machine()}", header, rows)
    return int(max(ratios) > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
