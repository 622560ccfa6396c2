"""A method's own loss on models that are less plain."""

import dataclasses

import numpy as np
import pytest

import fedtrain
from tests.algorithms import problem
from tests.algorithms.problem import train, vector
from tests.algorithms.test_client_interface import training_with

pytestmark = pytest.mark.slow


@dataclasses.dataclass(frozen=True, eq=False)
class Client:
    id: str
    num_examples: int
    examples: tuple

    def load(self, rng=None):
        return self.examples


def tagger():
    import keras

    layers, tokens = keras.layers, keras.Input((6,), dtype="int32")
    hidden = layers.Embedding(9, 4, mask_zero=True, embeddings_regularizer="l2")(tokens)
    hidden = layers.Dropout(0.2)(hidden)
    score = layers.Dense(1, activity_regularizer="l2")(layers.GlobalAveragePooling1D()(hidden))
    model = keras.Model(tokens, {"tags": layers.Dense(9, "softmax")(hidden), "score": score})
    losses = {"tags": "sparse_categorical_crossentropy", "score": "mse"}
    model.compile(loss=losses, loss_weights={"tags": 1.0, "score": 0.3})
    return model


def padded_sentences(rng, size):
    is_token = np.arange(6) < rng.integers(1, 7, (size, 1))
    tokens = rng.integers(1, 9, (size, 6), np.int32) * is_token
    return tokens, {"tags": tokens, "score": rng.random((size, 1), np.float32)}


def weighted():
    import keras

    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    model.compile(loss=keras.losses.MeanSquaredError(reduction="mean_with_sample_weight"))
    return model


def weighted_rows(rng, size):
    return tuple(rng.random(shape, np.float32) for shape in ((size, 3), (size, 1), size))


@pytest.mark.parametrize(("model", "draw"), [(tagger, padded_sentences), (weighted, weighted_rows)])
def test_the_compiled_loss_of_each_example_trains_as_the_model_does(make_process, model, draw):
    clients = [Client("a", 27, draw(np.random.default_rng(0), 27))]
    loss = fedtrain.traceable(lambda model, weights, x, y, _: model.loss(weights, x, y))
    plain, expected = train(make_process(model=model), clients, 1)
    own, metrics = train(make_process(training_with(loss=loss), model=model), clients, 1)
    np.testing.assert_allclose(vector(own), vector(plain), rtol=0, atol=1e-6)
    assert metrics["loss"] == pytest.approx(expected["loss"], rel=1e-5)


def nested():
    import keras

    layers = keras.layers
    body = [layers.Reshape((8, 8, 1)), layers.Conv2D(1, 3, name="edges"), layers.MaxPooling2D()]
    head = [layers.Flatten(), layers.Dense(10, "softmax")]
    model = keras.Sequential([keras.Input((64,)), keras.Sequential(body), *head])
    model.compile(loss="sparse_categorical_crossentropy")
    return model


def test_a_named_layer_inside_another_model(make_process):
    def loss(model, weights, x, y, extras):
        return model.ops.mean(model(weights, x, layer="edges") ** 2, (1, 2, 3))

    process = make_process(training_with(loss=loss), model=nested)
    (client,), w = problem.uneven_clients([9]), vector(process.initialize())
    windows = np.lib.stride_tricks.sliding_window_view(client.x.reshape(9, 8, 8), (3, 3), (1, 2))
    inputs = np.c_[windows.reshape(-1, 9), np.ones(9 * 36)]
    w[:10] -= 0.1 * 2 * inputs.T @ (inputs @ w[:10]) / len(inputs)
    np.testing.assert_allclose(vector(train(process, [client], 1)[0]), w, rtol=0, atol=1e-6)
