"""All of a run's clients: who is available when, and asking a sampler to choose among them."""

import bisect
import functools
import logging
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from fedtrain.algorithms.method import Method
from fedtrain.algorithms.samplers import Draw, Sampler
from fedtrain.algorithms.sampling import check_cohort_size
from fedtrain.core.errors import UsageError
from fedtrain.core.randomness import derive_rng
from fedtrain.data.clients import Client
from fedtrain.data.profiles import DAY_SECS, Profiles
from fedtrain.data.stores import Mapped

_log = logging.getLogger(__name__)


class _AllBut:
    """The places below `size` that are not `busy`. They are listed only if NumPy asks."""

    def __init__(self, size: int, busy: Collection[int]) -> None:
        self._size, self._busy = size, sorted(busy)
        self._free_before_busy = [place - rank for rank, place in enumerate(self._busy)]

    def __len__(self) -> int:
        return self._size - len(self._busy)

    def __getitem__(self, position: int) -> int:
        return position + bisect.bisect(self._free_before_busy, position)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.delete(np.arange(self._size), self._busy)


Places = np.ndarray | _AllBut  # In the list of all clients.


class Population:
    """Only a table of profiles, or a sampler that asks for sizes, touches every client."""

    def __init__(self, clients: Any, method: Method, profiles: Profiles | None) -> None:
        if not _is_list_of_clients(clients):
            raise UsageError(
                "This process draws its own cohorts, so give `next` the same list of all clients "
                "in every round, as fedtrain.ArrayClient(id, x, y)."
            )
        self.clients: Sequence[Client] = clients
        self.size, self._method, self._profiles = len(clients), method, profiles
        self._changed_attributes: set[str] = set()
        check_cohort_size(method.round.clients_per_round, self.size)
        _check_overrides_sample(type(method.sampler))
        method.sampler.check_population(self.size, method.round.clients_per_round)
        if profiles:
            profiles.check(client.id for client in clients)
        if self._hours is not None and not self._sizes[self._hours[1] > 0].any():
            raise UsageError(
                "No client that has examples is ever available. Check available_from and "
                "available_until in --client_profiles."
            )

    def available(self, time: float, busy: Collection[int] = ()) -> Places:
        """Returns the places of the clients that could begin a turn at that time."""
        if self._hours is None:
            return _AllBut(self.size, busy)
        opens, open_secs = self._hours
        is_free = (time % DAY_SECS - opens) % DAY_SECS < open_secs
        is_free[[*busy]] = False
        return np.flatnonzero(is_free)

    def earliest_start(self, time: float) -> float:
        """Returns the first moment from `time` on at which a client with examples is available.

        An empty client's turn may take no time, so rounds of those alone would never move the
        clock.
        """
        while self._hours is not None and not self._sizes[self.available(time)].any():
            time = self.next_opening(time)
        return time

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
        places: Places,
        size: int,
        rng_key: tuple[int, int, str],
        losses: Callable[[Sequence[Client]], np.ndarray],
    ) -> tuple[Any, list[int]]:
        """Returns the sampler's next state, and the places that it chose among `places`.

        `rng_key` has the seed, the round and the purpose.
        """
        sampler, (seed, round_num, purpose) = self._method.sampler, rng_key
        clients = Mapped(lambda position: self.clients[int(places[position])], range(len(places)))
        draw = Draw(
            clients=clients,
            size=min(size, len(places)),
            rate=self._method.round.clients_per_round / self.size,
            round_num=round_num,
            rng=derive_rng(seed, round_num, purpose=purpose),
            example_counts=lambda: self._sizes[np.asarray(places)],
            losses=lambda positions: losses([clients[position] for position in positions]),
        )
        before = _outline(sampler)
        returned = self._method.sample(state, draw)
        self._warn_of_changes(before, _outline(sampler))
        state, positions = _checked(returned, len(places), type(sampler).__name__)
        return state, [int(places[position]) for position in positions]

    def _warn_of_changes(self, before: dict[str, Any], after: dict[str, Any]) -> None:
        """It is only a warning, since an attribute may be a harmless cache."""
        for name in after:
            if after[name] != before.get(name) and name not in self._changed_attributes:
                self._changed_attributes.add(name)
                _log.warning(
                    "%s.sample changes self.%s, which no checkpoint holds, so a resumed run may "
                    "draw other clients. Keep it in the state that `sample` returns, and draw "
                    "from draw.rng.",
                    *(type(self._method.sampler).__name__, name),
                )

    @functools.cached_property
    def _sizes(self) -> np.ndarray:
        return np.array([client.num_examples for client in self.clients])

    @functools.cached_property
    def _hours(self) -> tuple[np.ndarray, np.ndarray] | None:
        if not self._profiles or not self._profiles.has_hours:
            return None
        opens, open_secs = np.array([self._profiles.of(c.id)[2:] for c in self.clients], float).T
        return opens, open_secs


def _is_list_of_clients(given: Any) -> bool:
    if isinstance(given, Mapping) or not all(hasattr(given, m) for m in ("__len__", "__getitem__")):
        return False
    return len(given) > 0 and all(hasattr(given[0], name) for name in ("id", "load"))


def _check_overrides_sample(kind: type[Sampler]) -> None:
    if kind is not Sampler and kind.sample is Sampler.sample:
        raise UsageError(
            f"{kind.__name__} has no method `sample` of its own, so it would draw uniformly. "
            "Define sample(self, state, draw)."
        )


def _outline(sampler: Sampler) -> dict[str, Any]:
    """Enough of each attribute to notice the usual changes, without copying a large one."""

    def outline(value: Any) -> Any:
        if isinstance(value, np.random.Generator):
            return repr(value.bit_generator.state)
        if isinstance(value, int | float | str | np.number):
            return repr(value)
        return id(value), len(value) if isinstance(value, list | dict | set) else None

    return {name: outline(value) for name, value in vars(sampler).items()}


def _position(chosen: Any) -> int:
    if isinstance(chosen, bool):  # A mask would pass for the positions 0 and 1.
        raise TypeError
    return operator.index(chosen)


def _checked(returned: Any, count: int, sampler: str) -> tuple[Any, list[int]]:
    try:
        state, chosen = returned if isinstance(returned, tuple) else None  # type: ignore[misc]
        positions = sorted(map(_position, chosen))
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
