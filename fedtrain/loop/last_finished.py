"""Keeps the last finished round at hand, for a job that must leave in the middle of the next."""

import dataclasses
import json
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import xxhash

from fedtrain.checkpoint import codec
from fedtrain.checkpoint.contents import Checkpoint
from fedtrain.core import nest
from fedtrain.core.state import ServerState

# Copies may use this much processor time: a sum to start with, then a little for each round and a
# share of the run's time. Results that outgrow it are copied every few rounds instead.
_FIRST_ALLOWANCE_SECS = 0.1
_ALLOWANCE_SECS_PER_ROUND = 1e-4
_ALLOWANCE_SHARE = 0.01


class LastFinishedRound:
    """Hooks change their results in place, and a user's process may do so with its state.

    Half a round of such changes must never be saved, so this keeps a copy from before them.
    """

    def __init__(
        self, start: Checkpoint, hook_results: Callable[[], dict[str, Any]], enabled: bool
    ) -> None:
        self._hook_results = hook_results
        self._enabled = enabled
        self._untouched: Checkpoint | None = None  # `start` is saved already.
        self._copy: Checkpoint | None = None
        self._allowance_secs = _FIRST_ALLOWANCE_SECS
        self._elapsed_secs = start.elapsed_secs
        self.state_changes_in_place = False
        # Ours never does. Any other process is watched through its first round.
        self._watched = None
        if enabled and not isinstance(start.state, ServerState):
            self._watched = (start.state, _fingerprint(start.state))

    def get(self) -> Checkpoint | None:
        """Returns the newest round that can be saved exactly, if this job has finished any."""
        if self._untouched:
            return dataclasses.replace(self._untouched, hook_results=self._hook_results())
        return self._copy

    def before_training(self) -> None:
        if self.state_changes_in_place:
            self._untouched = None

    def before_hooks(self) -> None:
        self._untouched = None

    def update(self, latest: Checkpoint) -> None:
        if self._watched:
            state, fingerprint = self._watched
            self.state_changes_in_place = _fingerprint(state) != fingerprint or (
                state is latest.state and isinstance(state, dict | list | np.ndarray)
            )
            self._watched = None
        self._untouched = latest
        round_secs = latest.elapsed_secs - self._elapsed_secs
        self._elapsed_secs = latest.elapsed_secs
        self._allowance_secs += _ALLOWANCE_SECS_PER_ROUND + _ALLOWANCE_SHARE * round_secs
        if self._enabled and self._allowance_secs > 0:
            started = time.thread_time()
            self._copy = None
            state = nest.private_copy(latest.state) if self.state_changes_in_place else latest.state
            results = nest.private_copy(self._hook_results())
            self._copy = dataclasses.replace(latest, state=state, hook_results=results)
            self._allowance_secs -= time.thread_time() - started


def _fingerprint(state: Any) -> int:
    encoder = codec.Encoder()
    digest = xxhash.xxh3_64(json.dumps(encoder.encode(state, "state")).encode())
    for array in encoder.arrays.values():
        if array.nbytes:
            digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.intdigest()
