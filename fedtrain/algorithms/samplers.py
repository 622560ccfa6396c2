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
    """What `Sampler.sample` is given.

    Attributes:
      clients: The clients that are available and not at work. Each has `id` and `num_examples`.
      size: How many are wanted, which is never more than there are. With `--buffer_size` a sampler
        may not choose more.
      rate: `--clients_per_round` over the number of all clients.
      round_num: The round, from 1.
      rng: A NumPy generator for this draw alone.
      example_counts: A function that returns an array of the sizes of `clients`.
      losses: A function that takes positions in `clients`, and returns an array of those clients'
        losses at the server's weights. It has NaN where there is none.
    """

    clients: Sequence[Client]
    size: int
    rate: float
    round_num: int
    rng: np.random.Generator
    example_counts: Callable[[], np.ndarray]
    losses: Callable[[Sequence[int]], np.ndarray]


class Sampler:
    """The base class of samplers, which choose a round's clients. It draws them uniformly.

    Override `sample`. Draw only from `draw.rng`, and keep whatever changes in the state that you
    return: no checkpoint holds the sampler's attributes, and a run warns when one changes. Make the
    state of dicts, lists, numbers, text and arrays, since a dataclass comes back from a checkpoint
    without its methods.

    Attributes:
      sampling: What a private run's accountant may assume: "uniform", "poisson" or None. A class
        that overrides `sample` does not inherit it.
      needs_uniform_weights: Every chosen client must count the same in the mean.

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
    needs_uniform_weights: ClassVar[bool] = False

    def sample(self, state: Any, draw: Draw) -> tuple[Any, Sequence[int]]:
        """Returns the next state, and the positions in `draw.clients` of the chosen clients.

        `state` is None at first. `draw` is a `Draw`.
        """
        return None, _uniformly(draw, draw.size)

    def check_population(self, size: int, clients_per_round: int) -> None:
        """May raise `UsageError` if it cannot draw `clients_per_round` out of `size` clients."""


def sampling_of(sampler: Sampler) -> Sampling | None:
    """Returns what the sampler declares. An override of `sample` does not inherit that."""
    for kind in type(sampler).__mro__:
        if declared := vars(kind).get("sampling"):
            # The accountant needs the separation too, which only ours can tell it.
            is_ours = isinstance(sampler, MinSeparation)
            allowed = [s.value for s in Sampling if is_ours or s is not Sampling.SEPARATED]
            if declared not in allowed:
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
