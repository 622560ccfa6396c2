"""What a run makes of the device that its backend has found."""

import dataclasses
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fedtrain.algorithms.baselines import CohortFn
from fedtrain.algorithms.sampling import Cohort
from fedtrain.assembly.config import Config
from fedtrain.backends.protocol import Backend
from fedtrain.core import machine
from fedtrain.data.clients import Client, FederatedData
from fedtrain.data.prepared import CompactClient, is_fixed

_log = logging.getLogger(__name__)

_HOW_TO_USE_A_GPU = {
    "jax": 'Install JAX\'s CUDA libraries, with pip install ".[jax-cuda]" in the fedtrain folder, '
    "and leave JAX_PLATFORMS unset.",
    "tensorflow": 'Add --backend=jax, after pip install ".[jax-cuda]" in the fedtrain folder.',
}


def with_block_width(
    config: Config, backend: Backend, model: Any, saved: Mapping[str, Any]
) -> Config:
    """Fills in --clients_per_block. On a GPU a run keeps its own, whatever the default is now."""
    width = config.backend.clients_per_block or (backend.gpus and saved.get("clients_per_block"))
    batch_size = config.method.local_training.batch_size
    width = width or backend.default_clients_per_block(model, batch_size)
    computing = dataclasses.replace(config.backend, clients_per_block=width)
    return dataclasses.replace(config, backend=computing)


def announce(config: Config, backend: Backend) -> None:
    """Names the device, and a GPU that lies idle."""
    hardware, width = backend.describe(), config.backend.clients_per_block
    count = f"{len(backend.gpus)} GPUs" if len(backend.gpus) > 1 else hardware["device"]
    blocks = f", with --clients_per_block={width}" if backend.gpus and width else ""
    _log.info("Device: %s (%s)%s.", count, hardware["processor"], blocks)
    if backend.gpus and backend.name == "tensorflow":
        _log.warning(
            "On a GPU, only --backend=jax trains clients together, with deterministic kernels."
        )
    elif not backend.gpus and not config.engine.ray_address and (idle := machine.nvidia_gpus()):
        _log.warning(
            "This machine has a GPU (%s) that the %s backend cannot use, so the run is on the CPU."
            "\n%s To choose the CPU, set CUDA_VISIBLE_DEVICES to nothing.",
            *(idle[0].name, backend.name, _HOW_TO_USE_A_GPU[backend.name]),
        )


def foresight(
    config: Config, data: FederatedData, cohort_fn: CohortFn
) -> tuple[Callable[[int], Sequence[Client]] | None, Sequence[Client]]:
    """Returns who will report in a round, and the clients that a GPU may as well read at once."""
    settings, last = config.method.round, config.run.total_rounds
    if config.run.baseline != "none":
        return None, ()

    def upcoming(round_num: int) -> Sequence[Client]:
        sampled = cohort_fn(round_num) if round_num <= last else ()
        return Cohort.of(sampled, settings.client_dropout_rate, config.run.seed, round_num).present

    first = data.train[0]
    would_read_all = last * settings.clients_per_round >= len(data.train)
    is_worth_it = isinstance(first, CompactClient) or would_read_all
    held = data.train if is_fixed(first) and is_worth_it else ()
    return (None if config.method.needs_population else upcoming), held
