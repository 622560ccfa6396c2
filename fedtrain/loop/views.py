"""Views: whatever is derived from the checkpoint, and so can be rebuilt from it."""

import contextlib
import io
import logging
import time
from collections.abc import Callable, Iterable, Iterator

from fedtrain.checkpoint.contents import Checkpoint
from fedtrain.checkpoint.history import History, Row
from fedtrain.core.csv_text import csv_line
from fedtrain.core.errors import RunLockedError, StorageError
from fedtrain.storage.folder import RunFolder

RESULTS_FILE = "results.csv"

_UPLOAD_EVERY_SECS = 30
_logger = logging.getLogger(__name__)


class View:
    """Follows a run. The loop calls these in order, while it holds the folder's lock."""

    def start(self, folder: RunFolder | None, checkpoint: Checkpoint) -> None:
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


def table_columns(history: History) -> list[str]:
    """Orders the columns for reading: the round, training, the hooks', then the clocks."""
    return sorted(
        history.columns,
        key=lambda name: (name != "round", name.endswith("_secs"), not name.startswith("train/")),
    )


class ResultsTable(View):
    """results.csv. On a disk each row is appended; in a bucket the file is replaced at times."""

    def __init__(self, check_lock: Callable[[], None]) -> None:
        self._check_lock = check_lock
        self._file: io.FileIO | None = None
        self._stale = False

    def start(self, folder: RunFolder | None, checkpoint: Checkpoint) -> None:
        self._folder, self._history = folder, checkpoint.history
        if folder is None:
            return
        with self._reporting_failure(folder):
            try:
                found = folder.read(RESULTS_FILE)
            except FileNotFoundError:
                found = b""
            is_new_run = checkpoint.path is None or not checkpoint.history
            if is_new_run and found.count(b"\n") > 2:
                _logger.warning(
                    "Moved a %s that no checkpoint accounts for to %s.",
                    RESULTS_FILE,
                    folder.set_aside(RESULTS_FILE),
                )
                found = b""
            self._rewrite(folder, found)

    def add_row(self, row: Row, checkpoint: Checkpoint) -> None:
        self._history, self._stale = checkpoint.history, True
        if self._folder is None:
            return
        if not self._folder.is_local:
            if time.monotonic() - self._written_at >= _UPLOAD_EVERY_SECS:
                self._upload(self._folder)
            return
        with self._reporting_failure(self._folder):
            if self._file and len(self._columns) == len(self._history.columns):
                line = _encode_lines([map(row.get, self._columns)])
                while line:
                    line = line[self._file.write(line) :]
                self._stale = False
            else:
                self._rewrite(self._folder)

    def finish(self, checkpoint: Checkpoint) -> None:
        if self._folder:
            with self._reporting_failure(self._folder):
                if self._stale or self._was_replaced(self._folder):
                    self._rewrite(self._folder)

    def _was_replaced(self, folder: RunFolder) -> bool:
        """An editor may have put another file in the place of the one that we append to."""
        found = folder.entry(RESULTS_FILE)
        return found is None or (self._file is not None and found.size != self._file.tell())

    def close(self) -> None:
        if self._file:
            self._file.close()
        elif self._stale and self._folder:
            with contextlib.suppress(RunLockedError):  # The file is another job's now.
                self._upload(self._folder)

    def _upload(self, folder: RunFolder) -> None:
        try:
            self._rewrite(folder)
        except OSError as error:  # The rows are safe in the checkpoints.
            self._written_at = time.monotonic()
            _logger.warning("Could not update %s: %s", folder.location(RESULTS_FILE), error)

    def _rewrite(self, folder: RunFolder, found: bytes = b"") -> None:
        columns = self._columns = table_columns(self._history)
        rows = (map(row.get, columns) for row in self._history)
        content = _encode_lines([columns or ["round"]]) + _encode_lines(rows)
        self._check_lock()
        if content != found:
            folder.write(RESULTS_FILE, content)
        self._written_at, self._stale = time.monotonic(), False
        if folder.is_local:
            if self._file:
                self._file.close()
            self._file = io.FileIO(folder.location(RESULTS_FILE), "a")

    @staticmethod
    @contextlib.contextmanager
    def _reporting_failure(folder: RunFolder) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StorageError(
                f"Could not write {folder.location(RESULTS_FILE)}: {error}. Free some space or "
                "restore access, then run the same command again."
            ) from error


def _encode_lines(lines: Iterable[Iterable[object]]) -> bytes:
    content = bytearray()
    for cells in lines:
        content += csv_line(cells).encode(errors="replace")
    return bytes(content)
