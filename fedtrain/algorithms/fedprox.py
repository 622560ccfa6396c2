"""FedProx (Li et al., 2020, arXiv 1812.06127)."""

import dataclasses
from typing import Any

import numpy as np

from fedtrain.algorithms.fedavg import ClientUpdate, FedAvg, Participant
from fedtrain.algorithms.work import Tensors


@dataclasses.dataclass(frozen=True)
class FedProx(FedAvg):
    """Adds strength / 2 * |w - server's w|^2 to what each client minimises."""

    strength: float

    def client_update(self, client: Participant, state: Any, client_state: Any) -> ClientUpdate:
        strength = np.asarray(self.strength, np.float32)
        return ClientUpdate(client.train(gradient_rule=_pull_to_server, extras=strength).delta)


def _pull_to_server(
    gradients: Tensors, weights: Tensors, server_weights: Tensors, strength: Any
) -> Tensors:
    return [
        gradient + (weight - anchor) * strength
        for gradient, weight, anchor in zip(gradients, weights, server_weights, strict=True)
    ]
