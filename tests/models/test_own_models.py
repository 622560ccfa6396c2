"""Kinds of Keras model, from the command line to a saved model and its predictions."""

import csv
import io

import numpy as np
import pytest

from tests.support import read_results, run_cli

MODELS = """
import keras
from keras import layers, ops


class Subclassed(keras.Model):
    '''Has a penalty on activations, a layer used twice, and an argument that Keras cannot save.'''

    def __init__(self, make_layer):
        super().__init__()
        self.tied, self.head = make_layer(4, "tanh", kernel_regularizer="l2"), make_layer(2)

    def call(self, x):
        hidden = self.tied(self.tied(x))
        self.add_loss(0.01 * ops.mean(ops.square(hidden)))
        return self.head(hidden)


def subclassed():
    return Subclassed(layers.Dense)


def two_inputs():
    inputs = {name: keras.Input((2,), name=name) for name in ("left", "right")}
    joined = layers.Concatenate()([inputs["left"], inputs["right"]])
    return keras.Model(inputs, layers.Dense(2, "softmax")(joined))


def half_precision():
    return keras.Sequential([layers.Dense(8, dtype="mixed_bfloat16"), layers.Dense(2)])


def hinge(y, outputs):
    return ops.relu(1 - (2 * ops.cast(ops.reshape(y, (-1,)), "float32") - 1) * outputs[:, 0])


def own_loss():
    model = keras.Sequential([keras.Input((4,)), layers.Dense(1)])
    model.compile("adam", hinge, metrics=[keras.metrics.BinaryAccuracy("right", threshold=0)])
    return model
"""


@pytest.fixture
def points(tmp_path, monkeypatch, backend):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models.py").write_text(MODELS)
    x = np.random.default_rng(0).normal(size=(200, 4)).astype("float32")
    y = (x[:, 0] > x[:, 3]).astype(int)
    np.savez("points.npz", x=x, y=y)
    np.savez("pairs.npz", left=x[:, :2], right=x[:, 2:], y=y)
    return x, y


def train(model, data="points.npz", *more):
    flags = ["--num_clients=2", "--total_rounds=25", "--rounds_per_eval=25", "--exp_name=run"]
    return run_cli("train", f"--model={model}", f"--data={data}", *flags, *more)


def predicted_accuracy(data="points.npz"):
    rows = csv.DictReader(io.StringIO(run_cli("predict", "runs/run", data).stdout))
    return np.mean([row["prediction"] == row["y"] for row in rows])


def test_a_model_that_keras_cannot_save_still_leaves_weights_and_a_saved_model(points, tensorflow):
    x, y = points
    log = train("models.py:subclassed").stderr
    assert "get_config" in log
    assert "Model:   runs/run/model.weights.h5" in log
    run_cli("export", "runs/run", "--output=served")
    loaded = tensorflow.saved_model.load("served")
    assert np.mean(np.argmax(loaded.serve(x), axis=1) == y) == predicted_accuracy() > 0.85


def test_dict_inputs(points, tensorflow):
    x, y = points
    train("models.py:two_inputs", "pairs.npz")
    run_cli("export", "runs/run", "--output=served")
    loaded = tensorflow.saved_model.load("served")
    outputs = loaded.serve({"left": x[:, :2], "right": x[:, 2:]})
    assert np.mean(np.argmax(outputs, axis=1) == y) == predicted_accuracy("pairs.npz") > 0.85


def test_mixed_bfloat16(points):
    train("models.py:half_precision")
    assert predicted_accuracy() > 0.85


def test_a_compiled_models_own_loss_is_used_and_plain_keras_loads_the_result(points):
    import keras

    x, y = points
    train("models.py:own_loss", "points.npz", "--test_data=points.npz")
    outputs = np.asarray(keras.models.load_model("runs/run/model.keras")(x))[:, 0]
    last = read_results("runs/run")[-1]
    hinge = np.maximum(0, 1 - (2 * y - 1) * outputs).mean()
    assert float(last["eval/loss"]) == pytest.approx(hinge, rel=1e-4)
    assert float(last["eval/right"]) == pytest.approx(predicted_accuracy())


def test_a_keras_file_brings_its_weights_and_keeps_frozen_ones(points):
    import keras

    frozen = keras.layers.Dense(6, trainable=False)
    keras.Sequential([keras.Input((4,)), frozen, keras.layers.Dense(2)]).save("mine.keras")
    train("mine.keras")
    trained = keras.models.load_model("runs/run/model.keras")
    np.testing.assert_array_equal(trained.get_weights()[0], frozen.get_weights()[0])
    assert predicted_accuracy() > 0.8
