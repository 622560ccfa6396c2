"""Noticing that a file which is read all through a run has changed under it."""

import functools
import os
from pathlib import Path
from typing import Any, NamedTuple

from fedtrain.data import fingerprints
from fedtrain.data.failures import changed, unreadable


class _Stamp(NamedTuple):
    written: tuple[int, ...]  # The size and time of the file, and of its log.
    inode: tuple[int, int]  # This also moves with a new owner, link or mount.


class WatchedFile:
    """A file and the digest of its content. While nothing touches it, a check is one `stat`.

    `log` is a second file that holds part of the content whenever it is not empty.
    """

    def __init__(self, path: Path, log: Path | None = None) -> None:
        self.path, self._log = path.absolute(), log
        self._stamp = self._take_stamp()
        self.digest = self._take_digest()
        self.version = 0  # Rises each time that the file is found touched, but the same.
        self._may_be_a_copy = False

    def check(self) -> None:
        """Raises an error if the content may have changed."""
        try:
            stamp = self._take_stamp()
            was_touched = stamp != self._stamp
            if was_touched and self._take_digest() != self.digest:
                raise changed(self.path)
        except FileNotFoundError as error:
            raise changed(self.path, "has been moved or deleted") from error
        except OSError as error:
            raise unreadable(self.path, error) from error
        is_sampled = stamp.written[0] > fingerprints.MOST_BYTES_DIGESTED
        if is_sampled and stamp.written != self._stamp.written and not self._may_be_a_copy:
            raise changed(self.path, "is too large to compare, and has been touched")
        self._stamp, self._may_be_a_copy = stamp, False
        self.version += was_touched

    def _take_stamp(self) -> _Stamp:
        file = os.stat(self.path)
        written = (file.st_size, file.st_mtime_ns, *self._log_stamp())
        return _Stamp(written, (file.st_ino, file.st_ctime_ns))

    def _log_stamp(self) -> tuple[int, ...]:
        try:
            log = self._log and os.stat(self._log)
        except FileNotFoundError:
            return ()
        return (log.st_size, log.st_mtime_ns) if log and log.st_size else ()

    def _take_digest(self) -> str:
        files = [self.path, self._log] if self._log and self._log_stamp() else [self.path]
        return "+".join(map(fingerprints.digest_file, files))

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (self.path, self._log, self._stamp, self.digest)


@functools.lru_cache(maxsize=64)  # A worker gets the file with each block, and digests it once.
def _received(path: Path, log: Path | None, stamp: _Stamp, digest: str) -> WatchedFile:
    """Another machine may have a copy of its own, with other times, at the same path."""
    file = WatchedFile.__new__(WatchedFile)
    vars(file).update(path=path, _log=log, _stamp=stamp, digest=digest)
    vars(file).update(version=0, _may_be_a_copy=True)
    return file
