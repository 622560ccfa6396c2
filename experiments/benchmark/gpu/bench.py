"""What the runs of one benchmark share: options, a scratch folder and the list of failures."""

import dataclasses
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from experiments.benchmark.processes import Usage, run_watched
from experiments.benchmark.systems import Measurement
from experiments.benchmark.workloads import Workload

T = TypeVar("T")
U = TypeVar("U")

_SAMPLE_EVERY_SECS = 2  # Only to find children. A sample reads all of /proc.


@dataclasses.dataclass
class Bench:
    scratch: Path
    device: str
    jobs: int
    timeout_secs: float
    failures: list[str] = dataclasses.field(default_factory=list)
    started: float = dataclasses.field(default_factory=time.monotonic)

    def data_file(self, workload: Workload) -> Path:
        return self.scratch / f"{workload.name}.npz"

    def run(
        self,
        command: Sequence[str],
        cache: str = "shared",
        on_poll: Callable[[], object] = lambda: None,
    ) -> Usage:
        """Commands with the same `cache` share compiled programs."""
        variables = {"JAX_COMPILATION_CACHE_DIR": str(self.scratch / f"compiled-{cache}")}
        if self.device == "cpu":
            variables["JAX_PLATFORMS"] = "cpu"
        return run_watched(command, self.timeout_secs, variables, _SAMPLE_EVERY_SECS, on_poll)

    def side_by_side(self, work: Callable[[T], U], items: Iterable[T]) -> list[U]:
        with ThreadPoolExecutor(self.jobs) as pool:
            return list(pool.map(work, items))

    def say(self, news: str) -> None:
        print(f"[{time.monotonic() - self.started:3.0f} s] {news}", flush=True)

    def fail(self, label: str, reason: object) -> None:
        self.failures.append(label)
        self.say(f"{label} FAILED: {reason}")

    def accept(self, label: str, run: Measurement) -> bool:
        """Prints a run's figures, and returns whether it really trained."""
        self.say(
            f"{label}: median {run.median_secs * 1000:.1f} ms, mean {run.mean_secs * 1000:.1f} ms "
            f"of {len(run.round_secs)} rounds, loss {run.first_loss:.3f} to {run.last_loss:.3f}"
        )
        if not run.learned:
            self.fail(label, "the loss did not fall, so it is left out")
        return run.learned
