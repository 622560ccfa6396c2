"""--trackers=mlflow on a real local store."""

import math
import random
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest

import fedtrain
from fedtrain.core.settings import OnChange
from fedtrain.hooks.trackers.hook import Trackers
from fedtrain.loop.hook_protocol import HookError
from tests.queue.processes import has_gone
from tests.queue.toy_job import PAUSE_AT, ROUNDS
from tests.queue.tracked import Experiment
from tests.queue.waiting import wait_until
from tests.recovery import toy
from tests.support import run_cli

TOY = (sys.executable, "-m", "tests.queue.toy_job", "run", "--trackers", "mlflow")


def train(rounds, *hooks, folder="run", **settings):
    config = {name: (value, OnChange.FREE) for name, value in settings.items()}
    toy.train(folder, rounds, hooks=[*hooks, Trackers(["mlflow"])], config=config)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_job_that_is_ended_says_so_and_the_next_repeats_no_round(experiment, number):
    with subprocess.Popen(TOY) as job:
        try:
            wait_until(lambda: experiment.has_reached(PAUSE_AT - 1), "the rounds so far")
            assert experiment.outcome() == ("RUNNING", "running")
        finally:
            (worker,) = psutil.Process(job.pid).children()
            worker.terminate()  # A scheduler signals every process of a job.
            job.send_signal(number)
    wait_until(lambda: has_gone(worker), "the tracker's process to leave")
    assert experiment.outcome() == ("KILLED", "interrupted")

    if number == signal.SIGTERM:  # It saved, so rounds are replayed only after a fallback.
        toy.damage("run", PAUSE_AT - 1)
    train(ROUNDS)
    toy.assert_ends_like_an_unbroken_run("run", ROUNDS)
    experiment.assert_matches("run")
    assert experiment.outcome() == ("FINISHED", "finished")


def test_outcomes_and_changed_settings_are_kept_in_one_run(experiment):
    def fail(state, metrics, round_num):
        assert round_num < 3

    def changed():
        return {k: v for k, v in experiment.only_run().data.tags.items() if ".changed." in k}

    with pytest.raises(HookError):
        train(5, fail, rate=0.1, layers=("a", "b,c"), note=None)
    assert experiment.outcome() == ("FAILED", "failed")
    first = {"process.size": "8", "rate": "0.1", "layers": 'a,"b,c"', "note": ""}
    assert experiment.only_run().data.params == first

    train(4, rate=0.2, added=True)
    assert experiment.only_run().data.params == {**first, "added": "true"}
    assert changed() == {"fedtrain.changed.rate": "0.2"}

    train(9, lambda state, metrics, round_num: fedtrain.STOP if round_num == 6 else None, rate=0.1)
    assert changed() == {}
    assert experiment.outcome() == ("FINISHED", "stopped")
    experiment.assert_matches("run")


def test_a_finished_run_catches_up_once_and_the_generators_are_left_alone(experiment):
    toy.train("run", 450, rounds_per_checkpoint=0)
    before = (random.getstate(), np.random.get_state()[1].tolist())
    train(450)
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before
    ended = experiment.only_run().info.end_time
    train(450)
    experiment.assert_matches("run")
    assert experiment.only_run().info.end_time == ended
    assert experiment.outcome() == ("FINISHED", "finished")


def test_odd_names_and_values_arrive(experiment, caplog):
    names = ["top@5", "top#5", "/a//b/", "../up", "", "x" * 300, "größe", "bad\udcff", ".", "a\nb"]

    def odd(state, metrics, round_num):
        others = {"nan": math.nan, "inf": math.inf, "huge": -(10**400), "text": "a", "none": None}
        return {**{name: 100 + place for place, name in enumerate(names)}, **others, "true": True}

    train(1, odd, **{"rate (%)": "\udcff" + "y" * 9000})
    assert not caplog.records
    run = experiment.only_run().data
    by_value = {value: name for name, value in run.metrics.items()}
    assert all(100 + place in by_value for place in range(len(names)))
    assert by_value[100].startswith("top_5_") and by_value[106] == "größe"
    assert [math.isnan(value) for _, value in experiment.points("nan")] == [True, True]
    assert run.metrics["inf"] > 1e308 and run.metrics["huge"] < -1e308 and run.metrics["true"] == 1
    assert [text[:3] for name, text in run.params.items() if name.startswith("rate")] == ["?yy"]


def test_the_flag_tracks_whole_rows_and_gives_a_fork_a_run_of_its_own(experiment, backend):
    flags = ("--model=linear", "--trackers=mlflow", "--best_metric=train/loss")
    run_cli("train", *flags, "--exp_name=parent", "--total_rounds=2")
    fork = ("--init_from=runs/parent", "--init_keep=metrics")
    run_cli("train", *flags, *fork, "--exp_name=fork", "--total_rounds=4")
    runs = experiment.runs()
    assert [run.info.run_name for run in runs] == ["parent", "fork"]
    for run in runs:
        experiment.assert_matches(f"runs/{run.info.run_name}", run)
        assert run.data.params["model"] == "linear"


@pytest.mark.parametrize("library", ["mlflow", "wandb"])
def test_a_missing_extra_is_named_before_anything_is_written(
    backend, library, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, library, None)
    refused = run_cli("train", "--model=linear", f"--trackers={library}", status=2)
    assert f'pip install ".[{library}]"' in refused.stderr
    assert (
        run_cli("sweep", "--seeds=0", f"--trackers={library}", status=2).stderr
        == refused.stderr[refused.stderr.index("error: ") :]
    )
    assert not list(tmp_path.iterdir())


def test_the_finished_cells_of_a_sweep_catch_up(experiment, backend):
    words = ["sweep", "--seeds=0", "--model=linear", "--total_rounds=2"]
    words.append("--hooks=tests.queue.waiting:Patient")
    run_cli(*words, "--cell=0")
    run_cli(*words, "--trackers=mlflow")
    experiment.assert_matches("runs/sweep/seed=0")


def test_a_run_whose_id_was_never_saved_leaves_no_orphan(experiment):
    def fail(state, metrics, round_num):
        raise ValueError

    with pytest.raises(HookError):
        toy.train("run", 3, hooks=[Trackers(["mlflow"]), fail])
    assert not experiment.runs()


def test_runs_that_start_together_share_a_new_store(experiment, tmp_path, monkeypatch):
    store = f"sqlite:///{tmp_path}/new.db"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store)
    jobs = []
    for cell in "abc":
        (tmp_path / f"run{cell}.paused").touch()
        jobs.append(subprocess.Popen([*TOY, f"--cell={cell}"]))
    assert [job.wait() for job in jobs] == [0, 0, 0]
    shared = Experiment(store, experiment.name)
    assert sorted(run.info.run_name for run in shared.runs()) == ["runa", "runb", "runc"]
    for run in shared.runs():
        shared.assert_matches(run.info.run_name, run)
