"""Ditto with more client state than memory, against the same run with a tenth of the clients.

    python -m experiments.benchmark.idle_clients [--folder=DIR] [--gibibytes=4] [--clients=1000]

Each run trains every client once, is resumed for the rounds that are timed, and ends with an
evaluation of every client's own model. It needs six times the states' size of disk. Linux only.
"""

import argparse
import csv
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

COHORT, FEATURES, CLASSES = 10, 256, 10


def train(folder: str, count: int, state_bytes: int, rounds: int, every: int) -> None:
    import numpy as np

    import fedtrain

    class InTurn(fedtrain.Sampler):
        def sample(self, state: Any, pool: Any) -> Any:
            start = state or 0
            return start + COHORT, [(start + place) % count for place in range(COHORT)]

    def model() -> Any:
        import keras

        width = state_bytes // 4 // (FEATURES + 1 + CLASSES)
        hidden = keras.layers.Dense(width, activation="relu")
        return keras.Sequential([keras.Input((FEATURES,)), hidden, keras.layers.Dense(CLASSES)])

    def examples(size: int) -> dict[str, Any]:
        rng = np.random.default_rng(size)
        shape = size, FEATURES
        return {
            str(i): (rng.random(shape, np.float32), rng.permutation(size) % CLASSES)
            for i in range(count)
        }

    fedtrain.train(
        model=model,
        data=examples(40),
        test_data=examples(10),
        algorithm="ditto",
        sampler=InTurn(),
        clients_per_round=COHORT,
        client_learning_rate=0.001,
        total_rounds=rounds,
        rounds_per_eval=0,
        rounds_per_checkpoint=every,
        root_output_dir=folder,
        exp_name=str(count),
    )


def peak_mebibytes(*words: str) -> float:
    """Runs Python in a process of its own."""
    with tempfile.TemporaryFile() as log:
        child = subprocess.Popen([sys.executable, *words], stdout=log, stderr=log)
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
        if child.returncode:
            log.seek(0)
            sys.exit(log.read().decode())
    return usage.ru_maxrss / 1024


def measure(folder: str, count: int, state_bytes: int, timed: int, every: int) -> list[float]:

    first, peaks = -(-count // COHORT), []
    for rounds in (first, first + timed):
        call = f"train({folder!r}, {count}, {state_bytes}, {rounds}, {every})"
        peaks.append(peak_mebibytes("-c", f"from {__spec__.name} import train; {call}"))
    run = Path(folder, str(count))
    with open(run / "results.csv") as file:
        rows = [*csv.DictReader(file)][first + 2 :]  # The first after a restart compiles.
    clocks = ("train/total_round_secs", "train/write_checkpoint_secs")
    alone, waited = (statistics.mean(float(row[clock]) for row in rows) for clock in clocks)
    stored = {path.stat().st_ino: path.stat().st_size for path in run.glob("ckpt_*/*")}
    print(f"{count} clients, {count * state_bytes / 2**20:.0f} MiB of states")
    print(f"  peak memory, MiB        {peaks[0]:.0f}, and {peaks[1]:.0f} when resumed")
    print(f"  a round, s              {alone:.3f}, and {alone + waited:.3f} with waits for saves")
    print(f"  checkpoints, MiB        {sum(stored.values()) / 2**20:.0f}")
    for command in ("status", "verify"):
        peak = peak_mebibytes("-m", "fedtrain", command, str(run))
        print(f"  {command}, MiB             {peak:.0f}")
    return [alone, alone + waited]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default=".")
    parser.add_argument("--gibibytes", type=float, default=4)
    parser.add_argument("--clients", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=75, help="how many are timed")
    parser.add_argument("--rounds_per_checkpoint", type=int, default=25)
    arguments = parser.parse_args()
    state_bytes = int(arguments.gibibytes * 2**30 / arguments.clients)
    with tempfile.TemporaryDirectory(prefix="idle-clients-", dir=arguments.folder) as folder:
        few, many = (
            measure(folder, count, state_bytes, arguments.rounds, arguments.rounds_per_checkpoint)
            for count in (arguments.clients // 10, arguments.clients)
        )
    alone, with_waits = (large / small for large, small in zip(many, few, strict=True))
    print(f"A round against a tenth's: {alone:.2f}, and {with_waits:.2f} with waits for saves")


if __name__ == "__main__":
    main()
