"""A round of the recipes' losses and weighting against NumPy, by the step of the last bias."""

import numpy as np
import pytest

from fedtrain.checkpoint.reading import load_checkpoint
from fedtrain.core.errors import UsageError
from fedtrain.data.clients import Task
from fedtrain.models.model_fn import ModelFn
from tests.models.test_recipes import RECIPES
from tests.support import read_results, run_cli

CLIENT = np.array([0, 0, 0, 1, 1])  # Each takes one step, on a batch that is short.


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def one_round(folder, recipe, x, y, *flags):
    """Returns the first weights, the change of the last bias at a rate of 1, and the results."""
    np.savez(folder / "data.npz", x=x, y=y, client=CLIENT)
    run_cli(
        *("train", f"--flagfile={RECIPES / recipe}.flags", f"--root_output_dir={folder}"),
        *(f"--data={folder}/data.npz", f"--test_data={folder}/data.npz", "--exp_name=run"),
        *("--clients_per_round=2", "--total_rounds=1", "--client_learning_rate=1"),
        *("--clients_per_block=2", *flags),
    )
    start, end = (load_checkpoint(folder / "run", r).state.model.trainable for r in (0, 1))
    weights = [weight.astype(np.float64) for weight in start.values()]
    return weights, end["head/bias"] - start["head/bias"], read_results(folder / "run")


@pytest.mark.slow
@pytest.mark.parametrize("is_the_papers", [True, False])
def test_the_autoencoders_loss_is_summed_over_the_batch(backend, tmp_path, is_the_papers):
    x = np.random.default_rng(0).random((5, 6), np.float32)
    flags = [] if is_the_papers else ["--model_sum_loss=false"]
    weights, step, rows = one_round(tmp_path, "emnist_autoencoder", x, CLIENT, *flags)

    outputs = x
    for layer, (kernel, bias) in enumerate(zip(weights[::2], weights[1::2], strict=True)):
        outputs = outputs @ kernel + bias
        outputs = outputs if layer == 3 else sigmoid(outputs)
    gradients = 2 * (outputs - x) * outputs * (1 - outputs) / 6
    over_batch = np.sum if is_the_papers else np.mean
    each = [-over_batch(gradients[c == CLIENT], axis=0) for c in (0, 1)]
    np.testing.assert_allclose(step, np.average(each, 0, [3, 2]), rtol=1e-4, atol=1e-7)
    assert float(rows[0]["eval/loss"]) == pytest.approx(np.mean((outputs - x) ** 2), rel=1e-5)


def lstm(x, kernel, recurrent, bias):
    hidden = carry = np.zeros((len(x), len(recurrent)))
    outputs = []
    for inputs in x.swapaxes(0, 1):
        write, keep, new, show = np.split(inputs @ kernel + hidden @ recurrent + bias, 4, axis=1)
        carry = sigmoid(keep) * carry + sigmoid(write) * np.tanh(new)
        hidden = sigmoid(show) * np.tanh(carry)
        outputs.append(hidden)
    return np.stack(outputs, axis=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "is_the_papers"),
    [
        ("shakespeare_characters", True),
        ("stackoverflow_words", True),
        ("stackoverflow_words", False),
    ],
)
def test_a_language_task_averages_over_padding_and_weights_by_tokens(
    backend, tmp_path, recipe, is_the_papers
):
    tokens = np.random.default_rng(0).integers(1, 9, size=(5, 7))
    tokens[np.arange(7) >= np.array([[2], [3], [2], [7], [6]])] = 0
    x, y = tokens[:, :-1], tokens[:, 1:]
    flags = [] if is_the_papers else ["--model_loss_on_padding=false"]
    (embedding, *body, kernel, bias), step, rows = one_round(tmp_path, recipe, x, y, *flags)

    hidden = lstm(embedding[x], *body[:3])
    hidden = lstm(hidden, *body[3:]) if "characters" in recipe else hidden @ body[3] + body[4]
    chances = np.exp(hidden @ kernel + bias)
    chances /= chances.sum(axis=-1, keepdims=True)
    targets = np.eye(len(bias))[y]
    surprise = -np.log((chances * targets).sum(axis=-1))
    counted = [(CLIENT[:, None] == c) & ((y != 0) | is_the_papers) for c in (0, 1)]
    each = [(targets - chances)[places].mean(axis=0) for places in counted]
    np.testing.assert_allclose(step, np.average(each, 0, [4, 11]), rtol=1e-4, atol=1e-7)

    loss = np.average([surprise[places].mean() for places in counted], weights=[3, 2])
    assert float(rows[1]["train/loss"]) == pytest.approx(loss, rel=1e-5)
    of_text = surprise[y != 0].mean()
    assert float(rows[0]["eval/loss"]) == pytest.approx(of_text, rel=1e-5)
    assert float(rows[1]["train/perplexity"]) == pytest.approx(np.exp(of_text), rel=1e-5)


IMAGES = Task("classification", (8, 8, 3), "float32", 2)


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "groups"), [({}, 32), ({"model_norm_groups": 2}, 2)])
def test_each_norm_of_the_resnet_has_the_groups_that_were_asked_for(keras, flags, groups):
    model = ModelFn("resnet18_gn", IMAGES, flags)()
    norms = [layer for layer in model.layers if type(layer) is keras.layers.GroupNormalization]
    assert len(norms) == 20
    for norm in norms:
        x = np.random.default_rng(0).normal(size=(1, *norm.input.shape[1:])).astype("float32")
        grouped = x.reshape(-1, groups, x.shape[-1] // groups)
        mean, variance = (f(grouped, axis=(0, 2), keepdims=True) for f in (np.mean, np.var))
        expected = ((grouped - mean) / np.sqrt(variance + 1e-3)).reshape(x.shape)
        np.testing.assert_allclose(norm(x), expected, atol=1e-5)


def test_groups_that_do_not_divide_the_channels_are_refused(backend):
    with pytest.raises(UsageError, match="--model_norm_groups=3 does not divide"):
        ModelFn("resnet18_gn", IMAGES, {"model_norm_groups": 3})()
