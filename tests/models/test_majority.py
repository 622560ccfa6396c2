"""The weights of `--baseline=majority`, by what the model then answers."""

import numpy as np
import pytest

from fedtrain.core.errors import UsageError
from fedtrain.data.clients import ArrayClient, Task
from fedtrain.models.building import build_model
from fedtrain.models.constant import constant_weights
from fedtrain.models.model_fn import ModelFn

X = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)
CLASSES, AMOUNTS = np.int32([0, 1, 2, 2]), np.float32([[1], [2], [3], [6]])
TOKENS = np.int32([[1, 0, 0], [2, 2, 0], [2, 0, 0], [0, 0, 0]])


def task_of(kind, width):
    return Task(kind, (3,), "int32" if kind == "next_token" else "float32", width)


def answer(model, task, x, y):
    """Returns the output for the last example, after two clients' labels."""
    model_fn = ModelFn(model, task)
    clients = [ArrayClient("a", x[:1], y[:1]), ArrayClient("b", x[1:], y[1:])]
    built = build_model(model_fn, 0)
    constant_weights(model_fn, 0, clients, task).assign_weights_to(built)
    return np.asarray(built(x))[-1]


def tagger(ignored=None):
    import keras

    layers = keras.layers
    stack = [keras.Input((3,), dtype="int32"), layers.Embedding(3, 2), layers.Dense(3, "softmax")]
    model = keras.Sequential(stack)
    model.compile(loss=keras.losses.SparseCategoricalCrossentropy(ignore_class=ignored))
    return model


@pytest.mark.parametrize(
    ("kind", "y", "activation", "expected"),
    [
        ("classification", CLASSES, "softmax", [0.25, 0.25, 0.5]),
        ("classification", CLASSES, "sigmoid", [0.25, 0.25, 0.5]),
        ("regression", AMOUNTS / 10, "sigmoid", [0.3]),
        ("classification", CLASSES, None, np.log([0.25, 0.25, 0.5])),
        ("classification", np.int32([0, 1, 1, 1]), "sigmoid", [0.75]),
        ("multilabel", np.float32([[1, 1], [0, 1], [0, 1], [0, 0]]), "sigmoid", [0.25, 0.75]),
        ("regression", AMOUNTS, None, [3]),
    ],
)
def test_the_answer_is_the_labels_mean(keras, kind, y, activation, expected):
    def model():
        return keras.Sequential([keras.layers.Dense(len(expected), activation)])

    task = task_of(kind, max(len(expected), 2 if kind == "classification" else 1))
    np.testing.assert_allclose(answer(model, task, X, y), expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("task", "ignored", "expected"),
    [
        (task_of("next_token", 3), 0, [0, 1 / 4, 3 / 4]),
        (Task.compiled(TOKENS, TOKENS), 0, [0, 1 / 4, 3 / 4]),
        (Task.compiled(TOKENS, TOKENS), None, [8 / 12, 1 / 12, 3 / 12]),
    ],
    ids=["padding", "ignored_class", "every_class"],
)
def test_labels_that_the_loss_ignores_do_not_count(backend, task, ignored, expected):
    found = answer(lambda: tagger(ignored), task, TOKENS, TOKENS)
    np.testing.assert_allclose(found, [expected] * 3, atol=1e-6)


def test_a_model_that_would_give_another_constant_is_refused(keras):
    layers = keras.layers

    class HeadFirst(keras.Model):
        def __init__(self):
            super().__init__()
            self.head, self.body = layers.Dense(3, "softmax"), layers.Dense(3)

        def call(self, x):
            return self.head(self.body(x))

    amounts = task_of("regression", 1), X, AMOUNTS
    classes = task_of("classification", 3), X, CLASSES
    for model, data in [
        (lambda: keras.Sequential([layers.Dense(1, "tanh")]), amounts),
        (lambda: keras.Sequential([layers.Dense(1, "sigmoid")]), amounts),  # It cannot reach 3.
        (lambda: keras.Sequential([layers.Dense(1), layers.Rescaling(10)]), amounts),
        (lambda: keras.Sequential([layers.Dense(3, "relu")]), classes),
        (lambda: HeadFirst(), classes),
    ]:
        with pytest.raises(UsageError, match="ends in a Dense layer"):
            answer(model, *data)
