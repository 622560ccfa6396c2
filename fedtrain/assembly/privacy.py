"""What a private run will have spent by its last round, worked out before it trains."""

import bisect
import dataclasses
import logging
import math
from collections.abc import Mapping
from typing import Any

from fedtrain.algorithms.aggregators import accounting
from fedtrain.algorithms.aggregators.privacy import PrivateMean
from fedtrain.algorithms.method import Method
from fedtrain.algorithms.sampling import check_cohort_size
from fedtrain.assembly.process import method_of_keywords
from fedtrain.checkpoint.contents import Checkpoint
from fedtrain.core.errors import UsageError
from fedtrain.core.settings import OnChange

FOUND_MULTIPLIER = "dp_found_multiplier"  # Among a run's settings.

_MOST_ROUNDS = 10**7  # Time and memory grow with the rounds that are accounted at once.
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Plan:
    """The rounds that a private run has still to train."""

    mean: PrivateMean
    cohort_size: int
    population_size: int
    total_rounds: int
    start: Checkpoint | None = None  # None for a run that begins from nothing.

    def epsilon(self, last_round: int | None = None) -> float:
        """Returns the `train/epsilon` of that round, by default the run's last."""
        if (number := (last_round or self.total_rounds) - self._rounds_done) > _MOST_ROUNDS:
            raise UsageError(
                f"--total_rounds={self.total_rounds} is too many rounds to work out epsilon for in "
                f"advance. Set it to {_MOST_ROUNDS} or less."
            )
        return self.mean.accountant.epsilon(self._ledger(number), self.mean.delta)

    def settled(self, stored_multiplier: float | None = None) -> "Plan":
        """Returns the plan with a multiplier for its target, or refuses what it cannot account."""
        if self.total_rounds <= self._rounds_done:
            return self._with_multiplier(stored_multiplier)
        if (target := self.mean.target_epsilon) is None:
            if self.start:
                self._ledger(1)  # The accountant refuses one that it cannot go on with.
            return self
        found = stored_multiplier or accounting.least_multiplier(
            lambda multiplier: self._with_multiplier(multiplier).epsilon(), target
        )
        if found is None:
            raise self._out_of_reach(target)
        plan = self._with_multiplier(found)
        plan.check_within(target)
        return plan

    def checked_fork(self, begun: Checkpoint) -> Checkpoint:
        """Returns how --init_from begins the run, unless that breaks the account it carries on."""
        state = begun.state
        if self.mean.name in state.aggregator_state and self.mean.steps_without_clients:
            # From round 0 the seed would repeat the source's noise, and a sampler that has lost its
            # state would call on clients too soon.
            needs_sampler = isinstance(self.mean.accountant, accounting.Separated)
            if not state.round_num or (needs_sampler and "sampler" not in state.algorithm_state):
                raise UsageError(
                    "--init_keep=optimizer carries on the source's epsilon, which holds only if "
                    "its rounds go on too. Give --init_keep=optimizer,schedule,metrics with the "
                    "source's --algorithm, or leave out --init_keep to count from 0."
                )
        dataclasses.replace(self, start=begun).settled(self.mean.found_multiplier)
        return begun

    def applied_to(self, method: Method) -> Method:
        if found := self.mean.found_multiplier:
            _log.info(
                "--dp_target_epsilon=%g takes the noise multiplier %s.",
                self.mean.target_epsilon,
                found,
            )
        chain = dataclasses.replace(method.aggregator, combiner=self.mean)
        return dataclasses.replace(method, aggregator=chain)

    def _ledger(self, rounds_ahead: int) -> accounting.Ledger:
        accountant = self.mean.accountant
        ledger = accountant.begin(self.start.state.round_num if self.start else 0)
        if self.start:
            ledger = (self.start.state.aggregator_state or {}).get(self.mean.name, ledger)
        sizes = self.cohort_size, self.population_size, rounds_ahead
        return accountant.spend(ledger, accounting.Rounds(self.mean.multiplier, *sizes))

    @property
    def _rounds_done(self) -> int:
        return self.start.round_num if self.start else 0

    def _with_multiplier(self, found: float | None) -> "Plan":
        found = found if self.mean.target_epsilon else None
        return dataclasses.replace(
            self, mean=dataclasses.replace(self.mean, found_multiplier=found)
        )

    def _out_of_reach(self, target: float) -> UsageError:
        if math.isinf(self._with_multiplier(1.0).epsilon()):
            return UsageError(
                f"No noise can meet --dp_target_epsilon={target:g}, since this run counts earlier "
                "rounds that had none. Start a new run under another --exp_name, without "
                "--init_keep."
            )
        return UsageError(
            f"No noise can meet --dp_target_epsilon={target:g} at --dp_delta={self.mean.delta:g} "
            f"({self.mean.accountant.assumes}). Raise the target."
        )

    def check_within(self, target: float) -> None:
        if (epsilon := self.epsilon()) <= target:
            return
        if math.isinf(epsilon):
            raise self._out_of_reach(target)
        ahead = range(self._rounds_done + 1, self.total_rounds + 1)
        last = self._rounds_done + bisect.bisect(ahead, target, key=self.epsilon)
        raise UsageError(
            f"By round {self.total_rounds}, this run's noise multiplier of {self.mean.multiplier} "
            f"would spend an epsilon of {epsilon:.4g} ({self.mean.accountant.assumes}), which is "
            f"past --dp_target_epsilon={target:g}.\nNothing was changed. End at "
            f"--total_rounds={last}, accept more with --dp_target_epsilon="
            f"{math.ceil(epsilon * 1000) / 1000} --allow_config_change, or start a new run under "
            "another --exp_name."
        )


def plan_of(
    method: Method, population_size: int, total_rounds: int, start: Checkpoint | None = None
) -> Plan | None:
    """Returns None if the method is not private."""
    if not isinstance(mean := method.aggregator.combiner, PrivateMean):
        return None
    return Plan(mean, method.round.clients_per_round, population_size, total_rounds, start)


def forecast(flags: Mapping[str, Any], population_size: int, total_rounds: int) -> dict[str, Any]:
    """Returns how a new run with these flags, which must make it private, would end."""
    method = method_of_keywords(flags)
    check_cohort_size(method.round.clients_per_round, population_size)
    method.sampler.check_population(population_size, method.round.clients_per_round)
    plan = plan_of(method, population_size, total_rounds)
    assert plan is not None
    plan = plan.settled()
    plan.mean.check_delta(population_size)
    return {
        "epsilon": plan.epsilon(),
        "noise_multiplier": plan.mean.multiplier,
        "delta": plan.mean.delta,
        "assumes": plan.mean.accountant.assumes,
    }


def settings_of(method: Method) -> Mapping[str, tuple[Any, OnChange]]:
    """Returns what a checkpoint records of a private method, beside its flags."""
    settings: dict[str, Any] = {}
    if isinstance(mean := method.aggregator.combiner, PrivateMean):
        if not isinstance(mean.accountant, accounting.Uniform):
            settings[accounting.ASSUMES] = mean.accountant.assumes
        if mean.found_multiplier:
            settings[FOUND_MULTIPLIER] = mean.found_multiplier
    return {name: (value, OnChange.FREE) for name, value in settings.items()}
