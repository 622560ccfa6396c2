"""Compiled programs, each made once for the shapes that it meets."""

import collections
import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import numpy as np

from fedtrain.core import user_code
from fedtrain.core.errors import UsageError
from fedtrain.models.building import KERAS_LOCK


class Programs:
    """Like `jax.jit`, but it traces under Keras's lock, so any thread may call it."""

    def __init__(self) -> None:
        self._compiled: dict[Hashable, Any] = {}

    def run(self, key: Hashable, function: Callable[..., Any], *arguments: Any) -> Any:
        """Returns NumPy arrays. `key` stands for the function and all that it closes over."""
        key = key, signature_of(arguments)
        if key not in self._compiled:
            with KERAS_LOCK:
                if key not in self._compiled:
                    self._compiled[key] = jax.jit(function).lower(*arguments).compile()
        return jax.tree.map(np.asarray, self._compiled[key](*arguments))


def signature_of(nest: Any) -> tuple[Any, ...]:
    leaves, structure = jax.tree.flatten(nest)
    return structure, tuple((np.shape(leaf), getattr(leaf, "dtype", type(leaf))) for leaf in leaves)


def round_up(size: int, smallest: int = 1) -> int:
    """Returns the next power of two, so that uneven sizes give few shapes to compile."""
    return 1 << (max(size, smallest) - 1).bit_length()


def in_order(nest: Any, kind: type = collections.OrderedDict) -> Any:
    """JAX sorts a dict's keys, and leaves an OrderedDict's. `kind=dict` changes them back."""
    if isinstance(nest, dict):
        return kind((key, in_order(item, kind)) for key, item in nest.items())
    return (
        type(nest)(in_order(item, kind) for item in nest) if type(nest) in (list, tuple) else nest
    )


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
