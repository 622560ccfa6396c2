"""Delimited tables under any name, as programs and spreadsheets save them, and .txt files."""

import collections
import csv
import io
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fedtrain.core import caller
from fedtrain.core.errors import UsageError
from fedtrain.data import layout, limits
from fedtrain.data.names import column_key
from fedtrain.data.readers.files import read_text
from fedtrain.data.readers.headers import NoHeaderError, Row, count_numbers, filled_cells
from fedtrain.data.readers.rows import DELIMITERS, SAMPLE_ROWS, read_rows
from fedtrain.data.readers.tables import TableHints
from fedtrain.data.records import Records, objects

_DECLARATION = re.compile(r'"?sep=(.)"?[,;\t]*\n', re.IGNORECASE)


def read(path: Path, hints: TableHints) -> Records:
    """Reads a CSV or TSV file."""
    return _read_table(path, read_text(path, hints.encoding), hints)


def read_txt(path: Path, hints: TableHints) -> Records:
    """Reads a .txt file as one snippet for each line that is not blank, unless it is a table."""
    text = read_text(path, hints.encoding)
    if hints.is_headerless or _names_columns(text, hints):
        return _read_table(path, text, hints)
    if not hints.wants_prose and _is_delimited(text):
        try:
            return _read_table(path, text, hints)
        except NoHeaderError as error:
            raise UsageError(f"{error} If it is prose, pass --preprocessing=characters.") from None
    lines = [line.strip() for line in text.split("\n")]
    rows = np.flatnonzero([bool(line) for line in lines])
    return Records("arrays", str(path), {"text": objects(lines)[rows]}, rows=rows + 1)


def read_unknown(path: Path, hints: TableHints) -> Records:
    """Reads a file whose name tells nothing, provided that it holds a table."""
    text = read_text(path, hints.encoding)
    if hints.is_headerless or _names_columns(text, hints) or _is_delimited(text):
        return _read_table(path, text, hints)
    raise layout.unknown_format(path)


def _read_table(path: Path, text: str, hints: TableHints) -> Records:
    if declared := _DECLARATION.match(text):
        delimiter, text = declared[1], "\n" + text[declared.end() :]
    else:
        delimiter = _find_delimiter(text)
    try:
        body = read_rows(path, _rows(path, text, delimiter, strict=True), hints)
    except csv.Error:  # The fault may be as harmless as a space after a closing quote.
        body = read_rows(path, _rows(path, text, delimiter, strict=False), hints)
    del text  # Frees a large file's text before its columns are built.
    # Programs that separate cells by spaces write decimal points.
    return body.records(hints, None if delimiter == " " else delimiter)


def _find_delimiter(text: str) -> str:
    """Returns the delimiter that cuts the most rows to one width."""

    def score(delimiter: str) -> tuple[int, int]:
        widths = collections.Counter(len(row) for row in _sample(text, delimiter) if len(row) > 1)
        return max(((count, width) for width, count in widths.items()), default=(0, 0))

    best = max(DELIMITERS, key=score)
    return " " if not score(best)[0] and _has_spaced_numbers(text) else best


def _has_spaced_numbers(text: str) -> bool:
    """Whether spaces separate cells. They do so in prose too, so most cells must have a digit."""
    rows = _usual_rows(text, " ")
    cells = [cell for row in rows[1:] for cell in row if cell]
    return 3 * sum(any(map(str.isdigit, cell)) for cell in cells) > 2 * len(cells)


def _usual_rows(text: str, delimiter: str) -> list[Row]:
    """Returns the first rows of the commonest width, if they are most rows and have two cells."""
    rows = [row for row in _sample(text, delimiter) if filled_cells(row) and row[0][:1] != "#"]
    widths = collections.Counter(map(len, rows))
    usual = [row for row in rows if 3 * widths[len(row)] > 2 * len(rows)]
    return usual if 2 * sum(len(filled_cells(row)) > 1 for row in usual) > len(usual) else []


def _is_delimited(text: str) -> bool:
    """Whether text is a table. Lines of verse may have a comma each, so width is not enough."""
    delimiter = _find_delimiter(text)
    rows = _usual_rows(text, delimiter)
    if len(rows) < 2:
        return False
    columns = [list(column) for column in zip(*rows[1:], strict=True)]
    if delimiter in "\t " or any(2 * count_numbers(column) > len(column) for column in columns):
        return True
    # In prose, a space follows the punctuation, and several words stand between.
    start = text[:10_000]
    is_tight = 2 * start.count(delimiter + " ") < start.count(delimiter)
    is_terse = len(columns) > 2 and not any(" " in cell.strip() for row in rows for cell in row)
    return len(rows) > 2 and (is_tight or is_terse)


def _names_columns(text: str, hints: TableHints) -> bool:
    """Whether text is mostly rows of one width, one of which names an expected column."""
    wanted = set(map(column_key, hints.names))
    rows = _sample(text, _find_delimiter(text))[:20]
    widths = collections.Counter(map(len, rows))
    full = [row for row in rows if len(row) > 1 and 2 * widths[len(row)] > len(rows)]
    return any(not wanted.isdisjoint(map(column_key, row)) for row in full)


def _rows(path: Path, text: str, delimiter: str, strict: bool) -> Iterator[tuple[int, Row]]:
    reader = _reader(text, delimiter, strict)
    if strict:
        yield from enumerate(reader, 1)
        return
    number = 0
    try:
        for number, row in enumerate(reader, 1):
            # An open quote would silently swallow the rows below it.
            if reader.line_num != number or (row and row[-1].endswith("\n")):
                raise UsageError(
                    f"{path}, row {number}: a quote opens here, and it or a later one is not "
                    'closed properly. Close it, and write a quote inside a cell as "".'
                )
            yield number, row
    except csv.Error as error:
        raise UsageError(
            f"{path}, row {number + 1}: {error}. Check for a quote that is not closed."
        ) from error


def _reader(text: str, delimiter: str, strict: bool) -> Any:
    limit = csv.field_size_limit()
    caller.before_changing("csv's limit", lambda: lambda: csv.field_size_limit(limit))
    csv.field_size_limit(max(limit, limits.MAX_CELL_CHARACTERS))
    return csv.reader(_lines(text), delimiter=delimiter, skipinitialspace=True, strict=strict)


def _lines(text: str) -> Iterator[str]:
    """Yields the lines of the text.

    StringIO takes four bytes for each character, so it is given one piece of the text at a time.
    """
    start = 0
    while start < len(text):
        end = text.find("\n", start + (1 << 20)) + 1 or len(text)
        yield from io.StringIO(text[start:end], newline="\n")
        start = end


def _sample(text: str, delimiter: str) -> list[Row]:
    reader = _reader(text[: 4 << 20], delimiter, strict=False)
    return list(itertools.islice(filter(None, reader), SAMPLE_ROWS))
