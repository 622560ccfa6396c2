"""One checkpoint folder: how it is written, judged and read. See docs/checkpoint-format.md."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from fedtrain.checkpoint import array_file, codec, manifest
from fedtrain.checkpoint.contents import Checkpoint
from fedtrain.checkpoint.errors import (
    CorruptCheckpointError,
    ForeignCheckpointError,
    IncompatibleCheckpointError,
    NoCheckpointError,
    StrayEntryError,
)
from fedtrain.checkpoint.history import History
from fedtrain.core import ties
from fedtrain.core.errors import StorageError
from fedtrain.core.retries import with_retries
from fedtrain.core.state import ServerState
from fedtrain.storage.folder import Content, Entry, RunFolder
from fedtrain.storage.ownership import OwnFiles

ARRAYS = "arrays.safetensors"
HISTORY = "history.jsonl"

_OWN_FILES = (manifest.NAME, ARRAYS, HISTORY)
_LITTER = (".nfs", ".DS_Store", "._", "Thumbs.db")  # Left by file systems and file browsers.
_FOREIGN_MARKS = {
    "saved_model.pb": "a TensorFlow SavedModel",
    "saved_model.pbtxt": "a TensorFlow SavedModel",
    "variables": "a TensorFlow SavedModel",
    "checkpoint": "another program's checkpoint",
    "_CHECKPOINT_METADATA": "an Orbax checkpoint",
    "_METADATA": "an Orbax checkpoint",
}
# The fields of `Checkpoint` that the manifest holds as nests, and the types they must have.
_FIELDS: dict[str, Any] = {
    "total_rounds": int | None,
    "stopped": bool,
    "elapsed_secs": float,
    "config": dict,
    "environment": dict,
    "events": tuple,
    "initial_layout": dict | None,
    "state": object,
    "hook_results": dict,
    "assets": object,
}
# These may be missing from a manifest.
_LATER_FIELDS: dict[str, Any] = {"run_id": str, "hook_roster": dict, "before_hooks": dict}


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """A checkpoint's content, sharing no memory with the run that goes on."""

    members: dict[str, Any]
    files: dict[str, Sequence[Content]]  # Each in parts.

    @classmethod
    def take(
        cls,
        checkpoint: Checkpoint,
        prefix: str | None = None,
        workspace: array_file.Workspace | None = None,
    ) -> "Snapshot":
        encoder = codec.Encoder()
        names = [*_FIELDS, *(name for name in _LATER_FIELDS if getattr(checkpoint, name))]
        try:
            nests = {name: encoder.encode(getattr(checkpoint, name), name) for name in names}
        except RecursionError:
            raise codec.containing_itself() from None
        members = {
            "round": int(checkpoint.round_num),
            "prefix": prefix,
            "files": None,
            "columns": checkpoint.history.columns,
            **nests,
        }
        tied = {"hook_results": ties.find(checkpoint.hook_results)}
        if not isinstance(checkpoint.state, ServerState):  # Ours is never changed in place.
            tied["state"] = ties.find(checkpoint.state)
        if any(tied.values()):
            members["ties"] = tied
        arrays = array_file.pack(encoder.arrays, workspace or array_file.Workspace())
        return cls(members, {ARRAYS: [arrays], HISTORY: checkpoint.history.blocks})

    def seal(self) -> bytes:
        """Returns the manifest."""
        files = {
            name: {"size": sum(map(len, parts)), "xxh3_128": manifest.digest(*parts)}
            for name, parts in self.files.items()
        }
        return manifest.seal({**self.members, "files": files})

    def write(self, folder: RunFolder, name: str, guard: Callable[[], None] = lambda: None) -> None:
        """Commits the checkpoint under a new name. `guard` may raise to prevent that."""
        try:
            folder.commit(name, self.files, (manifest.NAME, self.seal), guard)
        except FileExistsError:
            raise
        except OSError as error:
            raise StorageError(
                f"Could not save {folder.location(name)}: {error}. Earlier checkpoints are "
                "untouched. Free some space or restore access, then run the same command again."
            ) from error


def other_files(entries: Iterable[str]) -> list[str]:
    """Returns the names, among a checkpoint folder's, that we never write."""
    return sorted(
        name for name in entries if name not in _OWN_FILES and not name.startswith(_LITTER)
    )


def is_recognisable(folder: RunFolder, name: str) -> bool:
    return OwnFiles(folder).holds_any_of_ours(name, _OWN_FILES)


def read(folder: RunFolder, name: str, round_num: int | None = None) -> Checkpoint:
    """Verifies and decodes a checkpoint. `round_num` is the round that its name claims."""
    path = folder.location(name)
    members, files = read_verified(folder, name)
    try:
        arrays = array_file.unpack(files[ARRAYS])
        kinds = _FIELDS | {name: kind for name, kind in _LATER_FIELDS.items() if name in members}
        fields = {field: codec.decode(members[field], arrays) for field in kinds}
        for field, tied in members.get("ties", {}).items():
            fields[field] = ties.apply(fields[field], tied)
        fields["elapsed_secs"] = float(fields["elapsed_secs"])
        for field, kind in kinds.items():
            if not isinstance(fields[field], kind):
                raise TypeError(f"{field} is a {type(fields[field]).__name__}")
        saved_round, columns = members["round"], members["columns"]
        if type(saved_round) is not int or not all(type(column) is str for column in columns):
            raise TypeError("the round or the columns are of the wrong type")
        if not all({"kind", "round", "time", "detail"} <= e.keys() for e in fields["events"]):
            raise TypeError("an event is incomplete")
        history = History(tuple(columns), (bytes(files[HISTORY]),))
        for _ in history:  # Find out now, not when a view is half written.
            pass
        named_by_us = members["prefix"] is not None
    except MemoryError:
        raise
    except Exception as error:  # Whatever NumPy or pandas makes of a stranger's nodes.
        raise manifest.undecodable(path, error) from error
    if named_by_us and round_num not in (None, saved_round):
        raise IncompatibleCheckpointError(
            f"The checkpoint {path} holds round {saved_round}, not the round in its name. "
            "Rename it to match, or move it out of the run folder."
        )
    round_num = saved_round if round_num is None else round_num
    return Checkpoint(**fields, round_num=round_num, history=history, path=path)


def read_manifest(folder: RunFolder, name: str) -> dict[str, Any]:
    """Returns the members of a checkpoint's manifest, without looking at its other files."""
    return _read_manifest(folder, name, folder.list(name))


def read_verified(folder: RunFolder, name: str) -> tuple[dict[str, Any], dict[str, Content]]:
    """Returns the manifest's members and the files' contents, if all match their digests."""
    path = folder.location(name)
    try:
        return with_retries(lambda: _read_verified(folder, name), path)
    except CorruptCheckpointError:
        pass  # Damage may get it deleted, so it must be seen twice.
    return with_retries(lambda: _read_verified(folder, name), path)


def _read_verified(folder: RunFolder, name: str) -> tuple[dict[str, Any], dict[str, Content]]:
    path, entries = folder.location(name), folder.list(name)
    try:
        members = _read_manifest(folder, name, entries)
        files = {file: _read_file(folder, name, file, entries, members) for file in _OWN_FILES[1:]}
        return members, files
    except CorruptCheckpointError as error:
        itself = folder.entry(name)
        if itself is None:
            raise NoCheckpointError(f"There is no checkpoint at {path}.") from None
        if marks := sorted(_FOREIGN_MARKS.keys() & entries.keys()):
            raise ForeignCheckpointError(
                f"{path} is {_FOREIGN_MARKS[marks[0]]}, which cannot be resumed here. Move it out "
                "of the run folder, or choose another --exp_name."
            ) from None
        if itself.kind != "folder":
            raise StrayEntryError(path, f"it is a {itself.kind}, not a folder of ours") from None
        if others := other_files(entries):
            reason = f"{error.reason}, and it holds {others[0]}, which we never write"
            raise StrayEntryError(path, reason) from None
        if not is_recognisable(folder, name):
            raise StrayEntryError(
                path, f"{error.reason}, and nothing in it looks like ours"
            ) from None
        raise


def _read_manifest(folder: RunFolder, name: str, entries: dict[str, Entry]) -> dict[str, Any]:
    path = folder.location(name)
    size = _size(path, manifest.NAME, entries)
    if size > manifest.MAX_BYTES:
        raise CorruptCheckpointError(path, f"{manifest.NAME} is impossibly large")
    return manifest.unseal(bytes(folder.read_exactly(f"{name}/{manifest.NAME}", size)), path)


def _read_file(
    folder: RunFolder, name: str, file: str, entries: dict[str, Entry], members: dict[str, Any]
) -> Content:
    path = folder.location(name)
    try:
        wanted_size, wanted_digest = (members["files"][file][key] for key in ("size", "xxh3_128"))
        if type(wanted_size) is not int or type(wanted_digest) is not str:
            raise TypeError(f"the record of {file} is of the wrong type")
    except (LookupError, TypeError) as error:
        raise manifest.undecodable(path, error) from error
    size = _size(path, file, entries)
    if size != wanted_size:
        raise CorruptCheckpointError(path, f"{file} has {size} bytes, not {wanted_size}")
    content = folder.read_exactly(f"{name}/{file}", size)
    if manifest.digest(content) != wanted_digest:
        raise CorruptCheckpointError(path, f"{file} does not match its digest")
    return content


def _size(path: str, file: str, entries: dict[str, Entry]) -> int:
    if file not in entries:
        raise CorruptCheckpointError(path, f"{file} is missing")
    if entries[file].kind != "file":
        raise IncompatibleCheckpointError(
            f"In the checkpoint {path}, {file} is a {entries[file].kind}, and nothing outside a "
            "checkpoint is ever read. Put the file itself there (cp -rL does), or move the "
            "checkpoint out of the run folder."
        )
    return entries[file].size
