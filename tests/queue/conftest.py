import os
import shutil

import pytest

from experiments.benchmark.isolation import is_isolated
from fedtrain.hooks.trackers import courier, hook
from tests.queue import slurm as real_slurm
from tests.queue.waiting import PATIENCE_SECS
from tests.support import REPO

pytest.register_assert_rewrite("tests.recovery.toy", "tests.queue.tracked")


@pytest.fixture(scope="session", autouse=True)
def nothing_leaves_this_machine():
    if not is_isolated():
        pytest.skip("these need a network of their own: use `make test-queue`")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("MLFLOW_", "WANDB_"))]:
            patch.delenv(name)
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        patch.setenv("no_proxy", "*")
        patch.setenv("PYTHONPATH", str(REPO))
        patch.setattr(courier, "_PATIENCE_SECS", PATIENCE_SECS)
        patch.setattr(hook, "_SECS_WHEN_INTERRUPTED", PATIENCE_SECS)
        yield


@pytest.fixture(scope="session")
def cluster():
    if not shutil.which("slurmctld", path=f"{os.environ['PATH']}:/usr/sbin"):
        pytest.skip("needs the packages slurmctld, slurmd, slurm-client and munge")
    with real_slurm.running() as slurm:
        yield slurm


@pytest.fixture
def slurm(cluster):
    yield cluster
    cluster.cancel_all()


@pytest.fixture(scope="session")
def mlflow_store(tmp_path_factory, nothing_leaves_this_machine):
    """One for all tests, because making its tables takes seconds."""
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/mlflow.db"


@pytest.fixture
def experiment(mlflow_store, monkeypatch, tmp_path):
    """The test's own experiment, which the variables name and which does not exist yet."""
    from tests.queue.tracked import Experiment

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_store)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", tmp_path.name)
    return Experiment(mlflow_store, tmp_path.name)
