"""The built-in models' sizes, losses and metrics, against the papers and NumPy."""

import numpy as np
import pytest

from fedtrain.data.clients import Task
from fedtrain.models.building import build_model
from fedtrain.models.model_fn import ModelFn

pytestmark = pytest.mark.usefixtures("backend")


def images(classes, shape=(28, 28, 1)):
    return Task("classification", shape, "float32", classes)


def text(length, vocabulary):
    return Task("next_token", (length,), "int32", vocabulary)


def build(name, task):
    return build_model(ModelFn(name, task), seed=0)


def resnet_size():
    """By hand: a convolution has no bias, and a group norm two weights a channel."""
    size, channels = 7 * 7 * 3 * 64 + 2 * 64, 64
    for block, filters in enumerate((64, 64, 128, 128, 256, 256, 512, 512)):
        size += (2 * channels if block else 0) + 9 * channels * filters
        size += 2 * filters + 9 * filters * filters
        size += channels * filters + 2 * filters if channels != filters else 0
        channels = filters
    return size + 2 * 512 + 512 * 100 + 100


@pytest.mark.parametrize(
    ("name", "task", "size"),
    [
        ("linear", images(10), 7_850),
        ("2nn", images(10), 199_210),
        ("2nn", images(62), 209_662),
        ("cnn", images(10), 1_663_370),
        ("cnn", images(62, (784,)), 1_690_046),
        ("cnn_dropout", images(10, (28, 28)), 1_199_882),
        ("cnn_dropout", images(62), 1_206_590),
        ("autoencoder", Task("reconstruction", (784,), "float32", 784), 2_837_314),
        ("resnet18_gn", images(100, (24, 24, 3)), resnet_size()),
        ("char_lstm", text(80, 90), 820_522),
        ("word_lstm", text(20, 10_004), 4_050_748),
        ("tag_regression", Task("multilabel", (10_000,), "float32", 500), 5_000_500),
    ],
)
def test_parameter_counts(name, task, size):
    model = build(name, task)
    assert model.count_params() == size
    assert model.output_shape[-1] == task.num_outputs


def test_a_language_models_loss_and_metrics_ignore_padding():
    unknown, end = 5, 7
    model = build("word_lstm", text(6, 8))
    model.layers[-1].bias.assign(np.eye(8)[unknown])  # So that the accuracies differ.
    rows = np.array([[6, 1, unknown, 2, end, 0, 0], [6, unknown, end, 0, 0, 0, 0]], "int32")
    x, y = rows[:, :-1], rows[:, 1:]
    logits = model(x)
    loss = model.compute_loss(x, y, logits)
    found = model.compute_metrics(x, y, logits)

    logits = np.asarray(logits, np.float64)
    surprise = np.log(np.exp(logits).sum(-1)) - np.take_along_axis(logits, y[..., None], -1)[..., 0]
    assert float(loss) == pytest.approx(surprise[y != 0].mean(), rel=1e-5)
    assert float(found["perplexity"]) == pytest.approx(np.exp(surprise[y != 0].mean()), rel=1e-5)
    assert float(found["accuracy"]) == pytest.approx(2 / 6)
    assert float(found["accuracy_no_unknown"]) == 0

    model.reset_metrics()
    found = model.compute_metrics(x, y, np.tile(np.eye(8, dtype="float32")[1], (2, 6, 1)))
    names = ("accuracy", "accuracy_no_unknown", "accuracy_no_unknown_or_end")
    assert [float(found[name]) for name in names] == pytest.approx([1 / 6, 1 / 4, 1 / 2])


def test_the_tag_regression_sums_its_loss_over_the_batch():
    rng = np.random.default_rng(0)
    x, y = rng.random((4, 3), "float32"), (rng.random((4, 7)) < 0.3).astype("float32")
    model = build("tag_regression", Task("multilabel", (3,), "float32", 7))
    kernel, bias = model.get_weights()
    shares = 1 / (1 + np.exp(-(x @ kernel + bias)))
    expected = -np.log(np.where(y, shares, 1 - shares)).mean(axis=1).sum()
    assert float(model.compute_loss(x, y, model(x))) == pytest.approx(expected, rel=1e-5)

    top_five = np.argsort(-shares, axis=1)[:, :5]
    recall = np.take_along_axis(y, top_five, axis=1).sum() / y.sum()
    assert float(model.compute_metrics(x, y, model(x))["recall_at_5"]) == pytest.approx(recall)


@pytest.mark.parametrize(
    ("width", "activation"), [(2, None), (2, "softmax"), (1, None), (1, "sigmoid")]
)
def test_an_uncompiled_classifier_gets_the_loss_that_its_last_layer_calls_for(width, activation):
    import keras

    task = Task("classification", (3,), "float32", 2)
    model = build(lambda: keras.Sequential([keras.layers.Dense(width, activation)]), task)
    x, y = np.random.default_rng(0).normal(size=(5, 3)).astype("float32"), np.array([0, 1, 1, 0, 1])
    logits = x @ model.get_weights()[0]
    odds = np.exp(logits if width == 2 else np.hstack([0 * logits, logits]))
    expected = -np.log(odds[np.arange(5), y] / odds.sum(axis=1)).mean()
    assert float(model.compute_loss(x, y, model(x))) == pytest.approx(expected, rel=1e-5)
