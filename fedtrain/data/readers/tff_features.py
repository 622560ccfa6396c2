"""What the readers of TensorFlow Federated's data share: image shapes and an open file."""

import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fedtrain.data.records import Records, array_records

# SQLite stores images flat, and no format gives EMNIST's a channel axis. These restore the shapes.
_SHAPES = {("pixels", 784): (28, 28, 1), ("image", 3072): (32, 32, 3)}


class OpenFile:
    """A connection to a file, opened on first use and used by one thread at a time.

    Pickling keeps only the path, so another process opens a connection of its own.
    """

    def __init__(self, path: Path, connect: Callable[[Path], Any]) -> None:
        self.name = str(path)
        self._path = path.absolute()
        self._connect = connect
        self._connection: Any = None
        self._lock = threading.Lock()

    def __enter__(self) -> Any:
        self._lock.acquire()
        try:
            if self._connection is None:
                self._connection = self._connect(self._path)
        except BaseException:
            self._lock.release()
            raise
        return self._connection

    def __exit__(self, *error: object) -> None:
        self._lock.release()

    def __reduce__(self) -> tuple[Any, ...]:
        return OpenFile, (self._path, self._connect)

    def __del__(self) -> None:
        if self._connection is not None:
            self._connection.close()


def client_records(file_name: str, client_id: str, features: Mapping[str, Any]) -> Records:
    records = array_records(f"{file_name}, client {client_id!r}", features)
    for name, values in records.columns.items():
        shape = _SHAPES.get((name, int(np.prod(values.shape[1:]))))
        if shape and (values.ndim == 2 or values.shape[1:] == shape[:2]):
            records.columns[name] = values.reshape(len(values), *shape)
    return records
