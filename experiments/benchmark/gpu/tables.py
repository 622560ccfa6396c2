"""The results of the GPU mode, and their tables."""

import dataclasses
from collections.abc import Sequence

from experiments.benchmark import reporting
from experiments.benchmark.gpu.pfl_runs import ByProcesses, typical_secs
from experiments.benchmark.systems import Measurement
from experiments.benchmark.workloads import Workload

_OURS, _OUR_MEAN = "fedtrain", "fedtrain, mean of all rounds, with checkpoints"
_RATIO = "Times faster than pfl at its best"


@dataclasses.dataclass
class Results:
    devices: dict[str, str] = dataclasses.field(default_factory=dict)  # By system.
    fedtrain: dict[str, Measurement] = dataclasses.field(default_factory=dict)  # By workload.
    pfl: dict[str, ByProcesses] = dataclasses.field(default_factory=dict)  # By workload.
    methods: dict[str, Measurement] = dataclasses.field(default_factory=dict)
    peak_mib: dict[int, float] = dataclasses.field(default_factory=dict)  # By cohort size.
    long_secs: dict[str, float] = dataclasses.field(default_factory=dict)


def print_results(results: Results, workloads: Sequence[Workload]) -> None:
    where = f"on {results.devices.get('fedtrain')}"
    if columns := {w.name: column for w in workloads if (column := _column(results, w))}:
        counts = sorted({count for runs in results.pfl.values() for count in runs})
        labels = [_OURS, _OUR_MEAN, *map(_pfl_label, counts), _RATIO]
        devices = "; ".join(f"{system} on {device}" for system, device in results.devices.items())
        reporting.print_table(
            "Milliseconds a round: the median, or for uneven clients the mean of the same rounds.\n"
            f"{devices}; {reporting.machine()}",
            ["", *columns],
            [[label, *(cells.get(label, "-") for cells in columns.values())] for label in labels],
        )
    if results.methods:
        fedavg = results.fedtrain.get("cifar")
        rows = [
            [
                *(method, _ms(run.median_secs), _ms(run.mean_secs)),
                f"{run.median_secs / fedavg.median_secs:.2f}" if fedavg else "-",
            ]
            for method, run in results.methods.items()
        ]
        header = ["Method", "Median, ms", "Mean, ms", "In FedAvg rounds"]
        reporting.print_table(f"Other methods on cifar, {where}", header, rows)
    if peaks := results.peak_mib:
        rows = [
            [f"{size}", f"{mib:,.0f}", f"{mib / peaks[min(peaks)]:.2f}"]
            for size, mib in peaks.items()
        ]
        header = ["Clients a round", "MiB", "Ratio"]
        reporting.print_table(f"Peak device memory on cifar, {where}", header, rows)
    if results.long_secs:
        rows = [[what, f"{secs:.1f}"] for what, secs in results.long_secs.items()]
        reporting.print_table(f"pfl's own benchmark in fedtrain, {where}", ["", "Seconds"], rows)


def _column(results: Results, workload: Workload) -> dict[str, str]:
    runs = results.pfl.get(workload.name, {})
    peer_secs = {count: typical_secs(workload, run) for count, run in runs.items()}
    cells = {_pfl_label(count): _ms(secs) for count, secs in peer_secs.items()}
    if ours := results.fedtrain.get(workload.name):
        secs = typical_secs(workload, ours)
        cells |= {_OURS: _ms(secs), _OUR_MEAN: _ms(ours.mean_secs)}
        if peer_secs:
            cells[_RATIO] = f"{min(peer_secs.values()) / secs:.3g}"
    return cells


def _pfl_label(count: int) -> str:
    return f"pfl, {count} process{'es' * (count > 1)}"


def _ms(secs: float) -> str:
    return f"{secs * 1000:,.1f}"
