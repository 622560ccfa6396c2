"""Checks a checkpoint's files against its manifest, and fetches what a reader needs of them."""

import dataclasses
import functools
import json
from collections.abc import Callable
from typing import Any

import numpy as np

from fedtrain.checkpoint import array_file, codec, manifest, parts
from fedtrain.checkpoint.array_file import ARRAYS
from fedtrain.checkpoint.errors import CorruptCheckpointError, IncompatibleCheckpointError
from fedtrain.checkpoint.history import HISTORY
from fedtrain.checkpoint.shelf import Record, Shelf
from fedtrain.core.client_states import ClientStates
from fedtrain.core.retries import with_retries
from fedtrain.storage.folder import Content, Entry, RunFolder

SMALL_BYTES = 16 * 2**20  # A checkpoint of up to this size is read whole, whatever is needed.


@dataclasses.dataclass(frozen=True)
class Needs:
    """What a reader needs of a large checkpoint. Arrays that it does not need come back as None."""

    arrays: tuple[str, ...] = ("",)  # How their names begin.
    # Whether files that it needs nothing of are checked by their digests, or by their sizes alone.
    checks_all: bool = True
    # Whether the clients' states must outlive the checkpoint's folder.
    keeps_clients: bool = True
    shelf: Shelf | None = None  # Where they then go, unless on a new one.

    def has(self, name: str) -> bool:
        return name.startswith(self.arrays)


EVERYTHING = Needs()
A_LOOK = Needs(keeps_clients=False)
A_VERDICT = Needs((), keeps_clients=False)


def summary(*hooks: str) -> Needs:
    """The settings, the metrics, and the results of these hooks."""
    starts = ("config/", "environment/", "events/", *(f"hook_results/{hook}/" for hook in hooks))
    return Needs(starts, checks_all=False, keeps_clients=False)


def size_of(path: str, file: str, entries: dict[str, Entry]) -> int:
    if file not in entries:
        raise CorruptCheckpointError(path, f"{file} is missing")
    if entries[file].kind != "file":
        raise IncompatibleCheckpointError(
            f"In the checkpoint {path}, {file} is a {entries[file].kind}, and nothing outside a "
            "checkpoint is ever read. Put the file itself there (cp -rL does), or move the "
            "checkpoint out of the run folder."
        )
    return entries[file].size


class Files:
    """One attempt to read a checkpoint whose manifest is intact."""

    def __init__(
        self,
        folder: RunFolder,
        name: str,
        entries: dict[str, Entry],
        members: dict[str, Any],
        needs: Needs,
    ) -> None:
        self._folder, self._name, self._path = folder, name, folder.location(name)
        self._members = members
        self._sizes: dict[str, int] = {}
        self._digests: dict[str, str] = {}
        self._failure: Exception | None = None
        try:
            self._shared, self._by_client = self._listed()
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise manifest.undecodable(self._path, error) from error
        for file, wanted in self._sizes.items():
            if (size := size_of(self._path, file, entries)) != wanted:
                raise CorruptCheckpointError(self._path, f"{file} has {size} bytes, not {wanted}")
        self._is_small = sum(self._sizes.values()) <= SMALL_BYTES
        self._needs = EVERYTHING if self._is_small else needs
        self._shelf = needs.shelf or Shelf(folder)

    def _listed(self) -> tuple[dict[str, dict[str, str]], dict[str, list[str]]]:
        """Returns the arrays' keys by file and name, and the files of each mapping by client."""
        members, by_client = self._members, {}
        shared: dict[str, dict[str, str]] = {}
        files = [ARRAYS, HISTORY]
        if members["format"] > 1:
            files += [file for file in members["files"] if file not in (ARRAYS, HISTORY)]
            for name, (file, key) in members["shared"].items():
                shared.setdefault(file, {})[name] = key
            by_client = {path: [*names] for path, names in members["by_client"].items()}
            used = [*shared, *(file for names in by_client.values() for file in names)]
            if not all(map(parts.is_name, used)) or sorted(used) != sorted(files[2:]):
                raise ValueError("the files are not those that the state uses")
        for file in files:
            size, digest = (members["files"][file][key] for key in ("size", "xxh3_128"))
            if type(size) is not int or type(digest) is not str:
                raise TypeError(f"the record of {file} is of the wrong type")
            self._sizes[file], self._digests[file] = size, digest
        return shared, by_client

    def read(self) -> tuple[codec.Arrays, bytes]:
        """Returns the arrays' bytes with the clients' states, and the history."""
        arrays = codec.Arrays(skips=self._needs.arrays != EVERYTHING.arrays)
        self._attempt(self._add_arrays, arrays, ARRAYS, None)
        history = bytes(self._whole(HISTORY))
        for file, keys in self._shared.items():
            self._attempt(self._add_arrays, arrays, file, keys)
        for path, files in self._by_client.items():
            found: dict[str, Record] = {}
            for file in files:
                self._attempt(self._add_clients, path, file, found)
            self._attempt(self._add_mapping, arrays, path, found)
        if self._failure:
            raise manifest.undecodable(self._path, self._failure) from self._failure
        return arrays, history

    def _attempt(self, step: Callable[..., None], *arguments: Any) -> None:
        """What cannot be decoded is reported only once no file has proved damaged."""
        try:
            step(*arguments)
        except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
            self._failure = self._failure or error

    def _add_arrays(self, arrays: codec.Arrays, file: str, keys: dict[str, str] | None) -> None:
        arrays.update(self._arrays(file, keys))

    def _arrays(self, file: str, keys: dict[str, str] | None) -> dict[str, np.ndarray]:
        """`keys` has each array's key in a shared file. Without it, the keys are the names."""
        if self._needs.arrays == EVERYTHING.arrays:
            found = array_file.unpack(self._whole(file))
            return found if keys is None else {name: found[key] for name, key in keys.items()}
        if not (self._needs.checks_all or self._is_any_needed(keys)):
            return {}
        items = self._scan(file)
        keys = {key: key for key in items} if keys is None else keys
        wanted = {name: items[key] for name, key in keys.items()}
        return {
            name: np.frombuffer(self._record(file, item).content(), np.uint8)
            for name, item in wanted.items()
            if self._needs.has(name)
        }

    def _is_any_needed(self, keys: dict[str, str] | None) -> bool:
        if keys is not None:
            return any(map(self._needs.has, keys))
        fields = {start.partition("/")[0] for start in self._needs.arrays}
        text = json.dumps([self._members.get(field) for field in fields])
        return any(f'{{"array": ["{start}' in text for start in self._needs.arrays)

    def _add_clients(self, path: str, file: str, found: dict[str, Record]) -> None:
        def receive(key: str, content: bytes, digest: str) -> None:
            if self._is_small:
                found[key] = Record(content.__bytes__, len(content), digest)
            else:
                found[key] = self._shelf.put(content, digest)

        if self._needs.keeps_clients:
            self._scan(file, receive)
        elif self._needs.has(path):
            found |= {key: self._record(file, item) for key, item in self._scan(file).items()}
        elif self._needs.checks_all:
            self._scan(file)

    def _add_mapping(self, arrays: codec.Arrays, path: str, found: dict[str, Record]) -> None:
        if self._needs.has(path):
            placed = {int(key.partition(":")[0]): key for key in found}
            keys = [placed[place] for place in range(len(found))]
            arrays.by_client[path] = ClientStates({k.partition(":")[2]: found[k] for k in keys})

    def _record(self, file: str, item: parts.Item) -> Record:
        source = _Range(self._folder, f"{self._name}/{file}", item.start, item.size)
        return Record(source, item.size, item.digest)

    def _whole(self, file: str) -> Content:
        content = self._folder.read_exactly(f"{self._name}/{file}", self._sizes[file])
        self._check(file, manifest.digest(content))
        return content

    def _scan(self, file: str, receive: Any = None) -> dict[str, parts.Item]:
        found = parts.scan(self._folder, f"{self._name}/{file}", self._sizes[file], receive)
        self._check(file, found.digest)
        if found.error:
            raise found.error
        return found.items

    def _check(self, file: str, digest: str) -> None:
        if digest != self._digests[file]:
            raise CorruptCheckpointError(self._path, f"{file} does not match its digest")


@dataclasses.dataclass(frozen=True, slots=True)
class _Range:
    folder: RunFolder
    name: str
    start: int
    size: int

    def __call__(self) -> Content:
        read = functools.partial(self.folder.read_range, self.name, self.start, self.size)
        return with_retries(read, self.folder.location(self.name)) if self.size else b""
