"""Mime Lite (Karimireddy et al., 2021, arXiv 2008.03606)."""

import dataclasses
from typing import Any

from fedtrain.algorithms.contract import Aggregate, ClientUpdate, Participant, traceable
from fedtrain.algorithms.fedavg import FedAvg
from fedtrain.core.state import Arrays
from fedtrain.optimizers.rules import Optimizer


@dataclasses.dataclass(frozen=True)
class MimeLite(FedAvg):
    """The server keeps the clients' optimizer state, and they step without changing it.

    The state advances once a round, on the mean gradient at the server's weights.
    """

    sends_extras = needs_whole_model = True

    client_optimizer: Optimizer

    def initialize(self, weights: Arrays) -> Any:
        return self.client_optimizer.initialize(weights)

    @traceable
    def client_update(self, client: Participant, state: Any, client_state: Any) -> ClientUpdate:
        delta = client.train(fixed_optimizer_state=state).delta
        return ClientUpdate(delta, {"gradient": client.gradient()})

    @traceable
    def server_update(self, state: Any, aggregate: Aggregate) -> tuple[Any, Arrays]:
        state, _ = self.client_optimizer.next(
            state, aggregate.weights, aggregate.extras["gradient"], aggregate.client_learning_rate
        )
        return state, aggregate.delta
