"""Starts JAX. The other modules here import it, so they are imported after."""

import os
from pathlib import Path
from typing import Any

from fedtrain.backends import startup
from fedtrain.backends.protocol import Scorer, ScoringSetup
from fedtrain.backends.trainer import ClientSetup, Trainer
from fedtrain.core import machine
from fedtrain.core.errors import UsageError
from fedtrain.data.clients import Task
from fedtrain.models import keras_internals

_started: "JaxBackend | None" = None


def start(kernel_threads: int, workers: int | None) -> "JaxBackend":
    global _started
    if _started:
        return _started
    variables = {
        "KERAS_BACKEND": "jax",
        # The size of XLA's one pool of threads on a CPU. Sums are split by it, so it must not
        # follow the machine's cores.
        "PJRT_NPROC": str(kernel_threads),
        # Cells of a sweep may share a GPU.
        "XLA_PYTHON_CLIENT_PREALLOCATE": os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE", "false"),
    }
    startup.keep_freed_memory()
    with startup.stderr_hidden(), startup.environment(variables):
        import jax
        from jax._src.xla_bridge import backends_are_initialized  # Our one private name of JAX.

        was_running = backends_are_initialized()
        jax.devices()
        import keras  # noqa: F401
    keras_internals.keep_tensorflow_unloaded()
    _started = JaxBackend(0 if was_running else kernel_threads)
    return _started


class JaxBackend:
    """A `Backend`."""

    name = "jax"

    def __init__(self, kernel_threads: int) -> None:
        self.kernel_threads = kernel_threads
        self.variables = {"XLA_FLAGS": os.environ.get("XLA_FLAGS", "")}

    def describe(self) -> dict[str, str]:
        import jax

        device = jax.devices()[0]
        return {
            **startup.versions(jax=jax.__version__),
            "processor": machine.processor_name()
            if device.platform == "cpu"
            else device.device_kind,
            "kernel_threads": str(self.kernel_threads or machine.usable_cores()),
            "xla_flags": self.variables["XLA_FLAGS"] or "none",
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
