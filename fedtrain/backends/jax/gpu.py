"""A GPU as the place of a round's sums and of the server's step, and its random numbers."""

import zlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from fedtrain.backends.jax import memory
from fedtrain.backends.jax.programs import Programs, in_order
from fedtrain.core.device import Device


class Gpu(Device):
    def __init__(self, programs: Programs) -> None:
        self._programs = programs

    def run(self, function: Callable[..., Any], *values: Any, **constants: Any) -> Any:
        def traced(*values: Any) -> Any:
            return in_order(function(*values, **constants))

        with memory.explained():
            result = self._programs.run((function, *constants.items()), traced, *in_order(values))
            for array in jax.tree.leaves(result):
                if not array.ndim:
                    array.copy_to_host_async()
            return in_order(jax.tree.map(lambda a: a if a.ndim else np.asarray(a), result), dict)

    def rng(self, seed: int) -> "Generator":
        return Generator(np.array(divmod(seed, 2**32), np.uint32))


@jax.tree_util.register_pytree_node_class
class Generator:
    """Draws inside a program. NumPy would take longer over a model's worth than a round lasts."""

    def __init__(self, words: Any, purpose: str = "") -> None:
        self._words, self._purpose, self._count = words, purpose, 0

    def random(self, size: tuple[int, ...], dtype: Any) -> Any:
        return jax.random.uniform(self._next_key(), size, dtype)

    def standard_normal(self, size: tuple[int, ...], dtype: Any) -> Any:
        return jax.random.normal(self._next_key(), size, dtype)

    def _next_key(self) -> Any:
        """Threefry is a cipher, so keys that differ at all give unrelated numbers."""
        self._count += 1
        offsets = np.array([zlib.crc32(self._purpose.encode()), self._count], np.uint32)
        words = self._words.astype(np.uint32) + offsets
        return jax.random.wrap_key_data(words, impl="threefry2x32")

    def tree_flatten(self) -> tuple[tuple[Any], str]:
        return (self._words,), self._purpose

    @classmethod
    def tree_unflatten(cls, purpose: str, leaves: tuple[Any]) -> "Generator":
        return cls(leaves[0], purpose)
