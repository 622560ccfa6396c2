"""Tables of client profiles, as users save them."""

import math

import numpy as np
import pandas as pd
import pytest

from fedtrain.core.errors import UsageError
from fedtrain.data.profiles import load_profiles
from tests.support import run_cli

HOUR = 3600
HEADER = "client,secs_per_example,bytes_per_sec,available_from,available_until\n"
CLEAN = HEADER + "Köln,0.05,1250000,8,17.5\n007,1.5,,22,0.25\nsouth,2,40,,\n"
EXPECTED = {
    "Köln": (0.05, 1_250_000, 8 * HOUR, 9.5 * HOUR),
    "007": (1.5, math.inf, 22 * HOUR, 2.25 * HOUR),
    "south": (2, 40, 0, 24 * HOUR),
}


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8", **options):
        (tmp_path / "profiles.csv").write_text(text, encoding)
        return load_profiles(str(tmp_path / "profiles.csv"), 0, **options)

    return load


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN, "utf-8"),
        (CLEAN.replace(",", ";").replace(".", ",").replace("\n", "\r\n"), "cp1252"),
        (CLEAN.replace(",", "\t").replace("_", " ").upper(), "utf-16"),
        (
            HEADER
            + "south,2,40,0:00,24:00\nKöln,0.05,1250000,8:00,17:30:00\n007,1.5,inf,22,0:15\n",
            "utf-8-sig",
        ),
        (
            HEADER + 'Köln,5e-2,"1,250,000",8:00 AM,5:30:00 PM\n007,1.5,,10:00 pm,12:15 am\n'
            "south,2,40,,\n",
            "utf-8",
        ),
    ],
    ids=["clean", "german_spreadsheet", "typed_names", "clock_times", "american_spreadsheet"],
)
def test_a_table_reads_the_same_however_it_was_saved(load, text, encoding):
    profiles = load(text, encoding)
    assert {client: profiles.of(client) for client in EXPECTED} == EXPECTED
    assert profiles.fingerprint == load(CLEAN).fingerprint


def test_a_frame_saved_as_json_with_numbers_for_ids(tmp_path):
    frame = pd.DataFrame({"client_id": [0, 1], "secs_per_example": [0.5, 2]})
    frame.to_json(tmp_path / "profiles.json", orient="records")
    profiles = load_profiles(str(tmp_path / "profiles.json"), 0)
    assert profiles.of("1") == profiles.of(1) == (2, math.inf, 0, 24 * HOUR)
    assert not profiles.has_hours


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("0.05", "", "row 2, column 'secs_per_example'.* is not a time"),
        ("0.05", "50 ms", "50 ms is not a number. Give a plain one"),
        ("0.05", "#DIV/0!", "#DIV/0! is not a number. Give a plain one"),
        ("0.05", "inf", "inf is not a number"),
        (",40,", ",0,", "row 4.* is not a speed"),
        (",40,", ",-inf,", "row 4.* is not a number"),
        ("17.5", "25", "25 is not an hour"),
        ("17.5", "17:30 AM", "17:30 AM is not an hour"),
        ("17.5", "", "Give both hours, or neither"),
        ("south", "KÖLN", "row 4.* has a row already"),
        ("bytes_per_sec", "bytes_per_second", "Did you mean 'bytes_per_sec'"),
        ("available_until", "device", "only one of the columns"),
        ("secs_per_example", "speed", "no column 'secs_per_example'"),
    ],
)
def test_a_bad_cell_or_column_is_named(load, old, new, message):
    with pytest.raises(UsageError, match=message):
        load(CLEAN.replace(old, new))


def test_a_number_that_reads_two_ways_is_not_guessed(load):
    text = "client;secs_per_example;bytes_per_sec\na;1;1.500\nb;2;2,500\n"
    with pytest.raises(UsageError, match="--decimal_mark"):
        load(text)
    assert load(text, decimal_mark="comma").of("a").bytes_per_sec == 1500


def test_what_may_be_a_slip_gets_a_warning(load, caplog):
    load(CLEAN.replace("bytes_per_sec", "bandwidth").replace("8,17.5", "8,8"))
    assert "does not use 'bandwidth', and finds no 'bytes_per_sec'" in caplog.text
    assert "'Köln' will never take part" in caplog.text


def test_an_unknown_distribution_is_not_taken_for_a_file():
    with pytest.raises(UsageError, match="Give lognormal, or the path of a table"):
        load_profiles("lognorm", 0)


def test_lognormal_speeds_have_their_medians_and_depend_on_the_seed_and_id_alone():
    profiles = load_profiles("lognormal", 3)
    logs = np.log([profiles.of(str(client))[:2] for client in range(3000)])
    assert logs.mean(axis=0) == pytest.approx(np.log([0.05, 1e6]), abs=0.07)
    assert np.cov(logs.T) == pytest.approx(np.eye(2), abs=0.1)
    assert load_profiles("lognormal", 3).of("7") == profiles.of("7")
    assert load_profiles("lognormal", 4).of("7") != profiles.of("7")


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("0,1,,,\n1,1,,,\n", "has no row for 1 of the 3 clients: '2'"),
        ("0,1,,,\n1,-0.5,,,\n2,1,,,\n", "row 3, column 'secs_per_example': -0.5 is not a time"),
        ("0,1,,5,5\n1,1,,0,0\n2,1,,9,9\nstranger,1,,0,24\n", "nobody is ever available"),
        (None, "there is no file"),
    ],
    ids=["missing_client", "negative_time", "nobody_available", "no_file"],
)
def test_a_bad_table_is_refused_before_anything_is_written(tmp_path, rows, message):
    if rows:
        (tmp_path / "profiles.csv").write_text(HEADER + rows)
    outcome = run_cli(
        *("train", f"--root_output_dir={tmp_path}/runs", "--num_clients=3"),
        *("--clients_per_round=2", f"--client_profiles={tmp_path}/profiles.csv"),
        status=2,
    )
    assert message in outcome.stderr
    assert not (tmp_path / "runs").exists()
