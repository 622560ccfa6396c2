"""A probability that rounds to 0 or 1 must still give the exact loss, and a gradient."""

import numpy as np
import pytest

from fedtrain.backends import catalog
from fedtrain.data.clients import ArrayClient, Task
from fedtrain.evaluation.evaluator import Evaluator
from tests.backends.rounds import RATE, first_round, mean_delta, open_engine
from tests.support import BACKEND

X = np.float32([[40.0], [60.0], [80.0]])  # With the kernels below, each is as wrong as it is large.


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [3, 4], ids=["whole", "padded"])
@pytest.mark.parametrize(
    ("activation", "loss", "kernel", "y", "gradient"),
    [
        ("softmax", "sparse_categorical_crossentropy", [1, 0], np.ones(3, np.int32), [60, -60]),
        ("softmax", "categorical_crossentropy", [1, 0], np.float32([[0, 1]] * 3), [60, -60]),
        ("sigmoid", "binary_crossentropy", [1], np.zeros((3, 1), np.float32), [60]),
    ],
)
def test_a_confident_mistake(activation, loss, kernel, y, gradient, batch_size, keras):
    def model_fn():
        initializer = keras.initializers.Constant(kernel)
        layer = keras.layers.Dense(len(kernel), activation, False, initializer)
        model = keras.Sequential([keras.Input((1,)), layer])
        model.compile(loss=loss)
        return model

    clients = [ArrayClient("a", X, y), ArrayClient("b", X, y)]
    with open_engine(model_fn, batch_size=batch_size) as engine:
        weights, result = engine.initial_weights(), first_round(engine, clients)
    np.testing.assert_allclose(mean_delta(result)[0][0], -RATE * np.array(gradient), rtol=1e-5)
    assert result.metrics["loss"] == pytest.approx(60)

    task = Task("multilabel", (1,), "float32", len(kernel))
    evaluator = Evaluator(catalog.start(BACKEND), model_fn, task, workers=1)
    assert evaluator.evaluate(weights, clients).pooled["loss"] == pytest.approx(60)
    evaluator.close()
