"""Who attacks, and what becomes of their examples."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedtrain.algorithms.attacks.base import Attack
from fedtrain.algorithms.checks import pair
from fedtrain.core import user_code
from fedtrain.core.arrays import read_only, writable_copy
from fedtrain.core.errors import UsageError
from fedtrain.core.randomness import derive_rng, derive_seed
from fedtrain.data.clients import Client, Examples, map_examples


@dataclasses.dataclass(frozen=True)
class Attackers:
    """Each client has a ticket, from the seed and its id. Those below `threshold` attack."""

    attack: Attack
    flag: str  # That chose the attack, as messages quote it.
    seed: int
    threshold: float

    @classmethod
    def draw(
        cls, attack: Attack, flag: str, seed: int, fraction: float, population: Sequence[Client]
    ) -> "Attackers":
        """Takes that share of the population. If that is not known, each client has that chance."""
        if not len(population) or fraction == 1:
            return cls(attack, flag, seed, fraction * 2**63)
        count = int(fraction * len(population) + 0.5)
        if fraction and not count:
            raise UsageError(
                f"--attacker_fraction={fraction:g} of {len(population)} clients is nobody. "
                f"Raise it to at least {1 / len(population):.2g}."
            )
        tickets = sorted(_ticket(seed, client.id) for client in population)
        return cls(attack, flag, seed, [*tickets, 2**63][count])

    def __contains__(self, client_id: str) -> bool:
        return _ticket(self.seed, client_id) < self.threshold

    def overrides(self, method: str) -> bool:
        """Whether the attack has its own `poison`, `forge` or `trigger`."""
        return getattr(type(self.attack), method) is not getattr(Attack, method)

    def poison(
        self, examples: Examples, num_classes: int | None, client_id: str, round_num: int
    ) -> Examples:
        """Sample weights stay as they are."""
        x, y, *others = map_examples(read_only, examples)
        rng = derive_rng(self.seed, round_num, client_id, "poison")
        source = f"{type(self.attack).__name__}.poison"
        with user_code.blaming_a_file(self.flag):
            returned = self.attack.poison(x, y, num_classes, rng)
        poisoned = pair(returned, source, "(x, y)")
        return *_conformed(poisoned, (x, y), source), *others

    def trigger(self, x: Any) -> tuple[Any, Any]:
        """Returns the inputs with the backdoor's trigger, and the class that they should get."""
        with user_code.blaming_a_file(self.flag):
            returned = self.attack.trigger(writable_copy(x))
        source = f"{type(self.attack).__name__}.trigger"
        triggered, target = pair(returned, source, "(x, class)")
        return _conformed(triggered, x, source), target


def _conformed(new: Any, old: Any, source: str) -> Any:
    found, expected = map_examples(np.shape, new), map_examples(np.shape, old)
    if found != expected:
        raise UsageError(f"{source} gave the shapes {found!s:.200}. It must keep them: {expected}.")
    return map_examples(functools.partial(_like, source), old, new)


def _like(source: str, old: np.ndarray, new: Any) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        cast = np.asarray(new, old.dtype)
    if old.dtype.kind in "biu" and (cast != new).any():
        raise UsageError(
            f"{source} gave values that do not fit the {old.dtype} of the examples. Give whole "
            "numbers in that range."
        )
    return cast


def _ticket(seed: int, client_id: str) -> int:
    return derive_seed(seed, client_id=client_id, purpose="attackers")
