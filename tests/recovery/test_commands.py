"""`fedtrain status` and `fedtrain verify`, and reading a run without its lock."""

import json
import os
import subprocess
import sys

import pytest

import fedtrain
from fedtrain.checkpoint.errors import NoCheckpointError
from fedtrain.checkpoint.reading import find_checkpoint, load_checkpoint
from tests.recovery import jobs, toy
from tests.support import REPO, run_cli, snapshot

pytestmark = pytest.mark.usefixtures("both_formats_slowly")


def as_json(*arguments, status=0):
    text = run_cli(*arguments, "--json", status=status).stdout
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def test_a_sound_run_wherever_it_is_moved_and_whatever_its_prefix(run, tmp_path):
    toy.train(run, 3, checkpoint_prefix="step-", hooks=[lambda *_: {"auc": float("nan")}])
    moved = run.rename(tmp_path / "moved")
    assert "Sound: 4 of 4." in run_cli("verify", moved).stdout
    assert "Sound: 1 of 1." in run_cli("verify", moved / "step-000002").stdout
    assert "3 of 3 is saved" in run_cli("status", moved).stdout
    status = as_json("status", moved)
    assert (status["status"], status["round"], status["damaged"]) == ("finished", 3, {})
    assert status["metrics"]["auc"] is None
    assert status["metrics"]["train/loss"] == float(toy.table(moved)[-1]["train/loss"])


def test_status_leaves_details_to_json_and_dates_older_metrics(run):
    def evaluate(state, metrics, round_num):
        return {"eval/accuracy": 0.5, "eval/num_examples": 9} if round_num == 2 else None

    toy.train(run, 3, hooks=[evaluate])
    text = run_cli("status", run).stdout
    assert "eval/accuracy  0.5 (round 2)" in text and text.count("(round") == 1
    assert "num_examples" not in text and "1 more" in text
    status = as_json("status", run)
    assert status["metrics"]["eval/num_examples"] == 9
    assert status["metric_rounds"]["eval/num_examples"] == 2


def test_damage_is_reported_and_left_in_place(run):
    toy.train(run, 4)
    toy.damage(run, 4)
    toy.damage(run, 1, "history.jsonl")
    before = snapshot(run)
    report = as_json("verify", run, status=1)
    assert not report["ok"]
    assert [found["round"] for found in report["checkpoints"] if found["reason"]] == [1, 4]
    assert "history.jsonl does not match" in run_cli("verify", run, status=1).stdout
    status = as_json("status", run)
    assert (status["status"], status["round"]) == ("interrupted", 3)
    assert list(status["damaged"]) == ["ckpt_000004"]
    assert load_checkpoint(run).round_num == 3
    assert snapshot(run) == before


def test_a_run_with_nothing_sound(run):
    toy.train(run, 0)
    toy.damage(run, 0)
    assert "no checkpoint is sound" in run_cli("status", run, status=1).stdout
    assert find_checkpoint(run) is None
    with pytest.raises(OSError, match="none is sound"):
        load_checkpoint(run)


def test_a_stopped_run(run):
    toy.train(run, 5, hooks=[lambda *_: fedtrain.STOP])
    assert "stopped by a hook" in run_cli("status", run).stdout


@pytest.mark.parametrize("command", ["status", "verify"])
def test_a_folder_that_is_no_run(run, command):
    assert "no run at" in run_cli(command, run, status=2).stderr
    assert not run.exists()
    toy.train(run, 0)
    if command == "status":
        assert run_cli(command, run.parent).stdout.splitlines()[1].startswith(f"{run}  finished")
    else:
        assert f"Did you mean {run}?" in run_cli(command, run.parent, status=2).stderr


def test_a_round_that_was_not_kept_lists_those_that_were(run):
    toy.train(run, 5, keep_checkpoints=2)
    with pytest.raises(NoCheckpointError, match="It has rounds 0, 4, 5"):
        load_checkpoint(run, 2)


def test_a_job_that_saves_and_prunes_never_looks_damaged(parent, run):
    job = parent.start(jobs.train, run, 10**6, keep_checkpoints=2)
    job.wait_for("Deleted")
    for _ in range(60):
        assert as_json("verify", run)["ok"]
        status = as_json("status", run)
        assert (status["status"], status["damaged"]) == ("running", {}) and status["round"] > 0
    job.send(15)
    assert job.wait() == 143


def test_a_reader_that_a_job_overtakes_does_not_fall_back_to_round_0(run, monkeypatch):
    toy.train(run, 3, keep_checkpoints=2)
    listdir = os.listdir

    def overtaken(path):
        names = listdir(path)
        monkeypatch.setattr(os, "listdir", listdir)
        toy.train(run, 6, keep_checkpoints=2)
        return names

    monkeypatch.setattr(os, "listdir", overtaken)
    assert find_checkpoint(run, prefix="ckpt_").round_num == 6


def test_the_loop_and_these_commands_load_nothing_heavy(run):
    script = f"""
import sys
from fedtrain.cli.main import run_command
from tests.recovery import toy
toy.train({str(run)!r}, 2)
assert [run_command([name, {str(run)!r}]) for name in ("status", "verify")] == [0, 0]
assert not {{"tensorflow", "keras", "pandas", "fsspec"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], cwd=REPO, check=True, capture_output=True)
