"""SCAFFOLD (Karimireddy et al., 2020, arXiv 1910.06378), with the paper's option II."""

import dataclasses

import numpy as np

from fedtrain.algorithms.fedavg import Aggregate, ClientUpdate, FedAvg, Participant
from fedtrain.algorithms.work import Tensors
from fedtrain.core.state import Arrays


@dataclasses.dataclass(frozen=True)
class Scaffold(FedAvg):
    """Corrects each step by the server's control variate c minus the client's own c_i."""

    num_clients: int

    def initialize(self, weights: Arrays) -> Arrays:
        return [np.zeros_like(weight) for weight in weights]

    def client_update(
        self, client: Participant, state: Arrays, client_state: Arrays | None
    ) -> ClientUpdate:
        own = client_state or self.initialize(state)
        correction = [c - c_i for c, c_i in zip(state, own, strict=True)]
        training = client.train(gradient_rule=_add_correction, extras=correction)

        path = training.num_steps * client.learning_rate
        if not path:  # A schedule has reached 0, so the delta says nothing about the gradient.
            return ClientUpdate(training.delta, {"control_change": self.initialize(state)})
        change = [delta * (-1 / path) - c for delta, c in zip(training.delta, state, strict=True)]
        control = [c_i + step for c_i, step in zip(own, change, strict=True)]
        return ClientUpdate(training.delta, {"control_change": change}, control)

    def server_update(self, state: Arrays, aggregate: Aggregate) -> tuple[Arrays, Arrays]:
        share = aggregate.num_finished / self.num_clients
        changes = aggregate.extras["control_change"]
        control = [c + change * share for c, change in zip(state, changes, strict=True)]
        return control, aggregate.delta


def _add_correction(
    gradients: Tensors, weights: Tensors, server_weights: Tensors, correction: Tensors
) -> Tensors:
    return [gradient + shift for gradient, shift in zip(gradients, correction, strict=True)]
