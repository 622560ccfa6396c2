"""What the table readers share: from columns of cells or typed values to records."""

import collections
import dataclasses
import logging
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fedtrain.core.errors import UsageError
from fedtrain.data import limits
from fedtrain.data.names import column_key, tidy
from fedtrain.data.numerals import Readings, read_cells
from fedtrain.data.records import Records, as_text, factorize, objects

_log = logging.getLogger(__name__)

_EDGES = " \t\n\r\u00a0\u200b\u202f\u3000"
# How spreadsheets keep 007 from becoming 7, and how some programs quote.
_WRAPPED = re.compile(r"=\"(.*)\"|'([^']*)'|'([-+=@\d].*)")


@dataclasses.dataclass(frozen=True)
class TableHints:
    """What the flags and the saved model tell a reader about a file, before it is opened."""

    names: tuple[str, ...] = ()  # Columns that are expected. They help to find the header.
    decimal_mark: str | None = None
    encoding: str | None = None
    is_headerless: bool = False
    column_names: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()  # Columns that data for a trained model may lack.
    dropped: tuple[str, ...] = ()
    sheet: str | None = None
    wants_prose: bool = False  # Whether the model reads running text.

    def drops(self, title: str) -> bool:
        return column_key(title) in map(column_key, self.dropped)


def clean_cell(cell: str) -> str:
    cell = cell.strip(_EDGES)
    wrapped = cell[:1] in ("=", "'") and _WRAPPED.fullmatch(cell)
    return "".join(wrapped.groups("")).strip() if wrapped else cell


def check_width(name: str, count: int) -> None:
    if count > limits.MAX_COLUMNS:
        raise UsageError(
            f"{name} has {count:,} columns; the limit is {limits.MAX_COLUMNS:,}. "
            "Check that examples are rows, or save so wide a table as .npz."
        )


def _check_twin(name: str, title: str, first: np.ndarray, second: np.ndarray) -> None:
    cells = ([clean_cell(as_text(cell)) for cell in column] for column in (first, second))
    if next(cells) != next(cells):
        raise UsageError(
            f"{name} has more than one column {title!r}, and they differ. Rename one, or leave "
            "both out with --drop_columns."
        )
    _log.info("%s: the column %r is there twice, and is kept once.", name, title)


def table_records(
    name: str,
    header: Sequence[str],
    columns: Sequence[np.ndarray],
    hints: TableHints,
    rows: np.ndarray | None = None,
    delimiter: str | None = None,
) -> Records:
    """Returns a table. Columns of text are tidied, and read as numbers as far as they can be.

    A cell like 1.234 has two readings, and the file's other columns may show which is meant. If
    none does and commas separate the cells, the point is a decimal point. `delimiter` is None for
    formats with typed numbers, such as JSON, where one column says nothing about another.
    """
    names = [tidy(title) or f"Unnamed: {index}" for index, title in enumerate(header)]
    check_width(name, len(names))
    cleaned: dict[str, np.ndarray] = {}
    parsed = {}
    for title, written, values in zip(names, header, columns, strict=True):
        if title in cleaned:
            if not hints.drops(title):
                _check_twin(name, title, cleaned[title], values)
            continue
        if values.dtype == object:
            distinct, codes = factorize(values)
            cells = [clean_cell(cell) for cell in distinct]
            if not written.strip() and not any(cells):
                continue
            values = values if cells == distinct else objects(cells)[codes]
            parsed[title] = (cells, codes.astype(np.int32), read_cells(cells, hints.decimal_mark))
        cleaned[title] = values
    evidence = parsed.values() if delimiter else ()
    shown = {mark for cells, _, found in evidence for mark in _marks_shown(cells, found)}
    presumes_point = delimiter in (",", None)
    numbers = {
        title: _settle(cells, readings, hints.decimal_mark, shown, presumes_point)[codes]
        for title, (cells, codes, readings) in parsed.items()
    }
    return Records("table", name, cleaned, numbers=numbers, rows=rows)


def typed_records(
    name: str, columns: Iterable[tuple[str, Any]], hints: TableHints, rows: np.ndarray | None = None
) -> Records:
    """Returns a table from arrays of numbers, or lists of Python values with None for missing."""
    flat: list[tuple[str, np.ndarray]] = []
    for title, values in columns:
        if isinstance(values, np.ndarray) and values.dtype.kind in "iuf":
            flat.append((title, values))
        elif hints.drops(title):
            flat.append((title, _as_one_column(name, title, list(values))))
        else:
            flat.extend(_flatten(name, title, list(values), rows).items())
        check_width(name, len(flat))
    return table_records(name, [t for t, _ in flat], [values for _, values in flat], hints, rows)


def _as_one_column(name: str, title: str, values: list[Any]) -> np.ndarray:
    """Returns a dropped column, which may hold anything."""
    try:
        return _flatten(name, title, values, None)[title]
    except (UsageError, KeyError):
        return objects(map(as_text, values))


def _flatten(
    name: str, title: str, values: list[Any], rows: np.ndarray | None
) -> dict[str, np.ndarray]:
    """Returns one column for plain values, and one for each entry of objects or number lists."""
    present = [value for value in values if value is not None]
    if present and all(type(value) is float or _is_small_int(value) for value in present):
        return {title: np.array(values, np.float64)}
    nested = [isinstance(value, list | tuple | np.ndarray | dict) for value in present]
    if not any(nested):
        return {title: objects(map(as_text, values))}
    shapes = [None if v is None else _shape_of(v) for v in values]
    usual = collections.Counter(s for s in shapes if s is not None).most_common(1)[0][0]
    for index, shape in enumerate(shapes):
        if shape not in (None, usual) and not (usual in ("tags", 0) and shape in ("tags", 0)):
            raise UsageError(
                f"{name}, row {index + 1 if rows is None else rows[index]}, column {title!r}: the "
                "value differs in kind or length from the others. Give all rows one shape."
            )
    if usual in ("tags", 0):
        return {title: objects("" if v is None else "|".join(map(as_text, v)) for v in values)}
    if usual == "object":
        keys = dict.fromkeys(key for value in present for key in value)
        parts = {f"{title}.{key}": [(v or {}).get(key) for v in values] for key in keys}
    else:
        check_width(name, int(usual))
        parts = {
            f"{title}[{i}]": [None if v is None else v[i] for v in values]
            for i in range(int(usual))
        }
    flat: dict[str, np.ndarray] = {}
    for part, cells in parts.items():
        flat.update(_flatten(name, part, cells, rows))
        check_width(name, len(flat))
    return flat


def _shape_of(value: Any) -> int | str:
    if isinstance(value, dict):
        return "object"
    if not isinstance(value, list | tuple | np.ndarray):
        return "single"
    return "tags" if len(value) and isinstance(value[0], str) else len(value)


def _is_small_int(value: Any) -> bool:
    """Whether a float can hold this integer exactly. A larger one is an id, and stays text."""
    return type(value) is int and abs(value) < 2**53


def _marks_shown(cells: list[str], readings: Readings) -> set[str]:
    """Returns the decimal marks that a column shows, provided that it is mostly numbers.

    Among categories, `1,2` may be a list, which says nothing about the decimal mark.
    """
    numbers = np.count_nonzero(~np.isnan(readings.settle("point")))
    return readings.marks_shown() if 2 * numbers > sum(map(bool, cells)) else set()


def _settle(
    cells: list[str],
    readings: Readings,
    declared: str | None,
    shown: set[str],
    presumes_point: bool,
) -> np.ndarray:
    """Returns the values, with NaN for cells whose reading the rest of the column puts in doubt."""
    marks = readings.marks_shown() or shown
    if declared and readings.unclear().any():
        values = getattr(readings, declared).copy()
    elif len(marks) == 1:
        values = readings.settle(*marks)
    else:
        is_plain = presumes_point and not marks and not any("," in cell for cell in cells)
        values = readings.settle("point" if is_plain else None)
    if "%" in "".join(cells):  # Beside 45%, a bare 50 could mean 50% or fifty.
        is_percent = np.array([cell.endswith("%") for cell in cells])
        if (abs(values[~is_percent]) > 1).any():
            values = np.where(is_percent, np.nan, values)
    return values
