"""A job's hold on its run folder: the lock, recovery, and saves in the background."""

import concurrent.futures
import functools
import logging
import math
import time
from collections.abc import Callable, Sequence
from typing import Any, Self

from fedtrain.checkpoint import changes, recovery
from fedtrain.checkpoint.array_file import Workspace
from fedtrain.checkpoint.contents import Checkpoint
from fedtrain.checkpoint.loading import Needs
from fedtrain.checkpoint.reading import ReadAhead
from fedtrain.checkpoint.settings import CheckpointSettings
from fedtrain.checkpoint.shelf import Shelf
from fedtrain.checkpoint.snapshot import Changeable, Sharing, Snapshot
from fedtrain.checkpoint.store import CheckpointStore
from fedtrain.core.errors import FedtrainError
from fedtrain.storage.folder import RunFolder
from fedtrain.storage.lock import acquire_lock
from fedtrain.storage.ownership import OwnFiles

# Reads another program's checkpoint, or returns None if its format is unknown. It is given the
# path, the round in its name, a `template` of the state, and the `config` of the run that goes on.
ForeignReader = Callable[..., Checkpoint | None]

_logger = logging.getLogger(__name__)


class Checkpointer:
    """Holds the folder's lock until the end of its `with` block. One save is in flight at most."""

    saves = True

    def __init__(
        self,
        folder: RunFolder,
        settings: CheckpointSettings,
        read_foreign: ForeignReader,
        changeable: Changeable = lambda state: state,
        client_slots: Sequence[str] = (),
        read_ahead: ReadAhead | None = None,
    ) -> None:
        """`client_slots` are the parts of a state's `algorithm_state` that are by client id."""
        self._sharing = Sharing(read_ahead.shelf if read_ahead else Shelf(folder), changeable)
        self._client_slots, self._read_ahead = client_slots, read_ahead
        self._settings, self._read_foreign = settings, read_foreign
        every, rounds = settings.keep_every, settings.rounds_per_checkpoint
        if every and (not rounds or every % rounds):
            _logger.warning(
                "--keep_every=%d keeps only rounds that are saved. Add --rounds_per_checkpoint=%d "
                "to have them all.",
                *(every, math.gcd(every, rounds)),
            )
        self._lock = acquire_lock(folder, settings.lease_secs)
        self.store = CheckpointStore(folder, settings.checkpoint_prefix, self._lock.check)
        self.files = OwnFiles(folder, self._lock.check)
        self._workspace = Workspace()
        self._writer = concurrent.futures.ThreadPoolExecutor(1, "fedtrain-checkpoint")
        self._in_flight: concurrent.futures.Future[None] | None = None
        self._newest_round = -1
        self._saved_at = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        try:
            self._writer.shutdown()
            if error_type is None:
                self._wait()
        finally:
            self._lock.release()

    def check_lock(self) -> None:
        """For every round. A bucket is asked only before a write, since asking is slow there."""
        if self.store.folder.is_local:
            self._lock.check()

    def resume(
        self,
        fresh: Checkpoint,
        config: changes.Config,
        check: Callable[[Checkpoint | None], None] = lambda saved: None,
    ) -> Checkpoint | None:
        """Recovers, and returns the run to go on with, or None if it is to begin as `fresh`."""
        allow_change = self._settings.allow_config_change
        checkpoint = recovery.recover(
            self.store,
            self._settings,
            accept=lambda saved: changes.continue_from(saved, fresh, config, allow_change),
            read_foreign=functools.partial(
                self._read_foreign, template=fresh.state, config=fresh.config
            ),
            check=check,
            needs=Needs(shelf=self._sharing.shelf),
            newest=self._read_ahead.take_if_newest(self.store) if self._read_ahead else None,
        )
        if checkpoint:
            self._newest_round = checkpoint.round_num
            self._sharing.go_on_from(checkpoint.state)
            self._prune(checkpoint.round_num)  # Before any write, so that it can free a full disk.
        self._saved_at = time.monotonic()
        return checkpoint

    def renew(self, checkpoint: Checkpoint) -> None:
        """Saves the round that the job resumed from again, now that the run ends there."""
        if not self.store.has_parts(checkpoint.round_num):
            self._sharing.last_digests = set()  # No round has passed, so nothing has lasted.
        self.store.renew(self._snapshot(checkpoint))

    def shelve(self, state: Any) -> Any:
        """Returns an equal state, whose idle clients take no memory once they are many."""
        at_once = self._sharing.changeable(state) is not None
        return self._sharing.shelf.take_over(state, self._client_slots, at_once)

    def _snapshot(self, checkpoint: Checkpoint) -> Snapshot:
        return Snapshot.take(checkpoint, self.store.prefix, self._workspace, self._sharing)

    def _prune(self, round_num: int) -> None:
        self.store.prune(self._settings.keep_checkpoints, round_num, self._settings.keep_every)

    def is_due(self, checkpoint: Checkpoint) -> bool:
        """Also raises, without waiting, if the save in flight has failed."""
        if self._in_flight and self._in_flight.done():
            self._wait()
        rounds, secs = self._settings.rounds_per_checkpoint, self._settings.checkpoint_every_secs
        return bool(
            checkpoint.finished
            or (rounds and checkpoint.round_num % rounds == 0)
            or (secs and time.monotonic() - self._saved_at >= secs)
        )

    def save(self, checkpoint: Checkpoint, wait: bool = False) -> None:
        """Returns once the state is copied or, with `wait`, durable. A round is saved only once."""
        self._wait()
        if checkpoint.round_num > self._newest_round:
            snapshot = self._snapshot(checkpoint)
            self._in_flight = self._writer.submit(self._write, snapshot, checkpoint.round_num)
            self._newest_round, self._saved_at = checkpoint.round_num, time.monotonic()
        if wait:
            self._wait()

    def save_before_exit(
        self, last_finished: Callable[[], Checkpoint | None], cause: BaseException
    ) -> None:
        """Saves what a failing or preempted job has finished, without hiding why it ends."""
        failed = isinstance(cause, Exception)
        try:
            if checkpoint := last_finished():
                self.save(checkpoint)
            self._wait()
        except Exception as error:
            if not failed:  # A preemption's status would say "saved".
                raise
            if str(error) != str(cause):
                _logger.error("The last finished round was not saved. %s", error)
        else:
            # An error brings its own advice.
            advice = "" if failed else " Run the same command again to go on from there."
            _logger.warning("Round %d is saved.%s", self._newest_round, advice)

    def _wait(self) -> None:
        """Returns once the last save is durable, or raises its error, now and from now on."""
        if self._in_flight:
            self._in_flight.result()

    def _write(self, snapshot: Snapshot, round_num: int) -> None:
        try:
            self.store.write(snapshot)
        except FileExistsError as error:
            raise FedtrainError(
                f"{error.filename} appeared while this job held the folder, so round {round_num} "
                "was not saved. Make sure that nothing else writes there, and run again."
            ) from error
        self._prune(round_num)


class NoCheckpoints:
    """Takes the place of a `Checkpointer` in a run that has no folder."""

    saves = False
    files = None

    def check_lock(self) -> None:
        pass

    def resume(self, fresh: Checkpoint, config: changes.Config, check: object) -> None:
        pass

    def renew(self, checkpoint: Checkpoint) -> None:
        pass

    def shelve(self, state: Any) -> Any:
        return state

    def is_due(self, checkpoint: Checkpoint) -> bool:
        return checkpoint.finished  # So that views get the hooks' last results.

    def save(self, checkpoint: Checkpoint, wait: bool = False) -> None:
        pass

    def save_before_exit(self, last_finished: object, cause: BaseException) -> None:
        pass
