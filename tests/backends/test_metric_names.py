"""Whatever a model's metrics are called, each has one column of its own, and so have ours."""

import csv

import numpy as np
import pytest

import fedtrain
from fedtrain.algorithms.columns import as_columns
from tests.support import BACKEND, read_results

# The name that each is given, and its column.
NAMES = [
    ("round", "metric_round"),
    ("split", "metric_split"),
    ("client_id", "metric_client_id"),
    ("num_examples", "metric_num_examples"),
    ("loss", "metric_loss"),
    ("num_finished", "metric_num_finished"),
    ("training_secs", "metric_training_secs"),
    ("twin", "twin"),
    ("twin", "twin_2"),
    ("twin_1", "twin_1"),
]


def test_a_new_name_never_takes_that_of_another_metric():
    names = ["round", "metric_round", "a", "a", "a_1", "client_mean/a"]
    assert as_columns(zip(names, range(6), strict=True)) == {
        "metric_round_1": 0,
        "metric_round": 1,
        "a": 2,
        "a_2": 3,
        "a_1": 4,
        "metric_client_mean/a": 5,
    }


def constant(keras, name, value):
    return keras.metrics.MeanMetricWrapper(lambda y, outputs: 0 * outputs[..., 0] + value, name)


def train(model_fn, folder, **flags):
    """Returns the metrics that a hook gets in round 1, and the rows of clients.csv."""
    seen = []
    x = np.random.default_rng(0).normal(size=(30, 3)).astype("float32")
    flags = {"data": (x, np.arange(30) % 2, np.arange(30) // 10), **flags}
    fedtrain.train(
        **{"model": model_fn, "backend": BACKEND, "total_rounds": 1, **flags},
        **{"root_output_dir": str(folder), "exp_name": "run"},
        hooks=[lambda state, metrics, round_num: seen.append(metrics)],
    )
    with (folder / "run" / "clients.csv").open(newline="") as file:
        return seen[-1], list(csv.reader(file))


@pytest.mark.slow
def test_metrics_named_like_our_columns_or_each_other_keep_their_values(keras, tmp_path):
    def model_fn():
        class Pair(keras.metrics.Mean):
            def update_state(self, y, outputs, sample_weight=None):
                super().update_state(0 * outputs[..., 0] + 70)

            def result(self):
                return {"num_clients": super().result(), "half": super().result() / 2}

        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, "softmax")])
        metrics = [constant(keras, name, 100 + place) for place, (name, _) in enumerate(NAMES)]
        metrics += [Pair(), constant(keras, "clipped_count", 80)]
        model.compile(loss="sparse_categorical_crossentropy", metrics=metrics)
        return model

    metrics, (header, *clients) = train(model_fn, tmp_path, aggregator="clipping")
    expected = {column: 100 + place for place, (_, column) in enumerate(NAMES)}
    expected |= {"metric_num_clients": 70, "half": 35}
    row = read_results(tmp_path / "run", clocks=True)[1]
    for split in ("train", "eval"):
        assert {name: float(row[f"{split}/{name}"]) for name in expected} == expected
        assert 0 < float(row[f"{split}/loss"]) < 5
    ours = "train/num_examples", "train/num_finished", "eval/num_examples", "eval/num_clients"
    assert [row[name] for name in ours] == ["24", "3", "6", "3"]
    assert (metrics["metric_clipped_count"], metrics["clipped_count"]) == (80, 0)

    assert header[:5] == ["round", "split", "client_id", "num_examples", "loss"]
    assert [line[:4] for line in clients[3:]] == [["1", "eval", c, "2"] for c in "012"]
    last = dict(zip(header, clients[-1], strict=True))
    assert {name: float(last[name]) for name in expected} == expected
    assert len(set(header)) == len(header)


@pytest.mark.slow
def test_every_column_of_ours_is_kept_from_metrics(keras, tmp_path):
    metrics, (header, *_) = train("linear", tmp_path)
    names = {key.rpartition("/")[2] for key in [*metrics, *metrics.row, *header]}
    of_the_model = {"accuracy", "balanced_accuracy", "auc"}
    assert names & as_columns((name, 0) for name in names).keys() == of_the_model


@pytest.mark.slow
def test_a_layers_own_metric_is_apart_from_a_compiled_one_and_from_evaluation(keras, tmp_path):
    class Tracking(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.tracker = keras.metrics.Mean("level")

        def call(self, x):
            self.tracker.update_state(7.0)
            return x

    def model_fn():
        model = keras.Sequential([keras.Input((3,)), Tracking(), keras.layers.Dense(2, "softmax")])
        names = "level", "-level", "two\nlevels"
        metrics = [constant(keras, name, place) for place, name in enumerate(names)]
        model.compile(loss="sparse_categorical_crossentropy", metrics=metrics)
        return model

    metrics, _ = train(model_fn, tmp_path)
    levels = {name: value for name, value in metrics.row.items() if "client_" not in name}
    levels = {name: value for name, value in levels.items() if "level" in name}
    assert levels == {
        **{"train/level": 0, "train/-level": 1, "train/two\nlevels": 2, "train/level_1": 7},
        **{"eval/level": 0, "eval/-level": 1, "eval/two\nlevels": 2},
    }


@pytest.mark.slow
def test_a_language_models_own_perplexity_is_not_replaced(keras, tmp_path):
    def model_fn():
        model = keras.Sequential([keras.layers.Embedding(5, 5)])
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(loss=loss, metrics=[constant(keras, "perplexity", 123)])
        return model

    rows = np.random.default_rng(0).integers(1, 5, size=(30, 7))
    metrics, _ = train(model_fn, tmp_path, data=(rows[:, :-1], rows[:, 1:], np.arange(30) // 10))
    assert metrics["train/perplexity"] == metrics["eval/perplexity"] == 123
