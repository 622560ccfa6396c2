"""FedSGD (McMahan et al., 2017, arXiv 1602.05629): gradients in place of local training."""

import dataclasses
from typing import Any, ClassVar

from fedtrain.algorithms.contract import ClientUpdate, Participant, traceable
from fedtrain.algorithms.fedavg import FedAvg
from fedtrain.core.arrays import clip_by_norm


@dataclasses.dataclass(frozen=True)
class FedSGD(FedAvg):
    """Each client sends its mean gradient at the server's weights."""

    takes_local_steps = False
    needs_whole_model = True
    default_server_rates: ClassVar = {"sgd": 0.1}

    client_clip_norm: float | None = None

    @traceable
    def client_update(self, client: Participant, state: Any, client_state: Any) -> ClientUpdate:
        gradients = client.gradient()
        if self.client_clip_norm is not None:
            gradients, _ = clip_by_norm(gradients, self.client_clip_norm)
        return ClientUpdate([-gradient for gradient in gradients])
