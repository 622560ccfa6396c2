"""Examples as a reader found them, before any splitting or encoding."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from fedtrain.core.errors import UsageError
from fedtrain.data.names import column_key, listing, suggestion


@dataclasses.dataclass(frozen=True, slots=True)
class ImageFile:
    """An image as the job first found it. It may be decoded much later, from another folder."""

    path: str  # Absolute.
    digest: str
    mask: "ImageFile | None" = None


@dataclasses.dataclass(frozen=True, eq=False)
class Records:
    """Named columns with one entry for each example, and where each example came from.

    | kind | columns |
    |---|---|
    | arrays | Numbers of any shape, or text, as a program wrote them |
    | table | One cell each, as a person may have typed them |
    | images | `file`, and `label` or `mask` if the folders give one |
    """

    kind: Literal["arrays", "table", "images"]
    name: str
    columns: dict[str, np.ndarray]
    clients: np.ndarray | None = None
    # For a table's text columns: each cell's value, or NaN where it is not clearly a number.
    numbers: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    files: np.ndarray | None = None  # Each example's file, if there are several files.
    rows: np.ndarray | None = None  # Each example's row in its file, if not simply 1, 2, 3...
    images: np.ndarray | None = None  # For that kind: each example's `ImageFile`.

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    def take(self, indices: np.ndarray) -> "Records":
        """Returns the examples at `indices`. They keep their file and row, for messages."""
        return Records(
            self.kind,
            self.name,
            {name: values[indices] for name, values in self.columns.items()},
            None if self.clients is None else self.clients[indices],
            {name: values[indices] for name, values in self.numbers.items()},
            None if self.files is None else self.files[indices],
            indices + 1 if self.rows is None else self.rows[indices],
            None if self.images is None else self.images[indices],
        )

    def only(self, *columns: str) -> "Records":
        """Returns these columns alone. Images keep their `file`, by which messages name them."""
        kept = {name: self.columns[name] for name in columns}
        if self.kind == "images":
            kept["file"] = self.columns["file"]
        numbers = {name: self.numbers[name] for name in columns if name in self.numbers}
        return dataclasses.replace(self, columns=kept, numbers=numbers)

    def where(self, index: int, column: str) -> str:
        """Returns the place of a value, for a message."""
        file = self.name if self.files is None else self.files[index]
        row = index + 1 if self.rows is None else self.rows[index]
        if self.kind == "images":
            return str(self.columns["file"][index])
        if self.kind == "table":
            return f"{file}, row {row}, column {column!r}"
        return f"{file}, example {row} of {column!r}"

    def refuse(
        self,
        column: str,
        is_wrong: np.ndarray,
        problem: str,
        fix: str = "Correct it, or remove the example.",
    ) -> None:
        """Raises an error about the first value of a column that `is_wrong` marks, if any."""
        if is_wrong.any():
            index = np.unravel_index(is_wrong.argmax(), is_wrong.shape)
            value = as_text(self.columns[column][index]) or "a blank or NaN"
            raise UsageError(f"{self.where(int(index[0]), column)}: {value} {problem}. {fix}")

    def find(self, *names: str) -> str | None:
        """Returns the column that has the first of these names, however it is spelt."""
        for name in names:
            if name in self.columns:
                return name
            matches = self._columns_by_key.get(column_key(name), [])
            if len(matches) > 1:
                raise UsageError(
                    f"{self.name}: {name!r} could be any of the columns {listing(matches)}. "
                    "Spell it exactly."
                )
            if matches:
                return matches[0]
        return None

    def require(self, name: str, needed_by: str) -> str:
        """Returns the column of this name, or raises an error that suggests another.

        `needed_by` says in that error who asked for the column: a flag, or `the model`.
        """
        column = self.find(name)
        if column is None:
            raise UsageError(
                f"{self.name} has no column {name!r}, which {needed_by} asks for. "
                + suggestion(name, list(self.columns))
            )
        return column

    def numbers_in(self, column: str) -> np.ndarray:
        """Returns a column's values as float64, with NaN for whatever is not a number."""
        values = self.numbers.get(column, self.columns[column])
        if values.dtype.kind in "biuf":
            return values.astype(np.float64)
        return np.full(values.shape, np.nan)

    @functools.cached_property
    def _columns_by_key(self) -> dict[str, list[str]]:
        by_key: dict[str, list[str]] = {}
        for name in self.columns:
            by_key.setdefault(column_key(name), []).append(name)
        return by_key


def array_records(name: str, arrays: Mapping[str, Any], clients: Any = None) -> Records:
    """Returns records of arrays, having checked that each has one entry for each example."""
    columns = {key: _as_column(name, key, value) for key, value in arrays.items()}
    lengths = {key: len(values) for key, values in columns.items()}
    if clients is not None:
        ids = _as_column(name, "client", clients)
        if ids.size != len(ids):
            raise UsageError(f"{name}: 'client' has shape {ids.shape}. Give one id an example.")
        distinct, codes = factorize(ids.ravel())
        clients = objects(map(as_text, distinct))[codes]
        lengths["client"] = len(clients)
    if len(set(lengths.values())) > 1:
        found = ", ".join(f"{key!r} has {length:,}" for key, length in lengths.items())
        raise UsageError(
            f"{name}: the arrays differ in length: {found}. "
            "Each needs one entry for each example along its first axis."
        )
    return Records("arrays", name, columns, clients)


def concatenate(parts: Sequence[Records], name: str) -> Records:
    """Returns the records of several files or clients as one. Columns are matched by name."""
    parts = [part for part in parts if len(part)] or parts[:1]
    first = parts[0]
    for part in parts:
        for column in part.columns:
            first.require(column, part.name)
    columns, numbers = {}, {}
    for column, model in first.columns.items():
        found = [(part, part.require(column, first.name)) for part in parts]
        pieces = [part.columns[own_name] for part, own_name in found]
        for part, piece in zip(parts, pieces, strict=True):
            if piece.shape[1:] != model.shape[1:]:
                raise UsageError(
                    f"{part.name}: an example of {column!r} has shape {piece.shape[1:]}, but "
                    f"{model.shape[1:]} in {first.name}. Give all examples one shape."
                )
        columns[column] = np.concatenate(pieces)
        if first.kind == "table" and columns[column].dtype == object:
            numbers[column] = np.concatenate([part.numbers_in(own) for part, own in found])
    clients = [part.clients for part in parts if part.clients is not None]
    return Records(
        first.kind,
        name,
        columns,
        np.concatenate(clients) if len(clients) == len(parts) else None,
        numbers,
        np.concatenate([repeated(p.name, len(p)) if p.files is None else p.files for p in parts]),
        np.concatenate([np.arange(1, len(p) + 1) if p.rows is None else p.rows for p in parts]),
    )


def owned_by(records: Records, client_id: str) -> Records:
    return dataclasses.replace(records, clients=repeated(client_id, len(records)))


def factorize(values: np.ndarray) -> tuple[list[Any], np.ndarray]:
    """Returns a column's distinct values, and each entry's index among them."""
    if values.dtype != object:
        distinct, codes = np.unique(values, return_inverse=True)
        return list(distinct), codes
    items = values.tolist()
    index = {value: code for code, value in enumerate(dict.fromkeys(items))}
    return list(index), np.fromiter(map(index.__getitem__, items), np.intp, len(items))


def as_text(value: Any) -> str:
    """Returns a stored value as a person would write it: 3.0 is `3`, and NaN is blank."""
    if isinstance(value, str):
        return str(value)
    if isinstance(value, bytes):
        return value.decode("utf-8", "replace")
    if isinstance(value, float | np.floating):
        if value != value:
            return ""
        return str(int(value)) if float(value).is_integer() else str(value)
    return "" if value is None else str(value)


def objects(values: Iterable[Any]) -> np.ndarray:
    """Returns a flat array of Python objects."""
    return np.fromiter(values, dtype=object)


def repeated(text: str, count: int) -> np.ndarray:
    return objects([text]).repeat(count)


def _as_column(name: str, key: str, value: Any) -> np.ndarray:
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise UsageError(
            f"{name}: the examples of {key!r} differ in shape. Pad or cut them to one shape."
        ) from error
    if array.ndim == 0:
        raise UsageError(f"{name}: {key!r} is a single value. Give one entry for each example.")
    if array.dtype.kind in "SUT":
        return objects(map(as_text, array.ravel().tolist())).reshape(array.shape)
    if array.dtype == object and array.size:
        if isinstance(array.flat[0], str | bytes):
            return objects(map(as_text, array.flat)).reshape(array.shape)
        array = _as_numbers(name, key, array)
    if array.dtype.kind in "cmM" or array.dtype.names:
        raise UsageError(f"{name}: {key!r} has dtype {array.dtype}. Give real numbers or text.")
    return array


def _as_numbers(name: str, key: str, array: np.ndarray) -> np.ndarray:
    try:
        return np.array(array.tolist(), dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"{name}: {key!r} mixes kinds or shapes of values. Give numbers of one shape, or text."
        ) from error
