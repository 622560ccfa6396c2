"""Compiled programs, each made once for the shapes that it meets."""

import collections
import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import numpy as np

from fedtrain.backends.jax import memory
from fedtrain.core import user_code
from fedtrain.core.errors import UsageError
from fedtrain.models.building import KERAS_LOCK

_GPU_OPTIONS: dict[str, Any] = {
    # Left to itself, XLA picks a GPU's kernels by a stopwatch, and adds some sums in any order.
    "xla_gpu_deterministic_ops": True,
    # Its own matrix products rely on that stopwatch, where cuBLAS chooses by the shapes.
    "xla_gpu_enable_triton_gemm": False,
}


class Programs:
    """Like `jax.jit`, but it traces under Keras's lock, so any thread may call it."""

    def __init__(self, device: Any = None) -> None:
        self.device = device or jax.local_devices()[0]
        self._compiled: dict[Hashable, Any] = {}

    def run(self, key: Hashable, function: Callable[..., Any], *arguments: Any, **jit: Any) -> Any:
        """Returns the device's arrays. `key` stands for the function and all that it holds."""
        key = key, signature_of(arguments)
        if key not in self._compiled:
            with KERAS_LOCK, jax.default_device(self.device):
                if key not in self._compiled:
                    self._compiled[key] = self._compile(jax.jit(function, **jit), arguments)
        return self._compiled[key](*arguments)

    def _compile(self, jitted: Any, arguments: tuple[Any, ...]) -> Any:
        # From shapes alone, so that arrays from a checkpoint give the program that others do.
        here = jax.sharding.SingleDeviceSharding(self.device)

        def shape_of(value: Any) -> Any:
            shape, dtype = np.shape(value), jax.dtypes.result_type(value)
            is_number = not shape and jax.typeof(value).weak_type
            return jax.ShapeDtypeStruct(shape, dtype, sharding=here, weak_type=is_number)

        lowered = jitted.lower(*jax.tree.map(shape_of, arguments))
        compiled = lowered.compile(_GPU_OPTIONS if self.device.platform == "gpu" else None)
        memory.check_room(compiled, self.device)
        return compiled


def signature_of(nest: Any) -> tuple[Any, ...]:
    leaves, structure = jax.tree.flatten(nest)
    kinds = [(a.shape, a.dtype) if hasattr(a, "dtype") else type(a) for a in leaves]
    return structure, tuple(kinds)


def round_up(size: int, smallest: int = 1) -> int:
    """Returns the next power of two, so that uneven sizes give few shapes to compile."""
    return 1 << (max(size, smallest) - 1).bit_length()


def in_order(nest: Any, kind: type = collections.OrderedDict) -> Any:
    """JAX sorts a dict's keys, and leaves an OrderedDict's. `kind=dict` changes them back."""
    if isinstance(nest, dict):
        return kind((key, in_order(item, kind)) for key, item in nest.items())
    if type(nest) in (list, tuple):
        return type(nest)(in_order(item, kind) for item in nest)
    return nest._make(in_order(item, kind) for item in nest) if hasattr(nest, "_make") else nest


@contextlib.contextmanager
def explaining_traces(what: str, advice: str) -> Iterator[None]:
    """Turns JAX's complaint about code that needs a traced array's value into a few lines."""
    try:
        yield
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise UsageError(
            f"{what} needs the value of an array, which it has none of while JAX traces it "
            f"({type(error).__name__}).{user_code.place_of(error)}\n{advice}"
        ) from error
