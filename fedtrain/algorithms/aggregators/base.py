"""The two kinds of link in a chain of aggregators, and the plain mean."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from fedtrain.core.device import HOST, Device
from fedtrain.core.errors import UsageError
from fedtrain.core.state import Arrays, ModelWeights

RNG_PURPOSE = "aggregators"  # Under which they draw from `client.rng`.


@dataclasses.dataclass(frozen=True)
class Updates:
    """What a link learns from a round about the clients that finished."""

    num_finished: int
    num_sampled: int
    weighted_sum: Sequence[Any] = ()  # Of their updates, unless the combiner needs each one.
    total_weight: float = 0.0
    each: Sequence[Arrays] = ()
    counts: Mapping[str, float] = dataclasses.field(default_factory=dict)  # Summed from `prepare`.
    population_size: int | None = None
    seed: int = 0  # For this link in this round.
    device: Device = HOST  # The arrays may lie there, so compute with them through its `run`.
    ids: Sequence[str] = ()  # In the order of `each`, as are their weights in the mean.
    each_weight: Sequence[float] = ()
    round_num: int = 0
    model_weights: Sequence[Any] = ()  # Those that the updates are for.


@dataclasses.dataclass(frozen=True)
class Sender:
    """The client that an update comes from, as a stage sees it."""

    find_id: Callable[[], str]
    weight: Any  # In the mean.
    round_num: Any
    rng: Callable[..., Any]  # As `Participant.rng`.

    @property
    def id(self) -> str:
        return self.find_id()


class Sizes(NamedTuple):
    """Of an update, or the most that a link lets it have."""

    entry: Any = math.inf  # Its largest magnitude. Above the bound, the update becomes zeros.
    norm: Any = math.inf  # Above the bound, it is scaled down.


class Link:
    """Changes each update on its own, on the worker that made it, so none need be held.

    A link with settings is a frozen dataclass, whose fields are made by `core.settings.setting`.
    """

    name: str
    own: Any = None  # The user's stage or combiner, if the link stands for one.
    untraceable = ""  # Names a user's method that keeps clients from being traced.
    switched_on_by: ClassVar[tuple[str, ...]] = ()  # Flags of its own, in place of --aggregator.

    @classmethod
    def switch_in(cls, flags: Mapping[str, Any]) -> str | None:
        """Returns the flag of its own that is set, if any is."""
        return next((flag for flag in cls.switched_on_by if flags[flag] is not None), None)

    def check_cohort(self, size: int) -> None:
        """Refuses a number of clients a round that it cannot work with."""

    def check_population(self, size: int | None) -> None:
        """Refuses, or warns of, the number of all clients. It is called once in a job."""

    def check_model(self, model: ModelWeights) -> None:
        """Refuses a model that it would get wrong."""

    def initialize(self, rounds_done: int) -> Any:
        """Returns the state. `rounds_done` is above 0 where the link joins a resumed run."""
        return None

    def for_clients(self, state: Any) -> Any:
        """Returns the part of the state that `prepare` needs, which goes to every worker."""
        return state

    def prepare(self, state: Any, update: Arrays, rng: Any) -> tuple[Arrays, dict[str, Any]]:
        """Returns one client's changed update, and counts to be summed over clients.

        It may be traced, so it must not branch on an array's value. `rng` is as `client.rng`'s.
        """
        return update, {}

    def bounds(self, state: Any) -> Sizes | None:
        """Returns them if `prepare` does no more than zero or clip an update that is too large."""
        return None

    def counts_at(self, state: Any, sizes: Sizes) -> dict[str, Any]:
        """For such a link, returns the counts that `prepare` gives for an update of these sizes."""
        return {}

    def initial_client_state(self, weights: Arrays) -> Any:
        """Returns what `prepare_for` is given for a client that it has not seen."""
        return None

    def prepare_for(
        self, sender: Sender, state: Any, update: Arrays, own: Any
    ) -> tuple[Arrays, dict[str, Any], Any]:
        """Stands in for `prepare` in a link that keeps something, `own`, for each client."""
        return *self.prepare(state, update, sender.rng(RNG_PURPOSE, self.name)), None

    def advance(self, state: Any, updates: Updates) -> tuple[Any, dict[str, float]]:
        """Returns the next state and this round's metrics, even if no client finished."""
        return state, {}

    def encoded_bytes(self, update: Arrays) -> int:
        """Returns the size on the wire of an update with these arrays' shapes and dtypes."""
        return sum(array.nbytes for array in update)


class LastLink(Link):
    """Turns the updates into one."""

    is_weighted_mean: ClassVar[bool] = False
    needs_each_update: ClassVar[bool] = False
    needs_uniform_weights = False
    is_defence = False  # What clients send beside their update would bypass it.
    adds_noise: ClassVar[bool] = False  # Moving statistics would get none, so they are not taken.

    @property
    def steps_without_clients(self) -> bool:
        """Whether the server steps even if nobody finished, so as not to reveal that."""
        return False

    def public_count(self, updates: Updates) -> int:
        """Returns the `num_finished` that the algorithm's `server_update` may know."""
        return updates.num_finished

    def combine(self, state: Any, updates: Updates) -> Arrays:
        raise NotImplementedError

    def combine_and_keep(self, state: Any, updates: Updates) -> tuple[Arrays, Any]:
        """Also returns the state for `advance`, for a combiner that keeps what it computed."""
        return self.combine(state, updates), state


@dataclasses.dataclass(frozen=True)
class Mean(LastLink):
    name = "mean"
    is_weighted_mean = True

    def bounds(self, state: Any) -> Sizes:
        return Sizes()

    def combine(self, state: Any, updates: Updates) -> Arrays:
        return updates.device.run(_divided, updates.weighted_sum, updates.total_weight)


def _divided(totals: Arrays, weight: Any) -> Arrays:
    return [total / weight for total in totals]


def require_population(size: int | None, needed_by: str) -> int:
    if size is None or size < 1:
        raise UsageError(
            f"{needed_by} needs num_clients, the size of the population that cohorts come from."
        )
    return size
