"""The user's code of the stored runs. It is written for release 0.1.0, and must not change."""

import keras
import numpy as np

import fedtrain


def normalised():
    layers = keras.layers
    hidden = [layers.Dense(4), layers.BatchNormalization(momentum=0.5), layers.Dropout(0.25)]
    return keras.Sequential([*hidden, layers.Dense(2)])


class BytesSent:
    def __init__(self):
        self.results = {"total": 0, "rounds": []}

    def __call__(self, server_state, train_metrics, round_num):
        self.results["total"] += train_metrics.get("bytes_up", 0)
        self.results["rounds"].append(round_num)
        return {"total_bytes_up": self.results["total"]}


class Jitter(fedtrain.FedAvg):
    def client_update(self, client, state, visits):
        rng = fedtrain.derive_rng(client.seed, client.round_num, client.id, "jitter")
        delta = [change + rng.normal(0, 0.01, np.shape(change)) for change in client.train().delta]
        return fedtrain.ClientUpdate(delta, state=(visits or 0) + 1)
