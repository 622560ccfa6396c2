"""Nodes and workers that really die, under a process driven from Python."""

import collections
import contextlib
import dataclasses
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import fedtrain
from fedtrain.core.errors import FedtrainError
from fedtrain.data.clients import ArrayClient


def model_fn():
    import keras

    model = keras.Sequential(
        [
            keras.Input((6,)),
            keras.layers.Dense(8),
            keras.layers.BatchNormalization(),
            keras.layers.Dropout(0.2),
            keras.layers.Dense(3, activation="softmax"),
        ]
    )
    model.compile(loss="sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def open_process(cluster=None):
    settings = {"algorithm": "scaffold", "client_batch_size": 5, "client_learning_rate": 0.05}
    settings |= {"engine": "ray", "ray_address": cluster.address} if cluster else {}
    return contextlib.closing(fedtrain.create_process(model_fn, seed=3, num_clients=12, **settings))


@dataclasses.dataclass(frozen=True, eq=False)
class WatchedClient(ArrayClient):
    """Notes which process trains on it, and can be made to hang there or to kill it."""

    log: Path
    hangs_in: frozenset = frozenset()
    is_fatal: bool = False

    def load(self, rng=None):
        if rng is None:  # A starting worker checks its data, and is not ready for blocks yet.
            return self.x, self.y
        with self.log.open("a") as log:
            log.write(f"{self.id} {os.getpid()}\n")
        if self.is_fatal:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(600 if os.getpid() in self.hangs_in else 0.01)
        return self.x, self.y


def make_cohort(log, **behaviour):
    log.write_text("")
    rng = np.random.default_rng(0)
    return [
        WatchedClient(
            f"c{size}",
            rng.normal(size=(size, 6)).astype(np.float32),
            rng.integers(3, size=size, dtype=np.int32),
            log,
            **behaviour,
        )
        for size in range(20, 32)
    ]


def readings(log):
    return [(name, int(pid)) for name, pid in map(str.split, log.read_text().splitlines())]


def readers(log):
    return {pid for _, pid in readings(log)}


def processes_of(node):
    return frozenset(child.pid for child in node.children(recursive=True))


def assert_same(one, other):
    np.testing.assert_equal(dataclasses.asdict(one), dataclasses.asdict(other))


def test_a_killed_node_costs_only_its_share_and_a_new_node_is_used(cluster, backend, tmp_path):
    log = tmp_path / "log"
    head, victim = cluster.nodes
    history = []

    def advance(**behaviour):
        state = history[-1][0] if history else on_ray.initialize()
        history.append(on_ray.next(state, make_cohort(log, **behaviour)))

    def advance_until_used(*nodes):
        advance()
        while not all(readers(log) & processes_of(node) for node in nodes):
            time.sleep(1)  # More rounds would take the core from the worker that is starting.
            advance()

    def kill_when_busy(doomed, round_ended):
        while not readers(log) & doomed:
            assert not round_ended.wait(0.01)
        cluster.kill_node(victim)

    with open_process(cluster) as on_ray:
        advance_until_used(head, victim)
        doomed = processes_of(victim)
        [survivor] = readers(log) - doomed

        log.write_text("")
        with ThreadPoolExecutor(1) as thread:
            killed = thread.submit(kill_when_busy, doomed, round_ended := threading.Event())
            try:
                advance(hangs_in=doomed)
            finally:
                round_ended.set()
            killed.result()
        [interrupted] = [name for name, pid in readings(log) if pid in doomed]
        counts = collections.Counter(name for name, _ in readings(log))
        assert counts.pop(interrupted) == 2
        assert list(counts.values()) == [1] * 11

        advance_until_used(cluster.add_node(cpus=1))
        assert survivor in readers(log)  # With its compiled model, from the first round on.

    # Ray has stopped, so this also shows that no array of the state points into its store.
    with open_process() as local:
        state = local.initialize()
        for ray_state, ray_metrics in history:
            state, metrics = local.next(state, make_cohort(log))
            assert_same(state, ray_state)
            assert metrics == ray_metrics


def test_a_client_that_kills_every_worker_is_named(cluster, backend, tmp_path, monkeypatch):
    monkeypatch.setattr("fedtrain.engines.ray.dispatch._MOST_LOSSES_OF_A_BLOCK", 2)
    cohort = make_cohort(tmp_path / "log")
    cohort[4] = dataclasses.replace(cohort[4], is_fatal=True)
    message = r"2 Ray workers died in turn on the clients c24\."
    with open_process(cluster) as on_ray, pytest.raises(FedtrainError, match=message):
        on_ray.next(on_ray.initialize(), cohort)
