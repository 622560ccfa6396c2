"""Where a round's sums lie and the server computes: the host, or a backend's GPU."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from fedtrain.core import nest
from fedtrain.core.client_states import ClientStates


class Device:
    """This class is the host, with NumPy. A backend that has a GPU has a subclass."""

    def run(self, function: Callable[..., Any], *values: Any, **constants: Any) -> Any:
        """Calls a function that uses operators, and does not branch on any of `values`.

        A GPU compiles it once for each function, set of `constants` and shapes, so pass the same
        function each time. Its arrays stay there, and its scalars come back as NumPy's.
        """
        return function(*values, **constants)

    def rng(self, seed: int) -> Any:
        """Returns a value for `run` that has NumPy's `random` and `standard_normal`."""
        return np.random.default_rng(seed)


HOST = Device()


def is_on_device(value: Any) -> bool:
    return hasattr(value, "copy_to_host_async")


def on_host(value: Any) -> Any:
    """Returns the nest with NumPy arrays in place of a device's. All else is left as it is."""
    return _fetching(value)()


def _fetching(value: Any) -> Callable[[], Any]:
    """Starts every copy before any is waited for."""
    if is_on_device(value):
        value.copy_to_host_async()
        return functools.partial(np.asarray, value)
    if isinstance(value, ClientStates):
        return functools.partial(value.converting, on_host)
    items = nest.children(value) or {}
    started = {key: _fetching(item) for key, item in items.items() if not nest.is_atom(item)}

    def finish() -> Any:
        fetched = {key: wait() for key, wait in started.items()}
        is_same = all(item is items[key] for key, item in fetched.items())
        return value if is_same else nest.rebuild(value, items | fetched)

    return finish
