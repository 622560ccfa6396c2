"""Warm starts and buckets through `fedtrain train`, with a real model."""

import shutil

import numpy as np
import pytest

from fedtrain.checkpoint.reading import load_checkpoint
from fedtrain.storage.folder import open_folder
from tests.recovery import emulators, toy
from tests.recovery.nests import assert_identical
from tests.support import run_cli

ADAM = ["--server_optimizer=adam", "--server_learning_rate=0.02", "--server_adam_beta_2=0.9"]


def write_table(path, colours, scale):
    rng = np.random.default_rng(0)
    rows = [f"{rng.choice(colours)},{scale * rng.normal():.3f},{'ab'[n % 2]}" for n in range(60)]
    path.write_text("\n".join(["colour,size,label", *rows]))
    return path


def train(root, name, data, *flags, rounds=4, status=0):
    return run_cli(
        *("train", f"--root_output_dir={root}", f"--exp_name={name}", f"--data={data}"),
        *("--model=linear", "--label_column=label", "--num_clients=3", "--rounds_per_eval=0"),
        *(f"--total_rounds={rounds}", "--rounds_per_checkpoint=2", *flags),
        status=status,
    )


@pytest.fixture(scope="module")
def source(tmp_path_factory, backend):
    """A finished run of four rounds, and its data."""
    root = tmp_path_factory.mktemp("source")
    data = write_table(root / "data.csv", ["red", "green", "blue"], scale=1)
    train(root, "run", data, *ADAM)
    return root / "run", data


def test_a_branch_that_keeps_everything_ends_as_its_source_did(source, tmp_path):
    run, data = source
    keep = "--init_keep=optimizer,schedule,metrics"
    train(tmp_path, "branch", data, f"--init_from={run}/ckpt_000002", keep)
    assert_identical(load_checkpoint(tmp_path / "branch").state, load_checkpoint(run).state)
    losses = [[row["train/loss"] for row in toy.table(path)] for path in (tmp_path / "branch", run)]
    assert losses[0] == losses[1]


def test_flags_override_what_is_inherited_and_the_source_may_go(source, tmp_path):
    run, data = shutil.copytree(source[0], tmp_path / "copy"), source[1]
    flags = [f"--init_from={run}", "--init_keep=optimizer", "--server_learning_rate=0.5"]
    train(tmp_path, "new", data, *flags, rounds=0)
    begun = load_checkpoint(tmp_path / "new")
    assert_identical(begun.state.optimizer_state, load_checkpoint(run).state.optimizer_state)
    shutil.rmtree(run)
    train(tmp_path, "new", data, *flags, rounds=1)
    assert toy.table(tmp_path / "new")[1]["train/server_learning_rate"] == "0.5"
    settings = (tmp_path / "new/config.flags").read_text().split()
    assert {"--server_optimizer=adam", "--server_adam_beta_2=0.9"} <= set(settings)


def test_categories_and_scalers_come_along_to_other_data(source, tmp_path):
    other = write_table(tmp_path / "other.csv", ["blue", "pink"], scale=50)
    train(tmp_path, "new", other, f"--init_from={source[0]}", rounds=0)
    train(tmp_path, "cold", other, rounds=0)
    begun, saved = load_checkpoint(tmp_path / "new"), load_checkpoint(source[0])
    assert_identical(begun.state.model, saved.state.model)
    assert "pink" in repr(load_checkpoint(tmp_path / "cold").assets)
    assert "green" in repr(begun.assets) and "pink" not in repr(begun.assets)


def test_a_runs_own_keras_file_is_a_source(source, tmp_path):
    run, data = source
    train(tmp_path, "new", data, f"--init_from={run}/model.keras", rounds=0)
    assert_identical(
        load_checkpoint(tmp_path / "new").state.model, load_checkpoint(run).state.model
    )


@pytest.mark.slow
@pytest.mark.tensorflow  # Only its environment has the emulators.
@pytest.mark.parametrize("emulator", [emulators.s3, emulators.gcs])
def test_a_whole_run_in_a_bucket(source, emulator, tmp_path, monkeypatch):
    run, data = source
    monkeypatch.chdir(tmp_path)
    with emulator() as bucket:
        url = f"{bucket}/run"
        train(bucket, "run", data, *ADAM, rounds=3)
        toy.damage(url, 3)
        assert "Deleted the corrupt" in run_cli("resume", url, "--total_rounds=4").stderr
        assert_identical(load_checkpoint(url).state, load_checkpoint(run).state)
        assert toy.entries(url) == toy.entries(run)
        assert open_folder(url).list("tensorboard")
        train(bucket, "warm", data, f"--init_from={url}/model.keras", rounds=0)
        assert_identical(
            load_checkpoint(f"{bucket}/warm").state.model, load_checkpoint(run).state.model
        )
    assert not list(tmp_path.iterdir())
