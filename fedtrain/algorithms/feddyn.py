"""FedDyn (Acar et al., 2021, arXiv 2111.04263)."""

import dataclasses
from typing import Any, cast

from fedtrain.algorithms.contract import Aggregate, ClientUpdate, Participant, traceable
from fedtrain.algorithms.fedavg import FedAvg
from fedtrain.core.arrays import library_of
from fedtrain.core.settings import setting
from fedtrain.core.state import Arrays


@dataclasses.dataclass(frozen=True)
class FedDyn(FedAvg):
    """Each client keeps g, its gradient where it last stopped, and the server h, their mean."""

    name = "feddyn"
    needs_uniform_weights = needs_population_size = needs_whole_model = True
    sends_state = False

    alpha: float = setting(
        0.01,
        "For feddyn: the strength of the regulariser.",
        minimum=0,
        positive=True,
        finite=True,
        added_later=True,
    )

    def initialize(self, weights: Arrays) -> Arrays:
        return [library_of(weight).zeros_like(weight) for weight in weights]

    @traceable
    def initial_client_state(self, weights: Arrays) -> Arrays:
        return self.initialize(weights)

    @traceable
    def client_update(self, client: Participant, state: None, own: Arrays) -> ClientUpdate:
        delta = client.train(gradient_rule=self._regularised, extras=own).delta
        own = [g - self.alpha * change for g, change in zip(own, delta, strict=True)]
        return ClientUpdate(delta, state=own)

    @traceable
    def server_update(self, state: Arrays, aggregate: Aggregate) -> tuple[Arrays, Arrays]:
        share = aggregate.num_finished / cast(int, aggregate.population_size)
        means = aggregate.delta
        state = [h - self.alpha * share * mean for h, mean in zip(state, means, strict=True)]
        return state, [mean - h / self.alpha for mean, h in zip(means, state, strict=True)]

    def _regularised(self, gradients: Arrays, local: Arrays, server: Arrays, own: Any) -> Arrays:
        parts = zip(gradients, own, local, server, strict=True)
        return [gradient - g + self.alpha * (theta - w) for gradient, g, theta, w in parts]
