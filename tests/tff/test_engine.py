"""`--engine=tff` where a round goes wrong, and what it refuses."""

import numpy as np
import pytest

import fedtrain
from fedtrain.assembly.process import method_of_keywords
from fedtrain.compat.tff.process import build_tff_process
from tests.support import run_cli
from tests.tff import parity
from tests.tff.checks import assert_same_bits

X, Y = parity.cohort(1)[0][0]
GOOD = fedtrain.ArrayClient("good", X, Y)
EMPTY = fedtrain.ArrayClient("empty", X[:0], Y[:0])
NAN = fedtrain.ArrayClient("nan", X * np.nan, Y)


@pytest.fixture(scope="module")
def process():
    settings = method_of_keywords({"server_optimizer": "adam", "max_non_finite_rounds": 2})
    return build_tff_process(settings, parity.compiled_model, [EMPTY, GOOD], seed=0)


def test_an_empty_or_nan_client_does_no_harm(process):
    alone, expected = process.next(process.initialize(), [GOOD])
    state, metrics = process.next(process.initialize(), [EMPTY, NAN, GOOD])
    assert_same_bits(vars(state), vars(alone))
    assert (metrics["loss"], metrics["num_empty"]) == (expected["loss"], 1)


def test_a_round_with_no_usable_client_changes_nothing_and_a_streak_of_nan_stops(process):
    state = start = process.initialize()
    for cohort in ([], [EMPTY], [NAN]):
        state, _ = process.next(state, cohort)
        assert_same_bits(state.model, start.model)
        assert_same_bits(state.optimizer_state, start.optimizer_state)
    with pytest.raises(fedtrain.FedtrainError, match="2 such rounds in a row"):
        process.next(state, [NAN])


@pytest.mark.parametrize(
    ("flag", "reason"),
    [
        ("--algorithm=fedprox", "wrong sign"),
        ("--algorithm=scaffold", "does not have it"),
        ("--aggregator=median", "does not have it"),
        ("--dp_noise_multiplier=1", "has no seed"),
        ("--server_optimizer=flars", "it takes sgd, adagrad, adam, yogi"),
        ("--server_optimizer=adagrad --server_adagrad_epsilon_outside_root", "does not have it"),
        ("--finetune_epochs=1", "does not run on --engine=tff"),
        ("--engine=local", "Add --engine=tff"),
    ],
)
def test_what_cannot_run_here_is_refused_before_anything_is_written(tmp_path, flag, reason):
    flags = *flag.split(), f"--root_output_dir={tmp_path}"
    outcome = run_cli("train", "--engine=tff", *flags, status=2)
    assert reason in outcome.stderr
    assert not any(tmp_path.iterdir())


def test_a_metric_named_like_a_column_of_ours_keeps_its_value(tmp_path):
    def model_fn():
        import keras

        def constant(name, value):
            return keras.metrics.MeanMetricWrapper(lambda y, out: 0 * out[:, 0] + value, name)

        model = keras.Sequential([keras.layers.Flatten(), keras.layers.Dense(10, "softmax")])
        metrics = [constant("loss", 70), constant("num_examples", 80), constant("zeroing_norm", 90)]
        model.compile(loss="sparse_categorical_crossentropy", metrics=metrics)
        return model

    seen = []
    fedtrain.train(
        **{"engine": "tff", "model": model_fn, "aggregator": "zeroing", "total_rounds": 1},
        **{"root_output_dir": str(tmp_path), "clients_per_round": 4, "client_dropout_rate": 0.5},
        hooks=[lambda state, metrics, round_num: seen.append(metrics)],
    )
    names = ("train/metric_loss", "eval/metric_loss", "metric_num_examples", "metric_zeroing_norm")
    assert [seen[1][name] for name in names] == [70, 70, 80, 90]
    assert seen[1]["loss"] < 5
    assert seen[1]["zeroing_norm"] == 21
    assert set(seen[1]["client_reasons"]) == {None, "dropped"}
    assert seen[1]["client_losses"] == [None] * 4
