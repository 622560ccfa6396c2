"""A connection to a SQLite or HDF5 file, which hands out only the content that it began with."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from fedtrain.data.failures import changed, probe
from fedtrain.data.watching import WatchedFile

_Result = TypeVar("_Result")
_MOST_ATTEMPTS = 5


class OpenFile:
    """It connects on first use, and serves one thread at a time.

    Pickling leaves the connection out, so another process opens its own.
    """

    def __init__(self, name: str, watched: WatchedFile, connect: Callable[[Path], Any]) -> None:
        self.name = name
        self._watched, self._connect = watched, connect
        self._connection: Any = None
        self._version = watched.version
        self._lock = threading.Lock()

    def digest(self) -> str:
        return self._watched.digest

    def read(self, function: Callable[[Any], _Result]) -> _Result:
        """Returns `function(connection)`, if the file is still the same once that has returned."""
        with self._lock:
            has_failed = False
            for _ in range(_MOST_ATTEMPTS):
                try:
                    if self._connection is None:
                        self._connection = self._connect(self._watched.path)
                    result = function(self._connection)
                except Exception:
                    self._close()
                    if self._is_current():
                        # Both libraries take some failures of the disk for damage or for a lack.
                        probe(self._watched.path)
                        if has_failed:
                            raise
                        has_failed = True
                else:
                    if self._is_current():
                        return result
                    self._close()  # It may have read a copy that was still being written.
            raise changed(self.name, "has been touched again and again")

    def _is_current(self) -> bool:
        self._watched.check()
        before, self._version = self._version, self._watched.version
        return before == self._version

    def _close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return OpenFile, (self.name, self._watched, self._connect)

    def __del__(self) -> None:
        self._close()
