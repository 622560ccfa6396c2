"""A file in the run folder that gains a little each round."""

import io
import logging
import os
import time

from fedtrain.core.errors import RunLockedError, StorageError
from fedtrain.storage.ownership import OwnFiles

_UPLOAD_EVERY_SECS = 30
_log = logging.getLogger(__name__)


class GrowingFile:
    """Appended to on a disk. A bucket cannot append, so there it is replaced at times.

    The file stays open, so nothing is added to another that takes its name.
    """

    def __init__(self, files: OwnFiles, name: str, content: bytes) -> None:
        self._files, self._name = files, name
        self._file: io.FileIO | None = None
        self._content = bytearray()  # Only for a bucket.
        self._write(content)

    def replace(self, content: bytes) -> None:
        if self._file:
            self._write(content)
        else:
            self._content.clear()
            self.append(content)

    def append(self, more: bytes) -> None:
        if self._file:
            with self._files.reporting_failure(self._name):
                while more:
                    more = more[self._file.write(more) :]
            return
        self._content += more
        self._is_behind = True
        if time.monotonic() - self._written_at >= _UPLOAD_EVERY_SECS:
            self._upload()

    def is_in_place(self) -> bool:
        """An editor may have put another file in the place of the one that we append to."""
        entry = self._files.folder.entry(self._name)
        if entry is None or self._file is None:
            return entry is not None
        ours = os.fstat(self._file.fileno())
        return os.path.samestat(ours, os.lstat(self._files.folder.path(self._name)))

    def flush(self) -> None:
        if self._is_behind:
            self._write(bytes(self._content))

    def close(self) -> None:
        if self._file:
            self._file.close()
        try:
            self._upload()
        except RunLockedError:  # The file is another job's now.
            return

    def _upload(self) -> None:
        try:
            self.flush()
        except StorageError as error:  # The checkpoints hold all of it.
            self._written_at = time.monotonic()
            location = self._files.folder.location(self._name)
            _log.warning("Could not update %s: %s", location, error.__cause__)

    def _write(self, content: bytes) -> None:
        self._files.write(self._name, content)
        self._written_at, self._is_behind = time.monotonic(), False
        if not self._files.folder.is_local:
            self._content = bytearray(content)
            return
        if self._file:
            self._file.close()
        with self._files.reporting_failure(self._name):
            self._file = io.FileIO(self._files.folder.path(self._name), "a")
