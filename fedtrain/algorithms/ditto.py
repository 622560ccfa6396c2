"""Ditto (Li et al., 2021, arXiv 2012.04221)."""

import dataclasses

import numpy as np

from fedtrain.algorithms.contract import ClientUpdate, Participant, traceable
from fedtrain.algorithms.fedavg import FedAvg
from fedtrain.algorithms.fedprox import pull_to_server
from fedtrain.core.settings import setting
from fedtrain.core.state import Arrays


@dataclasses.dataclass(frozen=True)
class Ditto(FedAvg):
    """FedAvg, beside which each client trains a model of its own, v, drawn to the server's."""

    name = "ditto"
    needs_whole_model = True

    strength: float = setting(
        1.0,
        "For ditto: the pull of a personal model towards the server's.",
        minimum=0,
        finite=True,
        added_later=True,
    )
    epochs: int | None = setting(
        None,
        "For ditto: passes that train a personal model. Default: --client_epochs_per_round.",
        minimum=1,
        added_later=True,
    )

    @traceable
    def initial_client_state(self, weights: Arrays) -> Arrays:
        return weights

    @traceable
    def client_update(self, client: Participant, state: None, v: Arrays) -> ClientUpdate:
        own = client.train(
            weights=v,
            epochs=self.epochs,
            gradient_rule=pull_to_server,
            extras=np.asarray(self.strength, np.float32),
            personal=True,
        )
        return ClientUpdate(client.train().delta, state=own.weights)

    def personal_weights(self, weights: Arrays, state: None, v: Arrays) -> Arrays:
        return v
