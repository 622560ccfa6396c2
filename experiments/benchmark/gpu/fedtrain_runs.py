"""Runs `fedtrain train --backend=jax` as a user would, with its default checkpoints."""

import dataclasses
import functools
import time
from pathlib import Path

from experiments.benchmark import systems
from experiments.benchmark.gpu.bench import Bench
from experiments.benchmark.gpu.workloads import LONG_ROUNDS_PER_EVAL
from experiments.benchmark.processes import CommandFailed
from experiments.benchmark.systems import FedtrainRun, Measurement
from experiments.benchmark.workloads import Workload

Flags = dict[str, object]

MEMORY_HOOK = f"{Path(__file__).with_name('memory_hook.py')}:probe"


@dataclasses.dataclass(frozen=True)
class Job:
    label: str
    workload: Workload
    extra_flags: Flags
    rounds_to_compile: int = 1

    def flags(self, bench: Bench) -> Flags:
        return {
            **systems.workload_flags(self.workload, bench.data_file(self.workload)),
            "backend": "jax",
            "rounds_per_checkpoint": None,
            "checkpoint_every_secs": None,
            **self.extra_flags,
        }


def fill_cache(bench: Bench, job: Job) -> None:
    try:
        flags = job.flags(bench) | {"total_rounds": job.rounds_to_compile}
        systems.run_fedtrain(flags, watch=bench.run)
    except CommandFailed as error:  # It may only have lacked room beside the others.
        bench.say(f"{job.label} did not compile beside the others: {error}")


def time_rounds(bench: Bench, job: Job) -> Measurement | None:
    run = _train(bench, job)
    return run.measurement if run and bench.accept(job.label, run.measurement) else None


def peak_device_mib(bench: Bench, job: Job) -> float | None:
    run = _train(bench, job)
    if run is None:
        return None
    if not run.measurement.learned:
        bench.fail(job.label, "the loss did not fall")
        return None
    peak = max(run.column("probe/peak_device_mib"))
    bench.say(f"{job.label}: " + (f"{peak:,.0f} MiB" if peak else "the device does not tell"))
    return peak or None


def time_whole_run(bench: Bench, job: Job, secs: dict[str, float]) -> None:
    """Adds to `secs` the times of a run from an empty compilation cache, and of its restart."""
    folder = bench.scratch / "long"
    flags = job.flags(bench) | {"test_fraction": None, "rounds_per_eval": LONG_ROUNDS_PER_EVAL}
    rounds = job.workload.rounds
    first_round = "To the end of round 1, with nothing compiled"

    def note(what: str, value: float) -> None:
        secs[what] = value
        bench.say(f"{job.label}: {what}: {value:.1f} s")

    def look_for_first_round() -> None:  # From outside, since a hook would slow every round.
        if first_round not in secs and _has_first_round(folder / "results.csv"):
            note(first_round, time.monotonic() - started)

    watch = functools.partial(bench.run, cache="long")
    started = time.monotonic()
    try:
        run = systems.run_fedtrain(
            flags, folder, functools.partial(watch, on_poll=look_for_first_round)
        )
        if bench.accept(job.label, run.measurement):
            note(f"The whole command, of {rounds:,} rounds", run.usage.wall_secs)
            run = systems.run_fedtrain(flags | {"total_rounds": rounds + 1}, folder, watch)
            note("A restart for one more round, to its exit", run.usage.wall_secs)
    except CommandFailed as error:
        bench.fail(job.label, error)


def _train(bench: Bench, job: Job) -> FedtrainRun | None:
    try:
        return systems.run_fedtrain(job.flags(bench), watch=bench.run)
    except CommandFailed as error:
        bench.fail(job.label, error)
        return None


def _has_first_round(results_file: Path) -> bool:
    try:
        return "\n1," in results_file.read_text()
    except FileNotFoundError:
        return False
