"""FedSAM (Qu et al., 2022, arXiv 2206.02618; Caldarola et al., 2022, arXiv 2203.11834)."""

import dataclasses
from typing import Any

from fedtrain.algorithms.contract import ClientUpdate, Participant, StepModel, traceable
from fedtrain.algorithms.fedavg import FedAvg
from fedtrain.core.settings import setting
from fedtrain.core.state import Arrays


@dataclasses.dataclass(frozen=True)
class FedSAM(FedAvg):
    """Each step takes its gradient a distance rho uphill, which favours flat minima."""

    name = "fedsam"

    rho: float = setting(
        0.05,
        "For fedsam: how far along the gradient the weights are perturbed.",
        minimum=0,
        finite=True,
        added_later=True,
    )

    @traceable
    def client_update(self, client: Participant, state: None, client_state: None) -> ClientUpdate:
        return ClientUpdate(client.train(loss=self._loss_uphill).delta)

    @traceable
    def _loss_uphill(self, model: StepModel, weights: Arrays, x: Any, y: Any, extras: Any) -> Any:
        ops, gradients = model.ops, model.gradients(weights, x, y)
        norm = ops.sqrt(sum(ops.sum(gradient * gradient) for gradient in gradients))
        scale = ops.divide_no_nan(self.rho, norm)
        return model.loss([w + scale * g for w, g in zip(weights, gradients, strict=True)], x, y)
