"""Central differential privacy for whole clients, simulated: the noise comes from the run's seed.

Fixed clip: McMahan et al., 2018, arXiv 1710.06963. Adaptive: Andrew et al., 2021, arXiv 1905.03871.
"""

import dataclasses
import functools
import math
from typing import Any

import numpy as np

from fedtrain.algorithms.aggregators.base import Combiner, Reports, Updates
from fedtrain.algorithms.aggregators.bounds import Quantile
from fedtrain.core.arrays import clip_by_norm
from fedtrain.core.errors import UsageError
from fedtrain.core.randomness import derive_rng
from fedtrain.core.state import Arrays

# Saved states hold one divergence for each of these Rényi orders, so they must not change.
_ORDERS = (*(1 + tenths / 10 for tenths in range(1, 100)), *range(11, 65), 128, 256, 512, 1024)


@dataclasses.dataclass(frozen=True)
class PrivateMean(Combiner):
    """(Sum of clipped updates + Gaussian noise) / clients sampled, whoever finishes.

    The state adds up each round's privacy loss, so epsilon stays true when a resumed run changes
    the noise or the cohort's size.
    """

    name = "privacy"
    quantile = Quantile(initial=0.1, target=0.5, rate=0.2)
    noise_multiplier: float
    fixed_clip: float | None
    delta: float
    num_clients: int

    def initialize(self, rounds_done: int) -> dict[str, Any]:
        spent = math.inf if rounds_done else 0.0  # Rounds without noise cannot be made private.
        return {"clip": self.quantile.initial, "divergences": np.full(len(_ORDERS), spent)}

    def prepare(
        self, state: dict[str, Any], update: Arrays, seed: int
    ) -> tuple[Arrays, dict[str, float]]:
        update, norm = clip_by_norm(update, self._clip(state))
        return update, {"vote": 0.5 if norm <= self._clip(state) else -0.5}

    def combine(self, state: dict[str, Any], updates: Updates, reports: Reports) -> Arrays:
        multiplier = self.noise_multiplier
        if multiplier and self.fixed_clip is None:
            # The votes use up part of the multiplier, so the updates need more noise.
            multiplier = (multiplier**-2 - (2 * self._vote_deviation(reports)) ** -2) ** -0.5
        rng = derive_rng(reports.seed, purpose="updates")
        means = []
        for total in updates.weighted_sum:
            mean = rng.standard_normal(total.shape, dtype=np.float32)
            mean *= multiplier * self._clip(state)
            mean += total
            mean /= reports.num_sampled
            means.append(mean)
        return means

    def advance(
        self, state: dict[str, Any], reports: Reports
    ) -> tuple[dict[str, Any], dict[str, float]]:
        from dp_accounting import rdp

        clip, divergences = state["clip"], state["divergences"]
        if reports.num_sampled:
            divergences = divergences + _divergences_of_a_round(
                self.noise_multiplier, reports.num_sampled, self.num_clients
            )
            if self.fixed_clip is None:
                clip = self.quantile.step(clip, self._noisy_share_unclipped(reports))
        epsilon, _ = rdp.compute_epsilon(_ORDERS, divergences, self.delta)
        metrics = {"dp_clip_norm": self._clip(state), "epsilon": float(epsilon)}
        return {"clip": clip, "divergences": divergences}, metrics

    def _clip(self, state: dict[str, Any]) -> float:
        return self.fixed_clip or state["clip"]

    def _vote_deviation(self, reports: Reports) -> float:
        """The paper's cohort / 20, raised where that would leave too little for the updates."""
        return self.noise_multiplier and max(reports.num_sampled / 20, self.noise_multiplier)

    def _noisy_share_unclipped(self, reports: Reports) -> float:
        noise = derive_rng(reports.seed, purpose="votes").normal(0, self._vote_deviation(reports))
        return min(max((reports.sums.get("vote", 0) + noise) / reports.num_sampled + 0.5, 0), 1)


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
