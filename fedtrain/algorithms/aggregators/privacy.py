"""Central differential privacy for whole clients, simulated: the noise comes from the run's seed.

Fixed clip: McMahan et al., 2018, arXiv 1710.06963. Adaptive: Andrew et al., 2021, arXiv 1905.03871.
"""

import dataclasses
import logging
from typing import Any

import numpy as np

from fedtrain.algorithms.aggregators import blt
from fedtrain.algorithms.aggregators.accounting import Accountant, Rounds, Uniform
from fedtrain.algorithms.aggregators.base import LastLink, Sizes, Updates, require_population
from fedtrain.algorithms.aggregators.bounds import Quantile
from fedtrain.core.arrays import clip_by_norm
from fedtrain.core.errors import UsageError
from fedtrain.core.randomness import derive_rng, derive_seed
from fedtrain.core.settings import OnChange, setting
from fedtrain.core.state import Arrays, ModelWeights

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class PrivateMean(LastLink):
    """(Sum of clipped updates + Gaussian noise) / the cohort's planned size, whoever finishes.

    The state has the adaptive `clip`, the accountant's ledger, and with BLT its `buffers`.
    """

    name = "privacy"
    switched_on_by = ("dp_noise_multiplier", "dp_target_epsilon")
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
    target_epsilon: float | None = setting(
        None,
        "Simulate differential privacy, with the least noise that keeps epsilon within this for "
        "--total_rounds.",
        flag="dp_target_epsilon",
        minimum=0,
        positive=True,
        finite=True,
        added_later=True,
    )
    mechanism: str = setting(
        "gaussian",
        "For differential privacy: noise that is new in each round, or DP-FTRL's correlated noise, "
        "which needs --sampler=min_separation.",
        flag="dp_mechanism",
        choices=("gaussian", "blt"),
        on_change=OnChange.NEEDS_NEW_RUN,
        added_later=True,
    )
    accountant: Accountant = dataclasses.field(default_factory=Uniform)
    # None is for the runs that release 0.1.0 could make, which keep their results: they divide by
    # the clients that they are given, and pass over a round in which none finished.
    cohort_size: int | None = None
    found_multiplier: float | None = None  # For the target, once the run's length is known.

    def __post_init__(self) -> None:
        if self.noise_multiplier is not None and self.target_epsilon is not None:
            raise UsageError(
                "--dp_target_epsilon finds the multiplier, so give it or --dp_noise_multiplier, "
                "not both. An empty value, as in --dp_target_epsilon=, takes a flag back."
            )

    @property
    def multiplier(self) -> float:
        multiplier = self.found_multiplier if self.target_epsilon else self.noise_multiplier
        assert multiplier is not None
        return multiplier

    @property
    def steps_without_clients(self) -> bool:
        return self.cohort_size is not None

    def check_population(self, size: int | None) -> None:
        self.check_delta(require_population(size, "dp_noise_multiplier"))
        _log.info("Privacy is simulated: the noise comes from --seed, which checkpoints hold.")
        _log.info("Epsilon is at delta %g, for %s.", self.delta, self.accountant.assumes)

    def check_delta(self, population_size: int) -> None:
        if self.delta * population_size >= 1:
            _log.warning(
                "--dp_delta=%g promises nothing among %d clients. Set it well below %g.",
                *(self.delta, population_size, 1 / population_size),
            )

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
        return {"clip": self.quantile.initial, **self.accountant.begin(rounds_done)}

    def for_clients(self, state: dict[str, Any]) -> dict[str, Any]:
        return {"clip": state["clip"]}

    def prepare(
        self, state: dict[str, Any], update: Arrays, rng: Any
    ) -> tuple[Arrays, dict[str, Any]]:
        update, norm = clip_by_norm(update, self._clip(state))
        return update, self.counts_at(state, Sizes(norm=norm))

    def bounds(self, state: dict[str, Any]) -> Sizes:
        return Sizes(norm=self._clip(state))

    def counts_at(self, state: dict[str, Any], sizes: Sizes) -> dict[str, Any]:
        return {"vote": (sizes.norm <= self._clip(state)) - 0.5}

    def combine(self, state: dict[str, Any], updates: Updates) -> Arrays:
        return updates.device.run(_noisy_mean, updates.weighted_sum, *self._noise(state, updates))

    def combine_and_keep(self, state: dict[str, Any], updates: Updates) -> tuple[Arrays, Any]:
        if self.mechanism != "blt":
            return super().combine_and_keep(state, updates)
        buffers = state.get("buffers") or blt.empty_buffers(updates.weighted_sum)
        mean, buffers = updates.device.run(
            blt.noisy_mean, updates.weighted_sum, buffers, *self._noise(state, updates)
        )
        return mean, {**state, "buffers": buffers}

    def advance(
        self, state: dict[str, Any], updates: Updates
    ) -> tuple[dict[str, Any], dict[str, float]]:
        clip, count = state["clip"], self._divisor(updates)
        if count and self.fixed_clip is None:
            clip = self.quantile.step(clip, self._noisy_share_unclipped(updates))
        this_round = Rounds(self.multiplier, count, updates.population_size or 0)
        ledger = self.accountant.spend(state, this_round)
        epsilon = self.accountant.epsilon(ledger, self.delta)
        metrics = {"dp_clip_norm": self._clip(state), "epsilon": epsilon}
        return {**state, "clip": clip, **ledger}, metrics

    def public_count(self, updates: Updates) -> int:
        return self.cohort_size or updates.num_finished

    def _divisor(self, updates: Updates) -> int:
        return self.cohort_size or updates.num_sampled

    def _clip(self, state: dict[str, Any]) -> float:
        return self.fixed_clip or state["clip"]

    def _noise(self, state: dict[str, Any], updates: Updates) -> tuple[int, float, Any]:
        """Returns the divisor, the deviation of the noise on the sum, and what draws it."""
        multiplier = self.multiplier
        if multiplier and self.fixed_clip is None:
            # The votes use up part of the multiplier, so the updates need more noise.
            multiplier = (multiplier**-2 - (2 * self._vote_deviation(updates)) ** -2) ** -0.5
        rng = updates.device.rng(derive_seed(updates.seed, purpose="updates"))
        return self._divisor(updates), multiplier * self._clip(state), rng

    def _vote_deviation(self, updates: Updates) -> float:
        """The paper's cohort / 20, raised where that would leave too little for the updates."""
        return self.multiplier and max(self._divisor(updates) / 20, self.multiplier)

    def _noisy_share_unclipped(self, updates: Updates) -> float:
        noise = derive_rng(updates.seed, purpose="votes").normal(0, self._vote_deviation(updates))
        votes = updates.counts.get("vote", 0) + noise
        return min(max(votes / self._divisor(updates) + 0.5, 0), 1)


def _noisy_mean(totals: Arrays, count: Any, deviation: Any, rng: Any) -> Arrays:
    means = []
    for total in totals:
        mean = rng.standard_normal(total.shape, dtype=np.float32)
        mean *= deviation
        mean += total
        mean /= count
        means.append(mean)
    return means
