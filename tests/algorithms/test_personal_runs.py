"""Personal models and attacks through the command line, scored again here with NumPy."""

import csv
import io
import json
import re
import signal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedtrain
from tests.algorithms import normed, own_parts, problem
from tests.algorithms.problem import bits, flat, vector
from tests.gpu import programs
from tests.support import documented_rng, read_results, run_cli, start_cli

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("backend")]

IDS = ["a", "b", "c", "d"]
USUAL = "train", "--data=train.npz", "--test_data=test.npz", f"--model={problem.__file__}:network"
USUAL += "--exp_name=run", "--total_rounds=2", "--rounds_per_eval=1", "--rounds_per_checkpoint=1"


def rows_of(client, first=0):
    x, y = problem.digits()
    rows = slice(first + IDS.index(client), first + 160, 4)
    return x[rows], y[rows]


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, y = problem.digits()
    for name, rows in (("train", slice(160)), ("test", slice(160, 320))):
        np.savez(name, x=x[rows], y=y[rows], client=np.tile(IDS, 40))
    return lambda *flags, status=0: run_cli(*USUAL, *flags, status=status)


def loss_of(w, client):
    return problem.loss_and_gradient(w, *rows_of(client, 160))[0]


def with_own_head(state, client):
    own = state.algorithm_state["personal"].get(client, {})
    return flat((state.model.trainable | own).values())


def blended(state, client):
    own = state.algorithm_state["clients"].get(client)
    return vector(state) if own is None else 0.25 * vector(state) + 0.75 * flat(own)


@pytest.mark.parametrize(
    ("flags", "model_of"),
    [
        (["--algorithm=fedper", "--finetune_epochs=1"], with_own_head),
        ([f"--algorithm={own_parts.__file__}:Blend", "--blend_share=0.75"], blended),
    ],
    ids=["fedper", "own"],
)
def test_each_client_is_scored_exported_and_predicts_with_its_own_model(
    train, keras, flags, model_of
):
    train(*flags, "--clients_per_round=3")
    state, row = fedtrain.load("runs/run", round=1).state, read_results("runs/run")[1]
    losses = [loss_of(model_of(state, client), client) for client in IDS]
    assert float(row["eval/loss"]) == pytest.approx(np.mean(losses), rel=1e-5)
    assert float(row["eval/num_personal_models"]) == 3
    scores = pd.read_csv("runs/run/clients.csv").query("round == 1 and split == 'eval'")
    assert scores["loss"].tolist() == pytest.approx(losses, rel=1e-5)
    if model_of is blended:
        expected = np.mean([loss_of(vector(state), client) for client in IDS])
        assert float(row["eval/global/loss"]) == pytest.approx(expected, rel=1e-5)
    else:  # The server's model has no trained head.
        assert "eval/global/loss" not in row
        tuned = []
        for client in IDS:
            w, own = model_of(state, client), fedtrain.ArrayClient(client, *rows_of(client))
            order = documented_rng(0, 1, client, "shuffle").permutation(40)
            tuned.append(loss_of(w + problem.local_sgd(w, own, 0.1, order=order)[0], client))
        assert float(row["after_finetune/loss"]) == pytest.approx(np.mean(tuned), rel=1e-5)
        run_cli("report", "runs/run")
        assert "its own personal model" in Path("runs/run/report.html").read_text()

    trained = pd.read_csv("runs/run/participation.csv").query("round == 1")["client_id"].tolist()
    (untrained,) = {*IDS} - {*trained}
    earlier, w = ("runs/run", "--round=1"), model_of(state, trained[0])
    found = json.loads(run_cli("evaluate", *earlier, "--json").stdout)
    assert found["loss"] == pytest.approx(np.mean(losses), rel=1e-5)
    path = run_cli("export", *earlier, f"--client={trained[0]}").stdout.strip()
    np.testing.assert_allclose(flat(keras.saving.load_model(path).get_weights()), w, atol=1e-6)
    printed = run_cli("predict", *earlier, "test.npz", f"--client={trained[0]}").stdout
    classes = problem.forward(w, problem.digits()[0][160:320])[1].argmax(1)
    predictions = [row["prediction"] for row in csv.DictReader(io.StringIO(printed))]
    assert predictions == [*map(str, classes)]
    assert (
        "no model of its own"
        in run_cli("export", *earlier, f"--client={untrained}", status=2).stderr
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--algorithm={}:Careless"], r"Careless.personal_weights.*\n  at .*own_parts.py"),
        (["--attack={}:Cropping"], "Cropping.trigger, '3', is none of the model's"),
        (["--attack={}:Cropping", "--cropping_width=3"], "Cropping.trigger gave the shapes"),
    ],
)
def test_a_mistake_that_scoring_meets_is_told_with_the_methods_name(train, flags, message):
    flags = [flag.format(own_parts.__file__) for flag in flags]
    assert re.search(message, train("--clients_per_round=3", *flags, status=1).stderr)


def test_a_killed_run_goes_on_with_all_that_clients_and_attackers_keep(train):
    flags = f"--model={normed.__file__}:network", f"--hooks={programs.__file__}:killer"
    flags += "--algorithm=ditto", "--aggregator=top_k", f"--attack={own_parts.__file__}:Echo"
    flags += "--clients_per_round=3", "--total_rounds=5"
    with start_cli(*USUAL, *flags, env={"KILL_AT": "4"}) as job:
        log = job.communicate()[1]
    assert job.returncode == -signal.SIGKILL, log
    assert "Round 1/" not in train(*flags).stderr
    train(*flags, "--exp_name=unbroken")

    resumed, unbroken = Path("runs/run"), Path("runs/unbroken")
    assert bits(fedtrain.load(resumed).state) == bits(fedtrain.load(unbroken).state)
    assert read_results(resumed) == read_results(unbroken)
    for name in ("clients.csv", "participation.csv"):
        assert (resumed / name).read_bytes() == (unbroken / name).read_bytes()


def test_attackers_are_marked_and_a_backdoor_is_scored(train):
    flags = "--backdoor_target=3", "--backdoor_trigger_value=1.5", "--attacker_fraction=0.5"
    train("--attack=backdoor", "--clients_per_round=4", "--total_rounds=3", *flags)
    marks = pd.read_csv("runs/run/participation.csv").groupby("client_id")["attacker"].mean()
    assert sorted(marks) == [0, 0, 1, 1]

    x, y = (part[160:320].copy() for part in problem.digits())
    x[:, :3] = 1.5
    classes = problem.forward(vector(fedtrain.load("runs/run").state), x[y != 3])[1].argmax(1)
    row = read_results("runs/run")[-1]
    assert 0 < np.mean(classes == 3) < 1
    assert float(row["eval/backdoor_success_rate"]) == pytest.approx(np.mean(classes == 3))
    assert float(row["train/num_attackers"]) == 2
