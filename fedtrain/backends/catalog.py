"""Starts a backend by its name. Until then no framework is imported."""

import contextlib
import importlib
import importlib.util
import sys

from fedtrain.backends.protocol import Backend
from fedtrain.core import garbage
from fedtrain.core.errors import UsageError
from fedtrain.models import building

_HOW_TO_INSTALL = {
    "tensorflow": "TensorFlow is not installed. In the fedtrain folder, run: pip install .\n"
    "Or add --backend=jax, which does without it.",
    "jax": 'JAX is not installed. In the fedtrain folder, run: pip install ".[jax]"\n'
    'For an NVIDIA GPU the extra is "jax-cuda", and requirements/jax.txt leaves TensorFlow out.',
}


def start(name: str, kernel_threads: int = 1, workers: int | None = None) -> Backend:
    """Imports the framework, and Keras on it, set up to run `workers` clients side by side.

    Thread counts are process-wide. Where the framework is already running, they stay as they are.
    """
    _check_keras_is_on(name)
    if importlib.util.find_spec(name) is None:
        raise UsageError(_HOW_TO_INSTALL[name])
    building.keep_callers_generators()  # Importing a framework may draw from them.
    module = importlib.import_module(f"fedtrain.backends.{name}.backend")
    with contextlib.nullcontext() if of_loaded_keras() else garbage.long_lived():
        backend = module.start(kernel_threads, workers)
    _check_keras_is_on(name)  # Keras 2 cannot be told.
    building.keep_callers_keras_state()
    return backend


def of_loaded_keras() -> str | None:
    """Returns the backend that Keras is on, if it has been imported."""
    keras = sys.modules.get("keras")
    return keras.backend.backend() if keras else None


def _check_keras_is_on(name: str) -> None:
    if (loaded := of_loaded_keras()) not in (None, name):
        raise UsageError(
            f"The backend is {name}, but Keras is already running on {loaded} in this process, "
            f"and cannot move. Set KERAS_BACKEND={name} before starting Python, or import keras "
            "only inside your model function. Keras 2 runs on TensorFlow alone."
        )
