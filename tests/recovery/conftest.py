import logging

import pytest

from fedtrain.core import retries
from fedtrain.storage import lock


@pytest.fixture(scope="session")
def parent(tmp_path_factory):
    from tests.recovery.forks import WarmParent  # After the assertions' rewriting is arranged.

    with WarmParent(tmp_path_factory.mktemp("logs")) as warm:
        yield warm


def _use_format(number, monkeypatch):
    from tests.recovery import toy

    if number == 2:
        toy.use_format_2(monkeypatch.setattr)
    return number


@pytest.fixture(params=[1, 2], ids="format {}".format)
def both_formats(request, monkeypatch):
    """The format that the toy's runs are saved in."""
    return _use_format(request.param, monkeypatch)


@pytest.fixture(params=[1, pytest.param(2, marks=pytest.mark.slow)], ids="format {}".format)
def both_formats_slowly(request, monkeypatch):
    """Like `both_formats`, with format 2 left to `make test-slow`."""
    return _use_format(request.param, monkeypatch)


@pytest.fixture
def run(tmp_path):
    """A run folder that does not exist yet."""
    return tmp_path / "run"


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "fedtrain")
    return caplog


@pytest.fixture
def long_lease_secs(monkeypatch):
    """A term that no stall of the machine outlasts, with renewals that are still seen at once."""
    monkeypatch.setattr(lock, "_RENEWALS_PER_TERM", 400)
    monkeypatch.setattr(lock, "_LOOKS_PER_TERM", 1200)
    return 120


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(retries, "RETRY_DELAYS_SECS", (0.001, 0.002, 0.004))
