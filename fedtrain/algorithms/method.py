"""A federated method: the parts that a round uses, and whether they meet each other's needs."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from fedtrain.algorithms.aggregators.base import require_population
from fedtrain.algorithms.aggregators.chain import Chain
from fedtrain.algorithms.attacks.attackers import Attackers
from fedtrain.algorithms.attacks.base import Attack
from fedtrain.algorithms.checks import refuse_extras
from fedtrain.algorithms.fedavg import FedAvg
from fedtrain.algorithms.private_draws import sample_privately
from fedtrain.algorithms.samplers import Draw, Sampler, Sampling, sampling_of
from fedtrain.algorithms.settings import AttackChoice, ClockSettings, LocalTraining, RoundSettings
from fedtrain.core.errors import UsageError
from fedtrain.core.settings import values_of
from fedtrain.data.clients import Client, Task
from fedtrain.data.profiles import Profiles
from fedtrain.optimizers.rules import SGD, Optimizer
from fedtrain.optimizers.settings import ClientOptimizerSettings, ServerOptimizerSettings

_log = logging.getLogger(__name__)

_MAY_HAVE_CLASSES = ("classification", "compiled")


@dataclasses.dataclass(frozen=True)
class Method:
    """`catalog.choose_method` makes one from flags."""

    round: RoundSettings
    clock: ClockSettings
    local_training: LocalTraining
    client: ClientOptimizerSettings
    server: ServerOptimizerSettings
    client_optimizer: Optimizer
    server_optimizer: Optimizer
    algorithm: FedAvg
    aggregator: Chain
    sampler: Sampler
    attack: Attack | None
    attacking: AttackChoice
    personal_layers: str | None
    # The flags that chose those parts, as messages quote them.
    algorithm_flag: str
    combiner_flag: str
    sampler_flag: str
    other_flags: Mapping[str, Any]  # Their names and their own settings, chosen or not.

    def __post_init__(self) -> None:
        self._check_local_steps()
        self._check_who_takes_part()
        if self.algorithm.sends_extras and self.aggregator.combiner.is_defence:
            noise = "the noise of " if self.aggregator.combiner.adds_noise else ""
            raise refuse_extras(self.algorithm_flag, noise + self.combiner_flag)
        if self.personal_layers and self.algorithm.needs_whole_model:
            raise UsageError(
                f"{self.algorithm_flag} works on the whole model, so no part of it can stay with "
                "clients. Drop it, or --personal_layers."
            )
        if self._uniform_because_of and self.weighting != "uniform":
            raise UsageError(
                f"{self._uniform_because_of} counts every client the same. "
                f"Remove --client_weighting={self.weighting}, or set it to uniform."
            )
        for link in self.aggregator.links:
            link.check_cohort(self.clock.buffer_size or self.round.clients_per_round)

    @property
    def needs_population(self) -> bool:
        """Whether cohorts must be drawn inside the process, and not by its caller."""
        return type(self.sampler) is not Sampler or bool(self.clock.client_profiles)

    @property
    def weighting(self) -> str:
        default = "uniform" if self._uniform_because_of else "examples"
        return self.round.client_weighting or default

    def flags(self) -> dict[str, Any]:
        """Returns every setting, with the defaults that depend on others filled in."""
        shared = values_of(self.round, self.local_training, self.client, self.server)
        return {**shared, "client_weighting": self.weighting, **self.other_flags}

    def check_task(self, task: Task) -> None:
        if self.weighting == "tokens" and task.kind != "next_token":
            raise UsageError(
                f"--client_weighting=tokens is for text, and this data poses a {task.kind} task. "
                "Use examples or uniform."
            )
        if self.attack and self.attack.needs_classes and task.kind not in _MAY_HAVE_CLASSES:
            raise UsageError(
                f"--attack={self.attacking.attack} changes examples' classes, and this data poses "
                f"a {task.kind} task. Use sign_flip, ipm or alie."
            )

    def attackers(self, seed: int, population: Sequence[Client] = ()) -> Attackers | None:
        if self.attack is None:
            return None
        flag, fraction = f"--attack={self.attacking.attack}", self.attacking.attacker_fraction
        return Attackers.draw(self.attack, flag, seed, fraction or 0.0, population)

    def check_profiles(self, profiles: Profiles | None) -> None:
        if profiles and profiles.has_hours and self.aggregator.combiner.adds_noise:
            raise UsageError(
                f"{profiles.name} has hours of availability. One client's data then moves the "
                f"clock, and so decides who else takes part, which the epsilon of "
                f"{self.combiner_flag} would not cover. Remove available_from and available_until."
            )

    def sample(self, state: Any, draw: Draw) -> Any:
        """Returns what the sampler does. In a private run, it is held to what epsilon assumes."""
        if self.aggregator.combiner.adds_noise:
            return sample_privately(self.sampler, state, draw)
        return self.sampler.sample(state, draw)

    def check_before_training(self, population_size: int | None) -> None:
        """Unlike the other checks, this one may warn, so it is called once in a job."""
        if self.algorithm.needs_population_size:
            require_population(population_size, self.algorithm_flag)
        for link in self.aggregator.links:
            link.check_population(population_size)
        has_own_rate = self.client.learning_rate != self.client.default_rate
        if has_own_rate and not self.algorithm.takes_local_steps:
            _log.warning(
                "%s ignores --client_learning_rate. Use --server_learning_rate.",
                self.algorithm_flag,
            )

    @property
    def _uniform_because_of(self) -> str | None:
        if self.aggregator.combiner.needs_uniform_weights:
            return self.combiner_flag
        if self.clock.buffer_size or self.sampler.needs_uniform_weights:
            return "--buffer_size" if self.clock.buffer_size else self.sampler_flag
        return self.algorithm_flag if self.algorithm.needs_uniform_weights else None

    def _check_who_takes_part(self) -> None:
        sampling = sampling_of(self.sampler)
        if not self.clock.buffer_size:
            return
        if self.aggregator.combiner.adds_noise:
            raise UsageError(
                "With --buffer_size, one client's speed decides whose updates are in each step, "
                f"and the epsilon of {self.combiner_flag} would not cover that. Drop one of the "
                "two; --round_deadline_secs works with privacy."
            )
        if sampling is Sampling.POISSON:
            raise UsageError(
                f"--buffer_size keeps a fixed number of clients at work, which {self.sampler_flag} "
                "does not draw. Drop one of the two."
            )
        if self.algorithm.needs_population_size:
            raise UsageError(
                f"{self.algorithm_flag} needs the server's and the clients' states to change "
                "together, which with --buffer_size they do not. Drop one of the two."
            )

    def _check_local_steps(self) -> None:
        is_plain_sgd = self.client_optimizer == SGD()
        if self.algorithm.needs_plain_sgd and not is_plain_sgd:
            raise UsageError(
                f"{self.algorithm_flag} needs plain SGD as the client optimizer. Use "
                "--client_optimizer=sgd with no arguments; --server_optimizer may be any other."
            )
        if not self.algorithm.takes_local_steps and (
            not is_plain_sgd or self.local_training.epochs != 1 or self.client.has_schedule
        ):
            raise UsageError(
                f"With {self.algorithm_flag} clients take no steps, so they have no optimizer, "
                "epochs or schedule. Remove those --client_* flags, and use the --server_* ones."
            )
