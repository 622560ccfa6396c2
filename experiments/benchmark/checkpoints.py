"""Times checkpoints against a raw write, and the loop over a long run. Linux only.

    python -m experiments.benchmark.checkpoints [--folder=DIR] [--mebibytes=256] [--rounds=20000]

It writes to a temporary folder in DIR, which should be on the disk that runs are saved to.
"""

import argparse
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import fedtrain
from fedtrain.checkpoint.checkpointer import Checkpointer
from fedtrain.checkpoint.contents import Checkpoint
from fedtrain.checkpoint.reading import load_checkpoint
from fedtrain.checkpoint.settings import CheckpointSettings
from fedtrain.compat.saved_models import read_checkpoint
from fedtrain.storage.folder import open_folder

ARRAYS = 64


def memory_mebibytes(field: str) -> float:
    """VmRSS is the memory in use, and VmHWM its peak."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def raw_write_secs(path: Path, arrays: Sequence[np.ndarray]) -> float:
    started = time.perf_counter()
    with open(path, "wb") as file:
        for array in arrays:
            file.write(array.data)
        file.flush()
        os.fsync(file.fileno())
    return time.perf_counter() - started


def spread(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def measure_saves(scratch: Path, mebibytes: int, repeats: int) -> None:
    rng = np.random.default_rng(0)
    state = [rng.random(mebibytes * 2**18 // ARRAYS, np.float32) for _ in range(ARRAYS)]
    memory_before = memory_mebibytes("VmRSS")
    raw, blocked, durable = [], [], []
    settings = CheckpointSettings(keep_checkpoints=repeats + 2)
    with Checkpointer(open_folder(scratch / "run"), settings, read_checkpoint) as checkpointer:
        for round_num in range(repeats):  # In turns, so that both meet the same disk.
            raw.append(raw_write_secs(scratch / f"raw{round_num}", state))
            checkpoint = Checkpoint(state, round_num)
            started = time.perf_counter()
            checkpointer.save(checkpoint)
            blocked.append(time.perf_counter() - started)
            checkpointer.save(checkpoint, wait=True)
            durable.append(time.perf_counter() - started)
    extra_copies = (memory_mebibytes("VmHWM") - memory_before) / mebibytes
    started = time.perf_counter()
    load_checkpoint(scratch / "run")
    load_secs = time.perf_counter() - started

    def against_raw(secs: list[float]) -> str:
        return spread([ours / theirs for ours, theirs in zip(secs, raw, strict=True)])

    print(f"A state of {mebibytes} MiB; median (least to most) of {repeats}")
    print(f"  raw write and fsync, s       {spread(raw)}")
    print(f"  durable save, times raw      {against_raw(durable)}")
    print(f"  loop blocked, times raw      {against_raw(blocked)}")
    print(f"  extra copies in memory       {extra_copies:.2f}")
    print(f"  verified load, s             {load_secs:.2f}")


class Process:
    """Takes `round_secs` over a round, and gives ten metrics."""

    def __init__(self, round_secs: float) -> None:
        self._round_secs = round_secs

    def initialize(self) -> np.ndarray:
        return np.zeros(1000, np.float32)

    def next(self, state: np.ndarray, round_num: int) -> tuple[np.ndarray, dict[str, float]]:
        if self._round_secs:
            time.sleep(self._round_secs)  # Like a compiled step, this lets other threads run.
        return state + 1, {f"metric_{number}": 1 / (round_num + number) for number in range(10)}


def measure_long_run(scratch: Path, rounds: int, round_secs: float) -> None:
    tenth = rounds // 10
    marks: list[tuple[float, float]] = []
    training_secs = 0.0

    def mark(state: Any, metrics: Any, round_num: int) -> None:
        nonlocal training_secs
        training_secs += metrics.get("training_secs", 0.0)
        if round_num % tenth == 0:
            marks.append((time.perf_counter() - training_secs, memory_mebibytes("VmRSS")))

    fedtrain.run(Process(round_secs), int, rounds, scratch / f"long{round_secs}", hooks=[mark])
    print(f"{rounds} rounds of {round_secs * 1000:g} ms, with results.csv and default checkpoints")
    for label, end in (("first", 1), ("last", 10)):
        own_ms = (marks[end][0] - marks[end - 1][0]) / tenth * 1000
        print(f"  {label:<5} tenth: {own_ms:.3f} ms a round in the loop, {marks[end][1]:.1f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default=".")
    parser.add_argument("--mebibytes", type=int, default=256)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--rounds", type=int, default=20_000, help="0 leaves out the long runs")
    arguments = parser.parse_args()
    scratch = Path(tempfile.mkdtemp(prefix="checkpoint-benchmark-", dir=arguments.folder))
    try:
        if arguments.rounds:  # First, while this process is still small.
            for round_secs in (0.001, 0.0):
                measure_long_run(scratch, arguments.rounds, round_secs)
        measure_saves(scratch, arguments.mebibytes, arguments.repeats)
    finally:
        shutil.rmtree(scratch)


if __name__ == "__main__":
    main()
