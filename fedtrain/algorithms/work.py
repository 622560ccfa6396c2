"""What a round asks of an engine."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from fedtrain.algorithms.aggregators.base import Sizes
from fedtrain.algorithms.aggregators.chain import Chain, States
from fedtrain.algorithms.attacks.attackers import Attackers
from fedtrain.algorithms.contract import Weight, has_mark, only_trains, traceable
from fedtrain.algorithms.fedavg import FedAvg
from fedtrain.algorithms.kept import STAGES, Kept
from fedtrain.algorithms.personal import Split
from fedtrain.algorithms.results import ClientResults
from fedtrain.core.device import on_host
from fedtrain.core.randomness import derive_rng, derive_seed
from fedtrain.core.state import ModelWeights
from fedtrain.data.clients import Client


@dataclasses.dataclass(frozen=True, eq=False)
class ClientWork:
    """What the server sends to every client of a round. It can be pickled.

    By default it is plain local training, whose weighted changes are summed.
    """

    weights: ModelWeights
    round_num: int
    learning_rate: float
    weighting: str = "examples"  # As --client_weighting.
    seed: int = 0
    algorithm: FedAvg = dataclasses.field(default_factory=FedAvg)
    algorithm_state: Any = None
    aggregator: Chain = dataclasses.field(default_factory=Chain)
    aggregator_state: States = dataclasses.field(default_factory=lambda: Chain().states({}, 0))
    keeps_each: bool = False  # Whether all that each client sends is wanted apart, to be held.
    split: Split = dataclasses.field(default_factory=Split)
    poisoners: Attackers | None = None  # Those who change their examples before they train.

    @property
    def is_summed(self) -> bool:
        return not (self.keeps_each or self.aggregator.combiner.needs_each_update)

    @property
    def is_plain_mean(self) -> bool:
        """Whether a backend may sum the clients' changes by itself, and call no method."""
        return self._only_trains and self.aggregator.is_plain_mean

    @functools.cached_property
    def bounds(self) -> Sizes | None:
        """If a backend may do so after it has held each change to some bounds, those bounds."""
        return self.aggregator.bounds(self.aggregator_state) if self._only_trains else None

    @property
    def _only_trains(self) -> bool:
        is_plain = self.is_summed and not self.split.personal
        return is_plain and has_mark(self.algorithm.client_update, only_trains)

    @property
    def untraceable(self) -> list[str]:
        """Names the user's methods that lack the mark."""
        is_marked = has_mark(self.algorithm.client_update, traceable)
        own = [] if is_marked else [f"{type(self.algorithm).__name__}.client_update"]
        return own + [link.untraceable for link in self.aggregator.links if link.untraceable]

    @property
    def is_traceable(self) -> bool:
        return not self.untraceable

    @functools.cached_property
    def initial_client_state(self) -> Any:
        return self.algorithm.initial_client_state(on_host([*self.weights.trainable.values()]))

    def stage_states(self, kept: Kept) -> States:
        """Returns a client's state for each stage. A stage that a resume added starts afresh."""
        saved = kept.get(STAGES, {})
        names = [link.name for link in self.aggregator.stages if link.name in saved]
        return {**self._initial_stage_states, **{name: saved[name] for name in names}}

    @functools.cached_property
    def _initial_stage_states(self) -> States:
        return self.aggregator.initial_client_states(self.split.shared_of(self.weights))


def client_rng(work: ClientWork, client_id: str, purpose: str, *narrower: str) -> Any:
    """Returns the generator behind `Participant.rng`."""
    key = work.seed, work.round_num, client_id, purpose
    for part in narrower:
        key = derive_seed(*key), 0, "", part
    return derive_rng(*key)


class Engine(Protocol):
    """Runs clients. The results depend on the arguments alone, never on where they ran."""

    uses_gpu: bool  # Whether its results may lie on one.

    def initial_weights(self) -> ModelWeights:
        """Returns the weights of the model as built from the run's seed."""

    def describe_weights(self) -> list[Weight]: ...

    def moving_statistics(self, sample: Client) -> Sequence[int]:
        """Returns the positions of the non-trainable weights that training changes."""

    def run_clients(
        self, work: ClientWork, cohort: Sequence[Client], states: Mapping[str, Kept] | None = None
    ) -> ClientResults:
        """Runs `work` on each client, with its state in `states` if it has one.

        Clients with no examples, or whose training is not finite, are left out and listed.
        """

    def close(self) -> None: ...
