"""What rounds cost in privacy: an accountant for each way of choosing clients.

A ledger is the part of the private mean's state that says what has been spent.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from fedtrain.algorithms.aggregators import blt
from fedtrain.algorithms.aggregators.loss_distribution import Stretch, poisson_epsilon
from fedtrain.algorithms.samplers import MinSeparation
from fedtrain.core.errors import UsageError

Ledger = Mapping[str, Any]

ASSUMES = "dp_assumes"  # Among a run's settings. A run with uniform cohorts need not have it.

# Saved states hold one divergence for each of these Rényi orders, so they must not change.
_ORDERS = (*(1 + tenths / 10 for tenths in range(1, 100)), *range(11, 65), 128, 256, 512, 1024)
_LEAST_FOR_PLD = 0.05  # With a smaller multiplier, the exponential of a round's loss overflows.
_LEAST_MULTIPLIER, _GREATEST_MULTIPLIER = 2.0**-10, 2.0**15
_DIGITS = 5  # Of a multiplier that is found, so that it can be typed.


class Rounds(NamedTuple):
    """Some rounds with the same settings."""

    multiplier: float
    cohort_size: int
    population_size: int
    number: int = 1


@dataclasses.dataclass(frozen=True)
class Accountant:
    """Gives no credit for sampling: any client may be in every round.

    The ledger lists stretches of rounds, so epsilon stays true when a resumed run changes them.
    """

    assumes: ClassVar[str] = "replacing one client, no credit for sampling"
    key: ClassVar[str] = "any"  # In saved ledgers.

    def begin(self, rounds_done: int) -> Ledger:
        """Returns a new ledger. If rounds were trained without noise, its epsilon is infinite."""
        return self._ledger(((0.0, 1.0, rounds_done),) if rounds_done else ())

    def spend(self, ledger: Ledger, rounds: Rounds) -> Ledger:
        self._check_is_own(ledger)
        stretches, new = _stretches(ledger), (rounds.multiplier, self._exposure(rounds))
        if stretches and stretches[-1][:2] == new:
            return self._ledger((*stretches[:-1], (*new, stretches[-1][2] + rounds.number)))
        return self._ledger((*stretches, (*new, rounds.number)))

    def epsilon(self, ledger: Ledger, delta: float) -> float:
        stretches = _stretches(ledger)
        if not all(multiplier for multiplier, *_ in stretches):
            return math.inf
        return self._epsilon(stretches, delta)

    def _exposure(self, rounds: Rounds) -> float:
        """Returns what a stretch records of how often a client takes part."""
        return 1.0

    def _epsilon(self, stretches: tuple[Stretch, ...], delta: float) -> float:
        return _gaussian_epsilon([(z / 2, count) for z, _, count in stretches], delta)

    def _ledger(self, stretches: tuple[Stretch, ...]) -> Ledger:
        return {"accountant": self.key, "stretches": np.array(stretches, float).reshape(-1, 3)}

    def _check_is_own(self, ledger: Ledger) -> None:
        if ledger.get("accountant", Uniform.key) != self.key:
            raise UsageError(
                "The privacy spent so far was accounted for another --sampler or --dp_mechanism, "
                "and the two epsilons cannot be added. Go back to those, or start a new run under "
                "another --exp_name, without optimizer in --init_keep."
            )


@dataclasses.dataclass(frozen=True)
class Uniform(Accountant):
    """Its ledger is the sum of the rounds' Rényi divergences."""

    assumes = "replacing one client, uniform cohorts of a fixed size"
    key = "uniform"

    def begin(self, rounds_done: int) -> Ledger:
        return {"divergences": np.full(len(_ORDERS), math.inf if rounds_done else 0.0)}

    def spend(self, ledger: Ledger, rounds: Rounds) -> Ledger:
        self._check_is_own(ledger)
        divergences = ledger["divergences"]
        # Added one by one, so that a forecast rounds as the run does.
        for _ in range(rounds.number if rounds.cohort_size else 0):
            divergences = divergences + _divergences_of_a_round(*rounds[:3])
        return {"divergences": divergences}

    def epsilon(self, ledger: Ledger, delta: float) -> float:
        from dp_accounting import rdp

        return float(rdp.compute_epsilon(_ORDERS, ledger["divergences"], delta)[0])


@dataclasses.dataclass(frozen=True)
class PoissonSampled(Accountant):
    assumes = "adding or removing one client, Poisson sampling"
    key = "poisson"

    def _exposure(self, rounds: Rounds) -> float:
        return rounds.cohort_size / rounds.population_size

    def _epsilon(self, stretches: tuple[Stretch, ...], delta: float) -> float:
        unsampled = _gaussian_epsilon([(z, count) for z, _, count in stretches], delta)
        if not unsampled or any(z < _LEAST_FOR_PLD for z, *_ in stretches):
            return unsampled
        return min(poisson_epsilon(stretches, delta), unsampled)


@dataclasses.dataclass(frozen=True)
class Separated(Accountant):
    """Counts the most turns that a client can have had."""

    assumes = "zeroing one client's updates, no sampling but a minimum separation"
    key = "separated"

    sampler: MinSeparation

    def _exposure(self, rounds: Rounds) -> float:
        return self.sampler.separation(rounds.cohort_size / rounds.population_size)

    def _epsilon(self, stretches: tuple[Stretch, ...], delta: float) -> float:
        turns = [(z, math.ceil(count / apart)) for z, apart, count in stretches]
        return _gaussian_epsilon(turns, delta)


@dataclasses.dataclass(frozen=True)
class Correlated(Separated):
    """With BLT's noise the whole run is one Gaussian mechanism, which has no parts to change."""

    key = "blt"

    def spend(self, ledger: Ledger, rounds: Rounds) -> Ledger:
        spent = super().spend(ledger, rounds)
        if len(stretches := _stretches(spent)) > 1 and stretches[0][0]:
            multiplier, apart, _ = stretches[0]
            raise UsageError(
                "With --dp_mechanism=blt, epsilon holds for one multiplier and one separation over "
                f"the whole run. Go on with --dp_noise_multiplier={multiplier} and "
                f"--min_separation_rounds={apart:.0f}, or start a new run under another --exp_name."
            )
        return spent

    def _epsilon(self, stretches: tuple[Stretch, ...], delta: float) -> float:
        parts = [(z, blt.squared_sensitivity(count, int(apart))) for z, apart, count in stretches]
        return _gaussian_epsilon(parts, delta)


def assumptions_in(settings: Mapping[str, Any]) -> str | None:
    """Returns the neighbours and the sampling of a saved run's epsilon, if the run is private."""
    flags = settings.get("dp_noise_multiplier"), settings.get("dp_target_epsilon")
    if all(flag in (None, "") for flag in flags):
        return None
    return settings.get(ASSUMES) or Uniform.assumes


def least_multiplier(epsilon_of: Callable[[float], float], target: float) -> float | None:
    """Returns the least multiplier that keeps within the target, or None if none does."""
    from scipy import optimize

    @functools.cache
    def excess(log_multiplier: float) -> float:
        return 0.5 - target / (epsilon_of(2**log_multiplier) + target)

    low = high = 0.0
    while excess(high) > 0:
        low, high = high, 2 * high + 1
        if 2**high > _GREATEST_MULTIPLIER:
            return None
    while excess(low) <= 0:
        low, high = low - 1, low
        if 2**low < _LEAST_MULTIPLIER:
            return _LEAST_MULTIPLIER
    root = 2 ** optimize.brentq(excess, low, high, xtol=10.0**-_DIGITS)
    places = _DIGITS - 1 - math.floor(math.log10(root))
    units, step = math.ceil(root * 10**places), 1
    while epsilon_of(found := round(units / 10**places, places)) > target:
        units, step = units + step, 2 * step
    return found


def _stretches(ledger: Ledger) -> tuple[Stretch, ...]:
    return tuple((z, exposure, int(count)) for z, exposure, count in ledger["stretches"].tolist())


def _gaussian_epsilon(parts: Sequence[tuple[float, float]], delta: float) -> float:
    """Is exact for Gaussians, each given as its multiplier and its squared sensitivity.

    Balle and Wang, 2018, arXiv 1805.06530.
    """
    from scipy import optimize, special

    gap = math.hypot(*(math.sqrt(squared) / multiplier for multiplier, squared in parts))
    if not 0 < gap < 1e6:
        return math.inf if gap else 0.0

    def excess(epsilon: float) -> float:
        other = math.exp(epsilon + special.log_ndtr(-gap / 2 - epsilon / gap))
        return float(special.ndtr(gap / 2 - epsilon / gap)) - other - delta

    if excess(0) <= 0:
        return 0.0
    enough = gap * (gap / 2 + math.sqrt(-2 * math.log(delta)) + 1)
    return float(optimize.brentq(excess, 0, enough, xtol=1e-12)) + 1e-12


@functools.cache
def _divergences_of_a_round(multiplier: float, num_sampled: int, num_clients: int) -> np.ndarray:
    """The Rényi divergences of one round. Cached, since they take far longer than a round."""
    import dp_accounting as dp

    if num_sampled > num_clients:
        raise UsageError(
            f"A round has {num_sampled} clients, but num_clients is {num_clients}. "
            "Set it to the size of the population that cohorts are drawn from."
        )
    if not multiplier:
        return np.full(len(_ORDERS), math.inf)

    # Cohorts have a fixed size, so neighbouring data sets differ by replacing one client. That
    # moves the sum by up to twice the clip, which halves the noise relative to the sensitivity.
    gaussian = dp.GaussianDpEvent(multiplier / 2)
    sampled = dp.SampledWithoutReplacementDpEvent(num_clients, num_sampled, gaussian)
    bounds = [
        dp.rdp.RdpAccountant(_ORDERS, dp.NeighboringRelation.REPLACE_ONE).compose(event).rdp
        for event in (sampled, gaussian)
    ]
    # Both hold. The bound for sampling is the looser one when most clients take part.
    return np.minimum(*bounds)
