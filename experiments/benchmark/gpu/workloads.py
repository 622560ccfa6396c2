"""The work of the GPU mode. Rounds are fedtrain's: a few seconds, with some checkpoints."""

from dataclasses import replace

from experiments.benchmark import workloads
from experiments.benchmark.workloads import Workload

_MLP, _CROWD, _CNN, _LSTM = (workloads.WORKLOADS[name] for name in ("mlp", "crowd", "cnn", "lstm"))
_CIFAR = Workload("cifar", "cifar", 50, 50, 10, 0.05, rounds=100, image_shape=(32, 32, 3))

WORKLOADS = {
    workload.name: workload
    for workload in (
        replace(_MLP, rounds=200),
        replace(_CROWD, rounds=200),
        replace(_CNN, rounds=150),
        replace(_LSTM, rounds=100),
        _CIFAR,
        Workload("resnet", "resnet", 10, 100, 20, 0.03, rounds=100, image_shape=(24, 24, 3)),
        replace(
            _CNN,
            name="writers",
            rounds=100,
            cohorts=20,
            uneven_sizes=(53, 118, 147, 181, 223, 270, 325, 375, 420),
        ),
        replace(
            _LSTM,
            name="roles",
            clients_per_round=10,
            rounds=30,
            cohorts=72,
            uneven_sizes=(1, 2, 5, 17, 55, 142, 280, 462, 1003),  # As Shakespeare's 715 roles.
        ),
    )
}

# Each is timed on cifar.
METHODS: dict[str, dict[str, object]] = {
    "FedProx": {"algorithm": "fedprox"},
    "SCAFFOLD": {"algorithm": "scaffold"},
    "Differential privacy": {"dp_noise_multiplier": 0.01},
}
METHOD_ROUNDS = 45  # SCAFFOLD's checkpoints hold a model for each client, so there are few.

# Its population is ten cohorts, so that ten times the cohort can be drawn from the same clients.
MEMORY = replace(_CIFAR, name="memory", rounds=4, cohorts=10)

# pfl's own benchmark, arXiv 2404.06430.
LONG = replace(
    _CIFAR, name="long", model="cifar_dropout", learning_rate=0.1, rounds=1500, cohorts=20
)
LONG_ROUNDS_PER_EVAL = 10
