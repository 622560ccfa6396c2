"""`fedtrain train` and `fedtrain resume`, in this process."""

import csv
import io
import shutil
import sys

import numpy as np
import pytest

from fedtrain.checkpoint.reading import load_checkpoint
from fedtrain.cli.main import run_command
from tests.support import read_results, run_cli, snapshot

pytestmark = pytest.mark.usefixtures("tensorflow", "here")

MODELS = """
import keras
from keras import layers

def wrong_input(): return keras.Sequential([keras.Input((28, 28)), layers.Dense(10)])
def wrong_output(): return keras.Sequential([layers.Flatten(), layers.Dense(3)])
def nothing(): pass
def broken(): return 1 / 0
def misfit():
    model = net()
    model.compile(loss="sparse_categorical_crossentropy", metrics=["categorical_accuracy"])
    return model
def net():
    return keras.Sequential([layers.Flatten(), layers.Dense(8, "relu"), layers.Dense(10)])
"""


@pytest.fixture
def copy(study, here):
    return shutil.copytree(study, here / "runs" / "study")


def weights(run, round_num=None):
    model = load_checkpoint(run, round_num).state.model
    return [array.tobytes() for part in model for array in part.values()]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--data=digts"], "digits"),
        (["--model=cnm"], "Did you mean cnn?"),
        (["--model=char_lstm"], "has no text"),
        (["--model=tag_regression"], "Use linear, 2nn"),
        (["--clients_per_round=11"], "between 1 and 10"),
        (["--client_weighting=tokens"], "tokens"),
        (["--model=gone.py:net"], "no file gone.py"),
        (["--model=models.py"], "models.py:FUNCTION"),
        (["--model=models.py:nett"], "Did you mean net?"),
        (["--model=models.py:wrong_input"], "takes inputs of shape (28, 28)"),
        (["--model=models.py:wrong_output"], "the data has 10 classes"),
        (["--model=models.py:nothing"], "must return a keras.Model"),
        (["--model=models.py:broken"], "models.py:8: def broken(): return 1 / 0"),
        (["--model=models.py:misfit"], "sparse_categorical_accuracy"),
        (["--model=models.keras"], "models.keras"),
        (["--hooks=models.py:missing"], "has no 'missing'"),
        (["--server_optimizer=adam", "--server_adam_beta=1"], "adam takes: beta_1"),
        (["--init_from=nowhere"], "no run at nowhere"),
        (["--engine=tff"], "requirements/tff.txt"),
        (["--root_output_dir=ftp://host/runs"], "ftp"),
    ],
)
def test_a_mistake_gets_a_few_lines_and_writes_nothing(here, flags, message):
    (here / "models.py").write_text(MODELS)
    (here / "models.keras").write_text("not a model")
    before = snapshot(here)
    error = run_cli("train", *flags, status=2).stderr.partition("error: ")[2]
    assert message in error
    assert len(error.splitlines()) <= 6
    assert snapshot(here) == before


def test_a_finished_run_started_again_is_left_as_it_is(copy, study_flags):
    command = ["train", *study_flags, "--exp_name=study"]
    run_cli(*command)  # It has moved, which config.flags now says.
    before = snapshot(copy)
    assert "already finished" in run_cli(*command).stderr
    assert snapshot(copy) == before


def test_missing_or_damaged_views_are_rebuilt(copy, study):
    import keras

    for name in ("results.csv", "hparams.csv", "config.flags"):
        (copy / name).unlink()
    (copy / "model.keras").write_bytes((study / "model.keras").read_bytes()[:-200])
    run_cli("resume", copy)

    assert read_results(copy, clocks=True) == read_results(study, clocks=True)
    loaded = keras.models.load_model(copy / "model.keras")
    assert [array.tobytes() for array in loaded.get_weights()] == weights(study)
    with open(copy / "hparams.csv", newline="") as file:
        table = dict(csv.reader(file))
    assert (table["server_adam_beta_2"], table["clients_per_round"]) == ("0.95", "3")


@pytest.mark.slow
def test_config_flags_repeats_a_run_and_resume_extends_it_anywhere(study, here, patients):
    again = ["--root_output_dir=runs", "--exp_name=again", "--total_rounds=5"]
    run_cli("train", f"--flagfile={study / 'config.flags'}", *again)
    moved = (here / "runs" / "again").rename(here / "moved")
    early_model = (moved / "model.keras").read_bytes()

    run_cli("resume", moved, "--total_rounds=12", f"--data={shutil.copy(patients, 'new.csv')}")
    assert weights(moved) == weights(study)
    assert read_results(moved) == read_results(study)
    assert (moved / "model.keras").read_bytes() != early_model


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--client_learning_rate=0.5"], "--allow_config_change"),
        (["--server_adam_beta_2=0.9"], "--allow_config_change"),
        (["--model=2nn", "--allow_config_change"], "model: 'linear' before, '2nn' now"),
        (["--label_column=smokes"], "label_column"),
        (["--data=fewer.csv", "--allow_config_change"], "data_fingerprint"),
        (["--data=other.csv"], "data_fingerprint"),
        (["--total_rounds=5"], "already past"),
        (["--exp_name=other"], "leave out"),
    ],
)
def test_other_settings_are_refused_and_nothing_is_lost(copy, here, patients, flags, message):
    (here / "fewer.csv").write_text("".join(patients.read_text().splitlines(True)[:-1]))
    (here / "other.csv").write_text(patients.read_text().replace("age", "height"))
    before = snapshot(copy)
    assert message in run_cli("resume", copy, "--total_rounds=20", *flags, status=2).stderr
    assert snapshot(copy) == before


def test_consent_to_a_change_lasts_for_one_job(copy):
    change = ["--client_learning_rate=0.5", "--allow_config_change"]
    run_cli("resume", copy, "--total_rounds=13", *change)
    assert read_results(copy)[-1]["train/client_learning_rate"] == "0.5"
    run_cli("resume", copy, "--total_rounds=14", "--client_learning_rate=0.7", status=2)


def test_a_users_model_may_move_but_not_change(here):
    (here / "a.py").write_text(MODELS)
    run_cli("train", "--model=a.py:net", "--exp_name=own", "--total_rounds=0")
    (here / "a.py").rename("b.py")
    (here / "c.py").write_text(MODELS.replace('"relu"', '"tanh"'))

    assert "where it is now" in run_cli("resume", "runs/own", status=2).stderr
    assert "another model" in run_cli("resume", "runs/own", "--model=c.py:net", status=2).stderr
    assert f"Importing {here}/b.py" in run_cli("resume", "runs/own", "--model=b.py:net").stderr


def test_a_warm_start_keeps_its_inheritance_after_the_source_is_gone(copy, study, study_flags):
    data_flags = [flag for flag in study_flags if not flag.startswith("--server")]
    command = ["train", *data_flags, "--exp_name=next", f"--init_from={copy}"]
    run_cli(*command, "--init_keep=optimizer", "--total_rounds=0")
    shutil.rmtree(copy)
    run_cli(*command, "--init_keep=optimizer", "--total_rounds=1")

    assert weights("runs/next", 0) == weights(study)
    assert read_results("runs/next")[-1]["train/server_learning_rate"] == "0.5"


def test_a_strangers_model_file_is_refused(here, study_flags):
    (here / "run").mkdir()
    (here / "run" / "model.keras").write_text("precious")
    flags = [*study_flags, "--root_output_dir=.", "--exp_name=run", "--total_rounds=0"]
    assert "would write" in run_cli("train", *flags, "--model=run/model.keras", status=2).stderr
    assert "run/model.keras" in run_cli("train", *flags, status=2).stderr
    assert snapshot(here / "run") == {"model.keras": b"precious"}


def test_npz_clients_train_under_a_bar_on_a_terminal(here, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    x = np.random.default_rng(0).normal(size=(90, 4)).astype("float32")
    np.savez("points.npz", x=x, y=(x[:, 0] > 0).astype(int), client=np.arange(90) % 3)
    monkeypatch.setattr(sys, "stderr", screen := Terminal())
    assert run_command(["train", "--data=points.npz", "--model=linear", "--total_rounds=30"]) == 0

    bars = [line for line in screen.getvalue().split("\r") if "|" in line]
    assert "Round 0/30" in bars[0]
    assert any("left, train/loss" in bar and "eval/accuracy" in bar for bar in bars)
    assert float(read_results("runs/points_linear")[-1]["eval/accuracy"]) > 0.8


@pytest.mark.parametrize(("batch_size", "step"), [(20, "XLA"), (-1, "graph")])
def test_the_checkpoint_records_how_the_client_step_was_compiled(here, batch_size, step):
    run_cli("train", "--total_rounds=0", "--rounds_per_eval=0", f"--batch_size={batch_size}")
    assert load_checkpoint(here / "runs" / "digits").environment["client_step"] == step
