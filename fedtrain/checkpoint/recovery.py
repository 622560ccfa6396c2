"""Finds the checkpoint to go on from, and clears away what is damaged above it.

Looking changes nothing. Only once the checkpoint has been accepted is anything deleted or moved.
"""

import dataclasses
import logging
from collections.abc import Callable

from fedtrain.checkpoint.contents import Checkpoint
from fedtrain.checkpoint.errors import (
    CorruptCheckpointError,
    ForeignCheckpointError,
    NoCheckpointError,
    StrayEntryError,
)
from fedtrain.checkpoint.loading import EVERYTHING, Needs
from fedtrain.checkpoint.settings import CheckpointSettings
from fedtrain.checkpoint.store import CheckpointStore
from fedtrain.core.errors import FedtrainError, StorageError

# Given the path and the round of another program's checkpoint, reads it, or returns None if the
# format is unknown.
_ForeignReader = Callable[[str, int], Checkpoint | None]

_logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Damage:
    round_num: int
    name: str
    reason: str
    is_ours: bool


def find_newest_sound(
    store: CheckpointStore, read_foreign: _ForeignReader | None = None, needs: Needs = EVERYTHING
) -> tuple[Checkpoint | None, list[Damage]]:
    """Walks down from the newest checkpoint. Returns the first sound one and those above it."""
    damaged: list[Damage] = []
    names = store.names()
    for round_num, name in reversed(names):
        try:
            return store.read(name, needs), damaged
        except CorruptCheckpointError as error:
            is_ours = not isinstance(error, StrayEntryError)
            damaged.append(Damage(round_num, name, error.reason, is_ours))
        except NoCheckpointError:
            if store.names() != names:  # A running job has pruned it, so there are newer ones.
                return find_newest_sound(store, read_foreign, needs)
        except ForeignCheckpointError:
            path = store.folder.location(name)
            if read_foreign and (foreign := read_foreign(path, round_num)):
                return dataclasses.replace(foreign, path=path), damaged
            raise
    return None, damaged


def recover(
    store: CheckpointStore,
    settings: CheckpointSettings,
    accept: Callable[[Checkpoint], Checkpoint],
    read_foreign: _ForeignReader | None = None,
    check: Callable[[Checkpoint | None], None] = lambda saved: None,
    needs: Needs = EVERYTHING,
    newest: Checkpoint | None = None,
) -> Checkpoint | None:
    """Returns what `accept` makes of the newest sound checkpoint, or None to start afresh.

    `accept` raises if the checkpoint is not for this run. `check` is given it as it was
    saved, an empty one if ours are all damaged, or None; it may raise too. The caller
    holds the folder's lock, and gives `newest` if it has read that already.
    """
    saved, damaged = (newest, []) if newest else find_newest_sound(store, read_foreign, needs)
    checkpoint = saved and accept(saved)
    check(saved or (Checkpoint(None) if any(damage.is_ours for damage in damaged) else None))
    _check_that_falling_back_is_safe(store, settings, checkpoint, damaged)
    for damage in damaged:
        _clear_away(store, damage, quarantine=settings.on_corrupt == "quarantine")
        if checkpoint:
            checkpoint = checkpoint.with_event("fallback", f"{damage.name}: {damage.reason}")
    store.clear_leftovers(unfinished_writes=True)
    if checkpoint:
        _logger.info("Loaded %s (round %d)", checkpoint.path, checkpoint.round_num)
    return checkpoint


def _check_that_falling_back_is_safe(
    store: CheckpointStore,
    settings: CheckpointSettings,
    sound: Checkpoint | None,
    damaged: list[Damage],
) -> None:
    listing = "".join(f"\n  {damage.name}: {damage.reason}" for damage in damaged)
    if damaged and settings.on_corrupt == "fail":
        raise FedtrainError(
            f"{store.folder} has corrupt checkpoints:{listing}\nNothing was deleted. To fall back "
            "to an earlier one, use --on_corrupt=quarantine or --on_corrupt=delete."
        )
    if settings.allow_fresh_start or (sound and sound.round_num > 0):
        return
    # A crash damages one checkpoint at most, and never the only one past round 0.
    if len(damaged) > 1 or any(not sound and d.is_ours and d.round_num > 0 for d in damaged):
        raise FedtrainError(
            f"{store.folder} has no sound checkpoint{' past round 0' if sound else ''}:{listing}\n"
            "That points to a bad copy or mount, not a crash, so nothing was deleted. Copy the "
            "run again, or add --allow_fresh_start to train from round 0."
        )


def _clear_away(store: CheckpointStore, damage: Damage, quarantine: bool) -> None:
    path = store.folder.location(damage.name)
    try:
        if quarantine or not damage.is_ours:
            new_path = store.set_aside(damage.name)
            _logger.warning("Moved the corrupt %s to %s: %s.", path, new_path, damage.reason)
        else:
            store.delete(damage.name)
            _logger.warning("Deleted the corrupt checkpoint %s: %s.", path, damage.reason)
    except OSError as error:
        raise StorageError(
            f"{path} is corrupt ({damage.reason}) and could not be cleared away: {error}. Move it "
            "out of the run folder, then run the same command again."
        ) from error
