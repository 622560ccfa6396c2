"""`federated_averaging_training_loop`. tests/tff runs these under Keras 2 as well."""

import os

import numpy as np
import pandas as pd
import pytest
from absl import flags

import fedtrain
from fedtrain import training_loops
from tests.legacy import toy
from tests.legacy.old_format import save_2019
from tests.support import read_results, snapshot

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("tensorflow")]


class MetricsHook:
    """Like 2019's: its results are a DataFrame that each call replaces."""

    def __init__(self):
        self.results = pd.DataFrame()
        self.calls = []

    def __call__(self, server_state, train_metrics, round_num):
        row = {"round": round_num, "bias": toy.flat(server_state)[-1]}
        rows = [*self.results.to_dict("records"), row | {"loss": train_metrics.get("loss")}]
        self.results = pd.DataFrame(rows)
        self.calls.append(round_num)
        return self.results  # 2019 ignored what a hook returned.


def train(server, total_rounds, *arguments, clients=toy.client_datasets_fn, **keywords):
    return training_loops.federated_averaging_training_loop(
        toy.model_fn, toy.server_optimizer_fn(server), clients, total_rounds, *arguments, **keywords
    )


@pytest.mark.parametrize("server", ["sgd", "flars"])
def test_a_crashed_run_ends_as_an_unbroken_one_and_as_numpy_says(server, tmp_path):
    whole = MetricsHook()
    unbroken = train(server, 7, 3, whole)
    np.testing.assert_allclose(toy.flat(unbroken), toy.by_hand(server, 7)[0], atol=1e-5)
    assert whole.calls == [0, 3, 6, 7]

    def failing(round_num):
        if round_num == 5:
            raise ConnectionError
        return toy.client_datasets_fn(round_num)

    place = {"root_output_dir": tmp_path, "exp_name": "run", "rounds_per_checkpoint": 2}
    with pytest.raises(ConnectionError):
        train(server, 7, 3, MetricsHook(), clients=failing, **place)
    os.truncate(tmp_path / "run" / "ckpt_000004" / "manifest.json", 10)
    hook = MetricsHook()
    resumed = train(server, 7, 3, hook, **place)
    assert hook.calls == [3, 6, 7]
    pd.testing.assert_frame_equal(hook.results, whole.results, check_exact=True)
    np.testing.assert_array_equal(toy.flat(resumed), toy.flat(unbroken))
    np.testing.assert_equal(resumed.optimizer_state, unbroken.optimizer_state)

    # A checkpoint holds its own round's row.
    _, results, round_num = training_loops.read_checkpoint(tmp_path / "run/ckpt_000006", resumed)
    assert (list(results["round"]), round_num) == ([0, 3, 6], 6)


def test_a_last_round_that_is_due_anyway_is_saved_and_evaluated_once(tmp_path):
    place = {"root_output_dir": tmp_path, "rounds_per_checkpoint": 2}
    first, again = MetricsHook(), MetricsHook()
    train("sgd", 4, 2, first, **place)
    train("sgd", 4, 2, again, **place)
    assert (first.calls, again.calls, list(again.results["round"])) == ([0, 2, 4], [], [0, 2, 4])

    before = snapshot(tmp_path)
    with pytest.raises(fedtrain.UsageError, match="'sgd' before, 'flars' now"):
        train("flars", 6, **place)
    assert snapshot(tmp_path) == before


def test_the_binarys_flags_say_where_to_write(tmp_path, monkeypatch):
    registry = flags.FlagValues()
    monkeypatch.setattr(flags, "FLAGS", registry)
    flags.DEFINE_string("root_output_dir", str(tmp_path), "", registry)
    flags.DEFINE_string("exp_name", "default", "", registry)
    flags.DEFINE_integer("rounds_per_checkpoint", 25, "", flag_values=registry)
    registry(["binary", "--exp_name=given", "--rounds_per_checkpoint=2"])

    train("flars", 1, root_output_dir=None)
    assert not os.listdir(tmp_path)
    train("flars", 9, 1, lambda state, metrics, n: fedtrain.STOP if n == 3 else {"eval/n": n})
    saved = sorted(path.name for path in (tmp_path / "given").glob("ckpt_*"))
    assert saved == ["ckpt_000000", "ckpt_000002", "ckpt_000003"]
    rows = read_results(tmp_path / "given")
    assert [row["eval/n"] for row in rows] == ["0", "1", "2", ""]
    assert float(rows[1]["train/mae"]) > 0


@pytest.mark.parametrize("server", ["sgd", "flars"])
@pytest.mark.parametrize("by_name", [True, False], ids=["2019", "2020"])
def test_a_run_that_the_old_binary_began_goes_on(server, by_name, tensorflow, tmp_path):
    weights, velocity = (
        {"dense/kernel": part[:3, None].astype("float32"), "dense/bias": part[3:].astype("float32")}
        for part in toy.by_hand(server, 2)
    )
    if not by_name:
        weights, velocity = list(weights.values()), list(velocity.values())
    state = ((weights, {}), [np.int64(2), *tensorflow.nest.flatten(velocity)])
    results = pd.DataFrame({"bias": [0.1, 0.2, 0.2], "round": [0.0, 2.0, 2.0]})
    save_2019((2, results.to_csv(), state), tmp_path / "ckpt_002")

    hook = MetricsHook()
    state = train(server, 4, 1, hook, root_output_dir=tmp_path)
    np.testing.assert_allclose(toy.flat(state), toy.by_hand(server, 4)[0], atol=1e-5)
    assert list(hook.results["round"]) == [0, 2, 2, 3, 4]
    assert [row["round"] for row in read_results(tmp_path)] == ["0", "2", "3", "4"]
    assert (tmp_path / "ckpt_002" / "saved_model.pb").exists()


def test_a_2019_adam_keeps_both_of_its_moments(backend, tmp_path):
    import keras

    def adam(total_rounds, **keywords):
        return training_loops.federated_averaging_training_loop(
            toy.model_fn,
            lambda: keras.optimizers.Adam(0.1),
            toy.client_datasets_fn,
            total_rounds,
            **keywords,
        )

    begun = adam(2)
    kernel_m, kernel_v, bias_m, bias_v = begun.optimizer_state[-4:]
    variables = [np.int64(2), bias_m, kernel_m, bias_v, kernel_v]
    save_2019((2, (tuple(begun.model), variables)), tmp_path / "ckpt_0002")
    resumed = adam(4, root_output_dir=tmp_path)
    np.testing.assert_array_equal(toy.flat(resumed), toy.flat(adam(4)))


@pytest.mark.parametrize(
    ("changes", "advice"),
    [
        ({"model_fn": toy.uncompiled_model}, "must return a compiled model"),
        ({"model_fn": lambda: None}, "must return a"),
        ({"server_optimizer_fn": lambda: 0.5}, "is not an optimizer"),
        ({"rounds_per_eval": -1, "metrics_hook": print}, "rounds_per_eval must be"),
        ({"metrics_hook": [print]}, "metrics_hook must take"),
    ],
)
def test_a_mistake_is_explained_before_anything_is_written(changes, advice, tmp_path):
    arguments = {
        "model_fn": toy.model_fn,
        "server_optimizer_fn": toy.server_optimizer_fn("sgd"),
        "client_datasets_fn": toy.client_datasets_fn,
        "root_output_dir": tmp_path,
    }
    with pytest.raises(fedtrain.UsageError, match=advice):
        training_loops.federated_averaging_training_loop(**arguments | changes)
    assert not os.listdir(tmp_path)
