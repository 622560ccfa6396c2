"""MOON (Li et al., 2021, arXiv 2103.16257)."""

import dataclasses
import math
from typing import Any

from fedtrain.algorithms.contract import ClientUpdate, Participant, StepModel, traceable
from fedtrain.algorithms.fedavg import FedAvg
from fedtrain.core.settings import setting
from fedtrain.core.state import Arrays


@dataclasses.dataclass(frozen=True)
class Moon(FedAvg):
    """Draws an example's representation to the server's, and away from the client's last one."""

    name = "moon"

    mu: float = setting(
        1.0, "For moon: the contrastive term's weight.", minimum=0, finite=True, added_later=True
    )
    temperature: float = setting(
        0.5,
        "For moon: what the cosines are divided by.",
        minimum=0,
        positive=True,
        finite=True,
        added_later=True,
    )
    layer: str | None = setting(
        None,
        "For moon: the layer whose output is the representation. Default: the last layer's input.",
        added_later=True,
    )

    @traceable
    def initial_client_state(self, weights: Arrays) -> Arrays:
        return weights

    @traceable
    def client_update(self, client: Participant, state: None, previous: Arrays) -> ClientUpdate:
        training = client.train(loss=self._loss, extras=(client.weights, previous))
        return ClientUpdate(training.delta, state=training.weights)

    @traceable
    def _loss(self, model: StepModel, weights: Arrays, x: Any, y: Any, others: Any) -> Any:
        z, z_global, z_previous = (self._direction(model, w, x) for w in (weights, *others))
        margin = model.ops.sum(z * (z_previous - z_global), axis=1) / self.temperature
        # The paper's -log(e^a / (e^a + e^b)) is softplus(b - a).
        return model.loss(weights, x, y) + self.mu * model.ops.softplus(margin)

    def _direction(self, model: StepModel, weights: Arrays, x: Any) -> Any:
        ops = model.ops
        z = model(weights, x, self.layer) if self.layer else model.features(weights, x)
        z = ops.reshape(ops.cast(z, "float32"), (-1, math.prod(z.shape[1:])))
        return z * ops.rsqrt(ops.maximum(ops.sum(z * z, axis=1, keepdims=True), 1e-16))
