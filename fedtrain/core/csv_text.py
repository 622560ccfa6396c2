"""Cells for the CSV files that we write: numbers stay exact, and text stays text."""

import re
from collections.abc import Iterable

import numpy as np

# Apostrophes before such a start get one more too, so that no two texts give the same cell.
_FORMULA_START = re.compile(r"'*([\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20])")
_PLAIN_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_NEEDS_QUOTES = re.compile(r'[,"\r\n]')


def csv_cell(value: object) -> str:
    """Returns a cell's content. Text that a spreadsheet would run gets a leading apostrophe."""
    if value is None:
        return ""
    if isinstance(value, float | np.floating):
        return repr(float(value))
    if isinstance(value, int | np.integer):
        return str(value)
    text = str(value)
    if _FORMULA_START.match(text) and not _PLAIN_NUMBER.fullmatch(text):
        return "'" + text
    return text


def original_text(cell: str) -> str:
    """Undoes `csv_cell`."""
    return cell[1:] if cell.startswith("'") and csv_cell(cell[1:]) == cell else cell


def quoted(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"' if _NEEDS_QUOTES.search(cell) else cell


def csv_field(value: object) -> str:
    """Returns a value as it stands between the commas."""
    if value is None:
        return ""
    return repr(value) if type(value) in (float, int) else quoted(csv_cell(value))


def csv_line(values: Iterable[object]) -> str:
    """Returns one record with its line feed. A single blank cell is quoted, to be seen as one."""
    return (",".join(map(csv_field, values)) or '""') + "\n"


def csv_bytes(text: str) -> bytes:
    """Encodes as UTF-8. Invalid bytes, as in some file names, are escaped and so stay distinct."""
    return text.encode(errors="backslashreplace")
