"""What one launch of pfl on a GPU is told, and how it answers. Needs NumPy alone."""

import dataclasses
import json
import pickle
from pathlib import Path

from experiments.benchmark.workloads import Workload

_PLAN = "plan.pickle"


@dataclasses.dataclass(frozen=True)
class GpuTrial:
    workload: Workload
    data_file: Path
    cohorts: list[list[int]]  # One for each round.
    channels_last: bool

    @property
    def name(self) -> str:
        return self.workload.name + ("" if self.channels_last else "-channels-first")


@dataclasses.dataclass(frozen=True)
class Launch:
    folder: Path
    processes: int
    device: str
    trials: list[GpuTrial]

    @staticmethod
    def load(folder: Path) -> "Launch":
        return pickle.loads((folder / _PLAN).read_bytes())

    def save(self) -> None:
        (self.folder / _PLAN).write_bytes(pickle.dumps(self))

    def report_file(self, trial: GpuTrial) -> Path:
        return self.folder / f"{trial.name}.json"

    def report(self, trial: GpuTrial, report: dict[str, object]) -> None:
        unfinished = self.folder / "unfinished"  # A report is read as soon as it has its name.
        unfinished.write_text(json.dumps(report))
        unfinished.rename(self.report_file(trial))
