"""TensorFlow Federated's SQLite: a `tf.train.Example` a row. Clients are read on demand.

TFF's writer makes no index, and without one each client would cost a scan of the whole table. So
one scan at the start notes where each client's rows are. The file is never written to.
"""

import array
import dataclasses
import functools
import sqlite3
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import xxhash

from fedtrain.core.errors import UsageError
from fedtrain.data import layout
from fedtrain.data.fingerprints import digest_file
from fedtrain.data.names import listing
from fedtrain.data.readers.example_protos import decode_examples
from fedtrain.data.readers.files import damaged
from fedtrain.data.readers.tff_features import OpenFile, client_records
from fedtrain.data.records import Records
from fedtrain.data.stores import Mapped, Source, Store

_COLUMNS = {
    "examples": {"split_name", "client_id", "serialized_example_proto"},
    "client_metadata": {"split_name", "client_id", "num_examples"},
}
_SELECT = "SELECT serialized_example_proto FROM examples WHERE "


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
        try:
            with self.file as database:
                if self.spans is None:
                    # The plus keeps SQLite from choosing an index on the split alone.
                    query = _SELECT + "client_id = ? AND +split_name = ? ORDER BY rowid"
                    rows = database.execute(query, (self.id, self.split)).fetchall()
                else:
                    query = _SELECT + "rowid BETWEEN ? AND ? ORDER BY rowid"
                    rows = [row for span in self.spans for row in database.execute(query, span)]
        except sqlite3.Error as error:
            raise damaged(place, error) from error
        if len(rows) != self.num_records:
            raise UsageError(
                f"{place}: client_metadata counts {self.num_records} examples, and there are "
                f"{len(rows)}. Correct num_examples, or copy the file again."
            )
        features = decode_examples((blob for (blob,) in rows), place)
        return client_records(self.file.name, self.id, features)


def read(path: Path, prefix: str = "") -> Source:
    """Reads the splits whose names start with `prefix`."""
    file = OpenFile(path, _connect)
    try:
        with file as database:
            _check_tables(database, path)
            names = database.execute("SELECT DISTINCT split_name FROM client_metadata")
            splits = _choose_splits(sorted(str(n) for (n,) in names), prefix, path)
            spans = None if _has_index(database) else _Spans(database)
            parts = {
                role: _store(file, database, split, spans, path) for role, split in splits.items()
            }
    except sqlite3.Error as error:
        raise damaged(path, error) from error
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


def _store(
    file: OpenFile, database: sqlite3.Connection, split: str, spans: _Spans | None, path: Path
) -> Store:
    ids, counts = [], array.array("q")
    query = (
        "SELECT CAST(client_id AS TEXT), CAST(TOTAL(num_examples) AS INTEGER) FROM client_metadata "
        "WHERE split_name = ? GROUP BY 1 ORDER BY 1"
    )
    for client_id, count in database.execute(query, (split,)):
        ids.append(client_id)
        counts.append(count)
    client = functools.partial(_client_at, file, split, ids, counts, spans)
    digest = functools.partial(_digest, path, split)
    return Store(str(path), Mapped(client, range(len(ids))), digest)


def _client_at(
    file: OpenFile, split: str, ids: list[str], counts: Sequence[int], spans: _Spans | None, at: int
) -> _Client:
    return _Client(file, split, ids[at], counts[at], spans.of(split, ids[at]) if spans else None)


def _digest(path: Path, split: str) -> str:
    return f"{digest_file(path)}:{split}"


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


def _connect(path: Path) -> sqlite3.Connection:
    return sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True, check_same_thread=False)
