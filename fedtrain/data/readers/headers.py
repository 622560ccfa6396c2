"""Finding the header of a table that may have titles and notes above it."""

import logging
from pathlib import Path

import numpy as np

from fedtrain.core.errors import UsageError
from fedtrain.data.names import column_key
from fedtrain.data.numerals import read_cell
from fedtrain.data.readers.tables import TableHints, check_width, clean_cell

_log = logging.getLogger(__name__)

_MOST_CANDIDATES = 30

Row = list[str]


def filled_cells(row: Row) -> list[int]:
    return [index for index, cell in enumerate(row) if cell.strip()]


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
        if sizes[index] >= usual and 2 * _count_numbers(row) >= sizes[index]:
            place = "where the column names should be"
            if is_named:
                place = f"above what looks like the header in row {top[position][0]}"
            raise UsageError(
                f"{path}, row {number} holds numbers {place}. Start the table with a header row."
            )
    if position:
        _log.info("%s: the header is in row %d.", path, top[position][0])
    return position


def _keys(row: Row) -> list[str]:
    return [column_key(clean_cell(cell)) for cell in row if cell.strip()]


def _could_be_names(row: Row) -> bool:
    keys = _keys(row)
    return len(set(keys)) == len(keys) and not _count_numbers(row)


def _count_numbers(row: Row) -> int:
    return sum(not np.isnan(read_cell(cell.strip())).all() for cell in row)
