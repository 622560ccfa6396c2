"""Whole runs with samplers and a clock: kills, changed tables, and using the result."""

import csv
import json
import pickle
import shutil
import signal

import pytest

from fedtrain.checkpoint.reading import load_checkpoint
from tests.algorithms.problem import bits
from tests.support import on_backend, read_results, run_cli, run_python

USER_CODE = """
import os, sys
import fedtrain

class Restless(fedtrain.Sampler):
    def sample(self, visits, draw):
        visits = visits or {}
        counts = [visits.get(client.id, 0) + draw.rng.random() for client in draw.clients]
        chosen = sorted(range(len(counts)), key=counts.__getitem__)[: draw.size]
        for position in chosen:
            visits[draw.clients[position].id] = int(counts[position]) + 1
        return visits, chosen

def pause(state, metrics, round_num):
    if round_num == 8 and "RUNS_TO_KILL" in os.environ:
        sys.modules["__main__"].next_run(state)
"""
# Each run writes down its last state before that is saved, and starts the next run from within its
# hook. So one kill finds them all under way, and each is its own unbroken twin.
KILLED = """
import json, os, pickle, signal, time
from pathlib import Path
from fedtrain.cli.main import run_command

runs, begun = json.loads(os.environ["RUNS_TO_KILL"]), []

def next_run(state=None):
    if begun:
        Path(begun[-1] + ".pickle").write_bytes(pickle.dumps(state))
        while not Path(begun[-1], "ckpt_000004").exists():
            time.sleep(0.01)
    if not runs:
        os.kill(os.getpid(), signal.SIGKILL)
    folder, command = runs.pop()
    begun.append(folder)
    os._exit(run_command(command) or 99)

next_run()
"""


def command(run, *flags):
    return [
        *("train", f"--root_output_dir={run.parent}", f"--exp_name={run.name}", "--model=linear"),
        *("--num_clients=8", "--clients_per_round=3", "--max_elements_per_client=40"),
        *("--total_rounds=8", "--rounds_per_checkpoint=3", "--rounds_per_eval=0", "--workers=1"),
        *("--notensorboard", *flags),
    ]


def write_table(path, slowest=400):
    rows = [
        f"{i},{secs},,{3 * i},{(3 * i + 11) % 24}\n" for i, secs in enumerate(range(50, 400, 50))
    ]
    header = "client,secs_per_example,bytes_per_sec,available_from,available_until\n"
    path.write_text(header + "".join(rows) + f"7,{slowest},100,,\n")
    return f"--client_profiles={path}"


@pytest.mark.slow
def test_every_sampler_and_fedbuff_resume_bit_for_bit_after_a_kill(backend, tmp_path):
    (code := tmp_path / "mine.py").write_text(USER_CODE)
    table = write_table(tmp_path / "profiles.csv")
    runs = {
        "poisson": ["--sampler=poisson", table, "--round_deadline_secs=7000"],
        "power_of_choice": ["--sampler=power_of_choice"],
        "min_separation": ["--sampler=min_separation"],
        "own": [f"--sampler={code}:Restless"],
        "fedbuff": [  # With the uniform sampler.
            table,
            "--buffer_size=2",
            "--server_optimizer=adam",
            "--client_dropout_rate=0.2",
        ],
    }
    more = f"--hooks={code}:pause", "--rounds_per_checkpoint=4"
    commands = {tmp_path / name: command(tmp_path / name, *more, *f) for name, f in runs.items()}
    to_kill = json.dumps([(str(run), on_backend(words)) for run, words in commands.items()])
    killed = run_python(KILLED, env={"RUNS_TO_KILL": to_kill})
    assert killed.status == -signal.SIGKILL, killed.stderr

    in_flight = load_checkpoint(tmp_path / "fedbuff").state.algorithm_state["in_flight"]
    assert any("sent" in turn for turn in in_flight)
    for run, words in commands.items():
        assert load_checkpoint(run).round_num == 4
        rows, turns = read_results(run), (run / "participation.csv").read_text()
        run_cli(*words)
        unbroken = pickle.loads(run.with_suffix(".pickle").read_bytes())
        assert bits(load_checkpoint(run).state) == bits(unbroken), run.name
        assert (len(rows), read_results(run)[:8]) == (8, rows)
        assert (run / "participation.csv").read_text().startswith(turns)
    assert ",late\n" in (tmp_path / "poisson" / "participation.csv").read_text()


@pytest.fixture(scope="module")
def fedbuff(backend, tmp_path_factory):
    """A finished run, and its flags."""
    root = tmp_path_factory.mktemp("fedbuff")
    flags = [write_table(root / "profiles.csv"), "--buffer_size=2", "--rounds_per_eval=4"]
    run_cli(*command(root / "run", *flags))
    return root / "run", flags


@pytest.mark.slow
def test_a_fedbuff_run_is_evaluated_exported_and_reported(fedbuff, keras, tmp_path):
    run, _ = fedbuff
    first, *_, last = read_results(run)
    assert float(last["eval/loss"]) < float(first["eval/loss"])
    assert f"{float(last['eval/accuracy']):.4g}" in run_cli("evaluate", run).stdout
    run_cli("export", run, f"--output={tmp_path}/model.keras")
    exported = keras.models.load_model(tmp_path / "model.keras").get_weights()
    assert bits(exported) == bits([*load_checkpoint(run).state.model.trainable.values()])

    run_cli("report", run, f"--output={tmp_path}/report.html", f"--target={last['eval/accuracy']}")
    with open(tmp_path / "report" / "rounds_to_target.csv") as file:
        (row,) = csv.DictReader(file)
    assert float(row["simulated seconds"]) == pytest.approx(float(last["train/simulated_time"]))


@pytest.mark.slow
def test_a_table_may_move_but_a_change_needs_consent(fedbuff, tmp_path):
    whole, flags = fedbuff
    run = shutil.copytree(whole, tmp_path / "run")
    shutil.rmtree(run / "ckpt_000008")
    changed = write_table(tmp_path / "changed.csv", slowest=1)
    assert "profiles_fingerprint" in run_cli(*command(run, *flags, changed), status=2).stderr

    run_cli(*command(run, *flags, write_table(tmp_path / "moved.csv")))
    assert bits(load_checkpoint(run).state) == bits(load_checkpoint(whole).state)

    run_cli(*command(run, *flags, changed, "--total_rounds=9", "--allow_config_change"))
    *earlier, last = read_results(run)
    assert earlier == read_results(whole)
    assert float(last["train/simulated_time"]) >= float(earlier[-1]["train/simulated_time"])
    assert "settings_changed" in [event["kind"] for event in load_checkpoint(run).events]
