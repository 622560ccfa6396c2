"""experiments/run_emnist.py, and asking for TFF where it is missing."""

import contextlib
import csv
import os
import sqlite3
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from fedtrain.checkpoint.reading import load_checkpoint
from tests.legacy.old_format import save_2019
from tests.support import REPO, read_results, run_cli, snapshot

pytestmark = pytest.mark.slow

# The 2019 CNN's weights on 8x8 digits, under the names that Keras gave them, and ours.
WEIGHTS = {
    "conv2d/kernel": ("conv_1/kernel", (5, 5, 1, 32)),
    "conv2d/bias": ("conv_1/bias", (32,)),
    "conv2d_1/kernel": ("conv_2/kernel", (5, 5, 32, 64)),
    "conv2d_1/bias": ("conv_2/bias", (64,)),
    "dense/kernel": ("hidden/kernel", (256, 512)),
    "dense/bias": ("hidden/bias", (512,)),
    "dense_1/kernel": ("head/kernel", (512, 10)),
    "dense_1/bias": ("head/bias", (10,)),
}


def run_emnist(root, *flags, status=0):
    done = subprocess.run(
        [sys.executable, REPO / "experiments/run_emnist.py", f"--root_output_dir={root}", *flags],
        env={**os.environ, "PYTHONPATH": str(REPO)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
    return done.stderr


def test_it_carries_on_a_run_of_the_2019_binary_with_that_binarys_defaults(tmp_path, tensorflow):
    rng = np.random.default_rng(0)
    weights, momenta = (
        {old: rng.normal(0, scale, shape).astype("float32") for old, (_, shape) in WEIGHTS.items()}
        for scale in (0.05, 1e-3)
    )
    state = ((weights, {}), [np.int64(499), *tensorflow.nest.flatten(momenta)])
    results = pd.DataFrame({"eval/loss": [2.5, 0.5], "round": [0, 498]})
    run = tmp_path / "emnist"
    save_2019((499, results.to_csv(), state), run / "ckpt_499")

    # At a rate of 0, the last round's step is that of the saved momentum alone.
    flags = ["--client_optimizer=sgd", "--client_learning_rate=0.1", "--server_learning_rate=0"]
    run_emnist(tmp_path, "--data=digits", "--initial_accumulator_value=0", *flags)

    trained = load_checkpoint(run).state.model.trainable
    for old, (new, _) in WEIGHTS.items():
        np.testing.assert_allclose(trained[new], weights[old] + 0.9 * momenta[old], atol=1e-7)
    assert [row["round"] for row in read_results(run)] == ["0", "498", "500"]
    with open(run / "hparams.csv") as file:
        settings = dict(csv.reader(file))
    expected = {
        "total_rounds": "500",
        "rounds_per_eval": "1",
        "rounds_per_checkpoint": "25",
        "clients_per_round": "2",
        "client_epochs_per_round": "1",
        "client_batch_size": "20",
        "server_optimizer": "flars",
        "server_momentum": "0.9",
        "max_ratio": "0.1",
    }
    assert {name: settings[name] for name in expected} == expected

    before = snapshot(tmp_path)
    assert "earlier run" in run_emnist(tmp_path, "--nodisable_check_exists", status=1)
    assert snapshot(tmp_path) == before


def test_all_62_classes_of_emnist_train_with_momentum_sgd(tmp_path, tensorflow):
    example = tensorflow.train.Example()
    example.features.feature["pixels"].float_list.value.extend(np.linspace(0, 1, 784))
    example.features.feature["label"].int64_list.value.append(61)
    clients = [(split, writer) for split in ("all_train", "all_test") for writer in "ab"]
    (tmp_path / "emnist").mkdir()
    with contextlib.closing(sqlite3.connect(tmp_path / "emnist/emnist_all.sqlite")) as database:
        database.execute("CREATE TABLE examples (split_name, client_id, serialized_example_proto)")
        database.execute("CREATE TABLE client_metadata (split_name, client_id, num_examples)")
        rows = [(*client, example.SerializeToString()) for client in clients]
        database.executemany("INSERT INTO examples VALUES (?, ?, ?)", rows)
        database.executemany("INSERT INTO client_metadata VALUES (?, ?, 1)", clients)
        database.commit()

    cached = [f"--data_cache_dir={tmp_path}", f"--data_mirror={tmp_path.as_uri()}"]
    flags = ["--nodigit_only_emnist", "--server_optimizer=sgd", "--total_rounds=1"]
    run_emnist(tmp_path / "runs", *cached, *flags)
    saved = load_checkpoint(tmp_path / "runs/emnist")
    assert sum(weight.size for weight in saved.state.model.trainable.values()) == 1_690_046
    assert (saved.config["server_learning_rate"], saved.config["server_momentum"]) == (1, 0.9)


def test_a_flag_of_another_optimizer_is_refused(tmp_path):
    flags = ["--data=digits", "--client_optimizer=sgd", "--client_adam_beta_1=0.8"]
    assert "--client_adam_beta_1 is not an argument" in run_emnist(tmp_path, *flags, status=2)


def test_asking_for_tff_without_it_gives_the_install_command(tmp_path):
    outcome = run_cli("train", "--engine=tff", f"--root_output_dir={tmp_path}", status=2)
    assert "pip install --no-deps -r requirements/tff.txt" in outcome.stderr
    assert not os.listdir(tmp_path)
