"""Times fedtrain against TFF, pfl, FedJAX and Flower on the same work. Linux only.

    python -m experiments.benchmark.compare [--systems=fedtrain,pfl] [--workloads=mlp,cnn]

The first run installs the peers, which takes some minutes and about 5 GB. `fedtrain-ray` is
fedtrain with --engine=ray. Flags that this command does not know go to `fedtrain train`. It fails
if a system fails or its loss does not fall.
"""

import argparse
import dataclasses
import sys
import tempfile
import timeit
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np

from experiments.benchmark import environments, reporting, systems
from experiments.benchmark.processes import CommandFailed
from experiments.benchmark.systems import Measurement
from experiments.benchmark.workloads import CLASSICS, WORKLOADS, Workload, write_data

LOCAL, ON_RAY = "fedtrain", "fedtrain-ray"
OURS = {LOCAL: {}, ON_RAY: {"engine": "ray"}}
FASTEST_PEER = "fastest peer"
BySystem = dict[str, Measurement]


def peak_gigaflops() -> float:
    """The best rate of a large float32 matrix product on all cores."""
    matrix = np.random.default_rng(0).random((2048, 2048), dtype=np.float32)
    return 2 * 2048**3 / min(timeit.repeat(lambda: matrix @ matrix, number=1, repeat=12)) / 1e9


def measure(
    workload: Workload, turns: list[str], pythons: dict[str, Path], flags: dict[str, object]
) -> tuple[BySystem, bool]:
    """Runs the systems in the order of `turns`. Also returns whether all went well."""
    runs = defaultdict(list)
    sound = True
    with tempfile.TemporaryDirectory() as folder:
        data_file = write_data(workload, Path(folder))
        for system in turns:
            try:
                if system in OURS:
                    all_flags = systems.workload_flags(workload, data_file) | OURS[system] | flags
                    run = systems.run_fedtrain(all_flags).measurement
                else:
                    run = systems.run_peer(system, pythons[system], workload, data_file)
            except CommandFailed as error:
                print(f"{workload.name}: {system} FAILED: {error}", file=sys.stderr)
                sound = False
                continue
            print(
                f"{workload.name}: {system} {run.median_secs:.3f} s a round, "
                f"loss {run.first_loss:.3f} to {run.last_loss:.3f}"
                + ("" if run.learned else " DID NOT FALL, so it is left out"),
                file=sys.stderr,
            )
            sound &= run.learned
            if run.learned:
                runs[system].append(run)
    results = {system: systems.pooled(runs[system]) for system in runs}
    if peers := [run for system, run in results.items() if system not in OURS]:
        results[FASTEST_PEER] = min(peers, key=lambda run: run.median_secs)
    return results, sound


def print_results(results: dict[str, BySystem], names: list[str], peak: float) -> None:
    def table(title: str, rows: list[str], cell: Callable[[str, str], str]) -> None:
        lines = [
            [row, *(cell(name, row) if row in results[name] else "-" for name in results)]
            for row in rows
        ]
        reporting.print_table(title, ["System", *results], lines)

    def ratios(title: str, rows: list[str], baseline: str) -> None:
        def cell(name: str, row: str) -> str:
            if baseline not in results[name]:
                return "-"
            runs = results[name]
            return reporting.ratio_with_spread(runs[row].round_secs, runs[baseline].round_secs)

        if rows and baseline in names:
            table(title, rows, cell)

    def share(name: str, system: str) -> str:
        work = WORKLOADS[name].gigaflop_per_round
        return f"{work / results[name][system].median_secs / peak:.0%}" if work else "-"

    table(
        f"Seconds a round on {reporting.machine()}: median (quartiles)",
        names,
        lambda name, system: reporting.with_quartiles(results[name][system].round_secs),
    )
    peers = [name for name in names if name not in OURS]
    rivals = [*peers, FASTEST_PEER] if len(peers) > 1 else peers
    ratios("How many times faster fedtrain is than each peer", rivals, LOCAL)
    ratios("How many times faster fedtrain on Ray is than each peer", rivals, ON_RAY)
    ratios("Time on Ray against the local engine", [ON_RAY] * (ON_RAY in names), LOCAL)
    table("Peak memory, MiB", names, lambda name, system: f"{results[name][system].peak_mib:.0f}")
    table(f"Share of the matrix-product peak, {peak:.0f} GFLOP/s", names, share)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    reporting.add_subset_option(parser, "--systems", [*OURS, *environments.PEERS])
    reporting.add_subset_option(parser, "--workloads", WORKLOADS)
    reporting.add_cache_option(parser)
    parser.add_argument("--repeats", type=int, default=1, help="how often each system has a turn")
    reporting.add_rounds_option(parser)
    options, flags = reporting.parse_with_flags(parser)

    peers = [system for system in options.systems if system not in OURS]
    pythons = {peer: environments.python_of(peer, options.cache) for peer in peers}
    turns = options.systems * options.repeats
    if len(options.systems) > 1 and LOCAL in turns:
        turns.append(LOCAL)  # First and last, so that a drift of the machine shows in the spread.
    peak = peak_gigaflops()
    results, all_sound = {}, True
    for name in options.workloads:
        workload = WORKLOADS[name]
        workload = dataclasses.replace(workload, rounds=options.rounds or workload.rounds)
        able = [system for system in turns if name in CLASSICS or system in (*OURS, "pfl")]
        results[name], sound = measure(workload, able, pythons, flags)
        all_sound &= sound
    print_results(results, options.systems, max(peak, peak_gigaflops()))
    return 0 if all_sound else 1


if __name__ == "__main__":
    sys.exit(main())
