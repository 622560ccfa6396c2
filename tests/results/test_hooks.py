import shutil

import numpy as np
import pytest

from fedtrain.checkpoint.reading import load_checkpoint
from fedtrain.hooks.client_table import ClientTable
from fedtrain.hooks.selection import Criterion, EarlyStopping, best_model
from fedtrain.loop.hook_protocol import STOP, RoundMetrics
from tests.results.support import read_table
from tests.support import read_results, run_cli, snapshot

OWN_HOOKS = """
import os

class Score:
    '''Appears in round 2, peaks in round 4, and fails when asked to.'''
    results = 0

    def __call__(self, state, metrics, round_num):
        self.results += 1
        if os.environ.get("FAIL_IN_ROUND") == str(round_num):
            raise KeyError("asked to")
        if round_num >= 2:
            seen = metrics["eval/loss"]
            return {"score": -abs(round_num - 4), "calls": self.results, "seen": seen}
"""


def read_tensorboard(run, reader=None):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return (reader or EventAccumulator(str(run / "tensorboard"))).Reload()


@pytest.fixture(scope="module")
def study(clinics, tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    (folder / "own.py").write_text(OWN_HOOKS)
    flags = [
        *("train", *clinics, f"--root_output_dir={folder}", f"--hooks={folder}/own.py:Score"),
        *("--total_rounds=20", "--rounds_per_checkpoint=2", "--client_dropout_rate=0.3"),
        *("--best_metric=score", "--best_mode=max", "--early_stopping_patience=3"),
    ]
    run_cli(*flags, "--exp_name=unbroken")
    return flags, folder / "unbroken"


def assert_same_records(run, unbroken):
    assert read_results(run) == read_results(unbroken)
    for name in ("clients.csv", "participation.csv"):
        assert (run / name).read_bytes() == (unbroken / name).read_bytes()
    scalars = read_tensorboard(run).Scalars("eval/loss")
    assert [(scalar.step, scalar.value) for scalar in scalars] == [
        (int(row["round"]), np.float32(row["eval/loss"])) for row in read_results(unbroken)
    ]
    best, expected = (best_model(load_checkpoint(r).hook_results) for r in (run, unbroken))
    np.testing.assert_equal(best, expected)


def test_a_users_late_metric_chooses_the_best_model_and_stops_the_run(study):
    _, run = study
    rows = read_results(run)
    assert [row["score"] for row in rows] == ["", "", "-2", "-1", "0", "-1", "-2", "-3"]
    assert all(row["seen"] == row["eval/loss"] for row in rows[2:])
    best = best_model(load_checkpoint(run).hook_results)
    assert best[:3] == (4, "score", 0)
    np.testing.assert_equal(best.weights, load_checkpoint(run, 4).state.model)


def test_the_client_files_add_up_to_the_results(study):
    _, run = study
    scores, sampled = read_table(run / "clients.csv"), read_table(run / "participation.csv")
    assert {row["client_id"] for row in scores} == {"north", "'=1+1", "007", "<b>$x_1$ & 50%</b>"}
    for row in read_results(run):
        own = [score for score in scores if score["round"] == row["round"]]
        accuracies = [float(score["accuracy"]) for score in own]
        sizes = [int(score["num_examples"]) for score in own]
        assert len(own) == 4
        assert float(row["eval/accuracy"]) == pytest.approx(np.average(accuracies, weights=sizes))
        assert float(row["eval/client_worst/accuracy"]) == min(accuracies)
        finished = [int(each["finished"]) for each in sampled if each["round"] == row["round"]]
        assert len(finished) == (4 if row["round"] != "0" else 0)
        assert sum(finished) == int(row["train/num_finished"] or 0)
    assert {row["finished"] for row in sampled} == {"0", "1"}


def test_a_rollback_leaves_one_record_a_round_and_patience_carries_over(study, tmp_path):
    flags, unbroken = study
    run = shutil.copytree(unbroken, tmp_path / "copy")
    watching = read_tensorboard(run)
    (run / "ckpt_000007" / "manifest.json").write_text("damaged")
    run_cli(*flags, f"--root_output_dir={tmp_path}", "--exp_name=copy")
    assert_same_records(run, unbroken)
    assert [s.step for s in read_tensorboard(run, watching).Scalars("eval/loss")] == [*range(8)]


@pytest.mark.slow
def test_a_hook_that_raises_is_named_and_the_last_finished_round_is_kept(study, monkeypatch):
    flags, unbroken = study
    run = unbroken.with_name("failing")
    monkeypatch.setenv("FAIL_IN_ROUND", "6")
    outcome = run_cli(*flags, "--exp_name=failing", status=1)
    assert "Score failed in round 6" in outcome.stderr
    assert load_checkpoint(run).round_num == 5
    assert read_table(run / "clients.csv")[-1]["round"] == "5"
    monkeypatch.delenv("FAIL_IN_ROUND")
    run_cli(*flags, "--exp_name=failing")
    assert_same_records(run, unbroken)


def test_a_finished_run_gets_its_files_back_and_tensorboard_has_the_settings(study, tmp_path):
    from tensorboard.plugins.hparams import metadata

    flags, unbroken = study
    run = shutil.copytree(unbroken, tmp_path / "copy")
    again = [*flags, f"--root_output_dir={tmp_path}", "--exp_name=copy"]
    shutil.rmtree(run / "tensorboard")
    (run / "clients.csv").unlink()
    (run / "participation.csv").write_text("cut short")
    run_cli(*again)
    assert_same_records(run, unbroken)
    content = read_tensorboard(run).PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    hparams = metadata.parse_session_start_info_plugin_data(content).hparams
    assert hparams["client_dropout_rate"].number_value == 0.3
    assert hparams["model"].string_value == "linear"

    events = snapshot(run / "tensorboard")
    run_cli(*again)
    assert snapshot(run / "tensorboard") == events


def test_early_stopping_selects_on_validation_data_where_there_is_some(clinics, tmp_path):
    outcome = run_cli(
        *("train", *clinics, f"--root_output_dir={tmp_path}", "--exp_name=run"),
        *("--validation_fraction=0.2", "--early_stopping_patience=2", "--rounds_per_eval=3"),
        *("--client_learning_rate=2", "--total_rounds=300"),
    )
    rows = [row for row in read_results(tmp_path / "run") if row["validation/loss"]]
    losses = [float(row["validation/loss"]) for row in rows]
    best = best_model(load_checkpoint(tmp_path / "run").hook_results)
    assert best[:3] == (3 * np.argmin(losses), "validation/loss", min(losses))
    assert int(rows[-1]["round"]) == best.round_num + 6
    assert "test data" not in outcome.stderr


def test_stop_at_ends_the_run_at_the_first_value_that_reaches_it(study, clinics, tmp_path):
    losses = [float(row["eval/loss"]) for row in read_results(study[1])]
    run_cli(
        *("train", *clinics, f"--root_output_dir={tmp_path}", "--exp_name=run"),
        *("--client_dropout_rate=0.3", "--best_metric=eval/loss", f"--stop_at={losses[3]}"),
    )
    first = next(place for place, loss in enumerate(losses) if loss <= losses[3])
    assert [float(row["eval/loss"]) for row in read_results(tmp_path / "run")] == losses[
        : first + 1
    ]
    assert first > 0


def test_a_sample_of_clients_is_the_same_in_every_round(clinics, tmp_path):
    flags = ["--num_eval_clients=2", "--total_rounds=3", "--exp_name=run"]
    run_cli("train", *clinics, f"--root_output_dir={tmp_path}", *flags)
    ids = [row["client_id"] for row in read_table(tmp_path / "run" / "clients.csv")]
    assert len(set(ids)) == 2
    assert ids == ids[:2] * 4


def test_patience_ignores_small_gains_and_an_extra_last_evaluation():
    hook = EarlyStopping(Criterion("accuracy", "eval"), patience=2, min_delta=0.1, every=2)
    outcomes = []
    for round_num, accuracy in ((0, 0.5), (2, 0.55), (3, 0.9), (4, 0.7), (6, np.nan), (8, 0.75)):
        metrics = RoundMetrics(round_num)
        metrics.add({"eval/accuracy": accuracy})
        outcomes.append(hook(None, metrics, round_num))
    assert outcomes == [None] * 5 + [STOP]


@pytest.mark.parametrize(
    ("flag", "advice"),
    [
        ("--best_metric=eval/accuracy_", "Did you mean eval/accuracy?"),
        ("--best_metric=score", "--best_mode=max"),
        ("--stop_at=0.9", "--best_metric"),
        ("--hooks=missing.py:hook", "there is no file"),
        ("--hooks=os:sep", "cannot be called"),
    ],
)
def test_a_mistake_is_explained_and_leaves_no_run(clinics, tmp_path, flag, advice):
    outcome = run_cli("train", *clinics, f"--root_output_dir={tmp_path}", flag, status=None)
    assert outcome.status
    assert advice in outcome.stderr
    assert not list(tmp_path.rglob("ckpt_*"))


def test_a_client_table_stays_bounded_and_the_same_across_restores():
    def rows(round_num):
        late = {"late": 1.5} if round_num > 50 else {}
        return [{"round": round_num, "client_id": id_, **late} for id_ in ("a\n,b", "=c")]

    unbroken, restored = ClientTable("t.csv", "t", 0.001), ClientTable("t.csv", "t", 0.001)
    for round_num in range(200):
        unbroken.add(rows(round_num))
        saved, restored = restored.results, ClientTable("t.csv", "t", 0.001)
        restored.results = saved
        restored.add(rows(round_num))
        assert len(unbroken.results) <= 1000
    text = unbroken.results.tobytes().decode()
    assert restored.results.tobytes().decode() == text
    assert text.startswith('round,client_id,late\n0,"a\n,b",\n0,\'=c,\n')
    assert text.endswith('199,"a\n,b",1.5\n199,\'=c,1.5\n')
