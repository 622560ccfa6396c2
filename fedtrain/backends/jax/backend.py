"""Starts JAX. The other modules here import it, so they are imported after."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedtrain.backends import startup
from fedtrain.backends.protocol import Scorer, ScoringSetup
from fedtrain.backends.trainer import ClientSetup, Trainer
from fedtrain.core import machine
from fedtrain.core.errors import UsageError
from fedtrain.data.clients import Task
from fedtrain.models import keras_internals


def start(kernel_threads: int, workers: int | None) -> "JaxBackend":
    variables = {
        "KERAS_BACKEND": "jax",
        # XLA splits a sum by the size of its thread pool, so that must not follow the machine's.
        "PJRT_NPROC": str(kernel_threads),
        # Cells of a sweep may share a GPU.
        "XLA_PYTHON_CLIENT_PREALLOCATE": os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE", "false"),
    }
    startup.keep_freed_memory()
    with startup.stderr_hidden(), startup.environment(variables):
        import jax

        # Each worker's thread then computes its own clients, and does not queue for that pool.
        jax.config.update("jax_cpu_enable_async_dispatch", False)
        jax.devices()
        import keras  # noqa: F401
    keras_internals.keep_tensorflow_unloaded()
    return JaxBackend(kernel_threads)


class JaxBackend:
    """A `Backend`."""

    name = "jax"

    def __init__(self, kernel_threads: int) -> None:
        self.kernel_threads = kernel_threads
        self.variables: Mapping[str, str] = {}

    def describe(self) -> dict[str, str]:
        import jax

        device = jax.devices()[0]
        return {
            **startup.versions(jax=jax.__version__),
            "processor": machine.processor_name()
            if device.platform == "cpu"
            else device.device_kind,
            "kernel_threads": str(self.kernel_threads),
        }

    def describe_step(self, model: Any, batch_size: int) -> dict[str, str]:
        return {"client_step": "JAX"}

    def trainer(self, setup: ClientSetup) -> Trainer:
        from fedtrain.backends.jax.trainer import JaxTrainer

        return JaxTrainer(setup)

    def scorer(self, setup: ScoringSetup) -> Scorer:
        from fedtrain.backends.jax.scorer import JaxScorer

        return JaxScorer(setup)

    def save_saved_model(self, model: Any, path: Path, task: Task) -> None:
        raise UsageError(
            "A SavedModel is TensorFlow's own format, which --backend=jax cannot write. Export a "
            ".keras file, or add --backend=tensorflow where TensorFlow is installed."
        )
