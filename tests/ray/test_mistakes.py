"""A cluster that is not there, and nodes that lack what the run needs."""

import h5py
import numpy as np
import pytest

from experiments.benchmark.local_cluster import free_port
from fedtrain.core.errors import UsageError
from fedtrain.data.clients import ArrayClient
from fedtrain.engines.ray.actor import Sample
from tests.support import run_cli


def refusal(runs, *flags):
    stderr = run_cli("train", f"--root_output_dir={runs}", "--engine=ray", *flags, status=2).stderr
    assert "Traceback" not in stderr
    assert not runs.exists()
    return stderr


def test_a_closed_port(tmp_path, monkeypatch):
    monkeypatch.setattr("fedtrain.engines.ray.cluster._PORT_WAIT_SECS", 1)
    address = f"127.0.0.1:{free_port()}"
    stderr = refusal(tmp_path / "runs", f"--ray_address={address}")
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
