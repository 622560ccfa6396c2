"""The rules that choose a round's clients."""

import dataclasses
import enum
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from fedtrain.core.errors import UsageError
from fedtrain.core.settings import setting
from fedtrain.data.clients import Client


class Sampling(enum.Enum):
    """What a privacy accountant may assume of a sampler."""

    UNIFORM = "uniform"  # `size` clients, uniformly without replacement, afresh in each round.
    POISSON = "poisson"  # Each client independently, with the chance `size / population_size`.
    SEPARATED = "separated"  # A client's turns are at least the sampler's `rounds` apart.


@dataclasses.dataclass(frozen=True)
class Draw:
    """What a sampler is asked."""

    clients: Sequence[Client]  # Those that are available, and not at work already.
    size: int  # How many are wanted. It is never more than there are.
    rate: float  # --clients_per_round over the number of all clients.
    round_num: int
    rng: np.random.Generator  # For this draw alone.
    example_counts: Callable[[], np.ndarray]  # Of `clients`, without touching each again.
    # Of the clients at the given positions, at the server's weights. NaN where there is none.
    losses: Callable[[Sequence[int]], np.ndarray]


class Sampler:
    """Chooses who takes part. This one draws uniformly, without replacement.

    To write your own, override `sample`. Keep whatever changes in the state that it returns, and
    draw from `draw.rng`. A private run gets no credit for sampling unless the class that defines
    `sample` also sets `sampling`, to "uniform" or "poisson".

    Example:
      >>> class InTurn(fedtrain.Sampler):
      ...     def sample(self, first, draw):
      ...         first = first or 0
      ...         chosen = [(first + i) % len(draw.clients) for i in range(draw.size)]
      ...         return first + draw.size, chosen
      >>> state = fedtrain.train(sampler=InTurn, model="linear", total_rounds=2)
      >>> state.algorithm_state["sampler"]
      20
    """

    sampling: ClassVar[str | None] = Sampling.UNIFORM.value
    needs_uniform_weights: ClassVar[bool] = False  # Every client must count the same.

    def sample(self, state: Any, draw: Draw) -> tuple[Any, Sequence[int]]:
        """Returns the next state, and positions in `draw.clients`. The first state is None."""
        return None, _uniformly(draw, draw.size)

    def check_population(self, size: int, clients_per_round: int) -> None:
        """Refuses numbers of clients that it cannot work with."""


def sampling_of(sampler: Sampler) -> Sampling | None:
    """Returns what the sampler declares. An override of `sample` does not inherit that."""
    for kind in type(sampler).__mro__:
        if declared := vars(kind).get("sampling"):
            # The accountant needs the separation too, which only ours can tell it.
            is_ours = isinstance(sampler, MinSeparation)
            if declared not in [
                s.value for s in Sampling if is_ours or s is not Sampling.SEPARATED
            ]:
                raise UsageError(
                    f"{kind.__name__}.sampling is {declared!r}. Set it to 'uniform', 'poisson' "
                    "or None."
                )
            return Sampling(declared)
        if {"sample", "sampling"} & vars(kind).keys():
            return None
    return None


@dataclasses.dataclass(frozen=True)
class Poisson(Sampler):
    """Each client joins by a coin of its own, so a round may have any number, or none."""

    sampling = Sampling.POISSON.value

    def sample(self, state: None, draw: Draw) -> tuple[None, Sequence[int]]:
        # The same distribution as a coin for each, in time that does not grow with their number.
        return None, _uniformly(draw, draw.rng.binomial(len(draw.clients), draw.rate))


@dataclasses.dataclass(frozen=True)
class PowerOfChoice(Sampler):
    """Of candidates drawn by size, those with the highest loss (Cho et al., arXiv 2010.01243)."""

    name = "power_of_choice"
    needs_uniform_weights = True

    candidates: int | None = setting(
        None,
        "For power_of_choice: the clients that are asked for their loss. Default: twice "
        "--clients_per_round.",
        minimum=1,
        added_later=True,
    )

    def check_population(self, size: int, clients_per_round: int) -> None:
        if self.candidates and not clients_per_round <= self.candidates <= size:
            raise UsageError(
                f"Cannot choose {clients_per_round} of {size} clients among {self.candidates} "
                f"candidates. Set --power_of_choice_candidates from {clients_per_round} to {size}."
            )

    def sample(self, state: None, draw: Draw) -> tuple[None, Sequence[int]]:
        sizes = draw.example_counts()
        if not (count := min(self.candidates or 2 * draw.size, int(np.count_nonzero(sizes)))):
            return None, []
        asked = draw.rng.choice(len(sizes), count, replace=False, p=sizes / sizes.sum())
        if count > draw.size:  # NaN sorts last.
            asked = asked[np.argsort(-draw.losses(asked.tolist()), kind="stable")]
        return None, asked[: draw.size].tolist()


@dataclasses.dataclass(frozen=True)
class MinSeparation(Sampler):
    """Uniform among those that have rested. The state has the last round of each that has not."""

    name = "min_separation"
    sampling = Sampling.SEPARATED.value

    rounds: int | None = setting(
        None,
        "For min_separation: a client that takes part in round t can next do so in round t plus "
        "this. Default: the most that the number of clients allows.",
        minimum=1,
        added_later=True,
    )

    def separation(self, rate: float) -> int:
        """`rate` is as a `Draw`'s."""
        return self.rounds or int(round(1 / rate, 9))

    def check_population(self, size: int, clients_per_round: int) -> None:
        if (self.rounds or 1) * clients_per_round > size:
            raise UsageError(
                f"--min_separation_rounds={self.rounds} with {clients_per_round} clients a round "
                f"needs {(self.rounds or 1) * clients_per_round:,} clients, and there are "
                f"{size:,}. Set it to {size // clients_per_round} or less."
            )

    def sample(self, state: Any, draw: Draw) -> tuple[dict[str, int], Sequence[int]]:
        since = draw.round_num - self.separation(draw.rate)
        resting = {client: last for client, last in (state or {}).items() if last > since}
        count = min(draw.size + len(resting), len(draw.clients))
        chosen: list[int] = []
        for position in draw.rng.choice(len(draw.clients), count, replace=False).tolist():
            if len(chosen) < draw.size and (client_id := draw.clients[position].id) not in resting:
                resting[client_id] = draw.round_num
                chosen.append(position)
        return resting, chosen


def _uniformly(draw: Draw, count: int) -> list[int]:
    return draw.rng.choice(len(draw.clients), count, replace=False, shuffle=False).tolist()
