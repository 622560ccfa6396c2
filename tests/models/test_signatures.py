"""What a compiled model says of its data, and whole runs that follow it."""

import csv
import io
import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedtrain
from fedtrain.cli.main import run_command
from fedtrain.data.clients import Task
from tests.support import BACKEND, read_results, run_cli

RNG = np.random.default_rng(0)
X = RNG.normal(size=(12, 4)).astype(np.float32)
CLASSES = np.arange(12) % 3
MODELS = """
import keras
from keras import layers

def compiled(stack, loss, **more):
    model = keras.Sequential(stack)
    model.compile(loss=loss, **more)
    return model

def one_hot():
    return compiled([layers.Dense(3, "softmax")], "categorical_crossentropy",
                    metrics=["categorical_accuracy"])

def counts():
    return compiled([keras.Input((4,)), layers.Dense(1)], "mse")

def masks():
    return compiled([keras.Input((None, None, 1)), layers.Conv2D(3, 1, activation="softmax")],
                    "sparse_categorical_crossentropy")

def survival():
    return compiled([keras.Input((4,)), layers.Dense(1)],
                    lambda y, score: y[:, 0] * (score[:, 0] - y[:, 1]) ** 2)

def table(vocabulary_sizes):
    age, ward = keras.Input((1,), name="age"), keras.Input((), dtype="int32", name="ward")
    both = layers.Concatenate()([age, layers.Embedding(vocabulary_sizes["ward"], 2)(ward)])
    outputs = [layers.Dense(1, name="price")(both), layers.Dense(3, name="kind")(both)]
    model = keras.Model([ward, age], outputs)
    model.compile(loss={"kind": keras.losses.CategoricalCrossentropy(from_logits=True),
                        "price": "mse"}, metrics={"price": ["mae"]})
    return model
"""
ONE_STEP = ["--num_clients=1", "--test_fraction=0", "--workers=1"]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("models.py").write_text(MODELS)


def predicted(*args):
    return list(csv.DictReader(io.StringIO(run_cli("predict", *args).stdout)))


def train(model, *flags, rounds=1):
    flags = f"--model=models.py:{model}", f"--total_rounds={rounds}", *flags
    return run_cli("train", "--exp_name=a", *flags)


def test_a_signature_has_each_outputs_name_shape_and_kind_of_loss(keras):
    from fedtrain.models.signature import signature_of

    class Subclassed(keras.Model):
        def call(self, x):
            return {"a": x[:, :2], "b": (x, x[:, 0])}

    model = Subclassed()
    assert not signature_of(model, None).outputs
    sparse = keras.losses.SparseCategoricalCrossentropy(ignore_class=9)
    model.compile(loss={"a": sparse, "b": ("poisson", lambda y, outputs: outputs)})
    assert signature_of(model, None).needs_inputs
    outputs = signature_of(model, Task("regression", (4,), "float32", 1)).outputs
    assert [(o.path, o.shape, o.loss, o.ignored_class) for o in outputs] == [
        (("a",), (2,), "sparse", 9),
        (("b", 0), (4,), "amount", None),
        (("b", 1), (), "own", None),
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "x", "y"),
    [
        ("one_hot", X, np.eye(3)[CLASSES]),
        ("counts", X, CLASSES + 10),
        ("masks", X.reshape(12, 2, 2, 1), RNG.integers(0, 3, (12, 2, 2, 1), np.uint8)),
        ("survival", X, np.stack([CLASSES % 2, X[:, 0]], axis=1)),
    ],
    ids=["one_hot", "counts", "masks", "survival"],
)
def test_a_round_is_a_step_of_keras_and_predict_gives_its_outputs(keras, model, x, y):
    np.savez("a.npz", x=x, y=y)
    np.savez("new.npz", x=x, visit=CLASSES)
    train(model, "--data=a.npz", *ONE_STEP)
    theirs = fedtrain.load("runs/a", round=0).model()
    models = {}
    exec(MODELS, models)
    theirs.compile(keras.optimizers.SGD(0.1), models[model]().loss)
    theirs.train_on_batch(x, y)
    run_cli("predict", "runs/a", "new.npz", "--output=out.npz")
    with np.load("out.npz") as written:
        np.testing.assert_allclose(written["prediction"], theirs(x), atol=1e-5)
        assert written["visit"].tolist() == list(map(str, CLASSES))
    first = predicted("runs/a", "new.npz")[0]
    last = float(np.ravel(theirs(x)[0])[-1])
    assert float([*first.values()][-1]) == pytest.approx(last, abs=1e-5)
    for name, advice in (("out.npz", "Add --overwrite"), ("new.npz", "the file to predict for")):
        assert (
            advice in run_cli("predict", "runs/a", "new.npz", f"--output={name}", status=2).stderr
        )


@pytest.mark.slow
def test_a_table_with_named_inputs_and_outputs_is_resumed_scored_and_exported(keras):
    table = pd.DataFrame({"age": range(30), "ward": ["a", "b"] * 15, "price": np.arange(30) * 9.5})
    table.assign(kind=["cat", "dog", "eel"] * 10).to_csv("a.csv", index=False)
    for rounds in (1, 2):
        train("table", "--data=a.csv", "--num_clients=2", rounds=rounds)
    last = read_results("runs/a")[-1]
    scores = json.loads(run_cli("evaluate", "runs/a", "--json").stdout)
    for name in ("loss", "kind_loss", "price_mae"):
        assert scores[name] == pytest.approx(float(last[f"eval/{name}"]))

    run_cli("export", "runs/a", "--output=a.keras")
    encoding = json.loads(Path("a.preprocessing.json").read_text())["encoding"]
    age = encoding["inputs"][1]["steps"][0]["columns"][0]
    x = [np.array([1]), np.array([[(1 - age["mean"]) / age["deviation"]]])]
    price, logits = map(np.ravel, keras.models.load_model("a.keras")(x))
    of_price, of_kind = encoding["outputs"]["parts"]
    assert (of_kind["names"], of_kind["from_logits"]) == (["cat", "dog", "eel"], True)
    row = predicted("runs/a", "a.csv")[1]
    expected = price[0] * of_price["deviation"] + of_price["mean"]
    assert float(row["prediction_price"]) == pytest.approx(expected, 1e-5)
    expected = np.exp(logits[1]) / np.exp(logits).sum()
    assert float(row["probability_kind_dog"]) == pytest.approx(expected, 1e-5)


@pytest.mark.slow
def test_class_weights_do_not_count_in_evaluate_and_any_name_can_be_printed(keras, monkeypatch):
    table = pd.DataFrame({"age": X[:, 0], "label": np.array(["Łódź", "b", "c"])[CLASSES]})
    table.to_csv("a.csv", index=False)
    train("one_hot", "--data=a.csv", "--class_weight=b=9", *ONE_STEP)
    scores = json.loads(run_cli("evaluate", "runs/a", "--split=train", "--json").stdout)
    rows = predicted("runs/a", "a.csv")
    shares = [float(row[f"probability_{row['label']}"]) for row in rows]
    assert scores["loss"] == pytest.approx(-np.log(shares).mean(), 1e-5)
    assert scores["accuracy"] == pytest.approx(scores["categorical_accuracy"])

    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    assert run_command(["predict", "runs/a", "a.csv"]) == 0
    assert rb"probability_\u0141\xf3d\u017a" in sys.stdout.buffer.getvalue()


@pytest.mark.slow
def test_several_inputs_outputs_and_weights_from_python_are_a_step_of_keras(keras):
    def model_fn():
        inputs = [keras.Input((4,)), keras.Input((2,))]
        both = keras.layers.Concatenate()(inputs)
        model = keras.Model(inputs, {name: keras.layers.Dense(1)(both) for name in "ba"})
        model.compile(keras.optimizers.SGD(0.1), {"a": "mse", "b": "mae"})
        return model

    examples = (
        [X, X[:, :2] ** 2],
        {"a": X[:, :1], "b": -X[:, 1:2]},
        {"a": CLASSES, "b": 2 - CLASSES},
    )
    flags = {"exp_name": "a", "test_fraction": 0, "workers": 1, "backend": BACKEND}
    state = fedtrain.train(data={"c": examples}, model=model_fn, total_rounds=1, **flags)
    theirs = fedtrain.load("runs/a", round=0).model()
    theirs.compile(keras.optimizers.SGD(0.1), {"a": "mse", "b": "mae"})
    theirs.train_on_batch(*examples)
    for ours, expected in zip(state.model.trainable.values(), theirs.get_weights(), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-5)


def test_a_tf_data_set_of_nests_keeps_them_whatever_its_batch_size(tensorflow):
    examples = (X[:, :2], X[:, 2:]), (X[:, :2], X[:, :3])
    dataset = tensorflow.data.Dataset.from_tensor_slices(examples)
    for given in (dataset, dataset.batch(2)):
        data = fedtrain.federated_data(given, num_clients=1, test_fraction=0)
        np.testing.assert_equal(data.train[0].load(), examples)


@pytest.mark.slow
def test_the_autoencoder_learns_a_standardised_table_at_the_default_rate(keras):
    signal = RNG.normal(size=(100, 1)) * [1, -2, 3, 4] + 50
    pd.DataFrame(signal, columns=list("abcd")).to_csv("a.csv", index=False)
    flags = "--model=autoencoder", "--num_clients=1", "--total_rounds=5", "--exp_name=a"
    run_cli("train", "--data=a.csv", *flags)
    assert float(read_results("runs/a")[-1]["eval/loss"]) < 0.1  # A sigmoid stays above 0.5.
