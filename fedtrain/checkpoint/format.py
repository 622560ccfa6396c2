"""One checkpoint folder: how it is judged and read. See docs/checkpoint-format.md."""

from collections.abc import Iterable
from typing import Any

from fedtrain.checkpoint import codec, loading, manifest, parts
from fedtrain.checkpoint.array_file import ARRAYS
from fedtrain.checkpoint.contents import FIELDS, LATER_FIELDS, Checkpoint
from fedtrain.checkpoint.errors import (
    CorruptCheckpointError,
    ForeignCheckpointError,
    IncompatibleCheckpointError,
    NoCheckpointError,
    StrayEntryError,
)
from fedtrain.checkpoint.history import HISTORY, History
from fedtrain.checkpoint.loading import EVERYTHING, Needs
from fedtrain.core import ties
from fedtrain.core.retries import with_retries
from fedtrain.storage.folder import Entry, RunFolder
from fedtrain.storage.ownership import OwnFiles

_Verified = tuple[dict[str, Any], codec.Arrays, bytes]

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


def other_files(entries: Iterable[str]) -> list[str]:
    """Returns the names, among a checkpoint folder's, that we never write."""
    return sorted(
        name
        for name in entries
        if not (name in _OWN_FILES or parts.is_name(name) or name.startswith(_LITTER))
    )


def is_recognisable(folder: RunFolder, name: str) -> bool:
    return OwnFiles(folder).holds_any_of_ours(name, _OWN_FILES)


def read(
    folder: RunFolder, name: str, round_num: int | None = None, needs: Needs = EVERYTHING
) -> Checkpoint:
    """Verifies and decodes a checkpoint. `round_num` is the round that its name claims."""
    path = folder.location(name)
    members, arrays, lines = _read_twice_if_corrupt(folder, name, needs)
    try:
        if members["format"] > 1:
            arrays.aliases = dict(members["aliases"])
        kinds = FIELDS | {name: kind for name, kind in LATER_FIELDS.items() if name in members}
        fields = {field: codec.decode(members[field], arrays) for field in kinds}
        for field, tied in () if arrays.skips else members.get("ties", {}).items():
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
        history = History(tuple(columns), (lines,))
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
    source = {"path": path, "digest": members["digest"]}
    return Checkpoint(**fields, **source, round_num=round_num, history=history)


def read_manifest(folder: RunFolder, name: str) -> dict[str, Any]:
    """Returns the members of a checkpoint's manifest, without looking at its other files."""
    return _read_manifest(folder, name, folder.list(name))


def _read_twice_if_corrupt(folder: RunFolder, name: str, needs: Needs) -> _Verified:
    """Returns the manifest's members and the files' contents, if all match their digests."""
    path = folder.location(name)
    try:
        return with_retries(lambda: _read_verified(folder, name, needs), path)
    except CorruptCheckpointError:
        pass  # Damage may get it deleted, so it must be seen twice.
    return with_retries(lambda: _read_verified(folder, name, needs), path)


def _read_verified(folder: RunFolder, name: str, needs: Needs) -> _Verified:
    path, entries = folder.location(name), folder.list(name)
    try:
        members = _read_manifest(folder, name, entries)
        return members, *loading.Files(folder, name, entries, members, needs).read()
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
    size = loading.size_of(path, manifest.NAME, entries)
    if size > manifest.MAX_BYTES:
        raise CorruptCheckpointError(path, f"{manifest.NAME} is impossibly large")
    return manifest.unseal(bytes(folder.read_exactly(f"{name}/{manifest.NAME}", size)), path)
