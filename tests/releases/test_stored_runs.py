"""Run folders that release 0.1.0 wrote open, go on, predict and report, on either backend.

0.1.0/make.sh says how they were made. Never write them again.
"""

import csv
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from fedtrain.assembly.config import OPTIONS
from fedtrain.checkpoint.reading import load_checkpoint
from fedtrain.core.nest import arrays_in, layout
from tests.algorithms.problem import flat
from tests.support import BACKEND, read_results, run_cli

pytestmark = pytest.mark.slow

RELEASE = Path(__file__).with_name("0.1.0")
RUNS = ("adam", "scaffold", "private", "own_code", "flars", "alone")
DATA = f"--data={RELEASE}/clinics.csv"
OWN_MODEL = f"--model={RELEASE}/mine.py:normalised"
# The files that a run names have moved.
MOVED = {
    "adam": [f"--hooks={RELEASE}/mine.py:BytesSent"],
    "own_code": [OWN_MODEL, f"--algorithm={RELEASE}/mine.py:Jitter"],
}
ON_BACKEND = [] if BACKEND == "tensorflow" else [f"--backend={BACKEND}"]


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(RELEASE / "stored", tmp_path / "stored")


def numbers(rows):
    return [float(cell or "nan") for row in rows for cell in row]


def participation(checkpoint):
    text = checkpoint.hook_results["participation"]["csv"].tobytes().decode()
    return list(csv.reader(io.StringIO(text)))


@pytest.mark.parametrize("name", RUNS)
def test_a_run_goes_on_as_the_release_would_have(name, stored, backend):
    consent = ["--allow_config_change"] if ON_BACKEND else []
    flags = [DATA, "--total_rounds=7", *MOVED.get(name, []), *ON_BACKEND, *consent]
    log = run_cli("resume", stored / name, *flags).stderr
    assert "fedtrain was 0.1.0" in log
    assert "afresh" not in log

    found, expected = load_checkpoint(stored / name), load_checkpoint(RELEASE / "expected" / name)
    assert layout(found.state).keys() == layout(expected.state).keys()
    added = [] if name == "alone" else ["train/update_norm"]
    assert list(found.history.columns) == [*expected.history.columns, *added]
    for run in (found, expected):
        assert run.round_num == 7
    cohorts, as_released = participation(found), participation(expected)
    assert [row[:3] for row in cohorts] == as_released
    # The columns that the release lacked are blank for its four rounds.
    assert cohorts[0][3:] == ["loss", "update_norm", "reason"]
    for round_num, _, finished, loss, norm, reason in cohorts[1:]:
        is_new = int(round_num) > 4
        assert bool(loss) == bool(norm) == (is_new and finished == "1")
        assert bool(reason) == (is_new and finished == "0")
    for row in found.rows if added else ():
        assert (row.get("train/update_norm") is not None) == (row["round"] > 4)
    if name == "own_code" and BACKEND != "tensorflow":  # Its dropout is each backend's own.
        assert found.state.optimizer_state[0] == 7
        return
    np.testing.assert_allclose(
        flat(arrays_in(found.state)), flat(arrays_in(expected.state)), atol=2e-5
    )
    for row, wanted in zip(found.rows, expected.rows, strict=True):
        wanted = {column: value for column, value in wanted.items() if not column.endswith("_secs")}
        assert {column: row[column] for column in wanted} == pytest.approx(wanted, abs=1e-4)
    if name == "adam":
        assert found.hook_results["BytesSent"] == expected.hook_results["BytesSent"]
        assert (
            found.hook_results["best_model"]["round"]
            == expected.hook_results["best_model"]["round"]
        )


@pytest.mark.parametrize("name", RUNS)
def test_a_run_predicts_what_it_did(name, backend):
    flags = [*ON_BACKEND, *([OWN_MODEL] if name == "own_code" else [])]
    text = run_cli("predict", RELEASE / "stored" / name, RELEASE / "clinics.csv", *flags).stdout
    with (RELEASE / "expected" / f"{name}.predictions.csv").open(encoding="utf-8") as file:
        expected = list(csv.reader(file))
    found = list(csv.reader(io.StringIO(text)))[: len(expected)]
    assert len(expected) == 21
    assert [row[:-2] for row in found] == [row[:-2] for row in expected]
    found, expected = (numbers(row[-2:] for row in rows[1:]) for rows in (found, expected))
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_the_best_model_scores_what_its_run_recorded(backend):
    run = RELEASE / "stored" / "adam"
    flags = "--round=best", "--split=validation", "--json", *ON_BACKEND
    scores = json.loads(run_cli("evaluate", run, RELEASE / "clinics.csv", *flags).stdout)
    best = min(float(row["validation/loss"]) for row in read_results(run))
    assert scores["loss"] == pytest.approx(best, rel=1e-5)


def test_the_runs_and_the_sweep_are_sound_and_reported(stored):
    for name in RUNS:
        assert "Sound: 2 of 2." in run_cli("verify", stored / name).stdout
        assert json.loads(run_cli("status", stored / name, "--json").stdout)["status"] == "finished"
    table = run_cli("report", *(stored / name for name in RUNS), f"--output={stored}/a.html").stdout
    for name in RUNS:
        assert f"{float(read_results(stored / name)[-1]['eval/accuracy']):.3f}" in table
    run_cli("report", stored / "sweep")
    assert "median" in (stored / "sweep" / "report.html").read_text(encoding="utf-8")


def test_an_old_run_and_a_new_seed_are_one_setting_in_a_report(stored, tensorflow):
    flags = f"--flagfile={stored}/flars/config.flags", DATA, f"--root_output_dir={stored}"
    run_cli("train", *flags, "--exp_name=again", "--seed=4")
    table = run_cli(
        "report", stored / "flars", stored / "again", f"--output={stored}/a.html"
    ).stdout
    assert "all seeds" in table


def test_a_flag_that_an_old_run_lacks_is_compared_with_its_default(stored):
    outcome = run_cli(
        "resume", stored / "flars", DATA, "--total_rounds=7", "--backend=jax", status=2
    )
    assert "backend: 'tensorflow' before, 'jax' now" in outcome.stderr
    assert "--allow_config_change" in outcome.stderr


def test_an_old_run_whose_text_is_read_otherwise_is_told_of_encoding(stored):
    flags = DATA, "--total_rounds=7", "--encoding=cp1251"
    assert "Add --encoding=" in run_cli("resume", stored / "flars", *flags, status=2).stderr


def test_every_flag_of_the_release_remains_and_later_ones_say_so():
    released = load_checkpoint(RELEASE / "stored" / "flars").config.keys() - {"data_fingerprint"}
    assert {name for name, option in OPTIONS.items() if not option.added_later} == released
