"""Packs clients' examples into batches of one size, whatever the clients' own sizes."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from fedtrain.data.clients import Client, Features


@dataclasses.dataclass(frozen=True)
class Batch:
    """Pieces of one or more clients. Piece `i` is the rows `bounds[i]:bounds[i + 1]`."""

    x: Features
    y: np.ndarray
    bounds: np.ndarray
    client_ids: list[str]
    continues_client: bool  # Whether the first piece goes on where the batch before ended.


def map_features(function: Callable[..., Any], *features: Any) -> Any:
    """Applies `function` to arrays, or key by key to dicts of arrays."""
    if isinstance(features[0], dict):
        return {key: function(*(each[key] for each in features)) for key in features[0]}
    return function(*features)


def take_rows(features: Any, rows: Any) -> Any:
    return map_features(lambda array: array[rows], features)


def join_rows(*arrays: np.ndarray) -> np.ndarray:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def pack(clients: Iterable[Client], size: int, *, mix_clients: bool = True) -> Iterator[Batch]:
    """Yields the clients' examples in order, reading one client at a time."""
    pieces: list[tuple[str, int, Features, np.ndarray]] = []
    room = size
    for client in clients:
        if not client.num_examples:
            continue
        x, y = client.load()
        start = 0
        while start < len(y):
            rows = slice(start, min(len(y), start + room))
            pieces.append((client.id, start, take_rows(x, rows), y[rows]))
            room -= rows.stop - start
            start = rows.stop
            if not room or not mix_clients:
                yield _join(pieces)
                pieces, room = [], size
    if pieces:
        yield _join(pieces)


def _join(pieces: list[tuple[str, int, Features, np.ndarray]]) -> Batch:
    ids, starts, xs, ys = zip(*pieces, strict=True)
    bounds = np.cumsum([0, *map(len, ys)], dtype=np.int32)
    return Batch(map_features(join_rows, *xs), join_rows(*ys), bounds, list(ids), starts[0] > 0)
