"""`fedtrain.train`, and the absl binaries."""

import json
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import fedtrain
from tests.support import BACKEND, REPO, read_results, run_cli

pytestmark = pytest.mark.usefixtures("here")


def run_binary(name, *flags):
    command = [sys.executable, REPO / "experiments" / name, *flags]
    environment = {**os.environ, "PYTHONPATH": str(REPO)}
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.slow
def test_train_takes_a_data_frame_a_function_and_hooks(backend, patients):
    import keras

    def net():
        return keras.Sequential([keras.layers.Dense(4, "relu"), keras.layers.Dense(1)])

    def train(total_rounds):
        return fedtrain.train(
            data=pd.read_csv(patients),
            client_column="site",
            label_column="outcome",
            drop_columns=["id", "cost"],
            model=net,
            hooks=[lambda state, metrics, round_num: rounds.append(round_num)],
            exp_name="frame",
            total_rounds=total_rounds,
        )

    rounds = []
    train(2)
    assert train(30).round_num == 30
    assert rounds == list(range(31))
    assert "Run that program again" in run_cli("resume", "runs/frame", status=2).stderr
    assert json.loads(run_cli("evaluate", "runs/frame", patients, "--json").stdout)["auc"] > 0.9


def test_train_refuses_an_unknown_setting(here):
    with pytest.raises(fedtrain.UsageError, match="Did you mean --total_rounds"):
        fedtrain.train(total_round=3)
    assert not list(here.iterdir())


@pytest.mark.slow
def test_the_example_binary_trains_its_own_model_with_its_hook(backend):
    import keras

    done = run_binary(
        "own_model.py", "--total_rounds=3", "--server_adam_beta_1=0.5", f"--backend={BACKEND}"
    )
    assert done.returncode == 0, done.stderr
    assert "server_optimizer=adam" in done.stderr
    assert "server_adam_beta_1=0.5" in done.stderr
    model = keras.models.load_model("runs/own_model/model.keras")
    norm = np.linalg.norm(np.concatenate([np.ravel(w) for w in model.trainable_weights]))
    assert float(read_results("runs/own_model")[3]["model/weight_norm"]) == pytest.approx(norm)


def test_a_binary_explains_a_mistake_as_the_command_does(here):
    done = run_binary("train.py", "--model=cnm")
    assert (done.returncode, done.stderr) == (2, run_cli("train", "--model=cnm", status=2).stderr)
    assert not list(here.iterdir())
