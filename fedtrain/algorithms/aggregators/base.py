"""The two kinds of link in a chain of aggregators, and the plain mean."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

from fedtrain.core.state import Arrays


@dataclasses.dataclass(frozen=True)
class Reports:
    """What one link learns from a round."""

    sums: Mapping[str, float]  # Of the counts that its `prepare` gave, over the finished clients.
    num_finished: int
    num_sampled: int
    seed: int  # For this link in this round.


@dataclasses.dataclass(frozen=True)
class Updates:
    """The finished clients' updates: their weighted sum, or each one if the combiner asks."""

    weighted_sum: Arrays
    total_weight: float
    each: list[Arrays]


class Stage:
    """Changes each update on its own, on the worker that made it, so none need be held."""

    name: ClassVar[str]

    def initialize(self, rounds_done: int) -> Any:
        """Returns the state. `rounds_done` is above 0 where the link joins a resumed run."""
        return None

    def prepare(self, state: Any, update: Arrays, seed: int) -> tuple[Arrays, dict[str, float]]:
        """Returns one client's changed update, and counts to be summed over clients."""
        return update, {}

    def advance(self, state: Any, reports: Reports) -> tuple[Any, dict[str, float]]:
        """Returns the next state and this round's metrics, even if no client finished."""
        return state, {}


class Combiner(Stage):
    """The last link, which turns the updates into one."""

    needs_each_update: ClassVar[bool] = False

    def combine(self, state: Any, updates: Updates, reports: Reports) -> Arrays:
        raise NotImplementedError


class Mean(Combiner):
    name = "mean"

    def combine(self, state: Any, updates: Updates, reports: Reports) -> Arrays:
        return [total / updates.total_weight for total in updates.weighted_sum]
