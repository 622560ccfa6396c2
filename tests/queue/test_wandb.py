"""--trackers=wandb offline, read back from the files that `wandb sync` would upload."""

import contextlib
import dataclasses
import json
import logging
import math
import struct
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from fedtrain.checkpoint.reading import load_checkpoint
from fedtrain.core.settings import OnChange
from fedtrain.hooks.trackers.hook import Trackers
from fedtrain.loop.hook_protocol import HookError
from tests.queue.processes import has_gone, only_descendant
from tests.queue.toy_job import ROUNDS
from tests.queue.waiting import wait_until
from tests.recovery import toy

BLOCK = 32768


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WANDB_PROJECT", "lab")


def files():
    return sorted(Path("wandb").glob("offline-run-*/*.wandb"))


def records(path):
    """The file is a LevelDB log: pieces with a header of 7 bytes each, which stay within blocks."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, place, whole = path.read_bytes(), 7, b""
    while place + 7 <= len(content):
        _, size, kind = struct.unpack_from("<IHB", content, place)
        whole += content[place + 7 : place + 7 + size]
        place += 7 + size
        if (left := -place % BLOCK) < 7:
            place += left
        if kind in (1, 4):  # A whole record, or the last piece of one.
            yield Record.FromString(whole)
            whole = b""


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


@dataclasses.dataclass
class Logged:
    run: object = None
    exit_code: int | None = None
    rows: list = dataclasses.field(default_factory=list)
    summary: dict = dataclasses.field(default_factory=dict)


def read(path):
    logged = Logged()
    for record in records(path):
        if record.HasField("run"):
            logged.run = record.run
        elif record.HasField("exit"):
            logged.exit_code = record.exit.exit_code
        elif record.HasField("history"):
            logged.rows.append(values(record.history.item))
        logged.summary |= values(record.summary.update)
    return logged


def assert_holds_the_run(logged, folder):
    saved = load_checkpoint(folder)
    assert (logged.run.run_id, logged.run.project) == (saved.run_id, "lab")
    assert [row["_step"] for row in logged.rows] == list(range(saved.round_num + 1))
    assert [{k: v for k, v in row.items() if k[0] != "_"} for row in logged.rows] == saved.rows


def train(rounds, *hooks, folder="run", libraries=("wandb",), **settings):
    config = {name: (value, OnChange.FREE) for name, value in settings.items()}
    toy.train(folder, rounds, hooks=[*hooks, Trackers(libraries)], config=config)


@pytest.mark.parametrize("ending", ["kill", "terminate"])
def test_restarts_leave_one_whole_run(ending):
    command = [sys.executable, "-m", "tests.queue.toy_job", "run", "--trackers", "wandb"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as job:
        assert any("Tracked by wandb" in line for line in job.stderr)
        wait_until(Path("run.paused").exists, "the pause")
        helpers = psutil.Process(job.pid).children(recursive=True)
        for helper in helpers if ending == "terminate" else ():
            with contextlib.suppress(psutil.NoSuchProcess):  # It may have ended with its parent.
                helper.terminate()  # A scheduler signals every process of a job.
        getattr(job, ending)()
        job.stderr.read()
    wait_until(lambda: all(map(has_gone, helpers)), "wandb's processes to leave")
    if ending == "terminate":
        (logged,) = map(read, files())
        assert_holds_the_run(logged, "run")
        assert logged.summary["fedtrain/outcome"] == "interrupted"

    train(ROUNDS, rate=0.5)
    toy.assert_ends_like_an_unbroken_run("run", ROUNDS)
    (logged,) = map(read, files())
    assert_holds_the_run(logged, "run")
    assert values(logged.run.config.update)["rate"] == 0.5
    assert (logged.exit_code, logged.summary["fedtrain/outcome"]) == (0, "finished")


def test_the_run_is_written_again_if_wandbs_helper_dies(caplog):
    def kill_the_helper(state, metrics, round_num):
        if round_num == 3:
            wait_until(lambda: "Tracked by wandb" in caplog.text, "the first contact")
            only_descendant(lambda process: process.name() == "wandb-core").kill()

    caplog.set_level(logging.INFO, "fedtrain")
    train(5, kill_the_helper)
    (logged,) = map(read, files())
    assert_holds_the_run(logged, "run")


def test_a_failure_and_odd_metrics_arrive_beside_another_run_and_another_tracker(experiment):
    def odd(state, metrics, round_num):
        assert round_num < 2
        return {"_step": 77, "": 78, "nan": math.nan, "top@5": 1, "text": "a\udcff"}

    train(1, folder="other")
    with pytest.raises(HookError):
        train(3, odd, libraries=["wandb", "mlflow"])
    by_name = {logged.run.display_name: logged for logged in map(read, files())}
    assert_holds_the_run(by_name["other"], "other")
    logged = by_name["run"]
    assert (logged.exit_code, logged.summary["fedtrain/outcome"]) == (1, "failed")
    assert experiment.outcome() == ("FAILED", "failed")
    assert [row["_step"] for row in logged.rows] == [0, 1]
    row = logged.rows[1]
    assert math.isnan(row["nan"]) and (row["top@5"], row["text"]) == (1, "a?")
    assert {77, 78} <= set(row.values())
