"""Which clients take part in a round."""

from collections.abc import Sequence
from typing import TypeVar

from fedtrain.core.errors import UsageError
from fedtrain.core.randomness import derive_rng

T = TypeVar("T")


def sample_cohort(clients: Sequence[T], size: int, seed: int, round_num: int) -> list[T]:
    """Returns `size` distinct clients, drawn uniformly, in the order that `clients` has them.

    The draw depends on the seed and the round alone, and touches only the clients drawn.
    """
    if not 0 < size <= len(clients):
        raise UsageError(
            f"Cannot sample {size} clients a round from {len(clients)}. "
            f"Set --clients_per_round to between 1 and {len(clients)}."
        )
    rng = derive_rng(seed, round_num, purpose="cohort")
    drawn = rng.choice(len(clients), size, replace=False, shuffle=False)
    return [clients[index] for index in sorted(drawn.tolist())]
