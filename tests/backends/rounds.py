"""Small clients, and rounds of them on the local engine."""

import contextlib

import numpy as np

from fedtrain.algorithms.settings import LocalTraining
from fedtrain.algorithms.work import ClientWork
from fedtrain.backends import catalog
from fedtrain.backends.trainer import ClientSetup
from fedtrain.data.clients import ArrayClient, take_rows
from fedtrain.engines.threads import ThreadEngine
from fedtrain.models.building import build_model
from fedtrain.optimizers.rules import SGD
from tests.support import BACKEND, documented_rng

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


def open_engine(model_fn, workers=2, optimizer=None, clients_per_block=4, **local):
    """Only JAX heeds `clients_per_block`."""
    setup = ClientSetup(model_fn, LocalTraining(**local), optimizer or SGD(), 0, clients_per_block)
    return contextlib.closing(ThreadEngine(catalog.start(BACKEND).trainer(setup), workers))


def first_round(engine, clients, **work):
    return engine.run_clients(ClientWork(engine.initial_weights(), 1, RATE, **work), clients)


def mean_delta(result):
    return [total / result.total_weight for total in result.delta]


def batches_of(client, batch_size, epochs=1):
    """The rows of each step of round 1, by the documented derivation of the shuffle."""
    rng = documented_rng(0, 1, client.id, "shuffle")
    order = np.concatenate([rng.permutation(client.num_examples) for _ in range(epochs)])
    return [order[start : start + batch_size] for start in range(0, len(order), batch_size)]


def assert_trains_as_keras_does(engine, model_fn, optimizer, client, tolerance=1e-5):
    start = engine.initial_weights()
    result = first_round(engine, [client])
    model = build_model(model_fn, seed=0)
    model.compile(optimizer, model.loss, run_eagerly=BACKEND == "tensorflow")
    for rows in batches_of(client, batch_size=4):
        model.train_on_batch(*take_rows(client.load(), rows))
    trained = [w + d for w, d in zip(start.trainable.values(), mean_delta(result), strict=True)]
    trained += result.non_trainable(start).values()
    for found, variable in zip(
        trained, model.trainable_weights + model.non_trainable_weights, strict=True
    ):
        np.testing.assert_allclose(found, variable.numpy(), atol=tolerance, err_msg=variable.path)
    return start, result


def bits(result):
    arrays = [*result.delta, *result.statistics.values()]
    return [array.tobytes() for array in arrays], result.metrics
