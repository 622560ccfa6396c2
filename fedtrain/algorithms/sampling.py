"""Which clients take part in a round, and which of them report."""

import collections
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from fedtrain.algorithms.results import ClientResults
from fedtrain.core.errors import UsageError
from fedtrain.core.randomness import derive_rng, derive_seed
from fedtrain.data.clients import Client
from fedtrain.data.conversion import as_client

T = TypeVar("T")


def sample_cohort(clients: Sequence[T], size: int, seed: int, round_num: int) -> list[T]:
    """Returns `size` distinct clients, drawn uniformly, in the order that `clients` has them.

    Args:
      clients: All clients. Only those that are drawn are touched.
      size: How many to draw.
      seed: The run's seed.
      round_num: The round. The draw depends on this and the seed alone.

    Raises:
      UsageError: `size` is below 1 or above the number of clients.

    Example:
      >>> fedtrain.sample_cohort(range(100), 5, seed=3, round_num=1)
      [2, 54, 57, 61, 74]
    """
    check_cohort_size(size, len(clients))
    rng = derive_rng(seed, round_num, purpose="cohort")
    drawn = rng.choice(len(clients), size, replace=False, shuffle=False)
    return [clients[index] for index in sorted(drawn.tolist())]


def check_cohort_size(size: int, population_size: int) -> None:
    if not 0 < size <= population_size:
        raise UsageError(
            f"Cannot sample {size} clients a round from {population_size}. "
            f"Set --clients_per_round to between 1 and {population_size}."
        )


def check_distinct_ids(cohort: Iterable[Client]) -> None:
    for client_id, count in collections.Counter(client.id for client in cohort).items():
        if count > 1:
            raise UsageError(
                f"The cohort has {count} clients with the id {client_id!r}. Give each client "
                "an id of its own, and sample without replacement."
            )


def drops_out(client_id: str, rate: float, seed: int, round_num: int, draw: int = 0) -> bool:
    """`draw` counts the times that the round has sampled before."""
    purpose = f"client dropout {draw}" if draw else "client dropout"
    return bool(rate) and derive_seed(seed, round_num, client_id, purpose) < rate * 2**63


@dataclasses.dataclass(frozen=True)
class Cohort:
    sampled: list[Client]
    present: list[Client]  # Those that neither drop out nor are late.
    has_ids: bool  # False if some were given as bare examples, and so are named by position.
    late: frozenset[str] | None = None  # None without a deadline.

    @classmethod
    def of(cls, given: Iterable[Any], dropout_rate: float, seed: int, round_num: int) -> "Cohort":
        """Takes clients, `(x, y)` pairs or batched data sets."""
        given = list(given)
        sampled = [as_client(client, f"#{place}") for place, client in enumerate(given)]
        check_distinct_ids(sampled)
        present = [c for c in sampled if not drops_out(c.id, dropout_rate, seed, round_num)]
        has_ids = all(made is client for made, client in zip(sampled, given, strict=True))
        return cls(sampled, present, has_ids)

    def attendance(self, results: ClientResults) -> dict[str, Any]:
        """Returns the round's metrics on what became of the clients."""
        late = self.late or frozenset()
        return {
            "num_finished": len(results.finished),
            "num_dropped": len(self.sampled) - len(self.present) - len(late) + len(results.silent),
            "num_empty": len(results.empty),
            **({} if self.late is None else {"num_late": len(late)}),
            **results.outcomes(self.sampled, late),
        }
