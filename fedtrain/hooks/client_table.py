"""A CSV file with rows for clients in each round, whose text the checkpoint holds."""

import csv
import io
import itertools
import logging
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from fedtrain.checkpoint.contents import Checkpoint
from fedtrain.checkpoint.history import Row
from fedtrain.core.csv_text import csv_bytes, csv_line, original_text, quoted
from fedtrain.loop.growing_file import GrowingFile
from fedtrain.loop.views import View
from fedtrain.storage.ownership import OwnFiles

_log = logging.getLogger(__name__)


class ClientTable(View):
    """A hook adds the rows and keeps `results`; as a view, this writes those of finished rounds.

    Bytes once written to the buffer never change, so `results` needs no copy.
    """

    def __init__(self, file_name: str, hook_name: str, max_megabytes: float) -> None:
        self._file_name, self._hook_name = file_name, hook_name
        self._max_bytes = max_megabytes * 1e6
        self._files: OwnFiles | None = None
        self._file: GrowingFile | None = None
        self._written: int | None = None  # None while the file needs writing from its start.
        self._replace(b"")

    @property
    def results(self) -> np.ndarray:
        text = self._buffer[: self._size]
        text.flags.writeable = False
        return text

    @results.setter
    def results(self, text: np.ndarray) -> None:
        self._replace(text.tobytes())

    def add(self, rows: Iterable[Mapping[str, Any]]) -> None:
        """Takes one round's rows, whose first column is the round."""
        rows = list(rows)
        names = dict.fromkeys(itertools.chain(self._columns, *rows))
        if len(names) > len(self._columns):
            self._rewrite(list(names), self._records())
        self._append(_encode(map(row.get, names) for row in rows))
        if self._size > self._max_bytes:
            self._thin()

    def names(self, saved: Checkpoint) -> dict[str, bool]:
        results = saved.hook_results.get(self._hook_name)
        return {self._file_name: isinstance(results, dict) and len(results.get("csv", ())) > 0}

    def start(self, files: OwnFiles | None, checkpoint: Checkpoint) -> None:
        self._files = files
        if files and not self._size:  # It is of rounds that are to be replayed.
            files.remove(self._file_name)
        self._write()

    def add_row(self, row: Row, checkpoint: Checkpoint) -> None:
        self._write()

    def finish(self, checkpoint: Checkpoint) -> None:
        if self._file and not self._file.is_in_place():
            self._file.replace(self.results.tobytes())

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _write(self) -> None:
        if self._files is None or not self._size or self._written == self._size:
            return
        if self._file is None:
            self._file = GrowingFile(self._files, self._file_name, self.results.tobytes())
        elif self._written is None:
            self._file.replace(self.results.tobytes())
        else:
            self._file.append(self.results[self._written :].tobytes())
        self._written = self._size

    def _thin(self) -> None:
        rounds = [list(rows) for _, rows in itertools.groupby(self._records(), lambda r: r[0])]
        if len(rounds) > 2:
            self._rewrite(self._columns, itertools.chain(*rounds[:-1:2], rounds[-1]))
            _log.info(
                "%s passed --max_client_file_mb, so every other earlier round is dropped.",
                self._file_name,
            )

    def _records(self) -> list[list[str]]:
        text = io.StringIO(self.results.tobytes().decode(), newline="")
        return list(csv.reader(text))[1:]

    def _rewrite(self, columns: list[str], records: Iterable[list[str]]) -> None:
        """The records' cells are as they were read, and must not be escaped a second time."""
        lines = (",".join(map(quoted, each)) + "," * (len(columns) - len(each)) for each in records)
        self._replace(csv_bytes(csv_line(columns) + "".join(f"{line}\n" for line in lines)))
        self._columns = columns

    def _replace(self, text: bytes) -> None:
        self._buffer, self._size, self._written = np.zeros(0, np.uint8), 0, None
        header = next(csv.reader(io.TextIOWrapper(io.BytesIO(text), "utf-8", newline="")), [])
        self._columns = list(map(original_text, header))
        self._append(text)

    def _append(self, text: bytes) -> None:
        end = self._size + len(text)
        if end > len(self._buffer):
            self._buffer = np.concatenate([self.results, np.zeros(end, np.uint8)])
        self._buffer[self._size : end] = np.frombuffer(text, np.uint8)
        self._size = end


def _encode(records: Iterable[Iterable[object]]) -> bytes:
    return csv_bytes("".join(map(csv_line, records)))
