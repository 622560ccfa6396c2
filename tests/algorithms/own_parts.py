"""A user's file, with parts that each keep a state, and two that have a mistake."""

import numpy as np

import fedtrain


class Smoothing(fedtrain.Stage):
    def __init__(self, decay=0.5):
        self.decay = decay

    def initial_client_state(self, weights):
        return [np.zeros_like(weight) for weight in weights]

    @fedtrain.traceable
    def transform(self, client, delta, totals):
        for place, change in enumerate(delta):
            totals[place] *= self.decay  # In place, on NumPy's arrays.
            totals[place] += change / client.weight
        return totals, totals


class Seniority(fedtrain.Combiner):
    def initialize(self, weights):
        return {}

    def combine(self, visits, updates):
        visits |= {client: visits.get(client, 0) + 1 for client in updates.ids}
        shares = updates.weights * [visits[client] for client in updates.ids]
        return visits, [np.average(same, 0, shares) for same in zip(*updates.deltas, strict=True)]


class Echo(fedtrain.Attack):
    """Attackers train on dimmed inputs, and send what the first of them would have last time."""

    def poison(self, x, y, num_classes, rng):
        return x / 2, y

    def forge(self, last, knowledge):
        return knowledge.own[0], [last or own for own in knowledge.own]


class Cropping(fedtrain.Attack):
    def __init__(self, width=64, target="3"):
        self.width, self.target = width, target

    def trigger(self, x):
        return x[:, : self.width], self.target


class Careless(fedtrain.FedAvg):
    def personal_weights(self, weights, state, own):
        return own["weights"]


class Blend(fedtrain.FedAvg):
    """Scores a client with a mix of the server's model and its own last one."""

    def __init__(self, share=0.5):
        self.share = share

    def client_update(self, client, state, own):
        training = client.train()
        return fedtrain.ClientUpdate(training.delta, state=training.weights)

    def personal_weights(self, weights, state, own):
        for weight, mine in zip(weights, own or (), strict=False):
            weight += self.share * (mine - weight)
        return weights
