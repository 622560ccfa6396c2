"""Tells from what is installed whether a backend could use an NVIDIA GPU.

Loading the backend to ask it would take seconds and a card, and a cluster's head may have none.
"""

import ctypes.util
import functools
import importlib.metadata
import importlib.util
import os
import pkgutil


@functools.cache  # It is asked for each of thousands of cells.
def has_cuda(backend: str) -> bool:
    return _jax_has_cuda() if backend == "jax" else _tensorflow_has_cuda()


def _jax_has_cuda() -> bool:
    """Looks in the two places where JAX looks for its plugins."""
    platforms = os.environ.get("JAX_PLATFORMS") or "cuda"
    if platforms.split(",")[0] not in ("cuda", "gpu"):
        return False
    plugins = [entry.value for entry in importlib.metadata.entry_points(group="jax_plugins")]
    if spec := importlib.util.find_spec("jax_plugins"):
        plugins += [each.name for each in pkgutil.iter_modules(spec.submodule_search_locations)]
    return any("cuda" in name for name in plugins)


def _tensorflow_has_cuda() -> bool:
    """Its usual wheel is built for CUDA, but stays on the CPU without NVIDIA's libraries."""
    from_pip = any(importlib.metadata.distributions(name="nvidia-cudnn-cu12"))
    return from_pip or ctypes.util.find_library("cudnn") is not None
