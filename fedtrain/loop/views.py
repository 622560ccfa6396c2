"""Views: whatever is derived from the checkpoint, and so can be rebuilt from it."""

import contextlib
import time
from collections.abc import Iterable, Sequence

from fedtrain.checkpoint.contents import Checkpoint
from fedtrain.checkpoint.history import History, Row
from fedtrain.core.csv_text import csv_bytes, csv_field
from fedtrain.core.errors import FedtrainError
from fedtrain.loop.growing_file import GrowingFile
from fedtrain.storage.ownership import OwnFiles

RESULTS_FILE = "results.csv"

# A new column means writing the whole table again. Past this many times, that waits until the run
# has worked so many times longer than the last time took.
_PROMPT_REWRITES = 8
_WORK_PER_REWRITE = 50


class View:
    """Follows a run. The loop calls these in order, while it holds the folder's lock."""

    def names(self, saved: Checkpoint) -> dict[str, bool]:
        """Returns the files that it writes, and for each whether the run so far has done so."""
        return {}

    def start(self, files: OwnFiles | None, checkpoint: Checkpoint) -> None:
        """Makes the view match the checkpoint that the job starts from, dropping later rounds.

        A new run has just saved its first checkpoint, whose `path` is None and whose rows include
        round 0. A finished run that is started again comes here too.
        """

    def add_row(self, row: Row, checkpoint: Checkpoint) -> None:
        """Takes a finished round's row, and the run as it now stands, but for `hook_results`."""

    def finish(self, checkpoint: Checkpoint) -> None:
        """Called when the run is over and saved, also when it was over before this job."""

    def close(self) -> None:
        """Called last, however the job ends, if `start` was called."""


def claim_files(
    files: OwnFiles, views: Sequence[View], saved: Checkpoint | None, numbered: Sequence[str]
) -> None:
    """Refuses a folder where a view would write over a stranger's file.

    A file that the run has written, and that was changed since, is later set aside instead: that
    must not stop a job that a queue has restarted. `numbered` are the names like checkpoints'.
    """
    is_a_run = saved is not None or files.is_ours(RESULTS_FILE)
    strangers: list[str | None] = [] if is_a_run else [*numbered]
    for view in views:
        for name, is_written in view.names(saved or Checkpoint(None)).items():
            stranger = files.in_the_way(name)
            if not is_a_run and files.is_ours(name):  # The user has copied it here.
                stranger = name
            if not (is_a_run and is_written and stranger == name):
                strangers.append(stranger)
    files.refuse(strangers, "choose another --exp_name")


def table_columns(history: History) -> list[str]:
    """Orders the columns for reading: the round, training, the hooks', then the clocks."""
    return sorted(
        history.columns,
        key=lambda name: (name != "round", name.endswith("_secs"), not name.startswith("train/")),
    )


class ResultsTable(View):
    """results.csv."""

    def __init__(self) -> None:
        self._file: GrowingFile | None = None
        self._rewrites = 0
        self._next_rewrite_at = 0.0

    def names(self, saved: Checkpoint) -> dict[str, bool]:
        return {RESULTS_FILE: True}

    def start(self, files: OwnFiles | None, checkpoint: Checkpoint) -> None:
        self._history = checkpoint.history
        if files is None:
            return
        is_new_run = checkpoint.path is None or not checkpoint.history
        if is_new_run and files.is_ours(RESULTS_FILE):
            with files.reporting_failure(RESULTS_FILE):
                if files.folder.read(RESULTS_FILE).count(b"\n") > 2:
                    files.set_aside(RESULTS_FILE, "no checkpoint accounts for")
        self._file = GrowingFile(files, RESULTS_FILE, self._table())

    def add_row(self, row: Row, checkpoint: Checkpoint) -> None:
        self._history = checkpoint.history
        if self._file is None:
            return
        started = time.monotonic()
        if self._lacks_columns() and started >= self._next_rewrite_at:
            self._file.replace(self._table())
            self._rewrites += 1
            if self._rewrites >= _PROMPT_REWRITES:
                self._next_rewrite_at = started + _WORK_PER_REWRITE * (time.monotonic() - started)
        else:
            self._file.append(self._lines([row]))

    def finish(self, checkpoint: Checkpoint) -> None:
        if self._file:
            if self._lacks_columns() or not self._file.is_in_place():
                self._file.replace(self._table())
            self._file.flush()

    def close(self) -> None:
        if self._file:
            with contextlib.suppress(FedtrainError):  # The job is ending for a reason of its own.
                if self._lacks_columns():
                    self._file.replace(self._table())
            self._file.close()

    def _lacks_columns(self) -> bool:
        return len(self._places) < len(self._history.columns)

    def _table(self) -> bytes:
        columns = table_columns(self._history) or ["round"]
        self._places = {name: place for place, name in enumerate(columns)}
        return self._lines([dict(zip(columns, columns, strict=True)), *self._history])

    def _lines(self, rows: Iterable[Row]) -> bytes:
        """A row may fill few of many columns, so the work is by its cells, not by the table's."""
        parts: list[str] = []
        for row in rows:
            reached = 0
            cells = ((self._places[name], row[name]) for name in row if name in self._places)
            for place, value in sorted(cells):
                parts += ("," * (place - reached), csv_field(value))
                reached = place
            parts += ("," * (len(self._places) - 1 - reached), "\n")
        return csv_bytes("".join(parts))
