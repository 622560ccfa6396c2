"""Notes that let a sweep skip a finished cell, while all that it depended on looks the same.

Any difference sends the cell to `train` again, which then rebuilds, extends or refuses it.
"""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import xxhash

from fedtrain.storage.folder import open_folder
from fedtrain.storage.ownership import OwnFiles


class FinishedCells:
    def __init__(self, files: OwnFiles) -> None:
        self._files = files
        self._stamps: dict[str, str] = {}  # Taken once, before any cell runs.

    def stamp(self, paths: Iterable[str]) -> list[str]:
        """Returns what changes when a file at one of these paths does, without reading any."""
        for path in set(paths := list(paths)) - self._stamps.keys():
            digest = xxhash.xxh3_64()
            for file in _files_at(os.path.expanduser(path)):
                status = os.stat(file)
                digest.update(ascii((file, status.st_size, status.st_ctime_ns)).encode())
            self._stamps[path] = digest.hexdigest()
        return [self._stamps[path] for path in paths]

    def note(self, cell: str, asked: Mapping[str, Any], paths: Iterable[str]) -> None:
        content = {"asked": asked, "inputs": self.stamp(paths), "views": self._views(cell)}
        self._files.write(note_name(cell), json.dumps(content, sort_keys=True).encode(), is_note)

    def is_as_noted(self, cell: str, asked: Mapping[str, Any], paths: Iterable[str]) -> bool:
        try:
            note = json.loads(self._files.folder.read(note_name(cell)))
            return (
                note["asked"] == json.loads(json.dumps(asked))
                and note["inputs"] == self.stamp(paths)
                and note["views"].items() <= self._views(cell).items()
            )
        except (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError):
            return False

    def _views(self, cell: str) -> dict[str, int]:
        folder = open_folder(self._files.folder, cell)
        events = {f"tensorboard/{n}": entry for n, entry in folder.list("tensorboard").items()}
        entries = (folder.list() | events).items()
        return {name: e.size for name, e in entries if e.kind == "file" and name[0] != "."}


def note_name(cell: str) -> str:
    return f"logs/{cell}.finished"


def is_note(content: bytes) -> bool:
    """Release 0.1.0 noted the flags alone, as `json.dumps` writes them."""
    try:
        flags = json.loads(content)
    except ValueError:
        return False
    return isinstance(flags, dict) and json.dumps(flags, sort_keys=True).encode() == content


def _files_at(path: str) -> list[str]:
    found: Iterable[str]
    if path.endswith(".py"):  # It may import its neighbours.
        found = map(str, Path(path).parent.glob("*.py"))
    elif os.path.isdir(path):
        walk = os.walk(path, followlinks=True)
        found = (os.path.join(top, name) for top, _, names in walk for name in names)
    else:
        found = (path, f"{path}-wal")  # Where SQLite keeps its latest changes.
    return sorted(filter(os.path.isfile, found))
