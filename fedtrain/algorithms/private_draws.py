"""Holds a sampler to what a private run's epsilon assumes of it."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any, NoReturn

from fedtrain.algorithms.aggregators import accounting
from fedtrain.algorithms.samplers import (
    Draw,
    MinSeparation,
    Poisson,
    PowerOfChoice,
    Sampler,
    Sampling,
    sampling_of,
)
from fedtrain.core.errors import UsageError
from fedtrain.data.stores import Mapped

_REDRAWS = 64  # An honest Poisson sampler repeats its count with a chance of a half at most.
_LOG_ODDS = 40  # Against a count that is taken as proof that a sampler is not Poisson.


def accountant_for(sampler: Sampler, mechanism: str) -> accounting.Accountant:
    """Returns the accountant that may assume what the sampler declares, if there is one."""
    sampling = sampling_of(sampler)
    if isinstance(sampler, PowerOfChoice):
        _refuse_to_look("--sampler=power_of_choice")
    if type(sampler) is MinSeparation:
        return (accounting.Correlated if mechanism == "blt" else accounting.Separated)(sampler)
    if mechanism == "blt":
        raise UsageError(
            "The epsilon of --dp_mechanism=blt rests on a client's turns being far apart. Add "
            "--sampler=min_separation, or use --dp_mechanism=gaussian."
        )
    if sampling is Sampling.SEPARATED:
        raise UsageError(
            f"Nothing holds {type(sampler).__name__} to the separation that it declares. In a "
            "private run, use --sampler=min_separation, or set its `sampling` to None."
        )
    kinds = {Sampling.UNIFORM: accounting.Uniform, Sampling.POISSON: accounting.PoissonSampled}
    return kinds[sampling]() if sampling else accounting.Accountant()


def sample_privately(sampler: Sampler, state: Any, draw: Draw) -> Any:
    """Is `sampler.sample`, with the clients' data hidden and the declaration checked."""
    if type(sampler) in (Sampler, Poisson, MinSeparation):
        return sampler.sample(state, draw)
    name, clients = type(sampler).__name__, draw.clients
    draw = dataclasses.replace(
        draw,
        clients=Mapped(lambda place: _IdOnly(clients[place].id, name), range(len(clients))),  # type: ignore[arg-type, return-value]
        example_counts=lambda: _refuse_to_look(name),
        losses=lambda positions: _refuse_to_look(name),
    )
    before = draw.rng.bit_generator.state
    match returned := sampler.sample(state, draw):
        case tuple([new_state, chosen]) if isinstance(chosen, Iterable):
            chosen = list(chosen)
        case _:
            return returned  # The caller says what is wrong with it.
    if sampling := sampling_of(sampler):
        is_random = draw.rate == 1 or draw.rng.bit_generator.state != before
        if fault := _fault(sampler, state, draw, len(chosen), is_random):
            raise UsageError(
                f"{name} declares {sampling.value} sampling, but in round {draw.round_num} it "
                f"{fault}, so epsilon would be wrong. Mend its draw, or set `sampling` to None."
            )
    return new_state, chosen


def _fault(sampler: Sampler, state: Any, draw: Draw, count: int, is_random: bool) -> str | None:
    if not is_random:
        return "drew nothing from draw.rng"
    if sampling_of(sampler) is Sampling.UNIFORM or draw.rate == 1:
        return None if count == draw.size else f"chose {count} clients and not {draw.size}"
    miss = abs(count - draw.size)
    if miss > math.sqrt(2 * _LOG_ODDS * draw.size) + 2 * _LOG_ODDS / 3:  # Bernstein's bound.
        return f"chose {count} clients where about {draw.size} are expected"
    # Cohorts of a fixed size are the usual mistake.
    if not miss and all(len([*sampler.sample(state, draw)[1]]) == count for _ in range(_REDRAWS)):
        return f"chose exactly {count} clients, however often it was asked"
    return None


@dataclasses.dataclass(frozen=True)
class _IdOnly:
    id: str
    _sampler: str

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        _refuse_to_look(self._sampler)


def _refuse_to_look(sampler: str) -> NoReturn:
    raise UsageError(
        f"{sampler} looks at the clients' data, so one client could change a whole cohort, and no "
        "epsilon would cover that. In a private run, use a sampler that goes by ids and chance."
    )
