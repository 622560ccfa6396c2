"""Launches pfl once for each number of processes, and collects its results as they come."""

import dataclasses
import json
from collections.abc import Sequence

import fedtrain
from experiments.benchmark.gpu.bench import Bench
from experiments.benchmark.peers.gpu_trial import GpuTrial, Launch
from experiments.benchmark.processes import CommandFailed
from experiments.benchmark.systems import Measurement
from experiments.benchmark.workloads import Workload

UNEVEN_ROUNDS = 13  # The same for any number of processes, because the cohorts differ in work.
_SHARED_ROUNDS, _LONE_ROUNDS = 10, 6  # A lone process is slow, and steady.

ByProcesses = dict[int, Measurement]


def plan(workloads: Sequence[Workload], counts: Sequence[int]) -> dict[int, list[Workload]]:
    """Which workloads each launch runs. pfl fails with more processes than clients."""
    launches: dict[int, list[Workload]] = {}
    for workload in workloads:
        for count in {min(count, workload.clients_per_round) for count in counts}:
            launches.setdefault(count, []).append(workload)
    return dict(sorted(launches.items(), reverse=True))


def typical_secs(workload: Workload, run: Measurement) -> float:
    """What systems are compared by. Uneven rounds have no typical one, so it is their mean."""
    if not workload.uneven_sizes:
        return run.median_secs
    return dataclasses.replace(run, round_secs=run.round_secs[: UNEVEN_ROUNDS - 1]).mean_secs


def launch(
    bench: Bench,
    python: str,
    processes: int,
    workloads: Sequence[Workload],
    results: dict[str, ByProcesses],
) -> None:
    """Adds each workload's result to `results`, keeping the faster of two layouts."""
    folder = bench.scratch / f"pfl-{processes}"
    folder.mkdir()
    trials = [trial for workload in workloads for trial in _trials(bench, workload, processes)]
    plan = Launch(folder, processes, "cuda:0" if bench.device == "gpu" else "cpu", trials)
    plan.save()
    pending = list(trials)

    def collect() -> None:
        while pending and (file := plan.report_file(pending[0])).exists():
            trial, report = pending.pop(0), json.loads(file.read_text())
            label, workload = f"{trial.name}: pfl x{processes}", trial.workload
            if "error" in report:
                bench.fail(label, report["error"])
            elif bench.accept(label, run := Measurement(**report, peak_mib=0)):
                known = results.setdefault(workload.name, {}).setdefault(processes, run)
                if typical_secs(workload, run) < typical_secs(workload, known):
                    results[workload.name][processes] = run

    command = [python, "-m", "experiments.benchmark.peers.run_pfl_gpu", str(folder)]
    try:
        bench.run(command, on_poll=collect)
    except CommandFailed as error:
        bench.fail(f"pfl x{processes}", error)
    collect()


def _trials(bench: Bench, workload: Workload, processes: int) -> list[GpuTrial]:
    rounds = _LONE_ROUNDS if processes == 1 else _SHARED_ROUNDS
    rounds = min(workload.rounds, UNEVEN_ROUNDS if workload.uneven_sizes else rounds)
    cohorts = [
        fedtrain.sample_cohort(range(workload.population), workload.clients_per_round, 0, round_num)
        for round_num in range(1, rounds + 1)
    ]
    # On a GPU, group norm copies channels-last tensors, which may cost more than the layout gains.
    layouts = (True, False) if workload.model == "resnet" else (True,)
    return [GpuTrial(workload, bench.data_file(workload), cohorts, layout) for layout in layouts]
