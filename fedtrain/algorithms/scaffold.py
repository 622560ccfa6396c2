"""SCAFFOLD (Karimireddy et al., 2020, arXiv 1910.06378), with the paper's option II."""

from typing import cast

from fedtrain.algorithms.contract import Aggregate, ClientUpdate, Participant, traceable
from fedtrain.algorithms.fedavg import FedAvg
from fedtrain.core.arrays import library_of, zeroed_if
from fedtrain.core.state import Arrays


class Scaffold(FedAvg):
    """Corrects each step by the server's control variate c minus the client's own c_i."""

    needs_uniform_weights = needs_population_size = needs_whole_model = sends_extras = True
    needs_plain_sgd = True  # It infers gradients from the steps.

    def initialize(self, weights: Arrays) -> Arrays:
        return [library_of(weight).zeros_like(weight) for weight in weights]

    @traceable
    def initial_client_state(self, weights: Arrays) -> Arrays:
        return self.initialize(weights)

    @traceable
    def client_update(self, client: Participant, state: Arrays, own: Arrays) -> ClientUpdate:
        correction = [c - c_i for c, c_i in zip(state, own, strict=True)]
        training = client.train(gradient_rule=_add_correction, extras=correction)

        path = training.num_steps * client.learning_rate
        stood_still = path == 0  # A schedule has reached 0, so the delta tells of no gradient.
        scale = -1 / (path + stood_still)
        change = [delta * scale - c for delta, c in zip(training.delta, state, strict=True)]
        change = zeroed_if(stood_still, change)
        control = [c_i + step for c_i, step in zip(own, change, strict=True)]
        return ClientUpdate(training.delta, {"control_change": change}, control)

    @traceable
    def server_update(self, state: Arrays, aggregate: Aggregate) -> tuple[Arrays, Arrays]:
        share = aggregate.num_finished / cast(int, aggregate.population_size)
        changes = aggregate.extras["control_change"]
        control = [c + change * share for c, change in zip(state, changes, strict=True)]
        return control, aggregate.delta


def _add_correction(
    gradients: Arrays, weights: Arrays, server_weights: Arrays, correction: Arrays
) -> Arrays:
    return [gradient + shift for gradient, shift in zip(gradients, correction, strict=True)]
