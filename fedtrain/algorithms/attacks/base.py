"""What an attack is."""

import dataclasses
from typing import Any, ClassVar

import numpy as np

from fedtrain.core.state import Arrays


@dataclasses.dataclass(frozen=True)
class Knowledge:
    """What `Attack.forge` is given: every update of the round, before the aggregator sees any.

    Attributes:
      ids: The attackers that finished. There is at least one.
      own: The update that each of them would send if it did not forge.
      honest: The other clients' updates. There may be none.
      share: The attackers' joint share of the weight in the mean.
      server_learning_rate: The server's rate in this round.
      round_num: The round, from 1.
      rng: A NumPy generator for this round's attack.
    """

    ids: list[str]
    own: list[Arrays]
    honest: list[Arrays]
    share: float
    server_learning_rate: float
    round_num: int
    rng: np.random.Generator


class Attack:
    """The base class of attacks. Override `poison`, `forge` or both.

    They are given NumPy arrays, and must change none in place.

    Attributes:
      needs_classes: If True, data whose labels are not classes is refused before round 1.

    Example:
      >>> class FreeRiders(fedtrain.Attack):
      ...     def forge(self, state, knowledge):
      ...         return state, [[0 * change for change in delta] for delta in knowledge.own]
      >>> fedtrain.train(attack=FreeRiders, model="linear", total_rounds=2).round_num
      2
    """

    needs_classes: ClassVar[bool] = False

    def poison(
        self, x: Any, y: Any, num_classes: int | None, rng: np.random.Generator
    ) -> tuple[Any, Any]:
        """Returns the `(x, y)` that an attacker trains on in this round, in the same shapes.

        Args:
          x: The attacker's own inputs.
          y: Their labels.
          num_classes: The number of the model's classes, or None if it does not have one output.
          rng: A NumPy generator for this attacker and round.
        """
        return x, y

    def forge(self, state: Any, knowledge: Knowledge) -> tuple[Any, list[Arrays]]:
        """Returns the attack's next state, and an update for each of `knowledge.ids`.

        `state` is saved, and is None at first. `knowledge` is a `Knowledge`.
        """
        return state, knowledge.own

    def trigger(self, x: Any) -> tuple[Any, int] | None:
        """Returns the test inputs `x` with a backdoor's trigger, and the class they should get.

        An attack that overrides it gets the column `eval/backdoor_success_rate`.
        """
        return None
