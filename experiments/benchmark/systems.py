"""Runs one system on one workload, in processes of its own."""

import csv
import dataclasses
import json
import statistics
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from experiments.benchmark.isolation import is_isolated, isolated
from experiments.benchmark.processes import Usage, run_watched
from experiments.benchmark.workloads import Workload

_MODEL_FILE = Path(__file__).with_name("keras_models.py")
_BUILT_IN_MODELS = {"resnet": "resnet18_gn"}
_SLOW_PEER_ROUNDS = {"tff": 5, "flower": 6}


@dataclasses.dataclass(frozen=True)
class Measurement:
    round_secs: list[float]  # Of the rounds after the first.
    first_loss: float
    last_loss: float
    peak_mib: float

    @property
    def median_secs(self) -> float:
        return statistics.median(self.round_secs)

    @property
    def mean_secs(self) -> float:
        return statistics.mean(self.round_secs)

    @property
    def learned(self) -> bool:
        return self.last_loss < self.first_loss


@dataclasses.dataclass(frozen=True)
class FedtrainRun:
    rows: list[dict[str, str]]  # Those of results.csv.
    usage: Usage

    def column(self, name: str) -> list[float]:
        return [float(row[name]) for row in self.rows[1:] if row[name]]

    @property
    def measurement(self) -> Measurement:
        losses = self.column("train/loss")
        # From one round's end to the next one's, so that hooks and result files count too.
        round_secs = np.diff(self.column("train/elapsed_secs")).tolist()
        return Measurement(round_secs, losses[0], losses[-1], max(self.usage.memory_mib))


def pooled(measurements: Sequence[Measurement]) -> Measurement:
    """Joins the rounds of repeated runs, and keeps the worst of their other figures."""
    return Measurement(
        [secs for measurement in measurements for secs in measurement.round_secs],
        min(measurement.first_loss for measurement in measurements),
        max(measurement.last_loss for measurement in measurements),
        max(measurement.peak_mib for measurement in measurements),
    )


def run_peer(peer: str, python: Path, workload: Workload, data_file: Path) -> Measurement:
    rounds = min(workload.rounds, _SLOW_PEER_ROUNDS.get(peer, workload.rounds))
    with _scratch_folder() as scratch:
        report_file = Path(scratch) / "report.json"
        # fedtrain turns oneDNN on, and it makes TFF's convolutions 1.5 times faster too.
        command: list[object] = ["env", "TF_ENABLE_ONEDNN_OPTS=1"]
        command += [python, "-m", f"experiments.benchmark.peers.run_{peer}"]
        command += [workload.name, rounds, data_file, report_file]
        usage = run_watched(isolated([str(word) for word in command], Path(scratch)))
        return Measurement(**json.loads(report_file.read_text()), peak_mib=max(usage.memory_mib))


def workload_flags(workload: Workload, data_file: Path) -> dict[str, object]:
    return {
        "data": data_file,
        "test_fraction": 0,
        "model": _BUILT_IN_MODELS.get(workload.model, f"{_MODEL_FILE}:{workload.model}"),
        "clients_per_round": workload.clients_per_round,
        "client_batch_size": workload.batch_size,
        "client_learning_rate": workload.learning_rate,
        "total_rounds": workload.rounds,
    }


def _train_command(flags: dict[str, object], folder: Path) -> list[str]:
    """Unless the flags say otherwise, nothing is evaluated, and only the two ends are saved.

    A flag given as None keeps fedtrain's own default.
    """
    flags = {
        "root_output_dir": folder.parent,
        "exp_name": folder.name,
        "rounds_per_eval": 0,
        "rounds_per_checkpoint": 10**6,
        "checkpoint_every_secs": 10**6,
        **flags,
    }
    arguments = [f"--{name}={value}" for name, value in flags.items() if value is not None]
    return [sys.executable, "-m", "fedtrain", "train", *arguments]


def run_fedtrain(
    flags: dict[str, object],
    folder: Path | None = None,
    watch: Callable[[Sequence[str]], Usage] = run_watched,
) -> FedtrainRun:
    with _scratch_folder() as scratch:
        folder = folder or Path(scratch) / "run"
        command = _train_command(flags, folder)
        if flags.get("engine") == "ray" and not is_isolated():
            command = isolated(command, Path(scratch))
        usage = watch(command)
        with (folder / "results.csv").open(newline="") as file:
            return FedtrainRun(list(csv.DictReader(file)), usage)


def _scratch_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True)
