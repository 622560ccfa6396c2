"""JSON Lines, a JSON list of rows, and LEAF's JSON (Caldas et al., 2018)."""

import collections
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fedtrain.core.errors import UsageError
from fedtrain.data.names import column_key, listing
from fedtrain.data.readers import leaf
from fedtrain.data.readers.files import read_text
from fedtrain.data.readers.tables import TableHints, check_width, typed_records
from fedtrain.data.records import Records

_BETWEEN_VALUES = re.compile(r"[\s,\x1e]*")


def read(path: Path, hints: TableHints) -> Records:
    values = list(_values(path, read_text(path, hints.encoding)))
    if len(values) == 1:
        document = values[0][1]
        if isinstance(document, dict) and "user_data" in document:
            return leaf.read(document, str(path))
        if (rows := _rows_of(document)) is not None:
            values = list(enumerate(rows, 1))
    titles: dict[str, str] = {}  # The first spelling of each column, by its `column_key`.
    keys: dict[str, str] = {}  # The column that each spelling belongs to.
    columns: dict[str, list[Any]] = collections.defaultdict(lambda: [None] * len(values))
    for index, (number, row) in enumerate(values):
        if not isinstance(row, dict):
            raise UsageError(
                f"{path}, row {number}: this is not a JSON object. "
                'Write each example as {"column": value, ...}.'
            )
        for title, value in row.items():
            if title not in keys:
                keys[title] = titles.setdefault(column_key(title), title)
                if keys[title] in row:  # Both spellings in one row are two columns.
                    keys[title] = title
                check_width(str(path), len(titles))
            columns[keys[title]][index] = value
    numbers = np.array([number for number, _ in values], np.intp)
    return typed_records(str(path), columns.items(), hints, numbers)


def _rows_of(document: Any) -> list[Any] | None:
    """Returns the rows of a document, or None if it is itself a single row.

    It may be a list of rows, a wrapper like `{"data": rows}`, or a dict of columns as pandas writes
    by default.
    """
    if not isinstance(document, dict):
        return document if isinstance(document, list) else None
    parts = list(document.values())
    lists = [part for part in parts if isinstance(part, list)]
    if len(lists) == 1 and lists[0] and all(isinstance(row, dict) for row in lists[0]):
        return lists[0]
    if parts and all(isinstance(part, dict) and all(map(str.isdigit, part)) for part in parts):
        index = dict.fromkeys(key for part in parts for key in part)
        return [{title: part.get(key) for title, part in document.items()} for key in index]
    return None


def _values(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """Yields each top-level value with the line that it starts on."""
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats, strict=False)
    line, counted, position = 1, 0, 0
    while (position := _skip(text, position)) < len(text):
        line += text.count("\n", counted, position)
        counted = position
        try:
            value, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            raise UsageError(
                f"{path}, row {error.lineno}, character {error.colno}: this is not JSON "
                f"({error.msg}). Correct it, or check that the file was copied in full."
            ) from error
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{path}, row {line}: {error}. Correct it.") from error
        yield line, value


def _skip(text: str, position: int) -> int:
    match = _BETWEEN_VALUES.match(text, position)
    return match.end() if match else position


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        repeats = {key for key, value in pairs if value != result[key]}
        if repeats:
            raise ValueError(f"an object has two values for {listing(sorted(repeats))}")
    return result
