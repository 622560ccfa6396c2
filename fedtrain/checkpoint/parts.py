"""The files that format 2 adds, which checkpoints may share. Each is a safetensors file."""

import json
import re
import secrets
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import xxhash

from fedtrain.checkpoint import manifest
from fedtrain.storage.folder import RunFolder

_NAME = re.compile(r"(arrays|clients)-[0-9a-f]{16}\.safetensors")
_CHUNK_BYTES = 2**20
_REQUEST_BYTES = 16 * 2**20


def new_name(kind: str) -> str:
    """Returns a random name. A shared file keeps it, so equal names show who shares a file."""
    return f"{kind}-{secrets.token_hex(8)}.safetensors"


def is_name(name: str) -> bool:
    return _NAME.fullmatch(name) is not None


class Item(NamedTuple):
    """An array or a client's record, and where its file has it."""

    start: int
    size: int
    dtype: str
    shape: tuple[int, ...]
    digest: str


class Scan(NamedTuple):
    digest: str
    items: dict[str, Item]
    error: Exception | None  # Why the items could not all be told apart.


def scan(
    folder: RunFolder,
    path: str,
    size: int,
    receive: Callable[[str, bytes, str], None] | None = None,
) -> Scan:
    """Reads a file once, a little at a time. `receive` gets each item's key, bytes and digest."""
    stream, items = _Stream(folder, path, size), {}
    try:
        length = int.from_bytes(b"".join(stream.take(8)), "little")
        if length > min(size - 8, manifest.MAX_BYTES):
            raise ValueError("the header is impossibly large")
        header: dict[str, Any] = json.loads(b"".join(stream.take(length)))
        position = 0
        for key, entry in header.items():
            start, end = entry["data_offsets"]
            if type(end) is not int or not position == start <= end <= size - 8 - length:
                raise ValueError("the arrays overlap or leave gaps")
            state, pieces = xxhash.xxh3_128(), []
            for piece in stream.take(end - position):
                state.update(piece)
                if receive:
                    pieces.append(piece)
            described = str(entry["dtype"]), tuple(entry["shape"]), state.hexdigest()
            items[key], position = Item(8 + length + position, end - position, *described), end
            if receive:
                receive(key, b"".join(pieces), items[key].digest)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        return Scan(stream.finish(), items, error)
    return Scan(stream.finish(), items, None)


def skim(folder: RunFolder, path: str, size: int) -> Scan:
    """Takes the file's digest alone, which is half the hashing."""
    return Scan(_Stream(folder, path, size).finish(), {}, None)


class _Stream:
    def __init__(self, folder: RunFolder, path: str, size: int) -> None:
        self._folder, self._path, self._size = folder, path, size
        self._position, self._rest = 0, memoryview(b"")
        self._digest = xxhash.xxh3_128()

    def take(self, count: int) -> Iterator[memoryview]:
        """Yields the next `count` bytes, or as many as there are."""
        while count and (self._rest or self._fill()):
            piece, self._rest = self._rest[:count], self._rest[count:]
            count -= len(piece)
            yield piece

    def finish(self) -> str:
        while self._fill():
            pass
        return self._digest.hexdigest()

    def _fill(self) -> bool:
        most = _CHUNK_BYTES if self._folder.is_local else _REQUEST_BYTES
        if count := min(most, self._size - self._position):
            self._rest = memoryview(self._folder.read_range(self._path, self._position, count))
            self._digest.update(self._rest)
            self._position += count
        return count > 0
