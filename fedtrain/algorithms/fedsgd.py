"""FedSGD (McMahan et al., 2017, arXiv 1602.05629): gradients in place of local training."""

import dataclasses
from typing import Any

from fedtrain.algorithms.fedavg import ClientUpdate, FedAvg, Participant
from fedtrain.core.arrays import clip_by_norm


@dataclasses.dataclass(frozen=True)
class FedSGD(FedAvg):
    """Each client sends its mean gradient at the server's weights."""

    clip_norm: float | None = None

    def client_update(self, client: Participant, state: Any, client_state: Any) -> ClientUpdate:
        gradients = client.gradient()
        if self.clip_norm is not None:
            gradients, _ = clip_by_norm(gradients, self.clip_norm)
        return ClientUpdate([-gradient for gradient in gradients])
