"""Gives each node one copy of a data set that is held in memory, so that rounds send only places.

Clients that are read on demand need none of this: they pickle as a path and an id.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import ray

from fedtrain.data.clients import Client, map_examples
from fedtrain.data.prepared import CompactClient

# Of the smallest node's object store. A node that had to evict the data would fetch it all again.
_MOST_OF_A_STORE = 0.4


@dataclasses.dataclass(frozen=True)
class _Place:
    """Where a client's rows lie in one of the arrays that are sent with its block."""

    array: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype


class SharedExamples:
    """Puts the arrays that clients are views of in the object store. Those too large travel."""

    def __init__(self) -> None:
        stores = [node["Resources"].get("object_store_memory") for node in ray.nodes()]
        self._bytes_left = _MOST_OF_A_STORE * min(filter(None, stores), default=0)
        self._stored: dict[int, tuple[np.ndarray, Any]] = {}  # By id, which the array keeps valid.

    def detach(self, block: Sequence[Client]) -> tuple[list[Client], list[Any]]:
        """Returns clients without their examples, and references to the arrays that hold them."""
        positions: dict[int, int] = {}

        def place_of(rows: np.ndarray) -> np.ndarray | _Place:
            whole = rows.base
            if not isinstance(whole, np.ndarray) or not rows.size or not self._store(whole):
                return rows
            position = positions.setdefault(id(whole), len(positions))
            offset = rows.ctypes.data - whole.ctypes.data
            return _Place(position, offset, rows.shape, rows.strides, rows.dtype)

        clients = [_map_arrays(place_of, client) for client in block]
        return clients, [self._stored[key][1] for key in positions]

    def _store(self, whole: np.ndarray) -> bool:
        is_plain = whole.flags.c_contiguous and not whole.dtype.hasobject
        if id(whole) not in self._stored and is_plain and whole.nbytes <= self._bytes_left:
            self._stored[id(whole)] = whole, ray.put(whole)
            self._bytes_left -= whole.nbytes
        return id(whole) in self._stored


def attach(clients: Sequence[Client], arrays: Sequence[np.ndarray]) -> list[Client]:
    """Undoes `detach` on a worker, with views of its node's copy."""

    def rows_at(place: np.ndarray | _Place) -> np.ndarray:
        if not isinstance(place, _Place):
            return place
        return np.ndarray(
            place.shape, place.dtype, arrays[place.array].data, place.offset, place.strides
        )

    return [_map_arrays(rows_at, client) for client in clients]


def _map_arrays(function: Callable[[Any], Any], client: Client) -> Client:
    # A user's own arrays could change between rounds, so only ours are stored.
    if not isinstance(client, CompactClient):
        return client
    fields = [name for name in ("x", "y", "sample_weight") if hasattr(client, name)]
    arrays: Any = {name: map_examples(function, getattr(client, name)) for name in fields}
    return dataclasses.replace(client, **arrays)
