"""`status` and `report` over folders of runs, and `fedtrain.load`."""

import csv
import json
import os
import shutil
import time

import numpy as np
import pytest

import fedtrain
from tests.recovery import toy
from tests.support import BACKEND, REPO, read_results, run_cli, run_python

STORED = REPO / "tests/releases/0.1.0/stored"


@pytest.fixture
def runs(tmp_path, monkeypatch):
    """A sweep, a run, a link to one, a damaged one, and things that are no runs."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(STORED / "sweep", "runs/sweep")
    shutil.copytree(STORED / "scaffold", "runs/deep/scaffold")
    shutil.copytree(STORED / "private", "elsewhere")
    os.symlink("../elsewhere", "runs/linked")
    os.symlink(".", "runs/loop")
    shutil.copytree(STORED / "flars", "runs/broken")
    for round_num in (0, 4):
        toy.damage("runs/broken", round_num)
    (tmp_path / "runs/notes.txt").write_text("mine")
    return tmp_path / "runs"


def test_status_has_a_row_for_each_run(runs):
    for total, last in ((9, 3), (9, 6)):
        with pytest.raises(ZeroDivisionError):
            toy.train("runs/cut", total, cohort=lambda r, last=last: 1 / (last + 1 - r))
    for path in (runs / "cut").rglob("*"):
        os.utime(path, (time.time() - 7500,) * 2)
    found = {s["run"]: s for s in json.loads(run_cli("status", "runs", "--json", status=1).stdout)}
    assert {name: each["status"] for name, each in found.items()} == {
        "runs/broken": "damaged",
        "runs/cut": "interrupted",
        **dict.fromkeys(("runs/deep/scaffold", "runs/linked"), "finished"),
        **{f"runs/sweep/aggregator={name},seed=0": "finished" for name in ("mean", "median")},
    }
    assert (found["runs/cut"]["restarts"], found["runs/cut"]["round"]) == (1, 6)

    words = ["runs/cut", "runs/linked", "runs/notes.txt"]
    header, cut, linked = map(str.split, run_cli("status", *words).stdout.splitlines())
    loss = float(read_results("runs/cut")[6]["train/loss"])
    assert header[:5] == ["run", "status", "round", "latest", "restarts"]
    assert " ".join(cut) == f"runs/cut interrupted 6 of 9 train/loss {loss:.4g} 1 2 h ago"
    assert linked[5:7] == [
        "eval/accuracy",
        f"{float(read_results('elsewhere')[4]['eval/accuracy']):.4g}",
    ]
    assert "no run at runs/typo" in run_cli("status", "runs/cut", "runs/typo", status=2).stderr


@pytest.mark.slow
def test_a_report_includes_linked_runs_and_names_a_damaged_one(runs):
    outcome = run_cli("report", "runs")
    assert "Leaving out a run" in outcome.stderr and "runs/broken" in outcome.stderr
    with open("runs/report/runs.csv", newline="") as file:
        assert {row["run"]: row["status"][:8] for row in csv.DictReader(file)} == {
            **{"broken": "damaged ", "deep/scaffold": "finished", "linked": "finished"},
            **{f"sweep/aggregator={name},seed=0": "finished" for name in ("mean", "median")},
        }
    assert "left out: broken." in (runs / "report.html").read_text()


@pytest.mark.slow
def test_the_advice_for_a_run_with_no_sound_checkpoint_works(tensorflow, runs):
    import shlex

    message = run_cli("resume", "runs/broken", "--allow_fresh_start", status=1).stderr
    words = shlex.split(message.split("`")[1])[1:]
    run_cli(*words, "--allow_fresh_start", f"--data={STORED.parent}/clinics.csv")
    assert toy.sound_rounds("runs/broken") == [0, 4]


def test_load_needs_no_framework():
    program = """
        import sys, fedtrain
        run = fedtrain.load(sys.argv[1])
        print(run.state.round_num, run.settings["server_optimizer"], run.results.shape[0])
        print({"keras", "tensorflow", "jax"} & set(sys.modules))
    """
    assert run_python(program, STORED / "adam").stdout.split() == ["4", "adam", "5", "set()"]


def test_load_gives_each_round_its_model(backend, tmp_path):
    flags = {"model": "linear", "total_rounds": 4, "best_metric": "train/loss", "best_mode": "max"}
    states = {}
    hooks = [lambda state, metrics, round_num: states.update({round_num: state})]
    fedtrain.train(
        root_output_dir=tmp_path,
        exp_name="run",
        rounds_per_checkpoint=2,
        backend=BACKEND,
        hooks=hooks,
        **flags,
    )
    for choice, round_num in (("latest", 4), (2, 2), ("best", 1)):
        run = fedtrain.load(tmp_path / "run", round=choice)
        assert run.state.round_num == round_num
        expected = states[round_num].model.trainable.values()
        for found, weight in zip(run.model().get_weights(), expected, strict=True):
            np.testing.assert_array_equal(found, weight)
    rows = read_results(tmp_path / "run", clocks=True)
    assert list(run.results.columns) == list(rows[0])
    assert list(run.results["eval/loss"]) == [float(row["eval/loss"]) for row in rows]
    with pytest.raises(fedtrain.UsageError, match="It has rounds 0, 2, 4"):
        fedtrain.load(tmp_path / "run", round=3)


@pytest.mark.slow
def test_users_names_for_clients_and_metrics_stay_what_they_are(keras, tmp_path):
    ids = ["None", "NA", "nan", "007", "7", "=a", "'=a", 'a, "b"', "1e3"]
    metrics = ["-log_lik", "a\nb", "'-x"]
    rng = np.random.default_rng(0)
    data = {name: (rng.normal(size=(10, 2)).astype("f"), rng.normal(size=10)) for name in ids}

    def model():
        net = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        net.compile(loss="mse", metrics=[keras.metrics.MeanAbsoluteError(name) for name in metrics])
        return net

    for total in (1, 2):
        fedtrain.train(
            data=data,
            model=model,
            holdout="examples",
            total_rounds=total,
            backend=BACKEND,
            root_output_dir=tmp_path,
            exp_name="run",
        )
    with open(tmp_path / "run/clients.csv", newline="") as file:
        header, *rows = csv.reader(file)
    assert len(set(header)) == len(header) and {"'-log_lik", "a\nb", "''-x"} <= set(header)
    assert len(rows) == 3 * len(ids) and all(all(row) and len(row) == len(header) for row in rows)

    from fedtrain.report.runs import load_runs

    ((_, run),) = load_runs([str(tmp_path / "run")], dict)
    assert sorted(run.client_scores["eval"].index) == sorted(ids)
    assert set(metrics) <= set(run.client_scores["eval"].columns)
    run_cli("report", tmp_path / "run", "--metric=eval/-log_lik")
    with open(tmp_path / "run/report/clients_-log_lik.csv", newline="") as file:
        assert {"None", "NA", "nan", "007", "7"} < {row["client"] for row in csv.DictReader(file)}
