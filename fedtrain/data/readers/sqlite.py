"""TensorFlow Federated's SQLite: a `tf.train.Example` a row. Clients are read on demand.

TFF's writer makes no index, and without one each client would cost a scan of the whole table. So
one scan at the start notes where each client's rows are. The file is never written to.
"""

import array
import contextlib
import dataclasses
import functools
import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import xxhash

from fedtrain.core.errors import StorageError, UsageError
from fedtrain.data import layout
from fedtrain.data.failures import damaged, storage_failed
from fedtrain.data.names import listing
from fedtrain.data.readers.example_protos import decode_examples
from fedtrain.data.readers.open_file import OpenFile
from fedtrain.data.readers.tff_features import client_records
from fedtrain.data.records import Records
from fedtrain.data.stores import Mapped, Source, Store
from fedtrain.data.watching import WatchedFile

_COLUMNS = {
    "examples": {"split_name", "client_id", "serialized_example_proto"},
    "client_metadata": {"split_name", "client_id", "num_examples"},
}
_SELECT = "SELECT serialized_example_proto FROM examples WHERE "
_LOCK_FAILURES = (
    *("SQLITE_BUSY", "SQLITE_PROTOCOL", "SQLITE_READONLY", "SQLITE_IOERR_SHM"),
    *("SQLITE_IOERR_LOCK", "SQLITE_IOERR_RDLOCK", "SQLITE_IOERR_CHECKRESERVEDLOCK"),
)


@dataclasses.dataclass(frozen=True)
class _Client:
    file: OpenFile
    split: str
    id: str
    num_records: int
    # The first and last row of each stretch of the client's rows. None if the file has an index.
    spans: list[list[int]] | None

    def read(self) -> Records:
        place = f"{self.file.name}, client {self.id!r}"
        with _explained(place):
            rows = self.file.read(self._rows)
        if len(rows) != self.num_records:
            raise UsageError(
                f"{place}: client_metadata counts {self.num_records} examples, and there are "
                f"{len(rows)}. Correct num_examples, or copy the file again."
            )
        features = decode_examples((blob for (blob,) in rows), place)
        return client_records(self.file.name, self.id, features)

    def _rows(self, database: sqlite3.Connection) -> list[tuple[bytes]]:
        if self.spans is None:
            # The plus keeps SQLite from choosing an index on the split alone.
            query = _SELECT + "client_id = ? AND +split_name = ? ORDER BY rowid"
            return database.execute(query, (self.id, self.split)).fetchall()
        query = _SELECT + "rowid BETWEEN ? AND ? ORDER BY rowid"
        return [row for span in self.spans for row in database.execute(query, span)]


def read(path: Path, prefix: str = "") -> Source:
    """Reads the splits whose names start with `prefix`."""
    file = OpenFile(str(path), WatchedFile(path, log=_beside(path, "-wal")), _connect)

    def stores(database: sqlite3.Connection) -> dict[str, Store]:
        _check_tables(database, path)
        names = database.execute("SELECT DISTINCT split_name FROM client_metadata")
        splits = _choose_splits(sorted(str(n) for (n,) in names), prefix, path)
        spans = None if _has_index(database) else _Spans(database)
        return {role: _store(file, database, split, spans) for role, split in splits.items()}

    with _explained(str(path)):
        parts = file.read(stores)
    return Source(parts["train"], parts.get("test"), parts.get("validation"))


class _Spans:
    """Where each client's rows are, as stretches of consecutive rows.

    Flat arrays, searched by a hash of the split and the client, keep this small for many clients.
    """

    def __init__(self, database: sqlite3.Connection) -> None:
        numbers = array.array("q")
        owner, previous = None, 0
        query = "SELECT rowid, split_name, client_id FROM examples ORDER BY rowid"
        for row, split, client_id in database.execute(query):
            if (split, client_id) != owner:
                owner = split, client_id
                numbers.extend((previous, _key(split, client_id), row))
            previous = row
        numbers.append(previous)
        table = np.frombuffer(numbers, np.int64)[1:].reshape(-1, 3)  # Key, first row, last row.
        table = table[np.argsort(table[:, 0], kind="stable")]
        self._keys, self._spans = table[:, 0].copy(), table[:, 1:]

    def of(self, split: str, client_id: str) -> list[list[int]]:
        key = _key(split, client_id)
        start, end = (np.searchsorted(self._keys, key, side) for side in ("left", "right"))
        return self._spans[start:end].tolist()


def _key(split: object, client_id: object) -> int:
    return xxhash.xxh3_64_intdigest(f"{split}\0{client_id}".encode()) >> 1


def _store(file: OpenFile, database: sqlite3.Connection, split: str, spans: _Spans | None) -> Store:
    ids, counts = [], array.array("q")
    query = (
        "SELECT CAST(client_id AS TEXT), CAST(TOTAL(num_examples) AS INTEGER) FROM client_metadata "
        "WHERE split_name = ? GROUP BY 1 ORDER BY 1"
    )
    for client_id, count in database.execute(query, (split,)):
        ids.append(client_id)
        counts.append(count)
    client = functools.partial(_client_at, file, split, ids, counts, spans)
    digest = functools.partial(_digest, file, split)
    return Store(file.name, Mapped(client, range(len(ids))), digest)


def _client_at(
    file: OpenFile, split: str, ids: list[str], counts: Sequence[int], spans: _Spans | None, at: int
) -> _Client:
    return _Client(file, split, ids[at], counts[at], spans.of(split, ids[at]) if spans else None)


def _digest(file: OpenFile, split: str) -> str:
    return f"{file.digest()}:{split}"


def _choose_splits(names: list[str], prefix: str, path: Path) -> dict[str, str]:
    if not prefix and {"all_train", "digits_only_train"} <= set(names):
        prefix = "all_"  # Federated EMNIST holds two sets. This is the paper's.
    names = [name for name in names if name.startswith(prefix)]
    if len(names) == 1:
        return {"train": names[0]}
    by_role = {layout.role_of(name) or "": name for name in names}
    if "train" not in by_role or "" in by_role or len(by_role) < len(names):
        raise UsageError(
            f"{path} has the splits {listing(names) or '(none)'}. Give it one split, or name "
            "them train, test and validation."
        )
    return by_role


def _check_tables(database: sqlite3.Connection, path: Path) -> None:
    for table, wanted in _COLUMNS.items():
        found = {row[1] for row in database.execute(f"PRAGMA table_info({table})")}
        if not wanted <= found:
            raise UsageError(
                f"{path} is not in TensorFlow Federated's layout: it needs a table {table!r} with "
                f"{listing(sorted(wanted))}. Export an ordinary table as CSV or Parquet."
            )


def _has_index(database: sqlite3.Connection) -> bool:
    query = """
        SELECT 1 FROM pragma_index_list('examples') AS list, pragma_index_info(list.name) AS info
        WHERE info.seqno = 0 AND info.name = 'client_id' AND NOT list.partial
    """
    return database.execute(query).fetchone() is not None


@contextlib.contextmanager
def _explained(place: str) -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        code = getattr(error, "sqlite_errorname", "")  # Python's own errors have none.
        if code.startswith(_LOCK_FAILURES):
            raise StorageError(
                f"Cannot read {place}: {error}. A -wal or -journal file beside it shows that a "
                "program is writing to it, or was cut short. Let that finish, or run "
                "`sqlite3 FILE VACUUM` on a disk that has locks; then run the same command again."
            ) from error
        if code.startswith(("SQLITE_IOERR", "SQLITE_CANTOPEN")):
            raise storage_failed(place, error) from error
        raise damaged(place, error) from error


def _beside(path: Path, suffix: str) -> Path:
    return Path(f"{path.resolve()}{suffix}")


def _connect(path: Path) -> sqlite3.Connection:
    # `immutable` needs no locks, which cluster file systems often lack, and makes no files. But it
    # would pass over a writer's log, and so miss rows or read half a transaction.
    logs = (_beside(path, suffix) for suffix in ("-wal", "-journal"))
    has_log = any(log.exists() and log.stat().st_size for log in logs)
    address = f"{path.as_uri()}?mode=ro&immutable={int(not has_log)}"
    database = sqlite3.connect(address, uri=True, check_same_thread=False)
    database.execute("PRAGMA temp_store = MEMORY")  # Sorting the ids then needs no free disk.
    return database
