"""The promise, on real processes: dropout, batch norm and server Adam through kills and damage."""

import shutil
import signal
import time

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.support import read_results, run_cli, start_cli

ROUNDS = 14
USER_CODE = """
import os
import pathlib
import time

import keras


def model():
    return keras.Sequential([
        keras.layers.Flatten(),
        keras.layers.Dense(24, activation="relu"),
        keras.layers.BatchNormalization(),
        keras.layers.Dropout(0.3),
        keras.layers.Dense(10),
    ])


def beacon(state, metrics, round_num):
    '''Tells the test that a round has come, and never lets the run get far past it.'''
    announce, wait = (int(os.environ.get(name, -1)) for name in ("ANNOUNCE_AT", "WAIT_AT"))
    if round_num == announce:
        pathlib.Path(os.environ["BEACON"]).touch()
    if round_num == wait:
        time.sleep(600)
"""


@pytest.fixture(scope="module")
def command(backend, tmp_path_factory):
    code = tmp_path_factory.mktemp("code") / "mine.py"
    code.write_text(USER_CODE)

    def command(run, *more):
        return [
            *("train", f"--root_output_dir={run.parent}", f"--exp_name={run.name}"),
            *(f"--model={code}:model", f"--hooks={code}:beacon", "--server_optimizer=adam"),
            *("--partition=dirichlet", "--clients_per_round=6", "--client_batch_size=16"),
            *(f"--total_rounds={ROUNDS}", "--rounds_per_checkpoint=3"),
            *("--clients_per_block=4", *more),
        ]

    return command


def interrupt(command, run, signal_number, announce, wait, *more):
    beacon = run.parent / f"beacon-{announce}"
    env = {"BEACON": str(beacon), "ANNOUNCE_AT": str(announce), "WAIT_AT": str(wait)}
    with start_cli(*command(run, *more), env=env) as process:
        while not beacon.exists():
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.002)
        process.send_signal(signal_number)
        return process.communicate()[1], process.returncode


@pytest.fixture(scope="module")
def unbroken(command, tmp_path_factory):
    run = tmp_path_factory.mktemp("unbroken") / "run"
    process = start_cli(*command(run, "--workers=2"))
    _, log = process.communicate()
    assert process.returncode == 0, log
    return run, log


def assert_same_bits(run, expected):
    found, wanted = (
        load_file(folder / f"ckpt_{ROUNDS:06d}" / "arrays.safetensors")
        for folder in (run, expected)
    )
    assert found.keys() == wanted.keys()
    for name, array in wanted.items():
        assert found[name].tobytes() == array.tobytes(), name
    assert read_results(run) == read_results(expected)
    for name in ("clients.csv", "participation.csv"):
        assert (run / name).read_bytes() == (expected / name).read_bytes()


def test_the_run_under_test_has_all_the_state_that_could_be_lost(unbroken):
    from fedtrain.checkpoint.reading import load_checkpoint
    from fedtrain.core import nest

    run, _ = unbroken
    state = load_checkpoint(run).state
    assert np.all(state.model.non_trainable["batch_normalization/moving_variance"] != 1)
    assert len(nest.layout(state.optimizer_state)) >= 2 * len(state.model.trainable)
    rows = read_results(run)
    assert [int(row["round"]) for row in rows] == list(range(ROUNDS + 1))
    assert float(rows[-1]["eval/accuracy"]) > 0.5


def test_a_run_says_what_it_does_and_nothing_else(unbroken):
    run, log = unbroken
    # 64 * 24 + 24, then 4 * 24, then 24 * 10 + 10.
    assert "1,906 parameters (1,858 trainable)" in log
    assert "server_optimizer=adam" in log
    assert f"Round {ROUNDS}/{ROUNDS}: train/loss" in log
    assert f"Saved {run}/ckpt_000003" in log
    assert log.splitlines()[-2:] == [f"Results: {run}/results.csv", f"Model:   {run}/model.keras"]
    assert not any(noise in log.lower() for noise in ("tensorflow", "onednn", "cuda", "warn", "\r"))


def test_kills_at_several_points_and_other_workers_change_no_bit(command, unbroken, tmp_path):
    run = tmp_path / "run"
    # Inside a hook before any round is saved; about as round 6 is saved; somewhere in training.
    for announce, wait, workers in ((2, 2, 1), (6, 8, 3), (10, 13, 1)):
        _, status = interrupt(command, run, signal.SIGKILL, announce, wait, f"--workers={workers}")
        assert status == -signal.SIGKILL
        assert not (run / "model.keras").exists()
    assert f"Loaded {run}/ckpt_0000" in run_cli(*command(run, "--workers=4")).stderr
    assert_same_bits(run, unbroken[0])


def truncate(content):
    return content[: len(content) // 2]


def flip_a_bit(content):
    return content[:-100] + bytes([content[-100] ^ 1]) + content[-99:]


@pytest.mark.parametrize("damage", [truncate, flip_a_bit])
def test_a_damaged_newest_checkpoint_changes_no_bit(command, unbroken, tmp_path, damage):
    run = shutil.copytree(unbroken[0], tmp_path / "run")
    shutil.rmtree(run / f"ckpt_{ROUNDS:06d}")
    arrays = run / "ckpt_000012" / "arrays.safetensors"
    arrays.write_bytes(damage(arrays.read_bytes()))

    log = run_cli(*command(run)).stderr
    assert f"Deleted the corrupt checkpoint {run}/ckpt_000012" in log
    assert f"Loaded {run}/ckpt_000009" in log
    assert_same_bits(run, unbroken[0])


def test_sigterm_saves_the_last_round_and_gives_its_status(command, tmp_path):
    run = tmp_path / "run"
    endless = ("--total_rounds=1000000", "--rounds_per_checkpoint=0", "--rounds_per_eval=0")
    log, status = interrupt(command, run, signal.SIGTERM, 2, -1, *endless)
    assert status == 128 + signal.SIGTERM
    assert "Traceback" not in log
    last_round = int(read_results(run)[-1]["round"])
    assert last_round >= 2
    assert (run / f"ckpt_{last_round:06d}").is_dir()
