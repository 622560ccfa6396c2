"""Updates in flight lie on the GPU in a running job, and come from the host in a resumed one."""

import numpy as np
import pytest

from fedtrain.core.nest import arrays_in
from tests.algorithms import problem
from tests.algorithms.problem import bits, flat
from tests.gpu.test_on_the_device import process_of, with_batch_norm


@pytest.mark.parametrize(
    "flags",
    [
        {"model_fn": with_batch_norm, "server_optimizer": "flars"},
        pytest.param({"aggregator": "clipping+median"}, marks=pytest.mark.gpu),
    ],
    ids=["batch_norm_and_flars", "median"],
)
def test_fedbuff_computes_there_what_numpy_does(gpu, jax, monkeypatch, flags):
    clients = [*problem.uneven_clients([20, 9, 17, 12]), problem.empty_client()]
    flags = {"client_profiles": "lognormal", "buffer_size": 3, **flags}
    flags |= {"num_clients": 5, "clients_per_round": 3}
    with process_of(**flags) as process:
        there, _ = problem.train(process.on_device(), clients, 3)
        fetched, metrics = problem.train(process, clients, 3)
    monkeypatch.setattr(gpu, "gpus", [])
    with process_of(**flags) as process:
        expected, expected_metrics = problem.train(process, clients, 3)

    in_flight = [*arrays_in(there.algorithm_state["in_flight"])]
    assert in_flight
    assert all(isinstance(array, jax.Array) for array in in_flight if array.ndim)
    assert all(isinstance(array, np.ndarray) for array in arrays_in(fetched))
    assert bits(there) == bits(fetched)
    assert metrics["staleness"] == expected_metrics["staleness"] > 0
    np.testing.assert_allclose(flat(arrays_in(fetched)), flat(arrays_in(expected)), 1e-3, 1e-4)
