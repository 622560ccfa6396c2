"""Keeps the last finished round at hand, for a job that must leave in the middle of the next."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fedtrain.checkpoint import codec
from fedtrain.checkpoint.contents import Checkpoint
from fedtrain.checkpoint.snapshot import Changeable
from fedtrain.core import garbage, nest, ties

# Copies may use this much processor time, and digests as much again: a sum to start with, then a
# little for each round and a share of the run's time. What outgrows it is done every few rounds.
_FIRST_ALLOWANCE_SECS = 0.1
_ALLOWANCE_SECS_PER_ROUND = 1e-4
_ALLOWANCE_SHARE = 0.01
_SMALL_STATE_BYTES = 8 * 2**20


class _Allowance:
    """A budget of processor time, which grows with each round. It is true while some is left."""

    def __init__(self) -> None:
        self._secs = _FIRST_ALLOWANCE_SECS

    def __bool__(self) -> bool:
        return self._secs > 0

    def earn(self, round_secs: float) -> None:
        self._secs += _ALLOWANCE_SECS_PER_ROUND + _ALLOWANCE_SHARE * round_secs

    @contextlib.contextmanager
    def spending(self) -> Iterator[None]:
        with garbage.not_collected():  # One full collection could use up the whole budget.
            started = time.thread_time()
            yield
            self._secs -= time.thread_time() - started


class LastFinishedRound:
    """Hooks change their results in place, and a user's process may do so with its state.

    Half a round of such changes must never be saved. So this keeps a copy from before them, or
    else a digest that shows whether there were any.
    """

    def __init__(
        self,
        start: Checkpoint,
        hook_results: Callable[[], dict[str, Any]],
        changeable: Changeable,
        enabled: bool,
    ) -> None:
        self._hook_results, self._changeable, self._enabled = hook_results, changeable, enabled
        self._copying, self._digesting = _Allowance(), _Allowance()
        self._latest = start
        self._digest: codec.Fingerprint | None = self._digest_of(start)
        self._is_whole = False  # Whether no hook has run since `_latest`, and it needs saving.
        self._has_trained = False  # Whether `next` has begun since `_latest`.
        self._copy: Checkpoint | None = None
        self._copy_digest: codec.Fingerprint | None = None  # Unless its state is a copy too.
        self._is_first_round = True
        self._changes_in_place = False

    def get(self) -> Checkpoint | None:
        """Returns the newest round that can be saved exactly, if this job has finished any."""
        if self._is_whole and (
            not self._has_trained or self._digest == self._digest_of(self._latest)
        ):
            return dataclasses.replace(self._latest, hook_results=self._hook_results())
        if self._copy and self._copy_digest in (None, self._digest_of(self._copy)):
            return self._copy
        return None

    @property
    def can_interrupt_training(self) -> bool:
        return self._digest is not None and not self._changes_in_place

    def before_training(self) -> None:
        self._has_trained = True

    def before_hooks(self) -> None:
        self._is_whole = False

    def results_so_far(self, at_any_cost: bool) -> dict[str, Any] | None:
        """Returns a copy of the hooks' results, unless that would slow the run."""
        if self._copy and self._copy.round_num == self._latest.round_num:
            return self._copy.hook_results
        if not self._enabled or not (at_any_cost or self._copying):
            return None
        with self._copying.spending():
            return _copy_of(self._hook_results())

    def update(self, latest: Checkpoint) -> None:
        if not self._enabled:
            return
        if self._is_first_round:
            self._changes_in_place = self._digest != self._digest_of(self._latest) or (
                latest.state is self._latest.state
                and isinstance(latest.state, dict | list | np.ndarray)
            )
        for allowance in (self._copying, self._digesting):
            allowance.earn(latest.elapsed_secs - self._latest.elapsed_secs)
        self._latest, self._digest = latest, None
        self._is_whole, self._has_trained, self._is_first_round = True, False, False
        if self._digesting or self._changeable(latest.state) is None:
            with self._digesting.spending():
                self._digest = self._digest_of(latest)
        if self._copying and (self._digest or self._changes_in_place):
            with self._copying.spending():
                self._take_copy(latest)

    def _take_copy(self, latest: Checkpoint) -> None:
        self._copy, self._copy_digest, state = None, self._digest, latest.state
        is_small = self._digest is not None and self._digest.num_bytes <= _SMALL_STATE_BYTES
        if self._changes_in_place or (is_small and self._changeable(state) is state):
            self._copy_digest, state = None, _copy_of(state)
        results = _copy_of(self._hook_results())
        self._copy = dataclasses.replace(latest, state=state, hook_results=results)

    def _digest_of(self, checkpoint: Checkpoint) -> codec.Fingerprint:
        part = self._changeable(checkpoint.state) if self._enabled else None
        return codec.fingerprint(part, reads_clients=False)


def _copy_of(value: Any) -> Any:
    return ties.like(value, nest.private_copy(value))
