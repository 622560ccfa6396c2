"""A round against plain NumPy, and what must not change its bits."""

import dataclasses
import functools

import numpy as np
import pytest

from fedtrain.backends.blocks import blocks_by_examples
from tests.backends.rounds import (
    RATE,
    batches_of,
    bits,
    compiled,
    first_round,
    make_clients,
    mean_delta,
    open_engine,
)

pytestmark = pytest.mark.usefixtures("backend")


def two_layers(inputs=6):
    import keras

    hidden = keras.layers.Dense(5, activation="relu")
    return compiled(keras.Sequential([keras.Input((inputs,)), hidden, keras.layers.Dense(3)]))


def numpy_client(weights, client, batch_size, epochs):
    """Backpropagation by hand, in float64. Returns the weights, summed loss and right answers."""
    w1, b1, w2, b2 = (weight.astype(np.float64) for weight in weights)
    total_loss = right = 0
    for rows in batches_of(client, batch_size, epochs):
        x, y = client.x[rows], client.y[rows]
        hidden = np.maximum(x @ w1 + b1, 0)
        odds = np.exp(hidden @ w2 + b2)
        chances = odds / odds.sum(axis=1, keepdims=True)
        total_loss -= np.log(chances[np.arange(len(y)), y]).sum()
        right += (chances.argmax(axis=1) == y).sum()
        d_logits = (chances - np.eye(3)[y]) / len(y)
        d_hidden = d_logits @ w2.T * (hidden > 0)
        w1, b1 = w1 - RATE * x.T @ d_hidden, b1 - RATE * d_hidden.sum(axis=0)
        w2, b2 = w2 - RATE * hidden.T @ d_logits, b2 - RATE * d_logits.sum(axis=0)
    return [w1, b1, w2, b2], total_loss, right


# 130 inputs are enough for the first layer's steps to be taken a group at a time.
@pytest.mark.parametrize("inputs", [6, pytest.param(130, marks=pytest.mark.slow)])
def test_a_round_of_unequal_clients_with_ragged_batches_matches_numpy(inputs):
    clients = make_clients([1, 5, 11, 23, 173], (inputs,))
    with open_engine(functools.partial(two_layers, inputs), batch_size=5, epochs=2) as engine:
        start = list(engine.initial_weights().trainable.values())
        result = first_round(engine, clients)

    trained, losses, right = zip(*(numpy_client(start, c, 5, 2) for c in clients), strict=True)
    sizes = [client.num_examples for client in clients]
    for position, delta in enumerate(mean_delta(result)):
        expected = np.average([one[position] for one in trained], axis=0, weights=sizes)
        np.testing.assert_allclose(start[position] + delta, expected, atol=1e-5)
    seen = 2 * sum(sizes)
    expected = {"loss": sum(losses) / seen, "accuracy": sum(right) / seen, "num_examples": seen}
    assert result.metrics == pytest.approx(expected, rel=1e-5)


def branching_convolutions():
    import keras
    from keras import layers

    inputs = keras.Input((6, 6, 2))
    trunk = layers.BatchNormalization()(layers.Conv2D(4, 3, padding="same")(inputs))
    branches = [layers.Conv2D(4, 3, padding="same", activation="relu")(trunk) for _ in range(3)]
    x = layers.MaxPooling2D()(layers.Add()([trunk, *branches]))
    x = layers.Dropout(0.3)(layers.Flatten()(layers.GroupNormalization(2)(x)))
    return compiled(keras.Model(inputs, layers.Dense(3)(x)))


def convolutions_in_xla():
    import keras

    layers = keras.layers
    convolutions = layers.Conv2D(32, 1), layers.Conv2D(32, 3, activation="relu")
    head = layers.MaxPooling2D(), layers.Dropout(0.2), layers.Flatten(), layers.Dense(3)
    return compiled(keras.Sequential([keras.Input((6, 6, 2)), *convolutions, *head]))


@pytest.mark.slow
@pytest.mark.parametrize("model_fn", [branching_convolutions, convolutions_in_xla])
def test_the_number_of_workers_changes_no_bit(model_fn):
    clients = make_clients([3, 8, 4, 70, 6, 9, 2, 12] * 4, (6, 6, 2))
    outcomes = []
    for workers in (1, 3):
        with open_engine(model_fn, workers, batch_size=4) as engine:
            outcomes += [bits(first_round(engine, clients)) for _ in range(3)]
    assert all(outcome == outcomes[0] for outcome in outcomes)


def test_empty_and_non_finite_clients_are_left_out_and_listed():
    clients = make_clients([4] * 30 + [0])  # Enough that blocks hold several.
    broken = dataclasses.replace(clients[7], x=np.full_like(clients[7].x, np.nan))
    with open_engine(two_layers, batch_size=2) as engine:
        result = first_round(engine, [*clients[:7], broken, *clients[8:]])
        sound = first_round(engine, [*clients[:7], *clients[8:30]])
        nobody = first_round(engine, [broken, clients[30]])

    assert (result.non_finite, result.empty) == (["client 7"], ["client 30"])
    assert result.finished == sound.finished
    assert result.metrics == pytest.approx(sound.metrics)
    for found, expected in zip(mean_delta(result), mean_delta(sound), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-7)
    assert (nobody.total_weight, nobody.finished, nobody.delta) == (0, [], [])


def test_new_client_sizes_cause_no_new_trace(tensorflow, keras):
    calls = []

    class Counted(keras.layers.Layer):
        def call(self, x):
            calls.append(x.shape)
            return x

    def model_fn():
        return compiled(keras.Sequential([keras.Input((6,)), Counted(), keras.layers.Dense(3)]))

    with open_engine(model_fn, batch_size=4) as engine:
        first_round(engine, make_clients([5]))
        warm = len(calls)
        assert len(first_round(engine, make_clients(range(1, 30))).finished) == 29
    assert len(calls) == warm


def test_padding_leaves_xla_few_batch_sizes(tensorflow):
    from fedtrain.backends.tensorflow.graphs import pad_rows

    padded = {size: len(pad_rows(tensorflow.zeros([size]))) for size in range(1, 1000, 3)}
    assert all(size <= found <= max(1.25 * size, size + 3) for size, found in padded.items())
    assert len(set(padded.values())) <= 28


def test_blocks_hold_each_client_once_with_the_largest_first():
    clients = make_clients([2] * 100 + [300, 50])
    blocks = blocks_by_examples(clients)
    assert sorted(c.id for block in blocks for c in block) == sorted(c.id for c in clients)
    assert [[c.num_examples for c in block] for block in blocks[:2]] == [[300], [50]]
    assert max(map(len, blocks)) == 16
