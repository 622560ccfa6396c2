"""A run whose end is moved, earlier or later, equals an unbroken run of its final length."""

import json
import signal

import numpy as np
import pytest

import fedtrain
from fedtrain.checkpoint.reading import load_checkpoint
from tests.recovery import histories, jobs, toy
from tests.support import BACKEND, read_results, run_cli


def train(folder, total_rounds, stop_in=None, **flags):
    def stop(state, metrics, round_num):
        if round_num == stop_in:
            signal.raise_signal(signal.SIGTERM)

    folder.mkdir(exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        fedtrain.train(
            **{"exp_name": "run", "model": "linear", "backend": BACKEND, "num_clients": 4},
            **{"rounds_per_eval": 10, "best_metric": "accuracy", "total_rounds": total_rounds},
            hooks=[histories.Scores(), stop],
            **flags,
        )
    return folder / "runs/run"


@pytest.mark.slow
def test_ending_where_it_was_preempted_scores_that_round(backend, tmp_path, capsys):
    with pytest.raises(SystemExit):
        train(tmp_path / "cut", 50, stop_in=9)
    first_line = next(x for x in capsys.readouterr().err.splitlines() if x.startswith("Round 1/"))
    assert first_line.endswith("(round 0)")
    run = train(tmp_path / "cut", 9)
    assert float(read_results(run)[9]["eval/accuracy"]) > 0.5
    assert json.loads(run_cli("status", run, "--json").stdout)["status"] == "finished"
    assert histories.contents(run) == histories.contents(train(tmp_path / "whole", 9))


@pytest.mark.slow
def test_an_extended_run_forgets_the_evaluation_of_its_first_end(backend, tmp_path):
    flags = {"client_learning_rate": 0.5, "client_batch_size": 50}
    short = train(tmp_path / "cut", 3, **flags)
    assert load_checkpoint(short).hook_results["best_model"]["round"] == 3
    run = train(tmp_path / "cut", 8, **flags)
    assert [row["round"] for row in read_results(run) if row["eval/loss"]] == ["0", "8"]
    assert histories.contents(run) == histories.contents(train(tmp_path / "whole", 8, **flags))


@pytest.mark.slow
def test_results_too_large_to_copy_still_get_their_last_evaluation(backend, tmp_path, monkeypatch):
    monkeypatch.setattr("fedtrain.loop.last_finished._FIRST_ALLOWANCE_SECS", -100)
    with pytest.raises(SystemExit):
        train(tmp_path, 50, stop_in=3)
    saved = load_checkpoint(train(tmp_path, 3))
    assert saved.finished and saved.hook_results["best_model"]["round"] == 3
    assert saved.hook_results["Scores"]["calls"] == 4


def test_a_2019_hook_is_not_left_with_the_first_ends_call(tensorflow, run):
    from tests.legacy import toy as legacy

    class Rounds:
        results = ()

        def __call__(self, state, metrics, round_num):
            self.results = (*self.results, round_num)

    for total, expected in ((3, (0, 2, 3)), (5, (0, 2, 4, 5))):
        fedtrain.training_loops.federated_averaging_training_loop(
            *(legacy.model_fn, legacy.server_optimizer_fn("sgd"), legacy.client_datasets_fn),
            *(total, 2, hook := Rounds()),
            root_output_dir=run,
            exp_name=None,
        )
        assert hook.results == expected


def interrupted_at_2(run):
    with pytest.raises(ZeroDivisionError):
        toy.train(run, 9, cohort=lambda r: toy.noise(r) + 0 / (3 - r))


def test_a_crash_while_the_end_is_saved_again_loses_nothing(parent, tmp_path):
    for number in range(200):
        interrupted_at_2(run := tmp_path / str(number))
        status = parent.start(jobs.crash_at_operation, run, 2, number).wait()
        assert 2 in toy.sound_rounds(run)
        toy.train(run, 2, cohort=None)
        toy.assert_ends_like_an_unbroken_run(run, 2)
        if not status:
            break
    assert 20 < number < 199


def test_saving_the_end_again_keeps_a_users_file_in_that_checkpoint(run):
    interrupted_at_2(run)
    (run / "ckpt_000002/notes.txt").write_text("mine")
    toy.train(run, 2)
    assert (run / "quarantine/ckpt_000002/notes.txt").read_text() == "mine"


@pytest.mark.parametrize("size", [8, 2**21])
@pytest.mark.parametrize("ending", ["signal", "error"])
def test_half_a_round_is_never_saved(run, size, ending):
    class EveryFifth:
        def initialize(self):
            return {"a": np.zeros(size), "b": np.zeros(1)}

        def next(self, state, round_num):
            if round_num % 5:
                return {name: array + 1 for name, array in state.items()}, {}
            state["a"] += 1
            if round_num == 10:
                signal.raise_signal(signal.SIGTERM) if ending == "signal" else 1 / 0
            state["b"] += 1
            return dict(state), {}

    with pytest.raises((SystemExit, ZeroDivisionError)):
        fedtrain.run(EveryFifth(), int, 20, run, rounds_per_checkpoint=4)
    saved = load_checkpoint(run)
    assert saved.round_num == saved.state["a"][0] == saved.state["b"][0]
    assert saved.round_num >= (9 if size == 8 else 8)


@pytest.mark.slow
def test_half_a_round_of_an_algorithm_that_changes_client_states_in_place(backend, tmp_path):
    class Counting(fedtrain.FedAvg):
        fails_in = 5

        def client_update(self, client, server_state, client_state):
            state = {"rounds": 0} if client_state is None else client_state
            state = state if client.round_num == 5 else dict(state)
            state["rounds"] += 1
            assert client.round_num != self.fails_in
            return fedtrain.ClientUpdate(client.train().delta, state=state)

    flags = {"algorithm": Counting, "model": "linear", "num_clients": 2, "backend": BACKEND}
    flags |= {"root_output_dir": tmp_path, "total_rounds": 6, "rounds_per_eval": 0}
    with pytest.raises(AssertionError):
        fedtrain.train(**flags, rounds_per_checkpoint=3)
    Counting.fails_in = None
    states = fedtrain.train(**flags).algorithm_state["clients"]
    assert list(states.values()) == [{"rounds": 6}] * 2


def test_ties_outlive_a_restart(run):
    def initialize():
        matrix, log = np.arange(6.0).reshape(2, 3), []
        return {
            "w": matrix,
            "same": matrix,
            "t": matrix.T,
            "back": matrix[0, ::-1],
            "l": [log, log],
        }

    def step(state, round_num):
        state["w"] += 1
        state["l"][0].append(round_num)
        return state, {}

    for total in (2, 5):
        state = fedtrain.run(toy.process_of(initialize, step), int, total, run)
    assert state["same"].tolist() == state["t"].T.tolist() == [[5, 6, 7], [8, 9, 10]]
    assert state["back"].tolist() == [7, 6, 5] and state["l"][1] == [1, 2, 3, 4, 5]


def test_a_hook_that_changes_directory_moves_nothing(backend, tmp_path, monkeypatch):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path)
    hooks = [lambda *_: monkeypatch.chdir(elsewhere)]
    flags = {"model": "linear", "total_rounds": 3, "rounds_per_checkpoint": 1, "backend": BACKEND}
    fedtrain.train(exp_name="run", hooks=hooks, keep_checkpoints=2, **flags)
    assert toy.sound_rounds(tmp_path / "runs/run") == [0, 2, 3]
    assert (tmp_path / "runs/run/model.keras").exists() and not list(elsewhere.iterdir())
