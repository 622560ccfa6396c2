"""Reads runs and checkpoints without taking the lock or changing anything."""

import contextlib
import logging
import os
import re
from collections.abc import Iterator

from fedtrain.checkpoint import format, manifest
from fedtrain.checkpoint.array_file import ARRAYS
from fedtrain.checkpoint.contents import Checkpoint
from fedtrain.checkpoint.errors import (
    CorruptCheckpointError,
    ForeignCheckpointError,
    NoCheckpointError,
)
from fedtrain.checkpoint.history import HISTORY
from fedtrain.checkpoint.loading import A_LOOK, EVERYTHING, Needs
from fedtrain.checkpoint.recovery import find_newest_sound
from fedtrain.checkpoint.settings import DEFAULT_PREFIX
from fedtrain.checkpoint.shelf import Shelf
from fedtrain.checkpoint.store import CheckpointStore, round_in_name
from fedtrain.core.errors import FedtrainError
from fedtrain.core.retries import with_retries
from fedtrain.storage.folder import QUARANTINE, Location, RunFolder, open_folder, split_location

_logger = logging.getLogger(__name__)


def load_checkpoint(
    location: Location,
    round_num: int | None = None,
    *,
    prefix: str | None = None,
    needs: Needs = EVERYTHING,
) -> Checkpoint:
    """Returns a run's newest sound checkpoint, or that of a given round.

    `location` may also be one checkpoint's own folder. Without `prefix`, the run's is detected.
    """
    folder = open_folder(location)
    if is_checkpoint(folder):
        checkpoint = format.read(*split_location(folder), needs=needs)
        if round_num not in (None, checkpoint.round_num):
            raise NoCheckpointError(f"{folder} holds round {checkpoint.round_num} only.")
        return checkpoint
    store = open_store(folder, prefix)
    names = dict(store.names())
    if not names:
        raise no_run_error(folder)
    if round_num is not None:
        if round_num not in names:
            raise NoCheckpointError(
                f"{folder} has no checkpoint of round {round_num}. It has rounds "
                f"{', '.join(map(str, names))}."
            )
        return store.read(names[round_num], needs)
    newest, damaged = find_newest_sound(store, needs=needs)
    if newest is None:
        reasons = "; ".join(f"{damage.name}: {damage.reason}" for damage in damaged)
        raise CorruptCheckpointError(f"folder {folder}", f"none is sound ({reasons})")
    for damage in damaged:
        _logger.warning("Passing over %s: %s.", folder.location(damage.name), damage.reason)
    return newest


def find_checkpoint(
    location: Location, *, prefix: str | None = None, needs: Needs = A_LOOK
) -> Checkpoint | None:
    """Returns a run's newest sound checkpoint, or None if it has none. Says nothing of damage.

    By default its clients' states can be read only while its folder is there.
    """
    return find_newest_sound(open_store(open_folder(location), prefix), needs=needs)[0]


class ReadAhead:
    """A run's newest sound checkpoint, read before the folder is locked and handed over after.

    Attributes:
      checkpoint: None if the run has none of ours, and once it has been taken.
      shelf: Holds the states of its clients.
    """

    def __init__(self, folder: RunFolder, prefix: str) -> None:
        self.shelf, self.checkpoint = Shelf(folder), None
        with contextlib.suppress(ForeignCheckpointError):  # The loop reads it, or says why not.
            self.checkpoint = find_checkpoint(folder, prefix=prefix, needs=Needs(shelf=self.shelf))

    def take_if_newest(self, store: CheckpointStore) -> Checkpoint | None:
        """Returns None if another job has saved meanwhile, or there is damage to clear away."""
        checkpoint, self.checkpoint = self.checkpoint, None  # It holds a whole state.
        if not checkpoint or not (names := store.names()):
            return None
        _, newest = names[-1]
        try:
            digest = format.read_manifest(store.folder, newest)["digest"]
        except (FedtrainError, OSError):
            return None
        is_same = (checkpoint.path, checkpoint.digest) == (store.folder.location(newest), digest)
        return checkpoint if is_same else None


def is_checkpoint(folder: RunFolder) -> bool:
    """Whether this is one checkpoint's folder rather than a run's."""
    entries = with_retries(folder.list, str(folder))
    return ARRAYS in entries or (manifest.NAME in entries and HISTORY in entries)


def open_store(folder: RunFolder, prefix: str | None = None) -> CheckpointStore:
    return CheckpointStore(folder, _detect_prefix(folder) if prefix is None else prefix)


def find_runs(folder: RunFolder, seen: set[str] | None = None) -> Iterator[RunFolder]:
    """Yields the runs in or under a folder, by name. Links are followed, each to one visit."""
    seen = set() if seen is None else seen
    place = os.path.realpath(folder.path()) if folder.is_local else folder.path()
    if place in seen or (folder.is_local and not os.path.isdir(place)):
        return
    seen.add(place)
    try:
        entries = folder.list()
    except PermissionError:
        _logger.warning("Passing over %s, which may not be read.", folder)
        return
    if open_store(folder).names():
        yield folder
        return
    for name, entry in sorted(entries.items()):
        if entry.kind != "file" and not name.startswith(".") and name != QUARANTINE:
            yield from find_runs(open_folder(folder, name), seen)


def prefix_in_use(folder: RunFolder, wanted: str) -> str:
    """Returns `wanted`, unless the folder holds a run that was begun with another prefix."""
    if open_store(folder, wanted).names():
        return wanted
    other = open_store(folder)
    for _, name in reversed(other.names()):
        if _prefix_of(folder, name) == other.prefix:
            _logger.warning(
                "This run goes on with the checkpoints that it has, such as %s. "
                "--checkpoint_prefix=%s is for a new run, under another --exp_name.",
                *(folder.location(name), wanted),
            )
            return other.prefix
    return wanted


def no_run_error(folder: RunFolder) -> NoCheckpointError:
    entries = with_retries(folder.list, str(folder))
    if not entries:
        return NoCheckpointError(f"There is no run at {folder}: it is missing or empty.")
    below = [name for name in sorted(entries)[:20] if "results.csv" in folder.list(name)]
    hint = f" Did you mean {folder.location(below[0])}?" if below else ""
    return NoCheckpointError(
        f"{folder} holds no checkpoints. A run's folder is <root_output_dir>/<exp_name>.{hint}"
    )


def _detect_prefix(folder: RunFolder) -> str:
    """Returns the prefix of the checkpoints that still have the names they were saved under."""
    entries = with_retries(folder.list, str(folder))
    numbered = [name for name in sorted(entries, reverse=True) if re.search(r"[0-9]\Z", name)]
    if all(round_in_name(name, DEFAULT_PREFIX) is not None for name in numbered):
        return DEFAULT_PREFIX
    for name in sorted(numbered, key=lambda name: round_in_name(name, DEFAULT_PREFIX) is None):
        prefix = _prefix_of(folder, name)
        if isinstance(prefix, str) and round_in_name(name, prefix) is not None:
            return prefix
    return DEFAULT_PREFIX


def _prefix_of(folder: RunFolder, name: str) -> object:
    try:
        return format.read_manifest(folder, name).get("prefix")
    except (FedtrainError, OSError):
        return None
