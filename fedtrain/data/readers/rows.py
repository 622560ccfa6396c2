"""From the rows of a delimited file or a sheet to a table, without its titles, notes and totals.

Messages number the rows as a spreadsheet would, so that the user can find them.
"""

import itertools
import logging
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fedtrain.core.errors import UsageError
from fedtrain.data.names import column_key, fold, listing
from fedtrain.data.readers.headers import Row, filled_cells, find_header, given_header
from fedtrain.data.readers.tables import TableHints, clean_cell, table_records
from fedtrain.data.records import Records, objects

_log = logging.getLogger(__name__)

# In order of preference. The comma is last, since it is the likeliest to be part of a cell.
DELIMITERS = "\t;|,"
SAMPLE_ROWS = 200
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?|summe:?|gesamt:?|average:?|mean:?")


class Body:
    """Gathers the rows under a header into columns, leaving out notes and totals.

    Equal cells of a column share one string, which saves much memory in a large table.
    """

    def __init__(self, path: Path, header: Row) -> None:
        self.header = header
        self.row_numbers: list[int] = []
        self._path = path
        self._keys = [column_key(title) for title in header]
        self._is_numbered = all(map(str.isdigit, header))
        self._last_title = header[-1].lower()
        self._cells: list[list[str]] = [[] for _ in header]
        self._pending: list[Row] = []
        self._notes: list[int] = []
        self._short: list[tuple[int, int]] = []
        self._has_blank_end = False

    def add(self, number: int, row: Row) -> None:
        width = len(self.header)
        if len(row) != width or not row[-1].strip():
            if not self._mend(number, row):
                return
        elif row[-1].strip().lower() == self._last_title and self._is_header(row):
            return
        self.row_numbers.append(number)
        self._pending.append(row)
        if len(self._pending) * width > 1_000_000:
            self._flush()

    def finish(self) -> None:
        self._flush()
        # Some programs leave out the blank cells at the end of a row, but then they do so in every
        # such row. A lone short row, or one among rows that keep their blanks, is an error.
        if self._short and (self._has_blank_end or len(self._short) == 1):
            raise self._wrong_width(*self._short[0])
        if self._short:
            rows = listing(number for number, _ in self._short).replace("'", "")
            _log.warning(
                "%s: rows %s end early; their last cells count as blank.", self._path, rows
            )
        if self._ends_with_total():
            self._notes.append(self.row_numbers.pop())
            for cells in self._cells:
                cells.pop()
        if self._notes:
            rows = listing(self._notes).replace("'", "")
            _log.warning("%s: left out notes or totals in row(s) %s.", self._path, rows)

    def records(self, hints: TableHints, delimiter: str | None) -> Records:
        columns, rows = list(map(objects, self._cells)), np.array(self.row_numbers, np.intp)
        return table_records(str(self._path), self.header, columns, hints, rows, delimiter)

    def _mend(self, number: int, row: Row) -> bool:
        """Pads or trims a row to the header's width. Returns False for a row to leave out."""
        width, filled = len(self.header), filled_cells(row)
        if not filled or self._is_header(row):
            return False
        is_remark = filled == [0] and (len(row) == 1 or (width > 2 and " " in row[0].strip()))
        if width > 1 and (is_remark or (row[0].startswith("#") and len(row) != width)):
            if self._has_other_delimiter(row[0]):
                raise UsageError(
                    f"{self._path}, row {number}: all values are in one cell. Separate them as "
                    "the header's are, with no quotes around the row."
                )
            self._notes.append(number)
            return False
        if filled[-1] >= width:
            raise self._wrong_width(number, len(row))
        if len(row) < width:
            self._short.append((number, len(row)))
        elif not row[width - 1].strip():
            self._has_blank_end = True
        row[:] = row[:width] + [""] * (width - len(row))
        return True

    def _has_other_delimiter(self, cell: str) -> bool:
        """Whether a cell looks like a whole row. A comma with a space after it is just prose."""
        counts = (len(re.findall(rf"\{mark}(?! )", cell)) for mark in DELIMITERS)
        return not cell.startswith("#") and max(counts) >= len(self.header) - 1

    def _is_header(self, row: Row) -> bool:
        if self._is_numbered:  # The row 1,2,3 is data.
            return False
        cells = zip(self._keys, row, strict=False)
        return len(row) >= len(self._keys) and all(key == column_key(cell) for key, cell in cells)

    def _ends_with_total(self) -> bool:
        column = next((cells for cells in self._cells if cells and cells[-1].strip()), None)
        return bool(column and _TOTAL.fullmatch(fold(column[-1])) and column.count(column[-1]) == 1)

    def _flush(self) -> None:
        for cells, column in zip(self._cells, zip(*self._pending, strict=True), strict=False):
            shared: dict[str, str] = {}
            cells.extend(map(shared.setdefault, column, column))
        self._pending.clear()

    def _wrong_width(self, number: int, count: int) -> UsageError:
        width = len(self.header)
        if count < width:
            fix = f"Add the missing cells, up to column {self.header[-1]!r}."
        else:
            fix = "Put quotes around a cell that holds the delimiter, or name every column."
        return UsageError(
            f"{self._path}, row {number}: there are {count} cells; the header has {width}. {fix}"
        )


def read_rows(path: Path, rows: Iterator[tuple[int, Row]], hints: TableHints) -> Body:
    top = list(itertools.islice((item for item in rows if filled_cells(item[1])), SAMPLE_ROWS))
    if not top:
        raise UsageError(f"{path} is empty. Check that it was saved or copied in full.")
    position = -1
    if (header := given_header(path, top, hints)) is None:
        position = find_header(path, top, hints)
        header = [clean_cell(title) for title in top[position][1]]
        header[0] = header[0].removeprefix("# ")  # As np.savetxt writes it.
        # A delimiter at the end of the header alone adds no column.
        longest = max((len(row) for _, row in top[position + 1 :]), default=0)
        while len(header) > max(longest, 1) and not header[-1]:
            header.pop()
    body = Body(path, header)
    for number, row in itertools.chain(top[position + 1 :], rows):
        body.add(number, row)
    body.finish()
    return body
