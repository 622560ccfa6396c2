"""FedProx (Li et al., 2020, arXiv 1812.06127)."""

import dataclasses
from typing import Any

import numpy as np

from fedtrain.algorithms.contract import ClientUpdate, Participant, traceable
from fedtrain.algorithms.fedavg import FedAvg
from fedtrain.core.settings import setting
from fedtrain.core.state import Arrays


@dataclasses.dataclass(frozen=True)
class FedProx(FedAvg):
    """Adds strength / 2 * |w - server's w|^2 to what each client minimises."""

    strength: float | None = setting(
        None,
        "For fedprox: the pull towards the server's weights. Default: 0.01.",
        flag="proximal_strength",
        minimum=0,
        finite=True,
    )

    def __post_init__(self) -> None:
        if self.strength is None:
            object.__setattr__(self, "strength", 0.01)

    @traceable
    def client_update(self, client: Participant, state: Any, client_state: Any) -> ClientUpdate:
        strength = np.asarray(self.strength, np.float32)
        return ClientUpdate(client.train(gradient_rule=pull_to_server, extras=strength).delta)


def pull_to_server(
    gradients: Arrays, weights: Arrays, server_weights: Arrays, strength: Any
) -> Arrays:
    return [
        gradient + (weight - anchor) * strength
        for gradient, weight, anchor in zip(gradients, weights, server_weights, strict=True)
    ]
