"""`make test-gpu` runs these on a GPU. In `make test-jax` the CPU takes the same code as one."""

import pytest

from tests.support import HAS_GPU


@pytest.fixture
def gpu(jax, backend, monkeypatch):
    """The backend, on its GPU."""
    if HAS_GPU:
        assert backend.gpus, "JAX finds no GPU"
    else:
        monkeypatch.setattr(backend, "gpus", ["stand-in"])
    return backend


@pytest.fixture
def card_of(monkeypatch):
    """Makes the card seem to have so many bytes."""
    from fedtrain.backends.jax import memory

    return lambda size, in_use=0: monkeypatch.setattr(memory, "usage_of", lambda _: (in_use, size))
