"""What checkpoints cost when most of the state stays the same, against format 1.

    python -m experiments.benchmark.sharing [--folder=DIR] [--mebibytes=256] [--saves=60]

A save changes 1% of the state: the trainable weights beside a frozen base, or the states of clients
drawn at random. Sizes count a file once, however many checkpoints have it.
"""

import argparse
import dataclasses
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from fedtrain.algorithms import kept
from fedtrain.checkpoint.array_file import Workspace
from fedtrain.checkpoint.checkpointer import Checkpointer
from fedtrain.checkpoint.contents import Checkpoint
from fedtrain.checkpoint.settings import CheckpointSettings
from fedtrain.checkpoint.snapshot import Snapshot
from fedtrain.compat.saved_models import read_checkpoint
from fedtrain.core.arrays import read_only
from fedtrain.core.state import ModelWeights, ServerState
from fedtrain.storage.folder import open_folder

BASE_ARRAYS = 64
rng = np.random.default_rng(0)
Step = Callable[[ServerState], ServerState]


def noise(size: int) -> np.ndarray:
    return rng.random(size // 4, np.float32)


def frozen_base(size: int) -> tuple[ServerState, Step]:
    base = {f"layer{number}": noise(size // BASE_ARRAYS) for number in range(BASE_ARRAYS)}

    def step(state: ServerState) -> ServerState:
        return dataclasses.replace(state, model=ModelWeights({"lora": noise(size // 100)}, base))

    return step(ServerState(ModelWeights({}, {}), None)), step


def clients(size: int, count: int) -> tuple[ServerState, Step]:
    def step(state: ServerState) -> ServerState:
        is_first = not state.algorithm_state["clients"]
        drawn = range(count) if is_first else rng.choice(count, count // 100, replace=False)
        return kept.keeping(state, {str(i): {"clients": [noise(size // count)]} for i in drawn})

    return ServerState(ModelWeights({}, {}), None, {"clients": {}}), step


def files_in(folder: Path) -> dict[Any, int]:
    found = ((path.name, path.stat()) for path in folder.glob("ckpt_*/*"))
    return {(name, status.st_ino): status.st_size for name, status in found}


def format_1_secs(checkpoint: Checkpoint) -> float:
    """How long the loop waits where all is copied."""
    state, workspace, secs = checkpoint.state, Workspace(), []
    if state.algorithm_state:
        parts = {"clients": dict(state.algorithm_state["clients"])}
        checkpoint = dataclasses.replace(checkpoint, state=kept.with_parts(state, **parts))
    for _ in range(4):
        started = time.perf_counter()
        Snapshot.take(checkpoint, None, workspace)
        secs.append(time.perf_counter() - started)
    return statistics.median(secs[1:])


def measure(
    label: str, folder: Path, state: ServerState, step: Step, size: int, saves: int, keep: int
) -> None:
    settings = CheckpointSettings(keep_checkpoints=keep)
    best = {name: read_only(array) for name, array in state.model.non_trainable.items()}
    blocked, totals = [], []
    written: list[int] = []
    before: dict[Any, int] = {}
    opened = open_folder(folder)
    with Checkpointer(opened, settings, read_checkpoint, lambda _: None, kept.SLOTS) as saver:
        for round_num in range(saves):
            state = step(state) if round_num else state
            started = time.perf_counter()
            state = saver.shelve(state)
            checkpoint = Checkpoint(state, round_num, hook_results={"best_model": best})
            saver.save(checkpoint)
            blocked.append(time.perf_counter() - started)
            saver.save(checkpoint, wait=True)
            files = files_in(folder)
            written.append(sum(files[file] for file in files.keys() - before.keys()))
            totals.append(sum(files.values()))
            before = files
    later = slice(max(3, saves // 2), None)  # Each of the two lines begins with a whole copy.
    count = len([*(folder / f"ckpt_{saves - 1:06d}").iterdir()])
    share = statistics.mean(written[later]) / size
    waited = statistics.median(blocked[later])
    print(
        f"{label:<22}{keep:>5}{max(totals) / size:>9.2f}{share:>9.1%}"
        f"{count:>7}{waited * 1000:>9.2f} ms{waited / format_1_secs(checkpoint):>13.3f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default=".")
    parser.add_argument("--mebibytes", type=int, default=256)
    parser.add_argument("--saves", type=int, default=60)
    parser.add_argument("--keep", type=int, nargs="+", default=[5, 20])
    parser.add_argument("--clients", type=int, nargs="+", default=[1000, 10_000, 100_000])
    arguments = parser.parse_args()
    size = arguments.mebibytes * 2**20
    print(f"{arguments.mebibytes} MiB, {arguments.saves} saves. Sizes are against that state's.")
    print(f"{'':<22} kept  on disk  written  files      blocked  of format 1")
    for count in (0, *arguments.clients):
        for keep in arguments.keep:
            label = f"{count:,} clients" if count else "A frozen base"
            begun = clients(size, count) if count else frozen_base(size)
            with tempfile.TemporaryDirectory(prefix="sharing-", dir=arguments.folder) as scratch:
                measure(label, Path(scratch), *begun, size, arguments.saves, keep)


if __name__ == "__main__":
    main()
