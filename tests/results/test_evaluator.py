import math

import numpy as np
import pytest
from sklearn import metrics as oracle

from fedtrain.backends import catalog
from fedtrain.data.clients import ArrayClient, Task
from fedtrain.evaluation import metrics
from fedtrain.evaluation.evaluator import Evaluator
from fedtrain.models.building import build_model, weights_of
from tests.support import BACKEND

THREE_CLASSES = Task("classification", (4,), "float32", 3)


def make_clients(sizes, num_classes=3):
    rng = np.random.default_rng(0)
    return [
        ArrayClient(
            f"c{index}",
            rng.normal(size=(size, 4)).astype(np.float32),
            rng.integers(num_classes, size=size).astype(np.int32),
        )
        for index, size in enumerate(sizes)
    ]


def evaluate(model_fn, task, clients, workers=2):
    model = build_model(model_fn, 0)
    evaluator = Evaluator(catalog.start(BACKEND), model_fn, task, workers=workers)
    scores = evaluator.evaluate(weights_of(model), clients)
    evaluator.close()
    return model, scores


def softmax_model(keras):
    layer = keras.layers.Dense(3, "softmax", kernel_regularizer=keras.regularizers.L2(0.1))
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dropout(0.5), layer])
    model.compile(loss="sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def test_each_client_and_the_pool_match_numpy_and_scikit_learn(keras):
    clients = make_clients([30, 0, 2500, 1, 17, 1024])
    model, scores = evaluate(lambda: softmax_model(keras), THREE_CLASSES, clients)
    kernel, bias = model.get_weights()

    def expected(x, y):
        exponentials = np.exp(x.astype(np.float64) @ kernel + bias)
        p = exponentials / exponentials.sum(axis=1, keepdims=True)
        defined = len(y) > 1
        return {
            "loss": -np.log(p[np.arange(len(y)), y]).mean() + 0.1 * np.sum(kernel**2),
            "accuracy": np.mean(p.argmax(axis=1) == y),
            "balanced_accuracy": oracle.balanced_accuracy_score(y, p.argmax(axis=1))
            if defined
            else math.nan,
            "auc": oracle.roc_auc_score(y, p, multi_class="ovr") if defined else math.nan,
        }

    filled = [client for client in clients if client.num_examples]
    assert scores.client_ids == ["c0", "c2", "c3", "c4", "c5"]
    assert scores.num_examples.tolist() == [30, 2500, 1, 17, 1024]
    for index, client in enumerate(filled):
        found = {name: values[index] for name, values in scores.by_client.items()}
        assert found == pytest.approx(expected(client.x, client.y), rel=1e-5, nan_ok=True)
    x, y = np.concatenate([c.x for c in filled]), np.concatenate([c.y for c in filled])
    assert scores.pooled == pytest.approx(expected(x, y), rel=1e-5)

    columns = scores.columns()
    accuracies = [expected(client.x, client.y)["accuracy"] for client in filled]
    assert (columns["num_clients"], columns["num_empty_clients"]) == (5, 1)
    assert columns["client_mean/accuracy"] == pytest.approx(np.mean(accuracies))
    assert columns["client_worst/accuracy"] == pytest.approx(min(accuracies))
    assert columns["client_p10/accuracy"] == pytest.approx(np.percentile(accuracies, 10))
    assert columns["client_std/accuracy"] == pytest.approx(np.std(accuracies))
    assert columns["client_worst/loss"] == scores.by_client["loss"].max()


def test_workers_change_no_bit_and_one_trace_serves_all_sizes(keras):
    calls = []

    class Counted(keras.layers.Layer):
        def call(self, x):
            calls.append(x.shape)
            return x

    def model_fn():
        model = keras.Sequential([keras.Input((4,)), Counted(), keras.layers.Dense(3, "softmax")])
        model.compile(loss="sparse_categorical_crossentropy", metrics=["accuracy"])
        return model

    weights = weights_of(build_model(model_fn, 0))
    clients = make_clients(range(0, 400, 7))
    results = []
    for workers in (1, 3):
        evaluator = Evaluator(catalog.start(BACKEND), model_fn, THREE_CLASSES, workers=workers)
        calls.clear()
        evaluator.evaluate(weights, clients[:3])
        results.append(evaluator.evaluate(weights, clients).columns())
        evaluator.close()
        # JAX compiles a layer that it does not know for each size of batch.
        assert len(calls) == 1 if BACKEND == "tensorflow" else len(calls) <= len(set(calls)) + 2
    assert results[0] == results[1]


def test_dropout_that_stays_on_gives_the_same_scores_every_time(keras):
    class AlwaysOn(keras.layers.Dropout):
        def call(self, x):
            return super().call(x, training=True)

    def model_fn():
        model = keras.Sequential([keras.Input((4,)), AlwaysOn(0.5), keras.layers.Dense(3)])
        model.compile(loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        return model

    clients = make_clients([9000, 9000])
    model, alone = evaluate(model_fn, THREE_CLASSES, clients, workers=1)
    evaluator = Evaluator(catalog.start(BACKEND), model_fn, THREE_CLASSES, workers=3)
    for _ in range(3):
        assert evaluator.evaluate(weights_of(model), clients).columns() == alone.columns()
    evaluator.close()


def test_own_metrics_dict_inputs_and_add_loss_are_each_clients_own(keras, tensorflow):
    tf = tensorflow

    class Largest(keras.metrics.Metric):
        """Cannot be pooled by adding states."""

        def __init__(self):
            super().__init__(name="largest")
            self.value = self.add_weight(shape=(), initializer="zeros", name="value")

        def update_state(self, y_true, y_pred, sample_weight=None):
            self.value.assign(tf.maximum(self.value, tf.reduce_max(y_pred)))

        def result(self):
            return self.value

    class Penalised(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = keras.layers.Dense(1, "sigmoid")

        def call(self, inputs):
            self.add_loss(tf.reduce_mean(inputs["a"] ** 2))
            return self.dense(inputs["a"])

    def model_fn():
        model = Penalised()
        model({"a": np.zeros((1, 4), np.float32)})
        model.compile(loss="binary_crossentropy", metrics=[Largest(), keras.metrics.Recall()])
        return model

    clients = [ArrayClient(c.id, {"a": c.x}, c.y) for c in make_clients([9, 40], num_classes=2)]
    model, scores = evaluate(model_fn, Task("classification", (4,), "float32", 2), clients)
    kernel, bias = model.get_weights()[:2]
    recall = next(name for name in scores.pooled if name.startswith("recall"))
    for index, client in enumerate(clients):
        p = 1 / (1 + np.exp(-(client.x["a"] @ kernel + bias)[:, 0]))
        found = {name: values[index] for name, values in scores.by_client.items()}
        penalty = np.mean(client.x["a"] ** 2)
        assert found["loss"] == pytest.approx(oracle.log_loss(client.y, p) + penalty, rel=1e-5)
        assert found["largest"] == pytest.approx(p.max())
        assert found[recall] == pytest.approx(oracle.recall_score(client.y, p > 0.5))
        assert found["auc"] == pytest.approx(oracle.roc_auc_score(client.y, p))
    assert scores.pooled["largest"] == scores.by_client["largest"].max()


def test_a_language_model_gets_perplexity_and_padding_is_ignored(keras):
    def model_fn():
        model = keras.Sequential([keras.Input((5,), dtype="int32"), keras.layers.Embedding(7, 7)])
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(loss=loss, metrics=["accuracy"])
        return model

    rng = np.random.default_rng(1)
    tokens = rng.integers(1, 7, size=(300, 6)) * (np.arange(6) < rng.integers(2, 7, (300, 1)))
    x, y = tokens[:, :-1].astype(np.int32), tokens[:, 1:].astype(np.int32)
    clients = [
        ArrayClient("a", x[:10], y[:10]),
        ArrayClient("only padding", x[:2], 0 * y[:2]),
        ArrayClient("b", x[10:], y[10:]),
    ]
    model, scores = evaluate(model_fn, Task("next_token", (5,), "int32", 7), clients)

    logits = model.get_weights()[0][x[y > 0]].astype(np.float64)
    losses = np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(len(logits)), y[y > 0]]
    accuracy = np.mean(logits.argmax(axis=1) == y[y > 0])
    expected = {"loss": losses.mean(), "accuracy": accuracy, "perplexity": np.exp(losses.mean())}
    assert scores.pooled == pytest.approx(expected, rel=1e-5)
    assert (scores.client_ids, scores.num_empty_clients) == (["a", "b"], 1)


def test_a_summed_loss_is_given_per_example_and_predict_gives_the_outputs(keras):
    def model_fn():
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        model.compile(loss=keras.losses.MeanSquaredError(reduction="sum"))
        return model

    clients = [
        ArrayClient(c.id, c.x, c.y[:, None].astype(np.float32)) for c in make_clients([1500])
    ]
    task = Task("regression", (4,), "float32", 1)
    model, scores = evaluate(model_fn, task, clients)
    outputs = clients[0].x @ model.get_weights()[0]
    assert scores.columns() == pytest.approx(
        {"loss": np.mean((outputs - clients[0].y) ** 2), "num_examples": 1500}, rel=1e-5
    )
    evaluator = Evaluator(catalog.start(BACKEND), model_fn, task)
    found = evaluator.predict(weights_of(model), clients[0].x)
    np.testing.assert_allclose(found, outputs, atol=1e-5)
    assert evaluator.evaluate(weights_of(model), make_clients([0, 0])).columns() == {
        "num_examples": 0,
        "num_clients": 0,
        "num_empty_clients": 2,
    }


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
@pytest.mark.parametrize(("seed", "num_classes"), [(0, 2), (1, 2), (2, 3), (3, 9)])
def test_auc_with_ties_and_balanced_accuracy_match_scikit_learn(seed, num_classes):
    rng = np.random.default_rng(seed)
    owners = np.repeat(np.arange(20), rng.integers(1, 12, 20))
    labels = rng.integers(num_classes, size=len(owners))
    logits = rng.integers(-2, 3, size=(len(owners), 1 if num_classes == 2 else num_classes))
    scores = metrics.class_probabilities(logits).astype(np.float32)
    aucs = metrics.auc(labels, scores, owners)
    balanced = metrics.balanced_accuracy(labels, scores.argmax(axis=1), owners)
    for owner in range(20):
        y, p = labels[owners == owner], scores[owners == owner]
        expected = [math.nan, math.nan]
        if len(set(y)) > 1:
            expected[0] = np.mean([oracle.roc_auc_score(y == c, p[:, c]) for c in set(y)])
            expected[1] = oracle.balanced_accuracy_score(y, p.argmax(axis=1))
        assert [aucs[owner], balanced[owner]] == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        ("eval/loss", False),
        ("validation/sparse_categorical_accuracy", True),
        ("eval/client_worst/auc", True),
        ("eval/client_std/accuracy", False),
        ("eval/mae", False),
        ("loss/my_score", None),
    ],
)
def test_a_name_tells_which_way_is_better(column, expected):
    assert metrics.higher_is_better(column) is expected
