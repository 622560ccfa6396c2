"""These tests run in the TFF environment alone: `make test-tff`."""

import importlib.util

import pytest

if importlib.util.find_spec("tensorflow_federated") is None:
    collect_ignore_glob = ["*"]


@pytest.fixture(scope="session", autouse=True)
def tff():
    from fedtrain.compat.tff.process import start_tff

    return start_tff()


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
