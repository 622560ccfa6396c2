"""The numbered checkpoints of one run folder."""

import logging
import re
from collections.abc import Callable

from fedtrain.checkpoint import format, manifest
from fedtrain.checkpoint.contents import Checkpoint
from fedtrain.checkpoint.errors import CorruptCheckpointError, IncompatibleCheckpointError
from fedtrain.checkpoint.settings import DEFAULT_PREFIX
from fedtrain.core.retries import with_retries
from fedtrain.storage.folder import RunFolder

_logger = logging.getLogger(__name__)


def round_in_name(name: str, prefix: str) -> int | None:
    """Returns the number in a name that is exactly the prefix and digits, or else None."""
    match = re.fullmatch(re.escape(prefix) + "([0-9]+)", name)
    return int(match[1]) if match else None


class CheckpointStore:
    """Saves, lists and deletes. `guard` is called before each commit and delete, and may raise."""

    def __init__(
        self,
        folder: RunFolder,
        prefix: str = DEFAULT_PREFIX,
        guard: Callable[[], None] = lambda: None,
    ) -> None:
        self.folder = folder
        self.prefix = prefix
        self._guard = guard

    def names(self) -> list[tuple[int, str]]:
        """Returns each (round, name), oldest first, judging by names alone."""
        entries = with_retries(self.folder.list, str(self.folder))
        rounds = {name: round_in_name(name, self.prefix) for name in entries}
        return sorted((number, name) for name, number in rounds.items() if number is not None)

    def read(self, name: str) -> Checkpoint:
        return format.read(self.folder, name, round_in_name(name, self.prefix))

    def write(self, snapshot: format.Snapshot) -> None:
        name = f"{self.prefix}{snapshot.members['round']:06d}"
        snapshot.write(self.folder, name, self._guard)
        _logger.info("Saved %s", self.folder.location(name))

    def delete(self, name: str) -> None:
        self._guard()
        self.folder.discard(name, manifest.NAME)

    def set_aside(self, name: str) -> str:
        self._guard()
        return self.folder.set_aside(name)

    def prune(self, keep: int, newest_round: int) -> None:
        """Keeps the first checkpoint and the `keep` newest up to `newest_round`, a sound one.

        What cannot be deleted now is left for the next call.
        """
        try:
            expired = self._expired(keep, newest_round)
        except OSError as error:
            _logger.warning("Could not look for expired checkpoints in %s: %s", self.folder, error)
            return
        for name in expired:
            path = self.folder.location(name)
            try:
                if self._is_known_format(name):
                    self.delete(name)
                    _logger.info("Deleted the expired checkpoint %s", path)
            except OSError as error:
                _logger.warning("Could not delete %s (%s); will try again later.", path, error)
        self.clear_leftovers(unfinished_writes=False)

    def clear_leftovers(self, *, unfinished_writes: bool) -> None:
        try:
            self.folder.clear_leftovers(unfinished_writes=unfinished_writes)
        except OSError as error:
            _logger.warning("Could not tidy %s (%s); will try again later.", self.folder, error)

    def _expired(self, keep: int, newest_round: int) -> list[str]:
        entries = self.folder.list()
        whole: list[tuple[int, str]] = []
        partial: list[tuple[int, str]] = []
        for round_num, name in self.names():
            if round_num > newest_round or name not in entries or entries[name].kind != "folder":
                continue
            files = self.folder.list(name)
            if not format.other_files(files):
                (whole if manifest.NAME in files else partial).append((round_num, name))
        rounds = sorted({round_num for round_num, _ in whole})
        kept = rounds[-keep:]
        if not kept:
            return []
        # One without a manifest takes no sound one's place. If old, it is a deletion cut short.
        return [
            name for round_num, name in sorted(whole + partial) if rounds[0] < round_num < kept[0]
        ]

    def _is_known_format(self, name: str) -> bool:
        try:
            format.read_manifest(self.folder, name)
        except IncompatibleCheckpointError:
            return False
        except CorruptCheckpointError:
            pass
        return True
