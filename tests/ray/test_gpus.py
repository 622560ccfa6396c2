"""Actors and cells on a Ray that fedtrain starts, with two logical GPUs and four cores."""

import os
import time
from unittest import mock

import pytest

from fedtrain.engines.ray import cluster, pool
from fedtrain.engines.ray.actor import DriverBackend
from fedtrain.engines.ray.cluster import connect, gpu_fraction, sharers_of_a_gpu
from tests import fake_gpus
from tests.fake_gpus import sweep_and_report


@pytest.fixture(scope="module")
def ray(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpus")
    with pytest.MonkeyPatch.context() as patch:
        fake_gpus.put_nvidia_smi(patch, folder)
        fake_gpus.stand_in_for_training(patch, folder)
        fake_gpus.give_cuda_to(patch, "jax")
        patch.setenv("RAY_OVERRIDE_RESOURCES", '{"GPU": 2}')
        with connect(None, cpus=4) as ray:
            yield ray


def actors_of(ray, monkeypatch, device, workers, blocks):
    """Returns the card and the share of each actor that a pool keeps."""

    class Reporter(pool._PlacedActor):
        def start(self, setup, sample, driver):
            return driver.description

        def report(self):
            names = "CUDA_VISIBLE_DEVICES", "XLA_PYTHON_CLIENT_MEM_FRACTION"
            return " ".join(os.environ.get(name, "-") for name in names)

    monkeypatch.setattr(pool, "_PlacedActor", Reporter)
    actors = pool.ActorPool(None, None, DriverBackend("jax", 1, {}, {"device": device}), workers)
    try:
        actors.refresh(blocks)
        deadline = time.monotonic() + 60
        while actors._starting:
            assert time.monotonic() < deadline
            time.sleep(0.02)
            actors.refresh(blocks)
        return sorted(ray.get([actor.report.remote() for actor in actors.ready]))
    finally:
        actors.close()


def test_each_actor_has_a_card_of_its_own(ray, monkeypatch):
    assert actors_of(ray, monkeypatch, "GPU", None, blocks=9) == ["0 -", "1 -"]


def test_more_workers_than_cards_share_them(ray, monkeypatch):
    seen = actors_of(ray, monkeypatch, "GPU", workers=9, blocks=3)
    assert len(seen) == 3 and set(seen) == {"0 0.462", "1 0.35"}


def test_cards_that_the_backend_cannot_use_do_not_limit_the_actors(ray, monkeypatch):
    assert actors_of(ray, monkeypatch, "CPU", None, blocks=3) == [" -"] * 3


def test_a_driver_on_a_node_without_cards_leaves_the_actors_theirs(ray, monkeypatch):
    nodes = [{**node, "NodeID": "another"} for node in ray.nodes()]
    monkeypatch.setattr(ray, "nodes", lambda: nodes)
    assert actors_of(ray, monkeypatch, "CPU", None, blocks=3) == ["0 -", "1 -"]


def test_hidden_cards_are_not_given_to_ray(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    cluster._start(ray := mock.Mock(), cpus=1)
    assert ray.init.call_args.kwargs["num_gpus"] == 0


def test_cards_are_shared_only_among_those_that_have_cores(ray):
    assert [sharers_of_a_gpu(ray, 99, cores) for cores in (1, 2, 5)] == [2, 1, 0]
    assert [gpu_fraction(sharers) for sharers in (0, 1, 6)] == [0, 1, 0.1666]


def test_each_cell_has_a_card_of_its_own(ray, tmp_path):
    log, seen = sweep_and_report(tmp_path, 2, "--engine=ray", "--backend=jax", "--seeds=0,1,2")
    assert len(seen) == 3 and set(seen) == {"0 -", "1 -"}
    assert "each with a card of its own" in log


def test_more_cells_than_cards_share_them(ray, tmp_path):
    flags = "--engine=ray", "--backend=jax", "--seeds=0,1,2", "--parallel=3"
    log, seen = sweep_and_report(tmp_path, 3, *flags)
    assert set(seen) == {"0 0.462", "1 0.35"}
    assert "up to 2 to a card" in log


def test_cells_without_cuda_ask_for_no_card(ray, tmp_path):
    log, seen = sweep_and_report(tmp_path, 3, "--engine=ray", "--seeds=0,1,2")
    assert seen == ["- -"] * 3
    assert "GPU" not in log
