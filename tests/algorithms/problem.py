"""Digits, and one small network: in Keras, and by hand in float64 as the oracle."""

import dataclasses
import functools

import numpy as np

import fedtrain
from fedtrain.data.clients import BatchedClient

BATCH_SIZE = 20
NUM_PARAMETERS = 64 * 16 + 16 + 16 * 10 + 10


def network():
    import keras

    model = keras.Sequential(
        [keras.Input((64,)), keras.layers.Dense(16, "tanh"), keras.layers.Dense(10)]
    )
    model.compile(
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=[keras.metrics.SparseCategoricalAccuracy("accuracy")],
    )
    return model


@functools.cache
def digits():
    from sklearn.datasets import load_digits

    x, y = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(y))
    return (x[order] / 16).astype(np.float32), y[order].astype(np.int32)


def population():
    """Ten clients of 140 examples. The other 397 are the test set."""
    x, y = digits()
    return [fedtrain.ArrayClient(str(i), x[i:1400:10], y[i:1400:10]) for i in range(10)]


def uneven_clients(sizes=(47, 20, 9, 63, 31)):
    """Clients that train in stored order, most with a ragged last batch."""
    x, y = digits()
    clients, start = [], 0
    for index, size in enumerate(sizes):
        batches = tuple(min(BATCH_SIZE, size - first) for first in range(0, size, BATCH_SIZE))
        rows = slice(start, start + size)
        clients.append(BatchedClient(str(index), x[rows], y[rows], batches))
        start += size
    return clients


def empty_client():
    x, y = digits()
    return fedtrain.ArrayClient("empty", x[:0], y[:0])


def nan_client(size=30):
    x, y = digits()
    x = x[:size].copy()
    x[7, 3] = np.nan
    return fedtrain.ArrayClient("nan", x, y[:size])


def flat(arrays):
    return np.concatenate([np.ravel(array) for array in arrays]).astype(np.float64)


def vector(state):
    return flat(state.model.trainable.values())


def tensors(w):
    kernel_1, bias_1, kernel_2, bias_2 = np.split(w, [1024, 1040, 1200])
    return kernel_1.reshape(64, 16), bias_1, kernel_2.reshape(16, 10), bias_2


def forward(w, x):
    kernel_1, bias_1, kernel_2, bias_2 = tensors(w)
    hidden = np.tanh(x @ kernel_1 + bias_1)
    return hidden, hidden @ kernel_2 + bias_2


def accuracy(state):
    x, y = digits()
    return np.mean(forward(vector(state), x[1400:])[1].argmax(axis=1) == y[1400:])


def loss_and_gradient(w, x, y):
    hidden, logits = forward(w, x)
    probabilities = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    outer = (probabilities - np.eye(10)[y]) / len(y)
    inner = outer @ tensors(w)[2].T * (1 - hidden**2)
    loss = -np.log(probabilities[np.arange(len(y)), y]).mean()
    return loss, flat([x.T @ inner, inner.sum(axis=0), hidden.T @ outer, outer.sum(axis=0)])


def local_sgd(w, client, rate, correct=lambda gradient, w: gradient, order=None):
    """Returns the change of the weights, and each step's size, loss and raw gradient."""
    order = np.arange(client.num_examples) if order is None else order
    local, steps = w, []
    for start in range(0, len(order), BATCH_SIZE):
        rows = order[start : start + BATCH_SIZE]
        loss, gradient = loss_and_gradient(local, client.x[rows], client.y[rows])
        steps.append((len(rows), loss, gradient))
        local = local - rate * correct(gradient, local)
    return local - w, steps


def by_examples(values, clients):
    return np.average(values, axis=0, weights=[client.num_examples for client in clients])


def train(process, cohort, rounds, state=None):
    state = state or process.initialize()
    for _ in range(rounds):
        state, metrics = process.next(state, cohort)
    return state, metrics


def bits(nest):
    """Returns a value that is equal for two states only if every leaf has the same bits."""
    if dataclasses.is_dataclass(nest):
        nest = vars(nest)
    elif hasattr(nest, "_asdict"):
        nest = nest._asdict()
    if isinstance(nest, dict | list | tuple):
        items = nest.items() if isinstance(nest, dict) else enumerate(nest)
        return {key: bits(item) for key, item in items}
    array = np.asarray(nest)
    assert nest is None or array.dtype != object, f"a state holds {nest!r}"
    return nest if nest is None else (array.dtype.name, array.shape, array.tobytes())
