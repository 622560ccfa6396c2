"""Times fedtrain on JAX against pfl on PyTorch, on one GPU. Linux only.

    python -m experiments.benchmark.gpu [--parts=rounds,long] [--workloads=mlp,cifar]
    python -m experiments.benchmark.gpu --device=cpu --rounds=3 --max_cohort=2   # A trial.

rounds   Both systems on each workload, pfl at each number of processes.
methods  FedProx, SCAFFOLD and differential privacy on cifar.
memory   The device's peak memory on cifar, at one and at ten times the cohort.
long     pfl's own benchmark as one `fedtrain train`, from an empty compilation cache.

It installs nothing. Flags that this command does not know go to `fedtrain train`. It fails if a
run fails or its loss does not fall, but only after trying the others.
"""

import argparse
import dataclasses
import functools
import signal
import sys
import tempfile
from pathlib import Path

from experiments.benchmark import reporting
from experiments.benchmark.gpu import devices, fedtrain_runs, pfl_runs, workloads
from experiments.benchmark.gpu.bench import Bench
from experiments.benchmark.gpu.fedtrain_runs import Flags, Job
from experiments.benchmark.gpu.tables import Results, print_results
from experiments.benchmark.workloads import Workload, write_bytes_with_test, write_data
from fedtrain.core.machine import usable_cores


@dataclasses.dataclass
class Plan:
    """fedtrain's runs for each part, and pfl's workloads."""

    rounds: list[Job] = dataclasses.field(default_factory=list)
    methods: list[Job] = dataclasses.field(default_factory=list)
    memory: dict[int, Job] = dataclasses.field(default_factory=dict)  # By cohort size.
    long: list[Job] = dataclasses.field(default_factory=list)
    pfl: list[Workload] = dataclasses.field(default_factory=list)


def make_plan(options: argparse.Namespace, flags: Flags, systems: list[str]) -> Plan:
    def sized(workload: Workload, rounds: int | None = None) -> Workload:
        cohort = min(workload.clients_per_round, options.max_cohort or sys.maxsize)
        rounds = options.rounds or rounds or workload.rounds
        return dataclasses.replace(workload, clients_per_round=cohort, rounds=rounds)

    plan = Plan()
    names = options.workloads if "rounds" in options.parts else []
    if "pfl" in systems:
        plan.pfl = [sized(workloads.WORKLOADS[name]) for name in names]
    if "fedtrain" not in systems:
        return plan
    if "methods" in options.parts:
        names = list(dict.fromkeys([*names, "cifar"]))  # FedAvg, which they are set against.
        cifar = sized(workloads.WORKLOADS["cifar"], workloads.METHOD_ROUNDS)
        plan.methods = [Job(name, cifar, own | flags) for name, own in workloads.METHODS.items()]
    for name in names:
        workload = sized(workloads.WORKLOADS[name])
        # Uneven cohorts may bring new shapes after the first round.
        rounds = min(pfl_runs.UNEVEN_ROUNDS, workload.rounds) if workload.uneven_sizes else 1
        plan.rounds.append(Job(f"{name}: fedtrain", workload, flags, rounds))
    if "memory" in options.parts:
        workload = sized(workloads.MEMORY)
        for size in (workload.clients_per_round, workload.population):
            own: Flags = {"clients_per_round": size, "hooks": fedtrain_runs.MEMORY_HOOK}
            plan.memory[size] = Job(f"Peak memory with {size} clients", workload, own | flags)
    if "long" in options.parts:
        plan.long = [Job("long", sized(workloads.LONG), flags)]
    return plan


def prepare(bench: Bench, plan: Plan) -> None:
    """Does side by side all that is not timed. Compiling would also count in the peak memory."""
    jobs = [*plan.rounds, *plan.methods, *plan.memory.values()]
    by_name = {each.name: each for each in (*plan.pfl, *(job.workload for job in jobs))}
    writes = [functools.partial(write_bytes_with_test, job.workload) for job in plan.long]
    writes += [functools.partial(write_data, workload) for workload in by_name.values()]
    bench.side_by_side(lambda write: write(bench.scratch), writes)
    bench.say("The data is written")
    if jobs:
        bench.side_by_side(functools.partial(fedtrain_runs.fill_cache, bench), jobs)
        bench.say("fedtrain's runs are compiled")


def measure(bench: Bench, plan: Plan, options: argparse.Namespace, results: Results) -> None:
    for job in plan.rounds:
        if run := fedtrain_runs.time_rounds(bench, job):
            results.fedtrain[job.workload.name] = run
    for count, chosen in pfl_runs.plan(plan.pfl, options.processes).items():
        pfl_runs.launch(bench, options.pfl_python, count, chosen, results.pfl)
    for job in plan.long:
        fedtrain_runs.time_whole_run(bench, job, results.long_secs)
    for job in plan.methods:
        if run := fedtrain_runs.time_rounds(bench, job):
            results.methods[job.label] = run
    # Each process counts its own memory, so these may run together.
    peaks = bench.side_by_side(
        functools.partial(fedtrain_runs.peak_device_mib, bench), plan.memory.values()
    )
    results.peak_mib = {size: peak for size, peak in zip(plan.memory, peaks, strict=True) if peak}


def parse_options() -> tuple[argparse.Namespace, Flags]:
    def positive(text: str) -> int:
        if int(text) < 1:
            raise argparse.ArgumentTypeError("give at least 1")
        return int(text)

    def counts(text: str) -> list[int]:
        return [positive(word) for word in text.split(",")]

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    reporting.add_subset_option(parser, "--parts", ["rounds", "methods", "memory", "long"])
    reporting.add_subset_option(parser, "--systems", ["fedtrain", "pfl"])
    reporting.add_subset_option(parser, "--workloads", workloads.WORKLOADS)
    reporting.add_rounds_option(parser)
    add = parser.add_argument
    add("--max_cohort", type=positive, help="fewer clients, for a quick trial")
    add("--device", choices=["gpu", "cpu"], default="gpu")
    add("--processes", type=counts, default="1,4,10", help="pfl's (default: %(default)s)")
    add("--pfl_python", default=sys.executable, help="an interpreter with pfl (default: this one)")
    add("--jobs", type=positive, default=usable_cores(), help="runs that compile side by side")
    add("--timeout", type=positive, default=120, help="seconds a command (default: %(default)s)")
    return reporting.parse_with_flags(parser)


def main() -> int:
    options, flags = parse_options()
    # So that a job that runs out of time still ends its children and prints what it has.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    results = Results()
    with tempfile.TemporaryDirectory(prefix="gpu-benchmark-", ignore_cleanup_errors=True) as folder:
        bench = Bench(Path(folder), options.device, options.jobs, options.timeout)
        systems = [name for name in options.systems if name != "pfl" or "rounds" in options.parts]
        found = bench.side_by_side(
            lambda system: devices.describe(bench, system, options.pfl_python), systems
        )
        results.devices = {name: text for name, text in zip(systems, found, strict=True) if text}
        plan = make_plan(options, flags, list(results.devices))
        try:
            if results.devices:
                prepare(bench, plan)
                measure(bench, plan, options, results)
        finally:
            print_results(results, list(workloads.WORKLOADS.values()))
    if bench.failures:
        print(f"\nFailed: {'; '.join(bench.failures)}")
    return int(bool(bench.failures))


if __name__ == "__main__":
    sys.exit(main())
