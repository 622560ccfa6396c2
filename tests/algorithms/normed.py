"""The network of `problem` with batch norm before its last layer, and its oracle.

A model is one vector here: the trainable weights in Keras's order, then the moving statistics.
"""

import numpy as np

from tests.algorithms.problem import BATCH_SIZE, digits, flat

PLACES = np.arange(1274)
BODY, NORM = PLACES < 1040, (PLACES >= 1040) & (PLACES < 1072)
STATISTICS = PLACES >= 1242
HEAD = ~(BODY | NORM | STATISTICS)


def network():
    import keras

    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input((64,)),
            layers.Dense(16, "tanh", name="body"),
            layers.BatchNormalization(momentum=0.8, epsilon=0.01, name="scaling"),
            layers.Dense(10, name="head"),
        ]
    )
    model.compile(loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def vector(model):
    return flat([*model.trainable.values(), *model.non_trainable.values()])


def accuracy(model):
    x, y = (part[1400:] for part in digits())
    kernel_1, bias_1, scale, offset, kernel_2, bias_2 = model.trainable.values()
    mean, variance = model.non_trainable.values()
    unit = (np.tanh(x @ kernel_1 + bias_1) - mean) / np.sqrt(variance + 0.01)
    return np.mean(((unit * scale + offset) @ kernel_2 + bias_2).argmax(1) == y)


def gradient_and_moments(w, x, y):
    kernel_1, bias_1, scale, offset, kernel_2, bias_2, _ = np.split(
        w, [1024, 1040, 1056, 1072, 1232, 1242]
    )
    kernel_2 = kernel_2.reshape(16, 10)
    hidden = np.tanh(x @ kernel_1.reshape(64, 16) + bias_1)
    deviation = np.sqrt(hidden.var(0) + 0.01)
    unit = (hidden - hidden.mean(0)) / deviation
    normed = unit * scale + offset
    odds = np.exp(normed @ kernel_2 + bias_2)
    outer = (odds / odds.sum(1, keepdims=True) - np.eye(10)[y]) / len(y)
    middle = outer @ kernel_2.T
    back = middle * scale
    inner = (back - back.mean(0) - unit * (back * unit).mean(0)) / deviation * (1 - hidden**2)
    parts = x.T @ inner, inner.sum(0), (middle * unit).sum(0), middle.sum(0), normed.T @ outer
    return flat([*parts, outer.sum(0), np.zeros(32)]), flat([hidden.mean(0), hidden.var(0)])


def trained(w, client, rate, correct=lambda gradient, w, x, y: gradient, epochs=1):
    for start in [*range(0, client.num_examples, BATCH_SIZE)] * epochs:
        x, y = client.x[start : start + BATCH_SIZE], client.y[start : start + BATCH_SIZE]
        gradient, moments = gradient_and_moments(w, x, y)
        statistics = 0.8 * w[STATISTICS] + 0.2 * moments
        w = w - rate * correct(gradient, w, x, y)
        w[STATISTICS] = statistics
    return w
