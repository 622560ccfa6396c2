"""Data that Python code holds: arrays, DataFrames, `tf.data` sets and TFF's `ClientData`.

An object is recognised by its attributes, so that its library need not be imported here.
"""

import dataclasses
import functools
import logging
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from fedtrain.core.errors import UsageError
from fedtrain.data import nests
from fedtrain.data.conversion import elements_of
from fedtrain.data.encoders.weights import BESIDE_A_FRAME
from fedtrain.data.fingerprints import digest_records
from fedtrain.data.readers import tf_data
from fedtrain.data.readers.tables import TableHints, check_width, typed_records
from fedtrain.data.readers.tff_features import client_records
from fedtrain.data.records import Records, array_records, as_text, concatenate, objects, owned_by
from fedtrain.data.stores import Mapped, Part, Store, sample_of

_log = logging.getLogger(__name__)

_WEIGHTS = "sample_weight"


def read(data: Any, hints: TableHints) -> Part:
    if hasattr(data, "client_ids") and hasattr(data, "create_tf_dataset_for_client"):
        clients = Mapped(functools.partial(_TffClient, data), list(data.client_ids))
        store = Store("the ClientData", clients, str)
        return dataclasses.replace(store, digest=functools.partial(_digest, store))
    if isinstance(data, list | tuple) and data and all(map(_is_client, data)):
        if len(ids := {client.id for client in data}) < len(data):
            raise UsageError(f"{len(data)} clients share {len(ids)} id(s). Give each its own.")
        data = {client.id: client for client in data}
    if isinstance(data, Mapping) and any(map(_is_client, data.values())):
        data = {key: value.load() if _is_client(value) else value for key, value in data.items()}
    if isinstance(data, list) and data and all(map(_is_data_set, data)):
        data = dict(enumerate(data))
    if isinstance(data, Mapping) and _is_by_client(data):
        _warn_of_shuffling(data.values())
        clients_by_id = {as_text(key): value for key, value in data.items()}
        parts = [
            owned_by(_read_one(value, f"client {key!r}", hints, _third_of_client(value)), key)
            for key, value in clients_by_id.items()
        ]
        return concatenate(_all_weighted(parts), "the clients")
    _warn_of_shuffling([data])
    if _is_triple(data) and np.asarray(_first_leaf(data[2])).dtype.kind == "f":
        _log.warning(
            "The third array of (x, y, client) names the clients, yet holds floats. If they are "
            "sample weights, give {'x': x, 'y': y, 'sample_weight': w} instead%s.",
            ", or with a DataFrame a column and weight_column=" * _is_frame(data[0]),
        )
    return _read_one(data, "the DataFrame" if _is_frame(data) else "the data", hints, "client")


def _warn_of_shuffling(data_sets: Iterable[Any]) -> None:
    if any(hasattr(data, "element_spec") and tf_data.seems_unseeded(data) for data in data_sets):
        _log.warning(
            "This tf.data set seems to shuffle without a seed. It then counts as other data each "
            "time, and the run can never resume. Give seed=0 to `shuffle`, or to the Keras "
            "function that made it. Or turn its shuffling off: fedtrain shuffles for itself."
        )


def _is_client(data: Any) -> bool:
    return not _is_frame(data) and hasattr(data, "load") and hasattr(data, "id")


def _is_by_client(data: Mapping[Any, Any]) -> bool:
    """Tells a dict of clients from one whose `x` and `y` are both nests of arrays."""
    if not data or not all(map(_is_data_set, data.values())):
        return False
    if data.keys() - {_WEIGHTS} != {"x", "y"}:
        return True
    if _WEIGHTS in data or any(isinstance(v, Mapping) and "x" not in v for v in data.values()):
        return False
    if all(isinstance(value, tuple) for value in data.values()):
        _log.warning("'x' and 'y' are read as two clients. For inputs and targets, give (x, y).")
    return True


def _first_leaf(nest: Any) -> Any:
    return next((leaf for _, leaf in nests.leaves(nest)), ())


def _is_triple(data: Any) -> bool:
    return isinstance(data, tuple | list) and len(data) == 3


def _third_of_client(data: Any) -> str:
    """Returns what a third array means in one client's data: weights, unless it is text."""
    third = np.asarray(_first_leaf(data[2]) if _is_triple(data) else ())
    is_text = isinstance(next(third.flat, 0), str | bytes)
    return "client" if is_text else _WEIGHTS


def _all_weighted(parts: list[Records]) -> list[Records]:
    """Gives the weight 1 to the examples of clients that have no weights, if others have."""
    by_output = {name: 0 for part in parts for name in nests.inside(_WEIGHTS, part.columns)}
    for column in (_WEIGHTS, BESIDE_A_FRAME, *by_output):
        like = next((part.columns[column] for part in parts if column in part.columns), None)
        for part in parts:
            if like is not None and (part.kind == "arrays" or column == BESIDE_A_FRAME):
                part.columns.setdefault(column, np.ones((len(part), *like.shape[1:]), like.dtype))
    return parts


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


def _read_one(data: Any, name: str, hints: TableHints, third: str) -> Records:
    """`third` names the last array of a triple."""
    if _is_frame(data):
        return _read_frame(data, name, hints)
    if hasattr(data, "element_spec"):
        return array_records(name, _stack(data, name))
    if isinstance(data, tuple | list) and len(data) in (2, 3) and _is_frame(data[0]):
        titles = "label", BESIDE_A_FRAME if third == _WEIGHTS else third
        given = dict(zip(titles, nests.told_from_rows(data)[1:], strict=False))
        if isinstance(given["label"], Mapping | tuple):
            given = nests.columns_of("y", given.pop("label")) | given
        extra = {title: np.asarray(values) for title, values in given.items()}
        if wide := [title for title, values in extra.items() if math.prod(values.shape[1:]) > 1]:
            raise UsageError(
                f"{name}: beside a DataFrame, {wide[0]!r} must have one value for each row. Put "
                "several labels into the frame, and name them with label_column."
            )
        array_records(name, {"rows": np.arange(len(data[0])), **extra})  # Checks the lengths.
        return _read_frame(data[0].assign(**extra), name, hints)
    return array_records(name, _by_name(data, name, third))


def _read_frame(frame: Any, name: str, hints: TableHints) -> Records:
    if any(level is not None for level in frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    titles = [as_text(title) for title in frame.columns]
    check_width(name, len(titles))
    columns = []
    for index in range(len(titles)):
        series = frame.iloc[:, index]
        if isinstance(series.dtype, np.dtype) and series.dtype.kind in "iuf":
            columns.append(series.to_numpy())
        else:
            cells = zip(series.tolist(), series.isna().tolist(), strict=True)
            columns.append([None if is_missing else value for value, is_missing in cells])
    return typed_records(name, zip(titles, columns, strict=True), hints)


def _by_name(data: Any, name: str, third: str, may_hold_rows: bool = True) -> dict[str, Any]:
    """Returns flat columns. In an element of a `tf.data` set, every tuple is a nest."""
    if isinstance(data, np.ndarray):
        return {"x": data}
    if isinstance(data, tuple | list) and len(data) in (2, 3):
        data = dict(zip(("x", "y", third), data, strict=False))
    if not isinstance(data, Mapping):
        raise UsageError(
            f"Cannot read {name}, a {type(data).__name__}. Give a path, a DataFrame, (x, y), a "
            "tf.data.Dataset, a dict of those by client, or a ClientData."
        )
    flat = {str(key): value for key, value in data.items()}
    roots = [key for key in ("x", "y", _WEIGHTS) if key in flat]
    if may_hold_rows:
        flat |= zip(roots, nests.told_from_rows([flat[key] for key in roots]), strict=True)
    x = flat.get("x")
    is_flat = isinstance(x, Mapping) and all(len(path) == 1 for path, _ in nests.leaves(x))
    if is_flat and flat.keys().isdisjoint(flat["x"].keys() - {"x"}):
        flat = {**flat.pop("x"), **flat}
    columns: dict[str, Any] = {}
    for key, value in flat.items():
        columns |= nests.columns_of(key, value) if key in roots else {key: value}
    return columns


def _stack(dataset: Any, name: str) -> dict[str, np.ndarray]:
    elements = []
    for element in elements_of(dataset, name):
        if isinstance(element, tuple) and len(element) not in (2, 3):
            raise UsageError(f"{name} must give (x, y), (x, y, sample_weight) or a dict.")
        elements.append(
            {"text": element}
            if isinstance(element, bytes)
            else _by_name(element, name, _WEIGHTS, False)
        )
    if not elements:
        return {}
    is_batched = tf_data.is_batched(dataset)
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
