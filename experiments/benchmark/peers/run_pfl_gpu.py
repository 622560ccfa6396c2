"""pfl over PyTorch, with all its processes on one card. One launch runs several workloads."""

import os
import sys
import traceback
from pathlib import Path
from unittest import mock

import numpy as np

from experiments.benchmark.peers.gpu_trial import GpuTrial, Launch
from experiments.benchmark.peers.pfl_workers import RANK_VARIABLE, start_workers

_PROBE_BATCHES = 5


def join_workers(launch: Launch, rank: int) -> None:
    """pfl would ask for NCCL as it is imported, and NCCL refuses two processes on one card."""
    import torch

    # They meet through a file, because PyTorch's own meeting point listens on every interface.
    # gloo then picks free ports on loopback.
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group(
        "gloo", (launch.folder / "meeting").as_uri(), rank=rank, world_size=launch.processes
    )
    with mock.patch("torch.distributed.init_process_group"):
        import pfl.model.pytorch  # noqa: F401


def measure(launch: Launch, trial: GpuTrial, rank: int) -> dict[str, object]:
    import torch
    from pfl.data.dataset import Dataset

    from experiments.benchmark.peers import pfl_cohorts, pfl_training, torch_models

    workload = trial.workload
    # cuDNN times each kernel once, so on a shared card it would choose by the others' noise.
    torch.backends.cudnn.benchmark = launch.processes == 1 and not workload.uneven_sizes
    with np.load(trial.data_file) as arrays:
        x, y = (
            part.to(launch.device) for part in torch_models.as_tensors(arrays["x"], arrays["y"])
        )
    network = torch_models.build(workload.model).to(launch.device)  # Also flattens LSTM weights.
    if not trial.channels_last:
        x, network = x.contiguous(), network.to(memory_format=torch.contiguous_format)
    sizes = workload.client_sizes().tolist()
    clients = [Dataset(examples) for examples in zip(x.split(sizes), y.split(sizes), strict=True)]
    dataset = pfl_cohorts.SetCohorts(
        clients, trial.cohorts, workload.batch_size, rank, launch.processes
    )

    @torch.no_grad()
    def loss() -> float:  # In the batches of training, so that no more kernels are tried.
        size = workload.batch_size
        batches = zip(x[: _PROBE_BATCHES * size].split(size), y.split(size), strict=False)
        return float(np.mean([network.loss(*batch).item() for batch in batches]))

    # Kernels are chosen and loaded for each shape of batch, which must not fall in a timed round.
    for size in {workload.batch_size, *(size % workload.batch_size for size in sizes)} - {0}:
        network.loss(x[:size], y[:size]).backward()
    first_loss = loss()
    round_ends = pfl_training.train(network, dataset, workload, len(trial.cohorts))
    torch.distributed.barrier()  # Nobody loads the next workload during another's last round.
    return {
        "round_secs": np.diff(round_ends).tolist(),
        "first_loss": first_loss,
        "last_loss": loss(),
    }


def work(launch: Launch, rank: int) -> None:
    import torch

    torch.backends.cuda.matmul.allow_tf32 = True
    torch.backends.cudnn.allow_tf32 = True
    join_workers(launch, rank)
    for trial in launch.trials:
        try:
            report = measure(launch, trial, rank)
        except Exception:  # All processes run the same code, so all go on to the next workload.
            traceback.print_exc()
            report = {"error": traceback.format_exc()}
        if rank == 0:
            launch.report(trial, report)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    given = Launch.load(Path(sys.argv[1]))
    if RANK_VARIABLE not in os.environ:
        sys.exit(start_workers(given.processes, given.device))
    work(given, int(os.environ[RANK_VARIABLE]))
