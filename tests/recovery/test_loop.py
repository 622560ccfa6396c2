"""`fedtrain.run`: the order of a round, hooks and saves."""

import dataclasses
import errno
import gc
import os
import threading
import time

import numpy as np
import pandas as pd
import pytest

import fedtrain
from fedtrain.checkpoint.reading import load_checkpoint
from fedtrain.core.errors import FedtrainError, StorageError, UsageError
from fedtrain.loop import last_finished
from fedtrain.loop.views import View
from fedtrain.storage.local_folder import LocalFolder
from tests.recovery import toy

pytestmark = pytest.mark.usefixtures("both_formats_slowly")


def test_the_order_of_calls(run):
    calls = []

    class Follower(View):
        def on_start(self, round_num):
            calls.append(f"on_start {round_num}")

        def __call__(self, state, metrics, round_num):
            calls.append(f"hook {round_num}")

        def start(self, folder, checkpoint):
            calls.append(f"view {[row['round'] for row in checkpoint.rows]}")

        def add_row(self, row, checkpoint):
            calls.append(f"row {row['round']}")

        def finish(self, checkpoint):
            calls.append(f"finish {toy.sound_rounds(run)}")

        def close(self):
            calls.append("close")

    def cohort(round_num):
        calls.append(f"cohort {round_num}")
        return 0

    for rounds in (1, 2):
        toy.train(run, rounds, cohort=cohort, hooks=[Follower()], views=[Follower()])
    assert ", ".join(calls) == (
        "on_start 0, hook 0, view [0], cohort 1, hook 1, row 1, finish [0, 1], close, close, "
        "on_start 1, view [0, 1], cohort 2, hook 2, row 2, finish [0, 1, 2], close, close"
    )


def test_without_a_folder_nothing_is_written_and_any_state_will_do(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    process = toy.process_of(lambda: [threading.Lock()], lambda state, data: ([*state, data], {}))
    cohorts = {1: object(), 2: object()}
    assert fedtrain.run(process, cohorts.get, total_rounds=2)[1:] == [cohorts[1], cohorts[2]]
    assert os.listdir() == []


def test_round_0_and_the_last_are_always_saved(run):
    toy.train(run, 7, rounds_per_checkpoint=3)
    assert toy.sound_rounds(run) == [0, 3, 6, 7]
    assert load_checkpoint(run, 3).rows[-1]["round"] == 3


def test_a_stopped_run_stays_stopped(run):
    def stop_at_4(state, metrics, round_num):
        return fedtrain.STOP if round_num == 4 else None

    toy.train(run, 10, hooks=[stop_at_4], rounds_per_checkpoint=100)
    toy.train(run, 20, cohort=None)
    toy.assert_ends_like_an_unbroken_run(run, 4)


@pytest.mark.parametrize("process", [toy.Toy(), toy.InPlaceToy()])
def test_a_hook_that_raises_is_named_and_the_last_finished_round_kept(run, process):
    def fragile(state, metrics, round_num):
        return {"inverse_secs": 1 / (round_num - 7)}

    message = r"hook fragile failed in round 7: ZeroDivisionError.*test_loop.py, line"
    with pytest.raises(FedtrainError, match=message) as failure:
        toy.train(run, 10, process, [fragile], rounds_per_checkpoint=5)
    assert isinstance(failure.value.__cause__, ZeroDivisionError)
    assert toy.sound_rounds(run) == [0, 5, 6]
    toy.train(run, 10, process)
    toy.assert_ends_like_an_unbroken_run(run, 10)


def test_results_too_costly_to_copy_each_round_fall_back_further_but_exactly(run, monkeypatch):
    monkeypatch.setattr(last_finished, "_FIRST_ALLOWANCE_SECS", 1e-9)
    monkeypatch.setattr(last_finished, "_ALLOWANCE_SECS_PER_ROUND", 0)
    monkeypatch.setattr(last_finished, "_ALLOWANCE_SHARE", 0)
    with pytest.raises(FedtrainError):
        toy.train(run, 9, hooks=[lambda s, m, r: {"x_secs": 1 / (r - 7)}], rounds_per_checkpoint=0)
    assert toy.sound_rounds(run) == [0, 1]
    toy.train(run, 9)
    toy.assert_ends_like_an_unbroken_run(run, 9)


def test_slow_collections_of_garbage_do_not_count_as_costly_copies(run, monkeypatch):
    def a_second_for_each_collection():
        return sum(generation["collections"] for generation in gc.get_stats())

    monkeypatch.setattr(time, "thread_time", a_second_for_each_collection)
    thresholds = gc.get_threshold()
    gc.set_threshold(1, 10**6, 10**6)
    try:
        with pytest.raises(FedtrainError):
            toy.train(run, 9, hooks=[lambda s, m, r: {"x": 1 / (r - 7)}], rounds_per_checkpoint=0)
    finally:
        gc.set_threshold(*thresholds)
    assert toy.sound_rounds(run) == [0, 6]


def test_a_process_that_fails_halfway_through_its_state_saves_the_round_before(run):
    class Failing(toy.InPlaceToy):
        def halfway(self, noise):
            if noise == toy.noise(7):
                raise MemoryError

    with pytest.raises(MemoryError):
        toy.train(run, 10, Failing(), rounds_per_checkpoint=5)
    assert toy.sound_rounds(run) == [0, 5, 6]
    toy.train(run, 10)
    toy.assert_ends_like_an_unbroken_run(run, 10)


def test_saves_run_in_the_background_from_a_copy_one_at_a_time(run, monkeypatch):
    commit, trained_on, in_flight = LocalFolder.commit, threading.Event(), []

    def slow_commit(self, name, *arguments):
        in_flight.append(name)
        if name == "ckpt_000002":
            assert trained_on.wait(30), "the loop waited for the save"
        assert in_flight == [name]
        commit(self, name, *arguments)
        in_flight.pop()

    monkeypatch.setattr(LocalFolder, "commit", slow_commit)
    hook = lambda state, metrics, round_num: trained_on.set() if round_num == 4 else None  # noqa: E731
    toy.train(run, 4, toy.InPlaceToy(), [hook], rounds_per_checkpoint=2)
    assert (
        load_checkpoint(run, 2).state["weights"].tobytes()
        == toy.train(None, 2)["weights"].tobytes()
    )
    assert load_checkpoint(run, 2).hook_results["recorder"]["rounds"] == [0, 1, 2]


@pytest.mark.parametrize("failing", ["ckpt_000002", "ckpt_000005"])
def test_a_failed_save_is_never_passed_over(run, monkeypatch, failing):
    rename = os.rename

    def denied(source, target):
        if target.endswith(failing):
            raise PermissionError(errno.EACCES, "Permission denied")
        rename(source, target)

    monkeypatch.setattr(os, "rename", denied)
    with pytest.raises(StorageError, match=f"Could not save .*{failing}.*Permission denied"):
        toy.train(run, 5)
    assert toy.sound_rounds(run) == list(range(int(failing[-1])))


def test_an_unwritable_folder_fails_before_round_1(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StorageError, match="Cannot write to"):
        toy.train(tmp_path / "file/run", 3, cohort=None)


def test_a_dataframe_of_results_and_look_alike_hooks_come_back(run):
    class Table:
        def __init__(self, sign):
            self.sign, self.results = sign, pd.DataFrame()

        def __call__(self, state, metrics, round_num):
            row = pd.DataFrame({"round": [self.sign * round_num], "note": ["ok"]})
            self.results = pd.concat([self.results, row], ignore_index=True)

    toy.train(run, 2, hooks=[Table(1), Table(-1)])
    toy.train(run, 3)  # Results outlast a job that leaves their hook out.
    toy.train(run, 4, hooks=(hooks := [Table(1), Table(-1)]))
    assert [list(hook.results["round"]) for hook in hooks] == [[0, 1, 2, 4], [0, -1, -2, -4]]


@dataclasses.dataclass(frozen=True)
class Visit:
    count: int

    def again(self):
        return Visit(self.count + 1)


def test_a_state_may_grow_and_change_its_types(run):
    def step(state, client):
        state["visits"][client] = state["visits"].get(client, Visit(0)).again()
        loss = state["loss"] * 0.7 + np.float32(0.1)
        return {**state, "loss": loss, "seen": np.append(state["seen"], state["rng"].random())}, {}

    def initial():
        rng = np.random.default_rng(1)
        return {"visits": {0: Visit(0)}, "loss": 1.0, "seen": np.zeros(0), "rng": rng}

    process = toy.process_of(initial, step)
    fedtrain.run(process, lambda r: r % 3, 4, run)
    resumed, unbroken = (fedtrain.run(process, lambda r: r % 3, 8, path) for path in (run, None))
    assert resumed["visits"] == unbroken["visits"]
    assert repr(resumed["loss"]) == repr(unbroken["loss"])
    assert resumed["seen"].tobytes() == unbroken["seen"].tobytes()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep_checkpoints": 1}, "at least 2"),
        ({"on_corrupt": "ignore"}, "choices are delete, quarantine, fail"),
        ({"rounds_per_checkpoint": "5"}, "takes a whole number, not '5'"),
        ({"rounds_per_checkpoint": -1}, "at least 0"),
        ({"checkpoint_prefix": "../x"}, "without slashes"),
        ({"keep": 3}, "no argument 'keep'"),
        ({"rounds": -1}, "whole number"),
        ({"hooks": [toy.Recorder]}, "not a hook"),
        ({"hooks": [toy.Recorder()]}, "Two hooks are named 'recorder'"),
        ({"assets": {"tokenizer": print}}, "Cannot save assets/tokenizer"),
    ],
)
def test_a_mistake_is_explained_and_leaves_nothing(tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        toy.train(tmp_path / "runs/new", **{"rounds": 3, "cohort": None, **options})
    assert os.listdir(tmp_path) == []


def test_a_hook_that_returns_something_else_is_told_what_it_may(run):
    with pytest.raises(FedtrainError, match=r"returned a bool.*fedtrain\.STOP"):
        toy.train(run, 1, hooks=[lambda *_: True])
