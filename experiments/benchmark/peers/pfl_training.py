"""FedAvg in pfl. Only a worker may import this, since pfl joins the others as it is imported."""

import functools
import time
from typing import Any

import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data import FederatedDataset
from pfl.hyperparam import NNTrainHyperParams
from pfl.metrics import Metrics
from pfl.model.pytorch import PyTorchModel

from experiments.benchmark.peers.torch_models import Classifier
from experiments.benchmark.workloads import Workload


class _Clock(TrainingProcessCallback):
    def __init__(self) -> None:
        self.round_ends: list[float] = []

    def after_central_iteration(self, *args: Any, **kwargs: Any) -> tuple[bool, Metrics]:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.round_ends.append(time.perf_counter())
        return False, Metrics()


def train(
    network: Classifier, clients: FederatedDataset, workload: Workload, rounds: int
) -> list[float]:
    """Returns the clock at the end of each round."""
    network.metrics = lambda x, y: {}  # pfl always evaluates in its first round.
    model = PyTorchModel(
        network,
        local_optimizer_create=functools.partial(
            torch.optim.SGD, fused=True, weight_decay=network.weight_decay
        ),
        central_optimizer=torch.optim.SGD(network.parameters(), lr=1.0),
    )
    # Where clients are of one size, pfl's plain mean is the weighted one, and cheaper.
    weighting = [WeightByDatapoints()] if workload.uneven_sizes else []
    clock = _Clock()
    FederatedAveraging().run(
        NNAlgorithmParams(
            central_num_iterations=rounds,
            evaluation_frequency=rounds + 1,
            train_cohort_size=workload.clients_per_round,
            val_cohort_size=None,
        ),
        SimulatedBackend(clients, None, postprocessors=weighting),
        model,
        NNTrainHyperParams(
            local_batch_size=workload.batch_size,
            local_num_epochs=1,
            local_learning_rate=workload.learning_rate,
        ),
        callbacks=[clock],
        send_metrics_to_platform=False,
    )
    return clock.round_ends
