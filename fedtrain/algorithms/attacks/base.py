"""What an attack is."""

import dataclasses
from typing import Any, ClassVar

import numpy as np

from fedtrain.core.state import Arrays


@dataclasses.dataclass(frozen=True)
class Knowledge:
    """What a round's attackers know: every update, before the aggregator has seen any."""

    ids: list[str]  # The attackers that finished. There is at least one.
    own: list[Arrays]  # What each of them would send.
    honest: list[Arrays]  # What the others send. There may be none.
    share: float  # The attackers' joint share of the weight in the mean.
    server_learning_rate: float
    round_num: int
    rng: np.random.Generator  # For this round.


class Attack:
    """Override `poison`, `forge` or both. They get NumPy arrays, and change none in place.

    Example:
      >>> class FreeRiders(fedtrain.Attack):
      ...     def forge(self, state, knowledge):
      ...         return state, [[0 * change for change in delta] for delta in knowledge.own]
      >>> fedtrain.train(attack=FreeRiders, model="linear", total_rounds=2).round_num
      2
    """

    needs_classes: ClassVar[bool] = False  # Then data without them is refused before round 1.

    def poison(
        self, x: Any, y: Any, num_classes: int | None, rng: np.random.Generator
    ) -> tuple[Any, Any]:
        """Returns the examples that an attacker trains on in a round, in the same shapes."""
        return x, y

    def forge(self, state: Any, knowledge: Knowledge) -> tuple[Any, list[Arrays]]:
        """Returns the next state, which is saved and is None at first, and what each one sends."""
        return state, knowledge.own

    def trigger(self, x: Any) -> tuple[Any, int] | None:
        """For a backdoor: returns test inputs with its trigger, and the class they should get."""
        return None

    def overrides(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(Attack, method)
