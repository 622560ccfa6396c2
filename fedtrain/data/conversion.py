"""Making a client from Python objects: a pair of arrays, or a batched `tf.data.Dataset`."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from fedtrain.core.errors import UsageError
from fedtrain.data.clients import (
    ArrayClient,
    BatchedClient,
    Client,
    Examples,
    Features,
    join_rows,
    map_examples,
)
from fedtrain.data.records import array_records

_INFINITE_CARDINALITY = -1


def as_client(obj: Any, default_id: str) -> Client:
    """Returns `obj` as a client, with `default_id` unless it has an id of its own.

    A pair `(x, y)` is shuffled and batched by the engine. A `tf.data.Dataset`, or a list, of
    batches is trained on as it is. A batch is `(x, y)`, or a mapping with those two keys.
    """
    if hasattr(obj, "load") and hasattr(obj, "id"):
        return obj
    name = f"Client {default_id}"
    is_list_of_batches = isinstance(obj, list) and all(isinstance(b, tuple | Mapping) for b in obj)
    if isinstance(obj, tuple | list | Mapping) and not is_list_of_batches:
        return ArrayClient(default_id, *_examples(obj, name))
    if not isinstance(obj, Iterable) or isinstance(obj, str | np.ndarray):
        raise UsageError(
            f"{name} is a {type(obj).__name__}. Give (x, y), or a tf.data.Dataset of such batches."
        )
    batches = [_examples(batch, name) for batch in elements_of(obj, name)]
    batches = [(x, y) for x, y in batches if len(y)]
    if not batches:
        return BatchedClient(default_id, np.zeros(0, np.float32), np.zeros(0, np.float32), ())
    map_examples(functools.partial(_check_shapes, name), *batches)
    x, y = join_rows(*batches)
    return BatchedClient(default_id, x, y, tuple(len(labels) for _, labels in batches))


def elements_of(dataset: Any, name: str) -> Iterable[Any]:
    """Returns the elements of a `tf.data.Dataset` as arrays. Other iterables pass through."""
    if not hasattr(dataset, "as_numpy_iterator"):
        return dataset
    if int(dataset.cardinality()) == _INFINITE_CARDINALITY:
        raise UsageError(f"{name} repeats for ever. Give `repeat` a count, or leave it out.")
    return dataset.as_numpy_iterator()


def _examples(pair: Any, name: str) -> Examples:
    if isinstance(pair, Mapping) and set(pair) == {"x", "y"}:
        pair = pair["x"], pair["y"]
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        found = f"the keys {list(pair)}" if isinstance(pair, Mapping) else type(pair).__name__
        raise UsageError(f"{name} must give (x, y), or a mapping of 'x' and 'y'; found {found}.")
    x, y = pair
    if np.isscalar(y) or getattr(y, "shape", None) == ():
        raise UsageError(f"{name} gives single examples. Batch them, as with `dataset.batch(20)`.")
    inputs = (
        {f"x[{key}]": value for key, value in x.items()} if isinstance(x, Mapping) else {"x": x}
    )
    *arrays, y = map(_narrow, array_records(name, {**inputs, "y": y}).columns.values())
    features: Features = dict(zip(x, arrays, strict=True)) if isinstance(x, Mapping) else arrays[0]
    return features, y


def _narrow(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float32) if array.dtype == np.float64 else array


def _check_shapes(name: str, *batches: np.ndarray) -> None:
    shapes = {batch.shape[1:] for batch in batches}
    if len(shapes) > 1:
        raise UsageError(
            f"{name} has examples of shapes {sorted(shapes)[:3]}. Pad all batches to one shape, "
            "as with `padded_batch(size, padded_shapes=...)`."
        )
