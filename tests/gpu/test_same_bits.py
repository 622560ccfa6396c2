"""The promise on a GPU, between real processes that each choose their kernels."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import fedtrain
from tests.algorithms.problem import bits
from tests.gpu import programs
from tests.support import HAS_GPU, REPO, read_results

pytestmark = pytest.mark.usefixtures("jax")

ROUNDS = 7
TOKENS, IMAGES = (f"--model={programs.__file__}:{name}" for name in ("tokens", "images"))


def write_data(path, kind):
    """Uneven clients. A few tokens are so common that every batch repeats them many times."""
    rng = np.random.default_rng(0)
    client = np.repeat(np.arange(12), rng.integers(5, 70, 12))
    y = rng.integers(3, size=len(client), dtype=np.int32)
    if kind == TOKENS:
        x = (np.minimum(rng.zipf(1.5, (len(y), 40)), 80) + y[:, None]).astype(np.int32)
    else:
        x = rng.normal(np.eye(3)[y][:, None, None], 1, (len(y), 12, 12, 3)).astype(np.float32)
    np.savez(path, x=x, y=y, client=client)


@pytest.fixture
def train(tmp_path):
    def train(name, model, *flags, cache=None, **variables):
        if not (tmp_path / "data.npz").exists():
            write_data(tmp_path / "data.npz", model)
        variables |= {"PYTHONPATH": f"{REPO}{os.pathsep}{os.environ.get('PYTHONPATH', '')}"}
        variables |= {"XDG_CACHE_HOME": str(tmp_path / f"cache of {cache or name}")}
        command = [sys.executable, programs.__file__, "train", "--backend=jax", model]
        command += ["--data=data.npz", f"--exp_name={name}", f"--total_rounds={ROUNDS}"]
        command += ["--clients_per_round=8", "--rounds_per_checkpoint=2", "--rounds_per_eval=3"]
        command += [f"--hooks={programs.__file__}:killer", *flags]
        # The precision that users get.
        inherited = {k: v for k, v in os.environ.items() if k != "JAX_DEFAULT_MATMUL_PRECISION"}
        done = subprocess.run(
            command, cwd=tmp_path, env=inherited | variables, capture_output=True, text=True
        )
        assert done.returncode == (-signal.SIGKILL if "KILL_AT" in variables else 0), done.stderr
        return done.stderr

    return train


def assert_same_bits(run, expected):
    assert bits(fedtrain.load(run).state) == bits(fedtrain.load(expected).state)
    assert read_results(run) == read_results(expected)
    for name in ("clients.csv", "participation.csv"):
        assert (run / name).read_bytes() == (expected / name).read_bytes()
    first, *_, last = read_results(run)
    assert float(last["eval/loss"]) < float(first["eval/loss"])


def on_a_real_one(*flags, name):
    return pytest.param(flags, marks=pytest.mark.gpu, id=name)


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param((TOKENS, "--algorithm=scaffold", "--server_optimizer=adam"), id="embedding"),
        on_a_real_one(TOKENS, "--model_vocabulary=90", "--model_recurrent", name="lstm"),
        on_a_real_one(IMAGES, "--model_batch_norm", "--quantization_bits=8", name="batch_norm"),
        on_a_real_one(IMAGES, "--dp_noise_multiplier=0.05", "--dp_clip_norm=1", name="privacy"),
        on_a_real_one(
            IMAGES, "--model_policy=mixed_bfloat16", "--aggregator=median", name="bfloat16"
        ),
    ],
)
def test_a_killed_run_goes_on_with_the_same_bits_and_compiles_nothing_again(train, tmp_path, flags):
    log = train("unbroken", *flags)
    assert "Device: GPU (" in log
    assert ("NVIDIA" in log) == HAS_GPU

    compiling = "CACHE MISS for 'jit_block'"
    assert compiling in train("killed", *flags, KILL_AT="6", JAX_EXPLAIN_CACHE_MISSES="1")
    assert (tmp_path / "cache of killed" / "fedtrain" / "compiled").is_dir()
    log = train("killed", *flags, JAX_EXPLAIN_CACHE_MISSES="1")
    assert "Round 1/" not in log
    assert compiling not in log
    assert_same_bits(tmp_path / "runs" / "killed", tmp_path / "runs" / "unbroken")


@pytest.mark.gpu
def test_a_damaged_cache_costs_time_and_no_bit(train, tmp_path):
    train("unbroken", TOKENS)
    for file in (tmp_path / "cache of unbroken").rglob("*-cache"):
        file.write_bytes(file.read_bytes()[:100])
    train("again", TOKENS, cache="unbroken")
    assert_same_bits(tmp_path / "runs" / "again", tmp_path / "runs" / "unbroken")


def test_blocks_on_several_devices_give_the_bits_of_one(train, tmp_path):
    flags = TOKENS, "--algorithm=scaffold", "--clients_per_block=2"
    for count in (1, 3):
        simulated = f"--xla_force_host_platform_device_count={count}"
        log = train(
            f"on_{count}", *flags, JAX_PLATFORMS="cpu", XLA_FLAGS=simulated, JAX_LOG_COMPILES="1"
        )
        assert log.count("Finished XLA compilation of jit(block)") == count
    assert_same_bits(tmp_path / "runs" / "on_3", tmp_path / "runs" / "on_1")
