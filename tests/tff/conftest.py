"""These tests run in the TFF environment alone: `make test-tff`."""

import importlib.util
import os
import subprocess

import numpy as np
import pytest

from tests.support import REPO

if importlib.util.find_spec("tensorflow_federated") is None:
    collect_ignore_glob = ["*"]


@pytest.fixture(scope="session", autouse=True)
def tff():
    from fedtrain.compat.tff.process import start_tff

    return start_tff()


@pytest.fixture(scope="session", autouse=True)
def local_engine_job(request, tff, tmp_path_factory):
    """Starts the minute's work for `local_engine`, so that it runs beside the earlier tests."""
    if not any("local_engine" in item.fixturenames for item in request.session.items):
        yield None
        return
    python = REPO / os.environ.get("FEDTRAIN_DEFAULT_PYTHON", ".venv/bin/python")
    saved = tmp_path_factory.mktemp("parity") / "local.npz"
    with subprocess.Popen([python, "-m", "tests.tff.parity", saved], cwd=REPO) as job:
        yield job, saved
        job.kill()


@pytest.fixture(scope="session")
def local_engine(local_engine_job):
    """Each case's history from the local engine, which runs in the default environment."""
    job, saved = local_engine_job
    assert job.wait() == 0
    return dict(np.load(saved))


@pytest.fixture(scope="session")
def fed_adam(tff):
    from tests.tff import programs

    return programs.fed_adam()


@pytest.fixture(scope="session")
def states(fed_adam):
    """The state after each round from 0, by TFF alone."""
    from tests.tff import parity, programs

    states = [fed_adam.initialize()]
    for round_num in range(1, programs.TOTAL_ROUNDS + 1):
        states.append(fed_adam.next(states[-1], parity.cohort(round_num)).state)
    return states
