"""Cells for the CSV files that we write: numbers stay exact, and text stays text."""

import csv
import io
import re
from collections.abc import Iterable

import numpy as np

_FORMULA_START = re.compile(r"[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_PLAIN_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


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


def csv_line(values: Iterable[object]) -> str:
    """Returns one quoted CSV record of `csv_cell`s, with its line feed."""
    line = io.StringIO()
    # The writer quotes only the line ends that it would write itself, so let it write both.
    csv.writer(line, lineterminator="\r\n").writerow(map(csv_cell, values))
    return line.getvalue()[:-2] + "\n"
