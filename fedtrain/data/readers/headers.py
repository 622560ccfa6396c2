"""Finding the header of a table that may have titles and notes above it, or may have none."""

import collections
import logging
from pathlib import Path

import numpy as np

from fedtrain.core.errors import UsageError
from fedtrain.data.names import column_key, listing
from fedtrain.data.numerals import read_cell
from fedtrain.data.readers.tables import TableHints, check_width, clean_cell

_log = logging.getLogger(__name__)

_MOST_CANDIDATES = 30

Row = list[str]


class NoHeaderError(UsageError):
    """A table starts with data, and no flag names its columns."""


def filled_cells(row: Row) -> list[int]:
    return [index for index, cell in enumerate(row) if cell.strip()]


def given_header(path: Path, top: list[tuple[int, Row]], hints: TableHints) -> Row | None:
    """Returns the names that the flags give the columns, unless the file has those as a header."""
    if not hints.is_headerless:
        return None
    names = list(hints.column_names)
    keys = set(map(column_key, names))
    for _, row in top[:_MOST_CANDIDATES]:
        named = keys.intersection(_keys(row))
        if _could_be_names(row) and len(named) > 1 and 2 * len(named) > len(_keys(row)):
            return None
    rows = [row for _, row in top if len(filled_cells(row)) > 1] or [row for _, row in top]
    width = collections.Counter(map(len, rows)).most_common(1)[0][0]
    check_width(str(path), width)
    if width != len(names):  # A delimiter at the end of each row adds no column.
        width = min(width, max(filled_cells(row)[-1] + 1 for row in rows))
    if not names:
        known = [int(name) for name in hints.names if name.isdecimal() and hints.optional]
        last = min(max([width, *known]), width + len(hints.optional))
        names = [str(number + 1) for number in range(last)]
    if width == len(names):
        return names
    optional = set(map(column_key, hints.optional))
    needed = [name for name in names if column_key(name) not in optional]
    if width == len(needed):
        _log.warning(
            "%s has %d columns, so it is taken to lack %s.", path, width, listing(hints.optional)
        )
        return needed
    given = "--column_names has" if hints.column_names else "the run's table had at least"
    raise UsageError(
        f"{path} has {width} columns, and {given} {len(names)}. Each column needs one name, "
        "in the file's order."
    )


def find_header(path: Path, top: list[tuple[int, Row]], hints: TableHints) -> int:
    """Returns the header's position in `top`.

    The header is the row with the most expected names or, if no row has any, the first full row.
    `top` holds the first rows that are not empty, each with its number.
    """
    sizes = [len(filled_cells(row)) for _, row in top]
    check_width(str(path), max(sizes))
    usual = sorted(sizes)[3 * len(sizes) // 4]
    wide = [index for index, size in enumerate(sizes) if 2 * size > usual]
    first = next(index for index in wide if sizes[index] + 1 >= usual)
    wanted = set(map(column_key, hints.names))
    hits = {
        index: len(wanted.intersection(_keys(top[index][1])))
        for index in wide[:_MOST_CANDIDATES]
        # A row of data may hold a `Y` for yes, which must not pass for the label's name.
        if index <= first or _could_be_names(top[index][1])
    }
    position = max(hits, key=lambda index: (hits[index], sizes[index]))
    is_named = hits[position] > 0
    position = position if is_named else first
    for index, (number, row) in enumerate(top[: position + (not is_named)]):
        if sizes[index] >= usual and 2 * count_numbers(row) >= sizes[index]:
            place = "where the column names should be"
            if is_named:
                place = f"above what looks like the header in row {top[position][0]}"
            raise _no_header(f"{path}, row {number} holds numbers {place}", row)
    number, row = top[position]
    if _is_like_data(row, [other for _, other in top[position + 1 :]], is_named):
        raise _no_header(f"{path}, row {number} holds values where the column names should be", row)
    if position:
        _log.info("%s: the header is in row %d.", path, top[position][0])
    return position


def _no_header(problem: str, row: Row) -> NoHeaderError:
    width = filled_cells(row)[-1] + 1
    return NoHeaderError(
        f"{problem}. If the table has no header, add one; or name its {width} columns with "
        "--column_names=a,b,...; or number them, as with --noheader "
        f"--label_column={width}."
    )


def _is_like_data(row: Row, below: list[Row], is_named: bool) -> bool:
    """Whether a row's cells are numbers, or turn up again further down their columns."""
    keys, filled = _keys(row), filled_cells(row)
    others = [other for other in below if len(other) == len(row) and _keys(other) != keys]
    alike = sum(
        bool(count_numbers([row[index]])) or any(other[index] == row[index] for other in others)
        for index in filled
    )
    is_sound = is_named and len(set(keys)) == len(keys)
    return len(filled) > 1 and (alike == len(filled) if is_sound else 2 * alike > len(filled))


def _keys(row: Row) -> list[str]:
    return [column_key(clean_cell(cell)) for cell in row if cell.strip()]


def _could_be_names(row: Row) -> bool:
    keys = _keys(row)
    return len(set(keys)) == len(keys) and not count_numbers(row)


def count_numbers(row: Row) -> int:
    return sum(not np.isnan(read_cell(cell.strip())).all() for cell in row)
