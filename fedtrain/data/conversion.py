"""Making a client from Python objects: arrays, or a batched `tf.data.Dataset`."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from fedtrain.core.errors import UsageError
from fedtrain.data import nests
from fedtrain.data.clients import (
    ArrayClient,
    BatchedClient,
    Client,
    Examples,
    count_rows,
    join_rows,
    map_examples,
)
from fedtrain.data.encoders.weights import SampleWeights
from fedtrain.data.records import array_records

_INFINITE_CARDINALITY = -1


def as_client(obj: Any, default_id: str) -> Client:
    """Returns `obj` as a client, with `default_id` unless it has an id of its own.

    A pair `(x, y)` is shuffled and batched by the engine. A `tf.data.Dataset`, or a list, of
    batches is trained on as it is. A batch is `(x, y)`, or a mapping with those two keys.
    Either may also have a `sample_weight`.
    """
    if hasattr(obj, "load") and hasattr(obj, "id"):
        return obj
    name = f"Client {default_id}"
    is_list_of_batches = isinstance(obj, list) and all(isinstance(b, tuple | Mapping) for b in obj)
    if isinstance(obj, tuple | list | Mapping) and not is_list_of_batches:
        x, y, *weights = _examples(obj, name)
        return ArrayClient(default_id, x, y, sample_weight=next(iter(weights), None))
    if not isinstance(obj, Iterable) or isinstance(obj, str | np.ndarray):
        raise UsageError(
            f"{name} is a {type(obj).__name__}. Give (x, y), or a tf.data.Dataset of such batches."
        )
    batches = [_examples(batch, name) for batch in elements_of(obj, name)]
    batches = [batch for batch in batches if count_rows(batch[1])]
    if not batches:
        return BatchedClient(default_id, np.zeros(0, np.float32), np.zeros(0, np.float32), ())
    if len(set(map(len, batches))) > 1:
        raise UsageError(f"{name} has sample weights in only some batches. Give them in all.")
    map_examples(functools.partial(_check_shapes, name), *batches)
    x, y, *weights = join_rows(*batches)
    sizes = tuple(count_rows(batch[1]) for batch in batches)
    return BatchedClient(default_id, x, y, sizes, sample_weight=next(iter(weights), None))


def elements_of(dataset: Any, name: str) -> Iterable[Any]:
    """Returns the elements of a `tf.data.Dataset` as arrays. Other iterables pass through."""
    if not hasattr(dataset, "as_numpy_iterator"):
        return dataset
    if int(dataset.cardinality()) == _INFINITE_CARDINALITY:
        raise UsageError(f"{name} repeats for ever. Give `repeat` a count, or leave it out.")
    return dataset.as_numpy_iterator()


def _examples(pair: Any, name: str) -> Examples:
    if isinstance(pair, Mapping) and set(pair) - {"sample_weight"} == {"x", "y"}:
        pair = [pair[key] for key in ("x", "y", "sample_weight") if key in pair]
    if not isinstance(pair, tuple | list) or len(pair) not in (2, 3):
        found = f"the keys {list(pair)}" if isinstance(pair, Mapping) else type(pair).__name__
        raise UsageError(f"{name} must give (x, y), or a mapping of 'x' and 'y'; found {found}.")
    x, y, *weights = nests.told_from_rows(pair)
    if any(np.isscalar(a) or getattr(a, "shape", None) == () for _, a in nests.leaves(y)):
        raise UsageError(f"{name} gives single examples. Batch them, as with `dataset.batch(20)`.")
    given = {"x": x, "y": y}
    if weights and weights[0] is not None:
        given["sample_weight"] = weights[0]
    columns = {root: nests.columns_of(root, nest) for root, nest in given.items()}
    records = array_records(name, {k: v for each in columns.values() for k, v in each.items()})

    def array_of(root: str, column: str) -> np.ndarray:
        array = records.columns[column]
        if root == "sample_weight":
            return SampleWeights(column, list(array.shape[1:])).encode(records)
        return _narrow(array)

    return tuple(
        nests.nest_of(
            [path for path, _ in nests.leaves(nest)], [array_of(root, c) for c in columns[root]]
        )
        for root, nest in given.items()
    )


def _narrow(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float32) if array.dtype == np.float64 else array


def _check_shapes(name: str, *batches: np.ndarray) -> None:
    shapes = {batch.shape[1:] for batch in batches}
    if len(shapes) > 1:
        raise UsageError(
            f"{name} has examples of shapes {sorted(shapes)[:3]}. Pad all batches to one shape, "
            "as with `padded_batch(size, padded_shapes=...)`."
        )
