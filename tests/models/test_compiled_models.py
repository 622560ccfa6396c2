"""A compiled model decides: its checks, its scores, its baselines and its saved files."""

import contextlib
import dataclasses
import logging

import numpy as np
import pytest

from fedtrain.algorithms.baselines import build_baseline
from fedtrain.backends import catalog
from fedtrain.core.errors import UsageError
from fedtrain.data.clients import ArrayClient, FederatedData, Task
from fedtrain.evaluation.evaluator import Evaluator
from fedtrain.evaluation.fine_tuning import FineTuning
from fedtrain.models import saving
from fedtrain.models.building import build_model, weights_of
from fedtrain.models.constant import constant_weights
from fedtrain.models.model_fn import ModelFn
from tests.backends.rounds import open_engine
from tests.support import BACKEND

RNG = np.random.default_rng(0)
X = RNG.normal(size=(12, 4)).astype(np.float32)
CLASSES = np.array([0, 1, 2, 2] * 3, np.int32)
ONE_HOT = np.eye(3, dtype=np.float32)[CLASSES]
WEIGHTS = RNG.uniform(0, 2, 12).astype(np.float32)
BOTH = {"kind": CLASSES, "price": X[:, :1] + 5}
THREE_CLASSES = Task("classification", (4,), "float32", 3)


def classifier(loss, **options):
    import keras

    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, "softmax")])
    model.compile(loss=loss, **options)
    return model


def two_outputs(metric="mae"):
    import keras

    inputs = keras.Input((4,))
    kind, price = keras.layers.Dense(3, name="kind"), keras.layers.Dense(1, name="price")
    model = keras.Model(inputs, {"kind": kind(inputs), "price": price(inputs)})
    model.compile(
        loss={
            "kind": keras.losses.SparseCategoricalCrossentropy(from_logits=True),
            "price": keras.losses.MeanSquaredError(reduction="sum"),
        },
        loss_weights={"kind": 2.0, "price": 0.5},
        metrics={"price": [metric]},
        weighted_metrics={"kind": ["accuracy"]},
    )
    return model


def evaluator_of(model_fn):
    return contextlib.closing(Evaluator(catalog.start(BACKEND), model_fn, model_fn.task))


def test_each_output_has_its_loss_and_a_summed_one_is_given_for_an_example(keras):
    model_fn = ModelFn(two_outputs, Task.compiled(X, BOTH))
    weights = weights_of(build_model(model_fn, 0))
    clients = [ArrayClient("weighted", X, BOTH, sample_weight=WEIGHTS), ArrayClient("not", X, BOTH)]
    with evaluator_of(model_fn) as evaluator:
        scores, outputs = evaluator.evaluate(weights, clients), evaluator.predict(weights, X)
    logits, errors = X @ weights.trainable["kind/kernel"], (outputs["price"] - BOTH["price"])[:, 0]
    np.testing.assert_allclose(outputs["kind"], logits, atol=1e-6)
    surprise = np.log(np.exp(logits).sum(1)) - logits[np.arange(12), CLASSES]
    w = np.concatenate([WEIGHTS, np.ones(12)])
    kind, price = np.mean(w * np.tile(surprise, 2)), np.mean(w * np.tile(errors**2, 2))
    assert scores.pooled == pytest.approx(
        {
            "loss": 2 * kind + 0.5 * price,
            "kind_loss": kind,
            "price_loss": price,
            "price_mae": np.abs(errors).mean(),
            "kind_accuracy": np.average(np.tile(logits.argmax(1) == CLASSES, 2), weights=w),
        },
        rel=1e-5,
    )


def test_masks_may_lack_their_last_axis_and_differ_in_size(keras):
    def model_fn():
        layer = keras.layers.Conv2D(1, 1, activation="sigmoid")
        model = keras.Sequential([keras.Input((None, None, 1)), layer])
        model.compile(loss="binary_crossentropy", metrics=["binary_accuracy"])
        return model

    images = [RNG.normal(size=(3, side, side, 1)).astype(np.float32) for side in (4, 5)]
    clients = [ArrayClient(str(x.shape), x, np.int32(x[..., 0] > 0.5)) for x in images]
    checked = ModelFn(model_fn, Task.compiled(*clients[0].load()))
    model = build_model(model_fn, 0)
    with evaluator_of(checked) as evaluator:
        scores = evaluator.evaluate(weights_of(model), clients)
    for place, client in enumerate(clients):
        found = {name: values[place] for name, values in scores.by_client.items()}
        assert found == pytest.approx(model.test_on_batch(*client.load(), return_dict=True), 1e-5)


@pytest.mark.parametrize(
    ("y", "metric", "name"),
    [
        (CLASSES, "CategoricalAccuracy", "categorical_accuracy"),
        (CLASSES, "Precision", "precision"),
        (ONE_HOT, "SparseCategoricalAccuracy", "sparse_categorical_accuracy"),
    ],
)
def test_a_metric_that_cannot_fit_is_named_and_the_advised_one_fits(keras, y, metric, name):
    task = THREE_CLASSES if y is CLASSES else Task.compiled(X, y)
    loss = "sparse_" * (y is CLASSES) + "categorical_crossentropy"

    def build(metric):
        return build_model(ModelFn(lambda: classifier(loss, metrics=[metric]), task), 0)

    with pytest.raises(UsageError, match=f"the metric {name}.* does not fit labels") as refusal:
        build(getattr(keras.metrics, metric)())
    build(str(refusal.value).split()[-1].rstrip("."))


def test_weights_that_a_loss_cannot_take_are_refused_with_advice_that_works(keras):
    def model_fn():
        model = keras.Sequential([keras.Input((7, 1)), keras.layers.Dense(2)])
        model.compile(loss="mse")
        return model

    x, y = np.zeros((12, 7, 1), np.float32), np.zeros((12, 7, 2), np.float32)
    with pytest.raises(UsageError, match=r"cannot take sample weights(?s:.*)weights\[:, None\]"):
        ModelFn(model_fn, Task.compiled(x, y, WEIGHTS))()
    ModelFn(model_fn, Task.compiled(x, y, WEIGHTS[:, None]))()


def test_no_loss_is_guessed_for_compiled_targets_nor_for_one_that_was_lost(keras):
    task = Task.compiled(X, ONE_HOT)
    with pytest.raises(UsageError, match=r"has no loss(?s:.*)model.compile"):
        ModelFn(lambda: classifier(None), task)()
    with pytest.raises(UsageError, match="only a compiled model"):
        ModelFn("2nn", task)
    with pytest.raises(UsageError, match=r"lacks the loss(?s:.*)--model="):
        ModelFn(lambda: classifier(None), THREE_CLASSES, loss="own")()
    model_fn = ModelFn(lambda: classifier(None), task, loss="optional")
    with evaluator_of(model_fn) as evaluator:
        outputs = evaluator.predict(weights_of(build_model(model_fn, 0)), X)
    np.testing.assert_allclose(outputs.sum(axis=1), 1, rtol=1e-5)


def test_what_cannot_be_honoured_is_said_once(keras, caplog, monkeypatch):
    class Custom(keras.Sequential):
        def train_step(self, data): ...

        def test_step(self, data): ...

        def compute_metrics(self, *args, **kwargs): ...

    def model_fn():
        return Custom([keras.Input((4,)), keras.layers.Dense(3)])

    monkeypatch.setattr(logging.getLogger("fedtrain"), "propagate", True)
    for function in (model_fn, model_fn, two_outputs):
        build_model(function, 0)
    training, testing, metrics = caplog.messages
    for way in ("Custom.train_step", "compute_loss", "client.train(loss=", "gradient_rule="):
        assert way in training
    assert "Custom.test_step" in testing
    assert "compute_metrics" in metrics

    stateful = [keras.Input((2, 2), batch_size=4), keras.layers.SimpleRNN(3, stateful=True)]
    with pytest.raises(UsageError, match="Remove stateful=True"):
        ModelFn(lambda: keras.Sequential(stateful), Task("classification", (2, 2), "float32", 3))()


@pytest.mark.slow
def test_baselines_and_fine_tuning_take_several_outputs_and_weights(keras):
    client = ArrayClient("a", X, BOTH, sample_weight=WEIGHTS)
    unseen = dataclasses.replace(client, id="b")
    model_fn = ModelFn(two_outputs, Task.compiled(*client.load()))
    data = FederatedData(
        [client, dataclasses.replace(client, id="c")], [], [unseen], model_fn.task, {}, ""
    )
    with open_engine(model_fn, batch_size=6) as engine, evaluator_of(model_fn) as evaluator:
        start = engine.initial_weights()
        before, after = FineTuning(engine, data, 0.01).before_and_after(
            evaluator, lambda clients: [(start, clients)], 1
        )
        assert after.num_examples.tolist() == [6]
        assert after.pooled["price_loss"] < before.pooled["price_loss"]

        def baseline(name):
            process, cohort_fn = build_baseline(
                name,
                lambda _: 0.01,
                engine,
                data,
                lambda _: data.train,
                seed=0,
                constant_weights=lambda task: constant_weights(model_fn, 0, data.train, task),
            )
            return process.next(process.initialize(), cohort_fn(1))

        for name in ("alone", "pooled"):
            state, metrics = baseline(name)
            assert (metrics["num_examples"], "kind_loss" in metrics) == (24, True)
            assert state.model.trainable["price/bias"] > 0
        outputs = evaluator.predict(baseline("majority")[0].model, X)
    np.testing.assert_allclose(outputs["price"], BOTH["price"].mean(), rtol=1e-5)
    np.testing.assert_allclose(np.exp(outputs["kind"]), [[0.25, 0.25, 0.5]] * 12, rtol=1e-5)


def test_a_saved_file_keeps_loss_weights_and_each_outputs_stock_metrics(keras, tmp_path):
    def own(y, outputs):
        return keras.ops.mean(outputs, axis=-1)

    for metric, kept in (("mae", "price_mae"), (own, None)):
        model = build_model(lambda metric=metric: two_outputs(metric), 0)
        expected = model.test_on_batch(X, BOTH, WEIGHTS, return_dict=True)
        saving.save_keras(model, tmp_path / "model.keras")
        loaded = keras.models.load_model(tmp_path / "model.keras")
        found = loaded.test_on_batch(X, BOTH, WEIGHTS, return_dict=True)
        assert found.keys() == {"loss", "kind_loss", "price_loss", "kind_accuracy", kept} - {None}
        assert found == pytest.approx({name: expected[name] for name in found})


def test_a_saved_model_takes_a_list_of_inputs_and_gives_each_output(keras, tensorflow, tmp_path):
    inputs = [keras.Input((4,)), keras.Input((), dtype="int32")]
    total = inputs[0] + keras.layers.Embedding(3, 4)(inputs[1])
    model = keras.Model(inputs, {"total": total, "score": keras.layers.Dense(1)(total)})
    task = Task.compiled((X, CLASSES), {"total": X, "score": WEIGHTS})
    catalog.start(BACKEND).save_saved_model(model, tmp_path / "served", task)
    loaded = tensorflow.saved_model.load(str(tmp_path / "served"))
    for name, expected in model([X, CLASSES]).items():
        np.testing.assert_allclose(loaded.serve([X, CLASSES])[name], expected, atol=1e-6)


def test_an_autoencoder_can_reach_targets_outside_the_unit_range(keras):
    task = Task("reconstruction", (4,), "float32", 4)
    for has_unit_targets, expected in ((True, 1 / (1 + np.exp(3))), (False, -3)):
        model = ModelFn(
            "autoencoder", dataclasses.replace(task, has_unit_targets=has_unit_targets)
        )()
        model.layers[-1].set_weights([np.zeros((1000, 4)), np.full(4, -3)])
        np.testing.assert_allclose(model(X), expected, rtol=1e-5)


@pytest.mark.parametrize("name", ["cnn", "cnn_dropout", "linear"])
def test_built_in_models_ignore_the_data_format_in_keras_json(keras, name):
    model_fn = ModelFn(name, Task("classification", (6, 8, 3), "float32", 3))
    images = RNG.normal(size=(2, 6, 8, 3)).astype(np.float32)
    expected = build_model(model_fn, 0)(images)
    keras.config.set_image_data_format("channels_first")
    try:
        np.testing.assert_array_equal(build_model(model_fn, 0)(images), expected)
    finally:
        keras.config.set_image_data_format("channels_last")
