"""One device, with its programs and its copy of what the server sent."""

import contextlib
import threading
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

from fedtrain.algorithms.work import ClientWork
from fedtrain.backends.jax.block import Shared
from fedtrain.backends.jax.programs import Programs, in_order
from fedtrain.backends.steps import ServerMessage
from fedtrain.core.identity import identity_of
from fedtrain.models.building import KERAS_LOCK


class Runner:
    def __init__(self, device: Any, on_gpu: bool, optimizer_state: Any) -> None:
        self.programs, self._optimizer_state = Programs(device), optimizer_state
        # Two blocks at once would be no faster on a GPU, and would take twice the memory.
        self.turn: Any = threading.Lock() if on_gpu else contextlib.nullcontext()
        self._round: tuple[ClientWork, Shared, Hashable] | None = None

    def put(self, nest: Any) -> Any:
        """Moves what is not there yet. A scalar is sent faster as a program's argument."""
        device = self.programs.device

        def moved(leaf: Any) -> Any:
            is_there = isinstance(leaf, jax.Array) and leaf.device == device
            is_scalar = isinstance(leaf, int | float | np.generic)
            return leaf if is_there or is_scalar else jax.device_put(leaf, device)

        return jax.tree.map(moved, nest)

    def of_round(self, work: ClientWork) -> tuple[Shared, Hashable]:
        """Returns what a round's blocks share, on the device, and a key for its traced code."""
        with KERAS_LOCK:
            if self._round is None or self._round[0] is not work:
                message = ServerMessage.of(work, self._optimizer_state)
                if self._round:
                    message = _without_copying_again(message, *self._round[:2])
                message = message._replace(learning_rate=np.float32(work.learning_rate))
                states = (
                    (work.algorithm_state, work.aggregator_state) if work.is_traceable else ((), ())
                )
                shared = Shared(message, np.int32(work.round_num), *in_order(states))
                method = identity_of(work.algorithm), work.aggregator, work.split
                code = method, work.seed, work.keeps_each
                self._round = work, self.put(shared), code
            return self._round[1:]


def _without_copying_again(new: ServerMessage, work: ClientWork, sent: Shared) -> ServerMessage:
    """Takes frozen weights and the optimizer's first state from the last round's copies."""
    before = zip(work.weights.non_trainable.values(), sent.message.non_trainable, strict=True)
    copies = {id(weight): copy for weight, copy in before}
    non_trainable = [copies.get(id(weight), weight) for weight in new.non_trainable]
    return new._replace(non_trainable=non_trainable, optimizer_state=sent.message.optimizer_state)
