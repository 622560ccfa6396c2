"""A seed gives one set of initial weights, whichever backend builds the model."""

import numpy as np
import pytest

from fedtrain.models import initial_weights, keras_internals

INITIALIZERS = ["GlorotUniform", "HeNormal", "RandomNormal", "RandomUniform", "Orthogonal"]


@pytest.mark.parametrize("seed", [0, 7, 999_999_999, 2**31 + 5])
@pytest.mark.parametrize("name", INITIALIZERS)
def test_our_draws_are_tensorflows(tensorflow, keras, name, seed, monkeypatch):
    initializer = getattr(keras.initializers, name)(seed=seed)
    expected = initializer((37, 51))
    monkeypatch.setattr(keras.backend, "backend", lambda: "jax")
    refuse = dict.fromkeys(("uniform", "normal", "truncated_normal"), unusable)
    with keras_internals.draws_made_by(refuse), initial_weights.as_on_tensorflow():
        np.testing.assert_allclose(initializer((37, 51)), expected, atol=2e-6)


def unusable(original):
    def draw(*args, **kwargs):
        raise AssertionError("TensorFlow was asked for the numbers")

    draw.__wrapped__ = original  # So that it has the same signature.
    return draw


def test_jax_builds_the_weights_that_the_first_release_did(keras):
    from fedtrain.checkpoint.reading import load_checkpoint
    from fedtrain.data.inference import task_of
    from fedtrain.models.building import build_model, weights_of
    from fedtrain.models.model_fn import ModelFn
    from tests.support import REPO

    release = REPO / "tests/releases/0.1.0"
    saved = load_checkpoint(release / "stored/own_code", round_num=0)
    model = build_model(ModelFn(f"{release}/mine.py:normalised", task_of(saved.assets)), seed=3)
    for name, weight in weights_of(model).trainable.items():
        np.testing.assert_allclose(weight, saved.state.model.trainable[name], atol=1e-7)
