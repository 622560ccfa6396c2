"""The crash sweep of tests/recovery/test_crashes.py, on S3. Too slow for `make test`."""

import secrets

import pytest

from tests.recovery import emulators, jobs, sweeps, toy
from tests.recovery.forks import WarmParent

WRITES = {"put_object", "delete_object"}


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    with emulators.s3(), WarmParent(tmp_path_factory.mktemp("logs"), "s3fs") as warm:
        yield warm


def in_a_new_bucket(name):
    """The emulator walks all of a bucket's keys for each listing."""
    return f"{emulators.new_s3_bucket(secrets.token_hex(8))}/{name}"


@pytest.mark.parametrize(
    ("format_num", "prepare", "rounds", "on_corrupt", "expected"),
    [
        (1, sweeps.start_afresh, 3, "delete", WRITES),
        (1, sweeps.start_over_damage, 3, "delete", WRITES),
        (1, sweeps.start_over_damage, 3, "quarantine", WRITES | {"copy_object"}),
        (2, sweeps.start_afresh, 3, "delete", WRITES | {"copy_object"}),
        (2, sweeps.start_over_damage, 3, "delete", WRITES),
    ],
)
def test_a_crash_at_any_request_loses_nothing(
    parent, prepare, rounds, on_corrupt, expected, format_num, monkeypatch
):
    if format_num == 2:
        toy.use_format_2(monkeypatch.setattr)
    crashed = sweeps.sweep(
        parent, jobs.crash_at_request, in_a_new_bucket, prepare, rounds, on_corrupt=on_corrupt
    )
    print(f"{len(crashed)} crash points")
    assert set(crashed) == expected
