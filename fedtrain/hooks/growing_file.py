"""A file in the run folder that gains a little each round."""

import logging
import time

from fedtrain.core.errors import StorageError
from fedtrain.storage.folder import RunFolder

_UPLOAD_EVERY_SECS = 30
_log = logging.getLogger(__name__)


class GrowingFile:
    """Appended to on a disk. A bucket cannot append, so there it is replaced at times."""

    def __init__(self, folder: RunFolder, name: str, content: bytes) -> None:
        """Makes the file hold `content`, leaving it alone if it already does."""
        self._folder, self._name = folder, name
        self._content = bytearray(b"" if folder.is_local else content)
        self._uploaded_size, self._uploaded_at = len(content), time.monotonic()
        try:
            entry = folder.entry(name)
            if not entry or entry.size != len(content) or folder.read(name) != content:
                folder.write(name, content)
        except OSError as error:
            raise self._failure(error) from error

    def append(self, more: bytes) -> None:
        if not self._folder.is_local:
            self._content += more
            if time.monotonic() - self._uploaded_at >= _UPLOAD_EVERY_SECS:
                self.flush()
            return
        try:
            with open(self._folder.location(self._name), "ab") as file:
                file.write(more)
        except OSError as error:
            raise self._failure(error) from error

    def flush(self) -> None:
        if len(self._content) > self._uploaded_size:
            try:
                self._folder.write(self._name, bytes(self._content))
                self._uploaded_size = len(self._content)
            except OSError as error:  # The checkpoints hold all of it.
                _log.warning("Could not update %s: %s", self._folder.location(self._name), error)
            self._uploaded_at = time.monotonic()

    def _failure(self, error: OSError) -> StorageError:
        return StorageError(
            f"Could not write {self._folder.location(self._name)}: {error}. Free some space or "
            "restore access, then run the same command again."
        )
