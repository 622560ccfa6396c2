"""Saved results go back to the hook that made them, and hooks learn their run."""

import signal

import pytest

import fedtrain
from fedtrain.checkpoint.reading import load_checkpoint
from tests.recovery import toy

pytestmark = pytest.mark.usefixtures("both_formats_slowly")


class Sum:
    def __init__(self, step):
        self.step, self.results = step, 0

    def __call__(self, state, metrics, round_num):
        self.results += self.step


class Renamed(Sum):
    pass


def sums(run, rounds, *hooks):
    fedtrain.run(toy.Toy(), toy.noise, rounds, run, hooks=hooks)
    return [hook.results for hook in hooks]


def test_hooks_of_one_class_keep_their_own_when_left_out_added_or_reordered(run, log):
    assert sums(run, 2, Sum(1), Sum(100)) == [3, 300]
    assert sums(run, 3, Sum(100)) == [400]
    assert "No hook of this job is known to be Sum," in log.text
    assert sums(run, 4, Sum(100), Sum(7), Sum(1)) == [500, 7, 4]
    assert sums(run, 5, Sum(1), Sum(100), Sum(7)) == [5, 600, 14]


def test_hooks_that_cannot_be_told_apart_get_nothing_when_one_is_missing(run, log):
    assert sums(run, 1, Sum(1), Sum(1)) == [2, 2]
    assert sums(run, 2, Sum(1), Sum(1)) == [3, 3] and "No hook" not in log.text
    assert sums(run, 3, Sum(1)) == [1] and log.text.count("No hook") == 2
    assert sums(run, 4, Sum(1)) == [2] and log.text.count("No hook") == 2


def test_the_only_hook_of_its_class_keeps_its_results_under_new_arguments(run):
    sums(run, 2, Sum(1))
    assert sums(run, 3, Sum(10)) == [13]


def test_the_advice_for_a_renamed_hook_works(run, log):
    sums(run, 2, Sum(1))
    assert sums(run, 3, Renamed(1)) == [1] and "name = 'Sum'" in log.text
    hook = Renamed(1)
    hook.name = "Sum"
    assert sums(run, 4, hook) == [4]


class Watcher:
    def __init__(self, act=None):
        self.act, self.calls = act, []

    def on_open(self, run):
        self.run = run
        self.calls.append(("on_open", [row["round"] for row in run.rows], run.outcome))

    def on_start(self, round_num):
        self.calls.append(("on_start", round_num))

    def __call__(self, state, metrics, round_num):
        return self.act() if self.act and round_num == 2 else None

    def close(self):
        self.calls.append(("close", self.run.rows[-1]["round"], self.run.outcome))


@pytest.mark.parametrize(
    ("act", "last", "outcome"),
    [
        (None, 4, "finished"),
        (lambda: fedtrain.STOP, 2, "stopped"),
        (lambda: signal.raise_signal(signal.SIGTERM), 2, "interrupted"),
        (lambda: 1 / 0, 1, "failed"),
    ],
)
def test_a_hook_learns_its_run_and_the_outcome(run, act, last, outcome):
    first, second = Watcher(act), Watcher()
    try:
        toy.train(run, 4, hooks=[first])
    except (SystemExit, fedtrain.FedtrainError):
        assert outcome in ("interrupted", "failed")
    assert first.calls == [("on_open", [], None), ("on_start", 0), ("close", last, outcome)]
    assert (first.run.name, first.run.folder) == ("run", str(run))
    assert first.run.settings == {"process.size": 8}

    toy.train(run, 4, hooks=[second])
    assert second.calls[:2] == [("on_open", list(range(last + 1)), None), ("on_start", last)]
    assert second.run.id == first.run.id == load_checkpoint(run).run_id


def test_a_run_without_a_folder_has_an_id_of_its_own():
    watchers = [Watcher(), Watcher()]
    for watcher in watchers:
        toy.train(None, 1, hooks=[watcher])
    assert watchers[0].run.folder is None and watchers[0].run.id != watchers[1].run.id
