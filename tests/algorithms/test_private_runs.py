"""Whole private runs: kills, targets, changed settings and forks."""

import json
import re
import shutil
import signal

import pytest

from fedtrain.assembly.sweep_cells import make_cells
from fedtrain.checkpoint.reading import load_checkpoint
from fedtrain.storage.folder import open_folder
from tests.algorithms.problem import bits
from tests.support import REPO, read_results, run_cli, snapshot, start_cli

SIZES = ("--num_clients=12", "--clients_per_round=2", "--total_rounds=8")
MECHANISMS = {
    "gaussian": ("--sampler=poisson", "--dp_target_epsilon=3"),
    "blt": ("--sampler=min_separation", "--dp_mechanism=blt", "--dp_noise_multiplier=2"),
}
KILLER = """
import os, signal

def kill(state, metrics, round_num):
    if round_num == 7 and os.environ.get("KILL"):
        os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture(scope="module")
def runs(backend, tmp_path_factory):
    """A folder with an unbroken run for each mechanism."""
    folder = tmp_path_factory.mktemp("private")
    (folder / "killer.py").write_text(KILLER)
    for name in MECHANISMS:
        run_cli(*command(folder, name, folder / name))
    return folder


def command(runs, mechanism, run):
    return (
        *("train", f"--root_output_dir={run.parent}", f"--exp_name={run.name}", "--model=linear"),
        *(*SIZES, *MECHANISMS[mechanism], "--rounds_per_checkpoint=2", "--rounds_per_eval=100"),
        *(f"--hooks={runs}/killer.py:kill", "--workers=1", "--max_elements_per_client=20"),
    )


def epsilons(run):
    return [row["train/epsilon"] for row in read_results(run)[1:]]


def forecast(mechanism, *more):
    return json.loads(run_cli("privacy", "--json", *SIZES, *MECHANISMS[mechanism], *more).stdout)


@pytest.mark.slow
@pytest.mark.parametrize("name", MECHANISMS)
def test_a_killed_run_resumes_bit_for_bit(runs, name, tmp_path):
    killed = tmp_path / "killed"
    with start_cli(*command(runs, name, killed), env={"KILL": "1"}) as job:
        job.communicate()
    assert job.returncode == -signal.SIGKILL
    assert load_checkpoint(killed).round_num in (4, 6)
    log = run_cli(*command(runs, name, killed)).stderr
    assert bits(load_checkpoint(killed).state) == bits(load_checkpoint(runs / name).state)
    assert read_results(killed) == read_results(runs / name)

    expected = forecast(name)
    assert float(epsilons(killed)[-1]) == expected["epsilon"]
    assert f"{expected['epsilon']:.4g} ({expected['assumes']})" in log
    assert f"({expected['assumes']})" in run_cli("status", killed).stdout


@pytest.mark.slow
def test_a_run_is_not_extended_past_its_target(runs, tmp_path):
    run = shutil.copytree(runs / "gaussian", tmp_path / "run")
    multiplier = forecast("gaussian")["noise_multiplier"]
    assert load_checkpoint(run, 0).settings["dp_found_multiplier"] == multiplier
    assert 2.999 < float(epsilons(run)[-1]) <= 3

    before = snapshot(run)
    message = run_cli("resume", run, "--total_rounds=12", status=2).stderr
    assert "End at --total_rounds=8," in message
    assert snapshot(run) == before

    advice = re.search(r"accept more with (\S+) (\S+),", message).groups()
    run_cli("resume", run, "--total_rounds=12", *advice)
    fixed = "--total_rounds=12", "--dp_target_epsilon=", f"--dp_noise_multiplier={multiplier}"
    run_cli(*command(runs, "gaussian", tmp_path / "unbroken"), *fixed)
    assert epsilons(run) == epsilons(tmp_path / "unbroken")
    assert bits(load_checkpoint(run).state) == bits(load_checkpoint(tmp_path / "unbroken").state)


@pytest.mark.slow
def test_changes_that_would_void_epsilon_are_refused_before_training(runs, tmp_path):
    hours = tmp_path / "hours.csv"
    rows = "".join(f"{client},1,8,17\n" for client in range(12))
    hours.write_text(f"client,secs_per_example,available_from,available_until\n{rows}")
    for name, change, message in [
        ("gaussian", "--sampler=uniform", "sampler: 'poisson' before"),
        ("gaussian", "--clients_per_round=6", "past --dp_target_epsilon=3"),
        ("blt", "--dp_mechanism=gaussian", "dp_mechanism: 'blt' before"),
        ("blt", "--dp_noise_multiplier=3", "one multiplier and one separation"),
        ("blt", "--min_separation_rounds=2", "--min_separation_rounds=6"),
        ("blt", f"--client_profiles={hours}", "hours of availability"),
    ]:
        before = snapshot(runs / name)
        arguments = "--total_rounds=9", "--allow_config_change", change
        assert message in run_cli("resume", runs / name, *arguments, status=2).stderr
        assert snapshot(runs / name) == before


@pytest.mark.slow
def test_a_fork_carries_on_the_account_only_with_its_rounds(runs, tmp_path):
    def fork(name, source, keep, *more, status=0):
        origin = f"--init_from={runs / source}/ckpt_000004", f"--init_keep={keep}"
        return run_cli(*command(runs, source, tmp_path / name), *origin, *more, status=status)

    assert "its rounds go on too" in fork("a", "blt", "optimizer,schedule", status=2).stderr
    assert "rounds that had none" in fork("b", "gaussian", "schedule", status=2).stderr
    other = fork("c", "gaussian", "optimizer", "--sampler=min_separation", status=2)
    assert "another --sampler" in other.stderr
    fork("d", "blt", "optimizer,schedule,metrics")
    assert bits(load_checkpoint(tmp_path / "d").state) == bits(load_checkpoint(runs / "blt").state)


@pytest.mark.slow
def test_a_report_says_what_each_epsilon_assumes(runs, tensorflow, tmp_path):
    text = run_cli("report", runs / "gaussian", runs / "blt", f"--output={tmp_path}/a.html").stdout
    for name in MECHANISMS:
        assert f"{MECHANISMS[name][0][2:]}, epsilon is for {forecast(name)['assumes']}." in text


def test_every_cell_of_the_recipe_can_run(tmp_path):
    recipe = REPO / "experiments" / "recipes" / "mnist_accuracy_vs_epsilon.flags"
    lines = [line[2:].split("=", 1) for line in recipe.read_text().splitlines() if line[:2] == "--"]
    fixed = {name: value for name, value in lines if name not in ("grid", "seeds")}
    grids = [value for name, value in lines if name == "grid"]
    cells = make_cells(open_folder(tmp_path), grids, ["0"], fixed)
    assert [cell.mistake() for cell in cells] == [None] * 12
