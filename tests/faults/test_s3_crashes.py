"""The crash sweep of tests/recovery/test_crashes.py, on S3. Too slow for `make test`."""

import pytest

from tests.recovery import emulators, jobs, sweeps, toy
from tests.recovery.forks import WarmParent

WRITES = {"put_object", "delete_object"}


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with emulators.s3() as bucket, WarmParent(tmp_path_factory.mktemp("logs"), "s3fs") as parent:
        yield bucket, parent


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
    s3, prepare, rounds, on_corrupt, expected, format_num, monkeypatch
):
    if format_num == 2:
        toy.use_format_2(monkeypatch.setattr)
    bucket, parent = s3
    root = f"{bucket}/{prepare.__name__}-{on_corrupt}-{format_num}"
    crashed = sweeps.sweep(
        parent, jobs.crash_at_request, root, prepare, rounds, on_corrupt=on_corrupt
    )
    print(f"{len(crashed)} crash points")
    assert set(crashed) == expected
