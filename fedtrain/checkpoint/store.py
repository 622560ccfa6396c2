"""The numbered checkpoints of one run folder."""

import collections
import itertools
import logging
import re
from collections.abc import Callable, Iterable

from fedtrain.checkpoint import format, manifest, parts
from fedtrain.checkpoint.contents import Checkpoint
from fedtrain.checkpoint.errors import CorruptCheckpointError, IncompatibleCheckpointError
from fedtrain.checkpoint.loading import EVERYTHING, Needs
from fedtrain.checkpoint.settings import DEFAULT_PREFIX
from fedtrain.checkpoint.snapshot import Snapshot
from fedtrain.core.retries import with_retries
from fedtrain.storage.folder import Entry, RunFolder

_ALWAYS_LISTED = 12  # With up to this many checkpoints, every save lists the folder.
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
        # The whole checkpoints after the first, as of the last listing and the saves since.
        self._newest: collections.deque[tuple[int, str]] = collections.deque()
        self._saves_until_listing = 0
        self._written = ""  # The last that this job saved.

    def names(self) -> list[tuple[int, str]]:
        """Returns each (round, name), oldest first, judging by names alone."""
        return self._numbered(with_retries(self.folder.names, str(self.folder)))

    def _numbered(self, entries: Iterable[str]) -> list[tuple[int, str]]:
        rounds = {name: round_in_name(name, self.prefix) for name in entries}
        return sorted((number, name) for name, number in rounds.items() if number is not None)

    def read(self, name: str, needs: Needs = EVERYTHING) -> Checkpoint:
        return format.read(self.folder, name, round_in_name(name, self.prefix), needs)

    def has_parts(self, round_num: int) -> bool:
        """Whether a round's checkpoint has any of the files that format 2 adds."""
        names = [name for number, name in self.names() if number == round_num]
        return any(parts.is_name(file) for name in names for file in self.folder.list(name))

    def write(self, snapshot: Snapshot) -> None:
        round_num = snapshot.members["round"]
        name = f"{self.prefix}{round_num:06d}"
        snapshot.write(self.folder, name, self._guard, self._last_names)
        self._newest.append((round_num, name))
        self._written = name
        self._saves_until_listing -= 1
        _logger.info("Saved %s", self.folder.location(name))

    def _last_names(self) -> list[tuple[int, str]]:
        """Returns the end of `names`, without a listing where many are kept."""
        known = [*itertools.islice(reversed(self._newest), _ALWAYS_LISTED)][::-1]
        is_known = self._saves_until_listing > 0 and known[1:] and known[-1][1] == self._written
        return known if is_known and self.folder.entry(self._written) else self.names()

    def renew(self, snapshot: Snapshot) -> None:
        """Saves a round in the place of its sound checkpoint.

        The old one must go before the new can take its name. Meanwhile a stand-in, named with one
        more leading zero, holds the same round, so that a crash here loses nothing.
        """
        round_num = snapshot.members["round"]
        stand_in = f"{self.prefix}0{round_num:06d}"
        names = [name for number, name in self.names() if number == round_num]
        if names != [stand_in]:
            if stand_in in names:
                self._clear(stand_in)
            snapshot.write(self.folder, stand_in, self._guard, self.names)
            for name in set(names) - {stand_in}:
                self._clear(name)
        self._saves_until_listing = 0
        self.write(snapshot)
        self._clear(stand_in)
        self._saves_until_listing = 0
        self.clear_leftovers(unfinished_writes=False)

    def _clear(self, name: str) -> None:
        if self._is_only_ours(name):
            self.delete(name)
        else:
            _logger.warning("Moved the earlier %s to %s.", name, self.set_aside(name))

    def delete(self, name: str) -> None:
        self._guard()
        self.folder.discard(name, manifest.NAME)

    def set_aside(self, name: str) -> str:
        self._guard()
        return self.folder.set_aside(name)

    def prune(self, keep: int, newest_round: int, keep_every: int = 0) -> None:
        """Keeps the first checkpoint and the `keep` newest up to `newest_round`, a sound one.

        What cannot be deleted now is left for a later call.
        """
        try:
            expired = self._expired(keep, newest_round)
        except OSError as error:
            _logger.warning("Could not look for expired checkpoints in %s: %s", self.folder, error)
            return
        for round_num, name in expired:
            path = self.folder.location(name)
            try:
                is_kept = keep_every and round_num % keep_every == 0
                if not is_kept and self._is_only_ours(name) and self._is_known_format(name):
                    self.delete(name)
                    _logger.info("Deleted the expired checkpoint %s", path)
            except OSError as error:
                _logger.warning("Could not delete %s (%s); will try again later.", path, error)
                self._saves_until_listing = 0
        self.clear_leftovers(unfinished_writes=False)

    def clear_leftovers(self, *, unfinished_writes: bool) -> None:
        try:
            self.folder.clear_leftovers(unfinished_writes=unfinished_writes)
        except OSError as error:
            _logger.warning("Could not tidy %s (%s); will try again later.", self.folder, error)

    def _expired(self, keep: int, newest_round: int) -> list[tuple[int, str]]:
        if self._saves_until_listing > 0:
            return [self._newest.popleft() for _ in range(len(self._newest) - keep)]
        whole: list[tuple[int, str]] = []
        partial: list[tuple[int, str]] = []
        entries = self.folder.list()
        for round_num, name in self._numbered(entries):
            if round_num <= newest_round and entries[name].kind == "folder":
                files = self.folder.list(name)
                if not format.other_files(files):
                    (whole if manifest.NAME in files else partial).append((round_num, name))
        # Listing is how we learn what others have done here. With many kept it must be rare.
        self._saves_until_listing = len(whole) // 2 if len(whole) > _ALWAYS_LISTED else 0
        rounds = sorted({round_num for round_num, _ in whole})
        if not rounds:
            return []
        oldest_kept = rounds[-keep:][0]
        self._newest = collections.deque(
            dict(each for each in whole if rounds[0] < each[0] >= oldest_kept).items()
        )
        # One without a manifest takes no sound one's place. If old, it is a deletion cut short.
        return [each for each in sorted(whole + partial) if rounds[0] < each[0] < oldest_kept]

    def _is_only_ours(self, name: str) -> bool:
        # A bucket has no links, and would list the whole run to say so.
        is_folder = not self.folder.is_local or self.folder.entry(name) == Entry("folder")
        return is_folder and not format.other_files(self.folder.list(name))

    def _is_known_format(self, name: str) -> bool:
        try:
            format.read_manifest(self.folder, name)
        except IncompatibleCheckpointError:
            return False
        except CorruptCheckpointError:
            return format.is_recognisable(self.folder, name)
        return True
