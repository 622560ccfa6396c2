"""Starts JAX. The other modules here import it, so they are imported after."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from fedtrain.backends import startup
from fedtrain.backends.protocol import Scorer, ScoringSetup
from fedtrain.backends.trainer import ClientSetup, Trainer
from fedtrain.core import machine
from fedtrain.core.errors import UsageError
from fedtrain.data.clients import Task
from fedtrain.models import keras_internals

_MOST_BYTES_COMPILED = 2 << 30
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
    gpus = [device.device_kind for device in jax.local_devices() if device.platform != "cpu"]
    if gpus:
        _keep_compiled_programs()
    _started = JaxBackend(0 if was_running else kernel_threads, gpus)
    return _started


def _keep_compiled_programs() -> None:
    """So that a restart need not compile again. A folder that the user has named is kept."""
    import jax

    settings: dict[str, Any] = {
        "jax_persistent_cache_min_compile_time_secs": 0,
        # XLA's own caches hold kernels that a stopwatch chose, perhaps for another program.
        "jax_persistent_cache_enable_xla_caches": "none",
    }
    if jax.config.values["jax_compilation_cache_dir"] is None:
        caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        settings["jax_compilation_cache_dir"] = os.path.join(caches, "fedtrain", "compiled")
        settings["jax_compilation_cache_max_size"] = _MOST_BYTES_COMPILED
    for name, value in settings.items():
        if name.upper() not in os.environ:
            jax.config.update(name, value)


class JaxBackend:
    """A `Backend`."""

    name = "jax"

    def __init__(self, kernel_threads: int, gpus: Sequence[str]) -> None:
        self.kernel_threads, self.gpus = kernel_threads, gpus
        self.variables = {"XLA_FLAGS": os.environ.get("XLA_FLAGS", "")}

    def describe(self) -> dict[str, str]:
        import jax

        precision = jax.config.values["jax_default_matmul_precision"] or "default"
        threads = self.kernel_threads or machine.usable_cores()
        # Simulated devices stand in for a number of GPUs, which changes no bit either.
        flags = [flag for flag in self.variables["XLA_FLAGS"].split() if "device_count" not in flag]
        return {
            **startup.versions(jax=jax.__version__),
            **startup.hardware(self.gpus),
            **({"matmul_precision": precision} if self.gpus else {"kernel_threads": str(threads)}),
            "xla_flags": " ".join(flags) or "none",
        }

    def describe_step(self, model: Any, batch_size: int) -> dict[str, str]:
        return {"client_step": "JAX"}

    def default_clients_per_block(self, model: Any, batch_size: int) -> int:
        from fedtrain.backends.jax.widths import default_width

        return default_width(model, batch_size) if self.gpus else 1

    def borrow(self, array: Any) -> Any:
        import jax

        return jax.device_put(array)

    def trainer(self, setup: ClientSetup) -> Trainer:
        from fedtrain.backends.jax.trainer import JaxTrainer

        return JaxTrainer(setup, bool(self.gpus))

    def computing_with(self, model: Any) -> AbstractContextManager[None]:
        from fedtrain.backends.jax import kernels, memory

        kernels.avoid_cudnn(model)
        return memory.explained()

    def scorer(self, setup: ScoringSetup) -> Scorer:
        from fedtrain.backends.jax.scorer import JaxScorer

        return JaxScorer(setup, bool(self.gpus))

    def save_saved_model(self, model: Any, path: Path, task: Task) -> None:
        raise UsageError(
            "A SavedModel is TensorFlow's own format, which --backend=jax cannot write. Export a "
            ".keras file, or add --backend=tensorflow where TensorFlow is installed."
        )
