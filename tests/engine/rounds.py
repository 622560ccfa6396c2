"""Small clients, and rounds of them on the local engine."""

import contextlib

import numpy as np

from fedtrain.algorithms.work import ClientSetup, RoundWork
from fedtrain.core.randomness import derive_rng
from fedtrain.data.clients import ArrayClient
from fedtrain.engines.threads import LocalEngine

RATE = 0.1


def make_clients(sizes, shape=(6,), classes=3):
    rng = np.random.default_rng(0)
    return [
        ArrayClient(
            f"client {index}",
            rng.normal(size=(size, *shape)).astype(np.float32),
            rng.integers(classes, size=size, dtype=np.int32),
        )
        for index, size in enumerate(sizes)
    ]


def compiled(model):
    import keras

    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(loss=loss, metrics=["accuracy"])
    return model


def open_engine(model_fn, workers=2, **setup):
    return contextlib.closing(LocalEngine(ClientSetup(model_fn, **setup), workers))


def first_round(engine, clients, **work):
    return engine.run_round(RoundWork(engine.initial_weights(), 1, RATE, **work), clients)


def mean_delta(result):
    return [total / result.total_weight for total in result.weighted_sums["delta"]]


def batches_of(client, batch_size, epochs=1):
    """The rows of each step of round 1, by the documented derivation of the shuffle."""
    rng = derive_rng(0, 1, client.id, "shuffle")
    order = np.concatenate([rng.permutation(client.num_examples) for _ in range(epochs)])
    return [order[start : start + batch_size] for start in range(0, len(order), batch_size)]


def bits(result):
    arrays = [*result.weighted_sums["delta"], *result.non_trainable.values()]
    return [array.tobytes() for array in arrays], result.metrics
