"""All of a run's clients: who is available when, and asking a sampler to choose among them."""

import functools
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from fedtrain.algorithms.method import Method
from fedtrain.algorithms.samplers import Draw
from fedtrain.algorithms.sampling import check_cohort_size
from fedtrain.core.errors import UsageError
from fedtrain.core.randomness import derive_rng
from fedtrain.data.clients import Client
from fedtrain.data.profiles import DAY_SECS, Profiles
from fedtrain.data.stores import Mapped


class Population:
    """Only a table of profiles, or a sampler that asks for sizes, touches every client."""

    def __init__(self, clients: Any, method: Method, profiles: Profiles | None) -> None:
        is_sequence = hasattr(clients, "__len__") and hasattr(clients, "__getitem__")
        if not is_sequence or not all(hasattr(clients[0], name) for name in ("id", "load")):
            raise UsageError(
                "This process draws its own cohorts, so give `next` the same list of all clients "
                "in every round, as fedtrain.ArrayClient(id, x, y)."
            )
        self.clients: Sequence[Client] = clients
        self.size, self._method, self._profiles = len(clients), method, profiles
        check_cohort_size(method.round.clients_per_round, self.size)
        method.sampler.check_population(self.size, method.round.clients_per_round)
        if profiles:
            profiles.check(client.id for client in clients)

    def available(self, time: float, busy: Collection[int] = ()) -> Sequence[int]:
        """Returns the places of the clients that could begin a turn at that time."""
        if self._hours is None:
            # Counts past the busy ones, without listing all the others.
            skips = np.sort(np.array([*busy], int)) - np.arange(len(busy))
            places: Any = range(self.size - len(busy))
            return (
                Mapped(lambda i: i + int(skips.searchsorted(i, "right")), places)
                if busy
                else places
            )
        opens, open_secs = self._hours
        is_free = (time % DAY_SECS - opens) % DAY_SECS < open_secs
        is_free[[*busy]] = False
        return np.flatnonzero(is_free).tolist()

    def next_opening(self, time: float, busy: Collection[int] = ()) -> float:
        """Returns when some client that is not busy next becomes available. Infinity is never."""
        if self._hours is None:
            return np.inf
        opens, open_secs = self._hours
        times = opens + (time // DAY_SECS + (opens <= time % DAY_SECS)) * DAY_SECS
        times[[*busy]] = np.inf
        return float(times.min(where=(open_secs > 0) & (open_secs < DAY_SECS), initial=np.inf))

    def draw(
        self,
        state: Any,
        places: Sequence[int],
        size: int,
        rng_key: tuple[int, int, str],
        losses: Callable[[Sequence[Client]], np.ndarray],
    ) -> tuple[Any, list[int]]:
        """Returns the sampler's next state, and the places that it chose among `places`.

        `rng_key` has the seed, the round and the purpose.
        """
        sampler, (seed, round_num, purpose) = self._method.sampler, rng_key
        clients = Mapped(self.clients.__getitem__, places)
        is_everyone = len(places) == self.size
        draw = Draw(
            clients=clients,
            size=min(size, len(places)),
            rate=self._method.round.clients_per_round / self.size,
            round_num=round_num,
            rng=derive_rng(seed, round_num, purpose=purpose),
            example_counts=lambda: self._sizes[slice(None) if is_everyone else [*places]].copy(),
            losses=lambda positions: losses([clients[position] for position in positions]),
        )
        state, positions = _checked(
            sampler.sample(state, draw), len(places), type(sampler).__name__
        )
        return state, [places[position] for position in positions]

    @functools.cached_property
    def _sizes(self) -> np.ndarray:
        return np.array([client.num_examples for client in self.clients])

    @functools.cached_property
    def _hours(self) -> tuple[np.ndarray, np.ndarray] | None:
        if not self._profiles or not self._profiles.has_hours:
            return None
        opens, open_secs = np.array([self._profiles.of(c.id)[2:] for c in self.clients], float).T
        return opens, open_secs


def _checked(returned: Any, count: int, sampler: str) -> tuple[Any, list[int]]:
    try:
        state, chosen = returned if isinstance(returned, tuple) else None  # type: ignore[misc]
        positions = sorted(map(operator.index, chosen))
    except (TypeError, ValueError):
        raise UsageError(
            f"{sampler}.sample must return (state, positions), with a whole number for each "
            "chosen one of draw.clients."
        ) from None
    if len(set(positions)) < len(positions) or not all(0 <= p < count for p in positions):
        raise UsageError(
            f"{sampler}.sample chose the positions {positions[:20]}. Each may come once, and must "
            f"be from 0 to {count - 1}."
        )
    return state, positions
