"""The stages and combiners that users write, and the links that put them in a chain."""

import dataclasses
import functools
import math
import numbers
from typing import Any, ClassVar

import numpy as np

from fedtrain.algorithms.aggregators.base import LastLink, Link, Sender, Updates
from fedtrain.algorithms.checks import conform, pair
from fedtrain.algorithms.contract import has_mark, traceable
from fedtrain.core import user_code
from fedtrain.core.arrays import all_finite, writable_copy
from fedtrain.core.device import on_host
from fedtrain.core.errors import UsageError
from fedtrain.core.identity import identity_of
from fedtrain.core.nest import arrays_in
from fedtrain.core.state import Arrays


class Stage:
    """The base class of aggregators that change each update by itself, where its client ran.

    A personal weight is not sent, so an update has an empty array in its place.

    Example:
      >>> class Signs(fedtrain.Stage):
      ...     def transform(self, client, delta, client_state):
      ...         return [0.01 * np.sign(change) for change in delta], None
      >>> fedtrain.train(aggregator=Signs, model="linear", total_rounds=2).round_num
      2
    """

    def initial_client_state(self, weights: Arrays) -> Any:
        """Returns the state of a client that has none yet, given the server's `weights`."""
        return None

    def transform(self, client: Sender, delta: Arrays, client_state: Any) -> tuple[Arrays, Any]:
        """Changes one client's update. A subclass must define it.

        Args:
          client: It has `id`, `weight` (in the mean), `round_num` and `rng(purpose)`.
          delta: The client's update, as the earlier stages left it.
          client_state: What this stage last kept for the client, or else `initial_client_state`'s.

        Returns:
          The update to pass on, and the state to save for this client or None.
        """
        raise NotImplementedError(f"{type(self).__name__} must have a method `transform`.")

    def encoded_bytes(self, weights: Arrays) -> int:
        """Returns the size on the wire of an update to `weights`, for the column `bytes_up`."""
        return sum(weight.nbytes for weight in weights)


@dataclasses.dataclass(frozen=True)
class Received:
    """The `updates` that a `Combiner` is given: those of the clients that finished the round.

    Attributes:
      ids: The clients' ids.
      deltas: Their updates in the same order, as the stages left them.
      weights: An array of how much each client would count in the mean.
      round_num: The round, from 1.
      rng: A NumPy generator for this combiner in this round.
    """

    ids: list[str]
    deltas: list[Arrays]
    weights: np.ndarray
    round_num: int
    rng: np.random.Generator


class Combiner:
    """The base class of aggregators that turn a round's updates into one, on the server.

    Attributes:
      needs_uniform_weights: Every client must count the same.
      is_defence: If True, algorithms whose `extras` would bypass the combiner are refused.

    Example:
      >>> class Largest(fedtrain.Combiner):
      ...     def combine(self, state, updates):
      ...         return state, updates.deltas[updates.weights.argmax()]
      >>> fedtrain.train(aggregator=Largest, model="linear", total_rounds=2).round_num
      2
    """

    needs_uniform_weights: ClassVar[bool] = False
    is_defence: ClassVar[bool] = False

    def initialize(self, weights: Arrays) -> Any:
        """Returns the first state, given the server's `weights`. It is saved, and is never sent."""
        return None

    def combine(self, state: Any, updates: Received) -> tuple[Any, Arrays]:
        """Returns the next `state` and the one update, as NumPy arrays. A subclass must define it.

        `updates` is a `Received`. The method is not called if no client finished.
        """
        raise NotImplementedError(f"{type(self).__name__} must have a method `combine`.")


class _OwnLink(Link):
    def __init__(self, own: Any, flag: str) -> None:
        self.own, self.name, self._flag = own, type(own).__name__, flag

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _OwnLink) and identity_of(self.own) == identity_of(other.own)

    def __hash__(self) -> int:
        return hash(self.name)


class OwnStage(_OwnLink):
    def __init__(self, own: Stage, flag: str) -> None:
        super().__init__(own, flag)
        if not has_mark(own.transform, traceable):
            self.untraceable = f"{self.name}.transform"

    def initial_client_state(self, weights: Arrays) -> Any:
        with user_code.blaming_a_file(self._flag):
            return self.own.initial_client_state(on_host(weights))

    def prepare_for(
        self, sender: Sender, state: None, update: Arrays, own: Any
    ) -> tuple[Arrays, dict[str, Any], Any]:
        source = f"{self.name}.transform"
        sender = dataclasses.replace(sender, rng=functools.partial(sender.rng, source))
        with user_code.blaming_a_file(self._flag):
            returned = self.own.transform(sender, update, writable_copy(own))
        new, own = pair(returned, source, "(delta, client_state)")
        return conform(new, update, source), {}, own

    def encoded_bytes(self, update: Arrays) -> int:
        with user_code.blaming_a_file(self._flag):
            size = self.own.encoded_bytes(update)
        if not isinstance(size, numbers.Real) or not 0 <= float(size) < math.inf:
            raise UsageError(
                f"{self.name}.encoded_bytes gave {size!r:.60}. Give a number of bytes."
            )
        return math.ceil(float(size))


class OwnCombiner(_OwnLink, LastLink):
    """Its state is None until it has combined, and then `{"own": the user's}`."""

    needs_each_update = True

    def __init__(self, own: Combiner, flag: str) -> None:
        super().__init__(own, flag)
        self.needs_uniform_weights, self.is_defence = own.needs_uniform_weights, own.is_defence

    def for_clients(self, state: Any) -> None:
        return None

    def combine_and_keep(self, state: Any, updates: Updates) -> tuple[Arrays, Any]:
        deltas, rng = on_host([*updates.each]), np.random.default_rng(updates.seed)
        weights = np.array(updates.each_weight, np.float32)
        received = Received([*updates.ids], deltas, weights, updates.round_num, rng)
        with user_code.blaming_a_file(self._flag):
            own = state["own"] if state else self.own.initialize(on_host([*updates.model_weights]))
            returned = self.own.combine(writable_copy(own), received)
        own, delta = pair(returned, f"{self.name}.combine", "(state, delta)")
        delta = conform(delta, deltas[0], f"{self.name}.combine")
        # The server leaves out an update that is not finite, so the state must not keep its trace.
        return delta, {"own": own} if all_finite(arrays_in((delta, own))) else state
