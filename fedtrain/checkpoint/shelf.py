"""Where idle clients' states wait: a file without a name, which ends with its last reader.

It is no part of any checkpoint. So a state outlives the checkpoint that it came from, a crash
leaves nothing behind, and damage to a checkpoint never reaches a job that has loaded it.
"""

import collections
import dataclasses
import logging
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from fedtrain.checkpoint import manifest, records
from fedtrain.core import nest
from fedtrain.core.client_states import Cell, ClientStates, Stored
from fedtrain.core.device import is_on_device, on_host
from fedtrain.core.errors import StorageError
from fedtrain.core.retries import with_retries
from fedtrain.core.state import ServerState
from fedtrain.storage.folder import Content, RunFolder

WORTH_SHARING_BYTES = 2**20  # Less than this stays in a dict, and in a checkpoint of format 1.
_WAITING_BYTES = 64 * 2**20  # New states stay in memory until there is this much, or a save.
_SMALLEST_ON_DISK = 256
_BYTES_PER_LEAF = 100

_logger = logging.getLogger(__name__)


class Record(Stored):
    """One client's state, encoded."""

    __slots__ = ("_read", "_skeleton", "digest", "size")

    def __init__(
        self, read: Callable[[], Content], size: int, digest: str, skeleton: Any = None
    ) -> None:
        self._read, self.size, self.digest, self._skeleton = read, size, digest, skeleton

    def content(self) -> Content:
        for _ in range(2):
            if manifest.digest(content := self._read()) == self.digest:
                return content
        raise StorageError(
            "A client's state was damaged on the disk after it was loaded or trained. Run the "
            "same command again, which goes on from the newest sound checkpoint."
        )

    def load(self) -> Any:
        return records.decode(self.content(), self._skeleton)


class Shelf:
    """Lies on the disk of `folder` if it can, and otherwise on that of temporary files."""

    def __init__(self, folder: RunFolder) -> None:
        self._near = folder.path() if folder.is_local else None
        self._descriptor: int | None = None
        self._end = 0
        self._free: dict[int, list[int]] = collections.defaultdict(list)  # Offsets, by room.
        self._lock = threading.RLock()
        self._pid = os.getpid()
        self._has_warned = False
        self._waiting: list[weakref.ref[Cell]] = []
        self._waiting_bytes = 0

    def take_over(self, state: Any, slots: Sequence[str], at_once: bool) -> Any:
        """Returns the state with large `slots` as `ClientStates`, and sees to their storing.

        `at_once` is for values that somebody may go on to change in place.
        """
        if not isinstance(state, ServerState) or not isinstance(state.algorithm_state, dict):
            return state
        parts = state.algorithm_state
        if grown := {s: ClientStates(parts[s]) for s in slots if _is_large(parts.get(s))}:
            parts = parts | grown
            state = dataclasses.replace(state, algorithm_state=parts)
        for states in parts.values():
            if isinstance(states, ClientStates):
                for cell in states.recent.values():
                    self._waiting.append(weakref.ref(cell))
                    self._waiting_bytes += _size_of(cell.held, on_devices=False)
                states.recent = {}
        if at_once or self._waiting_bytes > _WAITING_BYTES:
            waiting, self._waiting, self._waiting_bytes = self._waiting, [], 0
            for reference in waiting:
                if (alive := reference()) is not None:
                    self.record_of(alive)
        return state

    def record_of(self, cell: Cell) -> Record:
        """Stores the cell's value, unless that has been done."""
        if not isinstance(cell.held, Record):
            with self._lock:
                if not isinstance(cell.held, Record):
                    value = on_host(cell.held)
                    content = records.encode(value)
                    cell.held = self.put(content, manifest.digest(content), records.skeleton(value))
        return cell.held

    def put(self, content: bytes, digest: str, skeleton: Any = None) -> Record:
        read: Callable[[], Content] = content.__bytes__
        # A forked process must not write where its parent does.
        if len(content) >= _SMALLEST_ON_DISK and os.getpid() == self._pid:
            try:
                read = self._write(content)
            except OSError as error:
                if not self._has_warned:
                    self._has_warned = True
                    _logger.warning("Clients' states stay in memory, not on the disk: %s.", error)
        return Record(read, len(content), digest, skeleton)

    def _write(self, content: bytes) -> "_Extent":
        step = 1 << max(len(content).bit_length() - 5, 0)  # So that like sizes fit the same gaps.
        room = -(-len(content) // step) * step
        with self._lock:
            if self._descriptor is None:
                self._descriptor = _nameless_file(self._near)
                weakref.finalize(self, os.close, self._descriptor).atexit = False
            if not (free := self._free[room]):
                free.append(self._end)
                self._end += room
            extent = _Extent(self, free.pop(), len(content), free)
        written = 0
        while written < len(content):
            rest = memoryview(content)[written:]
            written += os.pwrite(self._descriptor, rest, extent.start + written)
        return extent

    def read(self, start: int, size: int) -> bytes:
        def attempt() -> bytes:
            assert self._descriptor is not None
            content = b""
            while more := os.pread(self._descriptor, size - len(content), start + len(content)):
                content += more
            return content

        return with_retries(attempt, "a client's state")


@dataclasses.dataclass(slots=True, eq=False)
class _Extent:
    shelf: Shelf
    start: int
    size: int
    free: list[int]

    def __call__(self) -> bytes:
        return self.shelf.read(self.start, self.size)

    def __del__(self) -> None:
        self.free.append(self.start)


def _size_of(value: Any, on_devices: bool = True) -> int:
    """Returns roughly the bytes that a nest takes."""
    if (items := nest.children(value)) is not None:
        return sum(_size_of(item, on_devices) for item in items.values())
    if isinstance(value, str | bytes):
        return _BYTES_PER_LEAF + len(value)
    is_counted = on_devices or not is_on_device(value)
    return _BYTES_PER_LEAF + (getattr(value, "nbytes", 0) if is_counted else 0)


def _is_large(states: Any) -> bool:
    """Whether states are worth keeping on the disk, estimated from the newest client's size."""
    if type(states) is not dict or not states:
        return False
    size = len(states) * _size_of(next(reversed(states.values())))
    return size >= WORTH_SHARING_BYTES and all(type(client_id) is str for client_id in states)


def _nameless_file(near: str | None) -> int:
    try:
        with tempfile.TemporaryFile(prefix=".fedtrain-states-", dir=near) as file:
            return os.dup(file.fileno())
    except OSError:
        if near is None:
            raise
        return _nameless_file(None)  # The run may be somebody else's.
