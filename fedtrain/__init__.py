"""Federated learning experiments that resume, bit for bit, after preemption.

The names in `__all__` are public. Everything else in the package is internal.
"""

import importlib
from typing import Any

__version__ = "0.3.0"

# Each name's home, imported on first use so that `import fedtrain` stays instant.
_PUBLIC_NAMES = {
    "ArrayClient": "fedtrain.data.clients",
    "Attack": "fedtrain.algorithms.attacks.base",
    "ClientUpdate": "fedtrain.algorithms.contract",
    "Combiner": "fedtrain.algorithms.aggregators.own",
    "FedAvg": "fedtrain.algorithms.fedavg",
    "FedtrainError": "fedtrain.core.errors",
    "STOP": "fedtrain.loop.hook_protocol",
    "Sampler": "fedtrain.algorithms.samplers",
    "ServerState": "fedtrain.core.state",
    "Stage": "fedtrain.algorithms.aggregators.own",
    "UsageError": "fedtrain.core.errors",
    "create_process": "fedtrain.assembly.process",
    "define_flags": "fedtrain.cli.binaries",
    "derive_rng": "fedtrain.core.randomness",
    "derive_seed": "fedtrain.core.randomness",
    "federated_data": "fedtrain.data.loading",
    "load": "fedtrain.assembly.saved_run",
    "run": "fedtrain.assembly.run",
    "sample_cohort": "fedtrain.algorithms.sampling",
    "traceable": "fedtrain.algorithms.contract",
    "train": "fedtrain.cli.binaries",
    "train_from_flags": "fedtrain.cli.binaries",
}
_PUBLIC_MODULES = ("checkpoint_utils", "optimizers", "training_loops")

__all__ = sorted([*_PUBLIC_NAMES, *_PUBLIC_MODULES])


def __getattr__(name: str) -> Any:
    if name in _PUBLIC_MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _PUBLIC_NAMES:
        return getattr(importlib.import_module(_PUBLIC_NAMES[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
