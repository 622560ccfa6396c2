"""Data that Python code holds: arrays, DataFrames, `tf.data` sets and TFF's `ClientData`.

An object is recognised by its attributes, so that its library need not be imported here.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from fedtrain.core.errors import UsageError
from fedtrain.data.conversion import elements_of
from fedtrain.data.fingerprints import digest_records
from fedtrain.data.readers.tables import TableHints, check_names, typed_records
from fedtrain.data.readers.tff_features import client_records
from fedtrain.data.records import Records, array_records, as_text, concatenate, objects, owned_by
from fedtrain.data.stores import Mapped, Part, Store, sample_of


def read(data: Any, hints: TableHints) -> Part:
    if hasattr(data, "client_ids") and hasattr(data, "create_tf_dataset_for_client"):
        clients = Mapped(functools.partial(_TffClient, data), list(data.client_ids))
        store = Store("the ClientData", clients, str)
        return dataclasses.replace(store, digest=functools.partial(_digest, store))
    if isinstance(data, list) and data and all(map(_is_data_set, data)):
        data = dict(enumerate(data))
    if isinstance(data, Mapping) and data and all(map(_is_data_set, data.values())):
        clients_by_id = {as_text(key): value for key, value in data.items()}
        parts = [
            owned_by(_read_one(value, f"client {key!r}", hints), key)
            for key, value in clients_by_id.items()
        ]
        return concatenate(parts, "the clients")
    return _read_one(data, "the DataFrame" if _is_frame(data) else "the data", hints)


@dataclasses.dataclass(frozen=True)
class _TffClient:
    client_data: Any
    key: Any

    @property
    def id(self) -> str:
        return as_text(self.key)

    @functools.cached_property
    def num_records(self) -> int:
        return len(self.read())

    def read(self) -> Records:
        dataset = self.client_data.create_tf_dataset_for_client(self.key)
        return client_records("the ClientData", self.id, _stack(dataset, f"Client {self.id!r}"))


def _digest(store: Store) -> str:
    """Digests the ids and ten clients, because reading every client could take hours."""
    ids = array_records("", {"ids": objects(client.id for client in store.clients)})
    return digest_records(ids) + digest_records(sample_of(store, 10))


def _is_frame(data: Any) -> bool:
    return hasattr(data, "columns") and hasattr(data, "iloc")


def _is_data_set(data: Any) -> bool:
    return isinstance(data, tuple | Mapping) or _is_frame(data) or hasattr(data, "element_spec")


def _read_one(data: Any, name: str, hints: TableHints) -> Records:
    if _is_frame(data):
        return _read_frame(data, name, hints)
    if hasattr(data, "element_spec"):
        return array_records(name, _stack(data, name))
    if isinstance(data, tuple | list) and len(data) in (2, 3) and _is_frame(data[0]):
        extra = dict(zip(("label", "client"), map(np.asarray, data[1:]), strict=False))
        array_records(name, {"rows": np.arange(len(data[0])), **extra})  # Checks the lengths.
        return _read_frame(data[0].assign(**extra), name, hints)
    return array_records(name, _by_name(data, name))


def _read_frame(frame: Any, name: str, hints: TableHints) -> Records:
    if any(level is not None for level in frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    titles = [as_text(title) for title in frame.columns]
    check_names(name, titles)
    columns = {}
    for index, title in enumerate(titles):
        series = frame.iloc[:, index]
        if isinstance(series.dtype, np.dtype) and series.dtype.kind in "iuf":
            columns[title] = series.to_numpy()
        else:
            cells = zip(series.tolist(), series.isna().tolist(), strict=True)
            columns[title] = [None if is_missing else value for value, is_missing in cells]
    return typed_records(name, columns, hints)


def _by_name(data: Any, name: str) -> dict[str, Any]:
    if isinstance(data, np.ndarray):
        return {"x": data}
    if isinstance(data, tuple | list) and len(data) in (2, 3):
        data = dict(zip(("x", "y", "client"), data, strict=False))
    if not isinstance(data, Mapping):
        raise UsageError(
            f"Cannot read {name}, a {type(data).__name__}. Give a path, a DataFrame, (x, y), a "
            "tf.data.Dataset, a dict of those by client, or a ClientData."
        )
    flat = {str(key): value for key, value in data.items()}
    if isinstance(flat.get("x"), Mapping):
        flat = {**flat.pop("x"), **flat}
    return flat


def _stack(dataset: Any, name: str) -> dict[str, np.ndarray]:
    elements = []
    for element in elements_of(dataset, name):
        if isinstance(element, tuple) and len(element) != 2:
            raise UsageError(f"{name} must give (x, y) or a dict. Sample weights are not used.")
        elements.append(
            {"text": element} if isinstance(element, bytes) else _by_name(element, name)
        )
    if not elements:
        return {}
    is_batched = _is_batched(dataset)
    return {
        key: _join([np.asarray(element[key]) for element in elements], is_batched, name, key)
        for key in elements[0]
    }


def _join(arrays: list[np.ndarray], is_batched: bool, name: str, key: str) -> np.ndarray:
    try:
        return np.concatenate(arrays) if is_batched else np.stack(arrays)
    except ValueError as error:
        raise UsageError(
            f"{name}: the examples of {key!r} differ in shape. Pad or cut them to one shape."
        ) from error


def _is_batched(dataset: Any) -> bool:
    """Whether a `tf.data.Dataset` gives batches rather than single examples.

    An unknown first dimension usually shows a batch, but `drop_remainder` makes it known. So the
    pipeline is first searched for a step that batches or unbatches.
    """
    shapes = [spec.shape for spec in _leaves(dataset.element_spec)]
    if any(shape.rank == 0 for shape in shapes):
        return False
    step = dataset
    while step is not None:
        if "Unbatch" in type(step).__name__:
            return False
        if type(step).__name__.endswith("BatchDataset"):
            return True
        step = next(iter(getattr(step, "_inputs", list)()), None)
    return all(shape.rank and shape[0] is None for shape in shapes)


def _leaves(spec: Any) -> list[Any]:
    if isinstance(spec, Mapping):
        spec = tuple(spec.values())
    return [leaf for item in spec for leaf in _leaves(item)] if isinstance(spec, tuple) else [spec]
