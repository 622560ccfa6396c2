"""A cluster that is not there, and nodes that lack what the run needs."""

import os

import h5py
import numpy as np
import pytest

import fedtrain
from experiments.benchmark.local_cluster import free_port
from fedtrain.checkpoint.reading import load_checkpoint
from fedtrain.core.errors import FedtrainError, UsageError
from fedtrain.data.clients import ArrayClient
from fedtrain.engines.ray.actor import Sample
from tests.data.writers import write_hdf5
from tests.support import run_cli, run_python


def refusal(runs, *flags, status=2):
    flags = f"--root_output_dir={runs}", "--engine=ray", *flags
    stderr = run_cli("train", *flags, status=status).stderr
    assert "Traceback" not in stderr
    assert not runs.exists()
    return stderr


def test_a_head_that_is_not_up_yet_is_worth_another_try(tmp_path, monkeypatch):
    monkeypatch.setattr("fedtrain.engines.ray.cluster._PORT_WAIT_SECS", 1)
    address = f"127.0.0.1:{free_port()}"
    stderr = refusal(tmp_path / "runs", f"--ray_address={address}", status=1)
    assert f"Cannot join the Ray cluster at --ray_address={address}: Connection refused" in stderr


@pytest.mark.parametrize("address", ["127.0.0.1", "127.0.0.1:port", "http://127.0.0.1:8265"])
def test_what_is_no_address(address, tmp_path):
    assert "Write the HOST:PORT" in refusal(tmp_path / "runs", f"--ray_address={address}")


def test_data_that_the_workers_cannot_see(cluster, driver_only, tmp_path):
    data = driver_only / "unseen.h5"
    with h5py.File(data, "w") as file:
        for name in "abcdef":
            file[f"examples/{name}/x"] = np.arange(40, dtype=np.float32).reshape(20, 2)
            file[f"examples/{name}/label"] = np.arange(20) % 2
    flags = f"--ray_address={cluster.address}", f"--data={data}", "--workers=1"
    stderr = refusal(tmp_path / "runs", *flags)
    assert "cannot read the data" in stderr
    assert str(data) in stderr
    assert "shared file system" in stderr


def test_data_that_changes_under_the_workers(cluster, tmp_path):
    def write(path, value):
        return write_hdf5(
            path, {n: {"x": np.full((5, 2), value), "y": [0, 1] * 2 + [0]} for n in "ab"}
        )

    def replace(state, metrics, round_num):
        if round_num == 2:
            os.replace(write(tmp_path / "new.h5", 2.0), tmp_path / "a.h5")

    with pytest.raises(FedtrainError, match=r"a\.h5 has changed") as raised:
        fedtrain.train(
            data=write(tmp_path / "a.h5", 1.0),
            hooks=[replace],
            test_fraction=0,
            root_output_dir=tmp_path,
            exp_name="run",
            engine="ray",
            ray_address=cluster.address,
            workers=1,
        )
    assert not isinstance(raised.value, UsageError)
    assert load_checkpoint(tmp_path / "run").round_num == 2


def test_starting_ray_leaves_the_handler_and_the_variables():
    outcome = run_python("""
        import os, signal
        from fedtrain.engines.ray.cluster import connect

        signal.signal(signal.SIGTERM, print)
        with connect(None, cpus=1):
            assert signal.getsignal(signal.SIGTERM) is print
        assert signal.getsignal(signal.SIGTERM) is print
        assert "PYTHONBREAKPOINT" not in os.environ
    """)
    assert outcome.status == 0, outcome.stderr


class FileClient(ArrayClient):
    def load(self, rng=None):
        return np.load(self.x), self.y


def test_another_copy_of_the_data_is_noticed(tmp_path):
    file = tmp_path / "x.npy"
    np.save(file, [1.0, 2.0])
    sample = Sample.of([FileClient("one", file, np.zeros(2))])
    sample.check()
    np.save(file, [1.0, 2.5])
    with pytest.raises(UsageError, match="copy of the client 'one' differs"):
        sample.check()
