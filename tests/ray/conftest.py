"""Real Ray clusters on this machine. `make test-ray` runs these tests cut off from the network."""

import pytest

from experiments.benchmark.isolation import is_isolated
from experiments.benchmark.local_cluster import LocalCluster


@pytest.fixture(scope="session", autouse=True)
def _isolation():
    if not is_isolated():
        pytest.skip("Ray is started only in a network namespace of its own: run `make test-ray`")


@pytest.fixture(scope="session")
def driver_only(tmp_path_factory):
    """A folder that looks empty to the cluster's nodes, as it would from other machines."""
    return tmp_path_factory.mktemp("driver_only")


@pytest.fixture(scope="session")
def cluster(_isolation, driver_only, tmp_path_factory):
    """Two nodes of one CPU each. A test that kills a node adds another."""
    hide = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', driver_only]
    # A killed node refuses five checks in a row sooner. A busy one has as long as ever to answer.
    prefix = [*hide, "env", "RAY_health_check_period_ms=200"]
    with LocalCluster(tmp_path_factory.mktemp("node_logs"), prefix=prefix) as cluster:
        cluster.add_node(cpus=1)
        cluster.add_node(cpus=1)
        yield cluster
