"""Measures what a round costs on Ray's driver and network, and projects that to 1,000 workers.

    python -m experiments.benchmark.cluster [--only=crowd,cnn]

The cluster is real and on this machine: a head that runs only the driver, and two nodes of one
worker each. Each has its own object store, so all that would cross a network crosses loopback.
"""

import argparse
import dataclasses
import os
import sys
import tempfile
from pathlib import Path

import numpy as np

from experiments.benchmark import cluster_probe, isolation, reporting, systems
from experiments.benchmark.local_cluster import LocalCluster
from experiments.benchmark.workloads import WORKLOADS, Workload, write_data
from fedtrain.backends.blocks import blocks_by_examples
from fedtrain.data.clients import ArrayClient

WORKERS, CLIENTS, NODES, GIGABITS = 1000, 10_000, 32, 10  # What is projected to.
_MEASURED_NODES = 2
_CASES = {
    "crowd": WORKLOADS["crowd"],
    "throng": dataclasses.replace(
        WORKLOADS["crowd"], name="throng", clients_per_round=CLIENTS, rounds=4, cohorts=1
    ),
    "cnn": WORKLOADS["cnn"],
}


@dataclasses.dataclass(frozen=True)
class RoundCost:
    """Medians over the rounds after the first. Seconds are processor time but for `wall_secs`."""

    workload: Workload
    model_bytes: float
    network_bytes: float
    driver_secs: float
    head_secs: float
    workers_secs: float
    wall_secs: float


def measure(workload: Workload, address: str, scratch: Path) -> RoundCost:
    run = systems.run_fedtrain(
        systems.workload_flags(workload, write_data(workload, scratch))
        | {"engine": "ray", "ray_address": address, "hooks": f"{cluster_probe.__file__}:probe"}
    )
    totals = ("network_bytes", "driver_secs", "head_secs", "workers_secs")
    return RoundCost(
        workload,
        model_bytes=run.column("train/bytes_down")[0] / workload.clients_per_round,
        wall_secs=run.measurement.median_secs,
        **{name: float(np.median(np.diff(run.column(f"probe/{name}")))) for name in totals},
    )


def count_blocks(workload: Workload, clients: int) -> int:
    examples = np.empty(workload.examples_per_client)
    return len(blocks_by_examples([ArrayClient("", examples, examples)] * clients))


def measured(cost: RoundCost) -> dict[str, str]:
    clients = cost.workload.clients_per_round
    return {
        "Clients a round": f"{clients:,}",
        "Blocks": f"{count_blocks(cost.workload, clients):,}",
        "The model, MB": f"{cost.model_bytes / 1e6:.2f}",
        "Network traffic, MB": f"{cost.network_bytes / 1e6:,.1f}",
        "Two models a client would be, MB": f"{2 * clients * cost.model_bytes / 1e6:,.0f}",
        "Driver, CPU ms": f"{cost.driver_secs * 1000:,.0f}",
        "Ray on the driver's node, CPU ms": f"{cost.head_secs * 1000:,.0f}",
        "Workers' nodes, CPU ms": f"{cost.workers_secs * 1000:,.0f}",
        "The round, ms": f"{cost.wall_secs * 1000:,.0f}",
    }


def projected(cost: RoundCost) -> dict[str, str]:
    """Training grows with the clients. The driver's work and the traffic grow with the blocks."""
    clients = cost.workload.clients_per_round
    blocks = count_blocks(cost.workload, CLIENTS)
    growth = blocks / count_blocks(cost.workload, clients)
    training_secs = cost.workers_secs * CLIENTS / clients
    driver_secs = cost.driver_secs * growth
    traffic = (cost.network_bytes - _MEASURED_NODES * cost.model_bytes) * growth
    traffic += NODES * cost.model_bytes
    network_secs = traffic * 8 / (GIGABITS * 1e9)
    useful = min(blocks, training_secs / max(driver_secs, network_secs))
    return {
        "Blocks": f"{blocks:,}",
        "Training, s": f"{training_secs / min(WORKERS, blocks):.3g}",
        "Driver, s": f"{driver_secs:.3g}",
        "Traffic of the driver's node, MB": f"{traffic / 1e6:,.0f}",
        f"That at {GIGABITS} Gbit/s, s": f"{network_secs:.3g}",
        "Workers beyond which a round gets no faster": f"{useful:,.0f}",
    }


def print_columns(title: str, columns: dict[str, dict[str, str]]) -> None:
    labels = next(iter(columns.values()))
    rows = [[label, *(column[label] for column in columns.values())] for label in labels]
    reporting.print_table(title, ["", *columns], rows)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    reporting.add_subset_option(parser, "--only", _CASES)
    reporting.add_rounds_option(parser)
    options = parser.parse_args()
    if not isolation.is_isolated():
        return isolation.main([sys.executable, *sys.orig_argv[1:]])
    costs = {}
    with tempfile.TemporaryDirectory() as scratch, LocalCluster(Path(scratch)) as cluster:
        for cpus in (0, *[1] * _MEASURED_NODES):
            cluster.add_node(cpus)
        os.environ[cluster_probe.NODES_VARIABLE] = " ".join(str(n.pid) for n in cluster.nodes)
        for name in options.only:
            case = dataclasses.replace(_CASES[name], rounds=options.rounds or _CASES[name].rounds)
            costs[name] = measure(case, cluster.address, Path(scratch))
    print_columns(
        f"A round, measured on {reporting.machine()}",
        {name: measured(cost) for name, cost in costs.items()},
    )
    print_columns(
        f"A projection to {CLIENTS:,} clients a round and {WORKERS:,} workers on {NODES} nodes",
        {name: projected(cost) for name, cost in costs.items()},
    )
    return 0


if __name__ == "__main__":
    sys.exit(main())
