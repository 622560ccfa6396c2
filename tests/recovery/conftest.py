import logging

import pytest

from fedtrain.core import retries
from tests.recovery.forks import WarmParent

pytest.register_assert_rewrite(
    "tests.recovery.toy", "tests.recovery.sweeps", "tests.recovery.restarts"
)


@pytest.fixture(scope="session")
def parent(tmp_path_factory):
    with WarmParent(tmp_path_factory.mktemp("logs")) as warm:
        yield warm


@pytest.fixture
def run(tmp_path):
    """A run folder that does not exist yet."""
    return tmp_path / "run"


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "fedtrain")
    return caplog


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(retries, "RETRY_DELAYS_SECS", (0.001, 0.002, 0.004))
