"""Plain text. Each line that is not blank is one snippet."""

from pathlib import Path

import numpy as np

from fedtrain.data.readers import delimited
from fedtrain.data.readers.files import read_text
from fedtrain.data.readers.tables import TableHints
from fedtrain.data.records import Records, objects


def read(path: Path, hints: TableHints) -> Records:
    text = read_text(path, hints.encoding)
    if delimited.names_columns(text, hints):  # Excel saves tab-separated tables as .txt.
        return delimited.read(path, hints, text)
    lines = [line.strip() for line in text.split("\n")]
    rows = np.flatnonzero([bool(line) for line in lines])
    return Records("arrays", str(path), {"text": objects(lines)[rows]}, rows=rows + 1)
