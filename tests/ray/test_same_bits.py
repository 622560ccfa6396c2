"""`fedtrain train` on Ray against the local engine, with code that only the driver has."""

import dataclasses
import os
import signal
import time

import h5py
import numpy as np
import psutil
import pytest

from fedtrain.checkpoint.reading import load_checkpoint
from fedtrain.engines.ray.pool import ActorPool
from tests.support import read_results, run_cli, start_cli

LAYERS = """
import keras

class Swirl(keras.layers.Layer):
    def call(self, x):
        return x + keras.ops.sin(x)
"""

MODEL = """
import keras
from {neighbour} import Swirl

def build():
    layers = keras.layers
    return keras.Sequential([
        keras.Input((8, 8, 1)), layers.Flatten(), layers.Dense(24), Swirl(), layers.Dropout(0.2),
        layers.Dense(10, activation="softmax"),
    ])
"""

ALGORITHM = """
import fedtrain

class Timid(fedtrain.FedAvg):
    def client_update(self, client, state, visits):
        visits = (visits or 0) + 1
        delta = [change / visits for change in client.train().delta]
        return fedtrain.ClientUpdate(delta, state=visits)
"""

# Uneven clients, and enough of them that some share a block.
DIGITS = ("--partition=dirichlet", "--num_clients=40", "--clients_per_round=30")


def train(folder, *flags):
    return run_cli(*command(folder, *flags))


def command(folder, *flags):
    return "train", f"--root_output_dir={folder.parent}", f"--exp_name={folder.name}", *flags


def on(cluster):
    return "--engine=ray", f"--ray_address={cluster.address}"


def assert_same_run(one, other):
    states = [dataclasses.asdict(load_checkpoint(folder).state) for folder in (one, other)]
    np.testing.assert_equal(*states)
    rows = read_results(one)
    assert rows == read_results(other)
    assert rows[1]["train/loss"] != rows[-1]["train/loss"]
    tables = [load_checkpoint(run).hook_results["participation"]["csv"] for run in (one, other)]
    np.testing.assert_equal(*tables)


@pytest.fixture(scope="module")
def must_end():
    """Processes to wait for after this file's tests, so that those run meanwhile.

    Ray's agents try for a minute to report that their node has died, and only then end.
    """
    processes = []
    yield processes
    wait_until(lambda: not any(map(name_if_alive, processes)))


def test_a_run_moves_between_engines_and_outlives_its_driver(cluster, must_end, tmp_path):
    flags = [*DIGITS, "--model=linear", "--algorithm=scaffold", "--rounds_per_eval=0"]
    flags += ["--rounds_per_checkpoint=2"]
    moved = tmp_path / "moved"
    train(moved, *flags, "--total_rounds=2")

    # With no address it starts Ray itself, which must not outlive it.
    driver = start_cli(
        *command(moved, *flags, "--total_rounds=9999", "--engine=ray", "--workers=1")
    )
    try:
        wait_until(lambda: driver.poll() is not None or newest_round(moved) >= 6)
        assert driver.poll() is None, driver.stderr.read()
        its_ray = psutil.Process(driver.pid).children(recursive=True)
        assert any("raylet" in name_if_alive(process) for process in its_ray)
    finally:
        driver.send_signal(signal.SIGKILL)
        driver.wait()
    must_end += its_ray

    reached = load_checkpoint(moved).round_num
    flags.append(f"--total_rounds={reached + 3}")
    assert f"ckpt_{reached:06}" in train(moved, *flags, *on(cluster), "--workers=1").stderr
    train(tmp_path / "unbroken", *flags)
    assert_same_run(tmp_path / "unbroken", moved)


def newest_round(folder):
    numbers = [name.removeprefix("ckpt_") for name in os.listdir(folder)]
    return max(int(number) for number in numbers if number.isdigit())


def name_if_alive(process):
    try:
        is_alive = process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        return process.name() if is_alive else ""
    except psutil.NoSuchProcess:
        return ""


def wait_until(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def wait_for_two(pool, most_useful):
    """So that neither worker misses a round."""
    while len(pool.ready) < 2:
        pool.refresh(most_useful)
        time.sleep(0.1)


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param(["--client_dropout_rate=0.2"], id="fedavg"),
        pytest.param(["--dp_noise_multiplier=0.5", "--dp_clip_norm=0.3"], id="dp"),
    ],
)
def test_two_nodes_give_the_local_bits(flags, cluster, driver_only, tmp_path, monkeypatch):
    name = tmp_path.name
    (driver_only / f"{name}_layers.py").write_text(LAYERS)
    model = driver_only / f"{name}.py"
    model.write_text(MODEL.format(neighbour=f"{name}_layers"))
    flags = [*flags, *DIGITS, f"--model={model}:build", "--total_rounds=4", "--rounds_per_eval=4"]
    monkeypatch.setattr(ActorPool, "wait_for_one", wait_for_two)

    train(tmp_path / "local", *flags)
    outcome = train(tmp_path / "ray", *flags, *on(cluster))

    assert "Ray workers ready: 2" in outcome.stderr
    assert_same_run(tmp_path / "local", tmp_path / "ray")


def test_workers_read_their_own_clients_for_a_saved_model_and_a_users_algorithm(
    cluster, driver_only, backend, tmp_path, monkeypatch
):
    import keras

    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    with h5py.File("clients.h5", "w") as file:
        for size in range(10, 22):
            file[f"examples/c{size}/x"] = rng.normal(size=(size, 5)).astype(np.float32)
            file[f"examples/c{size}/label"] = rng.integers(3, size=size)
    layers = keras.Input((5,)), keras.layers.Dense(3, activation="softmax")
    keras.Sequential(list(layers)).save(driver_only / "saved.keras")
    (driver_only / "timid.py").write_text(ALGORITHM)
    flags = ["--data=clients.h5", f"--model={driver_only}/saved.keras", "--total_rounds=3"]
    flags += [f"--algorithm={driver_only}/timid.py:Timid", "--rounds_per_eval=0"]

    train(tmp_path / "local", *flags)
    train(tmp_path / "ray", *flags, *on(cluster), "--workers=1")

    assert_same_run(tmp_path / "local", tmp_path / "ray")


def test_traced_blocks_on_jax_give_the_local_bits(cluster, tmp_path):
    flags = [*DIGITS, "--model=linear", "--algorithm=scaffold", "--total_rounds=4"]
    flags += ["--backend=jax", "--clients_per_block=8", "--quantization_bits=8"]
    for name, more in (("local", ()), ("ray", on(cluster))):
        with start_cli(*command(tmp_path / name, *flags, *more)) as job:
            log = job.communicate()[1]
        assert job.returncode == 0, log
    assert "Ray workers ready" in log
    assert "rounding may differ" not in log
    assert_same_run(tmp_path / "local", tmp_path / "ray")
