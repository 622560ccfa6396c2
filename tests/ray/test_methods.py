"""Methods, aggregators and attacks on Ray against the local engine. All share two actors."""

import contextlib

import numpy as np
import pytest

import fedtrain
from fedtrain.algorithms.sampling import sample_cohort
from fedtrain.assembly.process import client_setup, federated_process, method_of_keywords
from fedtrain.backends.settings import BackendSettings
from fedtrain.engines.ray.engine import RayEngine
from fedtrain.engines.threads import ThreadEngine
from tests.algorithms import normed, own_parts, problem
from tests.algorithms.problem import bits
from tests.backends.test_frozen_weights import with_a_base
from tests.support import read_results

TABLE = [
    {"algorithm": "fednova", "attack": "alie"},
    {"algorithm": "feddyn", "attack": "label_flip"},
    {"algorithm": "moon", "aggregator": "top_k"},
    {"algorithm": "fedsam", "aggregator": "geometric_median"},
    {"algorithm": "fedper", "attack": "ipm"},
    {"algorithm": "fedrep", "attack": "sign_flip", "aggregator": "top_k"},
    {"algorithm": "fedbn", "aggregator": [own_parts.Smoothing, own_parts.Seniority]},
    {"algorithm": "ditto", "attack": "backdoor"},
    {"server_optimizer": "flars", "server_momentum": 0.9},
]


def test_a_frozen_base_is_stored_once_and_not_sent_each_round(backend, cluster, monkeypatch):
    import ray

    sizes, put = [], ray.put

    def measured_put(value):
        sizes.append(len(ray.cloudpickle.dumps(value)))
        return put(value)

    rng, method = np.random.default_rng(0), method_of_keywords({})
    clients = [
        fedtrain.ArrayClient(name, rng.random((8, 64), "f4"), rng.random((8, 3), "f4"))
        for name in "ab"
    ]
    setup = client_setup(method, with_a_base, 0, BackendSettings(backend.name))
    with (
        contextlib.closing(ThreadEngine(backend.trainer(setup), 1)) as local,
        contextlib.closing(RayEngine(backend, setup, cluster.address, 1)) as remote,
    ):
        monkeypatch.setattr(ray, "put", measured_put)
        states = [
            problem.train(federated_process(e, method, 0, 2), clients, 3)[0]
            for e in (local, remote)
        ]
    assert bits(states[0]) == bits(states[1])
    assert len(sizes) > 3 and sum(size > 4 * 64 * 512 for size in sizes) == 1


@pytest.fixture(scope="module")
def engines(backend, cluster):
    setup = client_setup(method_of_keywords({}), normed.network, 0, BackendSettings(backend.name))
    with (
        contextlib.closing(ThreadEngine(backend.trainer(setup), 1)) as local,
        contextlib.closing(RayEngine(backend, setup, cluster.address, 2)) as remote,
    ):
        yield local, remote


@pytest.mark.parametrize("flags", TABLE, ids=lambda flags: next(iter(flags.values())))
def test_ray_gives_the_local_bits(engines, flags, tmp_path):
    method = method_of_keywords(flags | ({"attacker_fraction": 0.4} if "attack" in flags else {}))
    clients = problem.population()
    local, remote = (
        fedtrain.run(
            federated_process(engine, method, 0, len(clients)),
            lambda round_num: sample_cohort(clients, 6, 0, round_num),
            3,
            tmp_path / name,
        )
        for name, engine in zip(("local", "remote"), engines, strict=True)
    )
    assert local.non_finite_rounds == 0
    assert bits(local) == bits(remote)
    assert read_results(tmp_path / "local") == read_results(tmp_path / "remote")
