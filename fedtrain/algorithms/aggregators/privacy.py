"""Central differential privacy for whole clients, simulated: the noise comes from the run's seed.

Fixed clip: McMahan et al., 2018, arXiv 1710.06963. Adaptive: Andrew et al., 2021, arXiv 1905.03871.
"""

import dataclasses
import functools
import logging
import math
from typing import Any

import numpy as np

from fedtrain.algorithms.aggregators.base import Combiner, Updates, require_population
from fedtrain.algorithms.aggregators.bounds import Quantile
from fedtrain.core.arrays import clip_by_norm
from fedtrain.core.errors import UsageError
from fedtrain.core.randomness import derive_rng, derive_seed
from fedtrain.core.settings import setting
from fedtrain.core.state import Arrays, ModelWeights

_log = logging.getLogger(__name__)

# Saved states hold one divergence for each of these Rényi orders, so they must not change.
_ORDERS = (*(1 + tenths / 10 for tenths in range(1, 100)), *range(11, 65), 128, 256, 512, 1024)


@dataclasses.dataclass(frozen=True)
class PrivateMean(Combiner):
    """(Sum of clipped updates + Gaussian noise) / clients sampled, whoever finishes.

    The state adds up each round's privacy loss, so epsilon stays true when a resumed run changes
    the noise or the cohort's size.
    """

    name = "privacy"
    switched_on_by = "dp_noise_multiplier"
    needs_uniform_weights = is_defence = adds_noise = True
    quantile = Quantile(initial=0.1, target=0.5, rate=0.2)

    noise_multiplier: float | None = setting(
        None,
        "Simulate differential privacy, with noise of this many times the clip.",
        flag="dp_noise_multiplier",
        minimum=0,
        finite=True,
    )
    fixed_clip: float | None = setting(
        None,
        "For differential privacy: a fixed clip. Default: adaptive.",
        flag="dp_clip_norm",
        minimum=0,
        positive=True,
        finite=True,
    )
    delta: float = setting(
        1e-5,
        "The delta at which epsilon is reported.",
        flag="dp_delta",
        minimum=0,
        maximum=1,
        positive=True,
    )

    def check_population(self, size: int | None) -> None:
        size = require_population(size, "dp_noise_multiplier")
        if self.delta * size >= 1:
            _log.warning(
                "--dp_delta=%g promises nothing among %d clients. Set it well below %g.",
                *(self.delta, size, 1 / size),
            )
        _log.info("Privacy is simulated: the noise comes from --seed, which checkpoints hold.")

    def check_model(self, model: ModelWeights) -> None:
        trained_layers = {name.rpartition("/")[0] for name in model.trainable}
        for name in model.non_trainable:
            layer, _, variable = name.rpartition("/")
            if variable.startswith("moving_") and layer in trained_layers:
                raise UsageError(
                    f"The moving statistics of {layer} would leave clients without noise, which "
                    "defeats --dp_noise_multiplier. Use group or layer normalization, or freeze it."
                )

    def initialize(self, rounds_done: int) -> dict[str, Any]:
        spent = math.inf if rounds_done else 0.0  # Rounds without noise cannot be made private.
        return {"clip": self.quantile.initial, "divergences": np.full(len(_ORDERS), spent)}

    def prepare(
        self, state: dict[str, Any], update: Arrays, rng: Any
    ) -> tuple[Arrays, dict[str, Any]]:
        update, norm = clip_by_norm(update, self._clip(state))
        return update, {"vote": (norm <= self._clip(state)) - 0.5}

    def combine(self, state: dict[str, Any], updates: Updates) -> Arrays:
        multiplier = self.noise_multiplier or 0.0
        if multiplier and self.fixed_clip is None:
            # The votes use up part of the multiplier, so the updates need more noise.
            multiplier = (multiplier**-2 - (2 * self._vote_deviation(updates)) ** -2) ** -0.5
        rng = updates.device.rng(derive_seed(updates.seed, purpose="updates"))
        deviation = multiplier * self._clip(state)
        return updates.device.run(
            _noisy_mean, updates.weighted_sum, updates.num_sampled, deviation, rng
        )

    def advance(
        self, state: dict[str, Any], updates: Updates
    ) -> tuple[dict[str, Any], dict[str, float]]:
        from dp_accounting import rdp

        clip, divergences = state["clip"], state["divergences"]
        if updates.num_sampled:
            divergences = divergences + _divergences_of_a_round(
                self.noise_multiplier, updates.num_sampled, updates.population_size
            )
            if self.fixed_clip is None:
                clip = self.quantile.step(clip, self._noisy_share_unclipped(updates))
        epsilon, _ = rdp.compute_epsilon(_ORDERS, divergences, self.delta)
        metrics = {"dp_clip_norm": self._clip(state), "epsilon": float(epsilon)}
        return {"clip": clip, "divergences": divergences}, metrics

    def _clip(self, state: dict[str, Any]) -> float:
        return self.fixed_clip or state["clip"]

    def _vote_deviation(self, updates: Updates) -> float:
        """The paper's cohort / 20, raised where that would leave too little for the updates."""
        multiplier = self.noise_multiplier or 0.0
        return multiplier and max(updates.num_sampled / 20, multiplier)

    def _noisy_share_unclipped(self, updates: Updates) -> float:
        noise = derive_rng(updates.seed, purpose="votes").normal(0, self._vote_deviation(updates))
        return min(max((updates.counts.get("vote", 0) + noise) / updates.num_sampled + 0.5, 0), 1)


def _noisy_mean(totals: Arrays, count: Any, deviation: Any, rng: Any) -> Arrays:
    means = []
    for total in totals:
        mean = rng.standard_normal(total.shape, dtype=np.float32)
        mean *= deviation
        mean += total
        mean /= count
        means.append(mean)
    return means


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
