"""The LoRA example, on the real all-MiniLM-L6-v2, which it downloads from the Hugging Face Hub."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import fedtrain
from tests.algorithms.problem import bits
from tests.support import REPO, read_results

pytestmark = [pytest.mark.slow, pytest.mark.tensorflow]

# "the hotel was wonderful", and the start of its mean-pooled embedding by ONNX Runtime from
# Xenova/all-MiniLM-L6-v2.
IDS = [101, 1996, 3309, 2001, 6919, 102]
EMBEDDING = [0.20475, 0.46158, -0.22618, 0.22983, -0.18955, -0.04193]
BASE_BYTES, TRAINED_BYTES = 4 * 22_368_000, 4 * 37_634


def start(folder, name):
    flags = ["--total_rounds=4", "--rounds_per_checkpoint=1", "--keep_checkpoints=9"]
    return subprocess.Popen(
        [sys.executable, REPO / "experiments" / "minilm_lora.py", *flags, f"--exp_name={name}"],
        env={**os.environ, "PYTHONPATH": str(REPO), "HF_HUB_DISABLE_TELEMETRY": "1"},
        cwd=folder,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    output = process.communicate()[1]
    assert process.returncode == 0, output
    return output


def test_it_learns_and_resumes_with_the_same_bits_and_stores_the_base_twice(tmp_path, backend):
    finish(start(tmp_path, "unbroken"))
    with start(tmp_path, "killed") as process:
        next(line for line in process.stderr if line.startswith("Saved") and "ckpt_000001" in line)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert "Loaded" in finish(start(tmp_path, "killed"))

    unbroken, killed = (tmp_path / "runs" / name for name in ("unbroken", "killed"))
    assert bits(fedtrain.load(killed).state) == bits(fedtrain.load(unbroken).state)
    assert (rows := read_results(killed)) == read_results(unbroken)
    assert float(rows[-1]["eval/loss"]) < float(rows[0]["eval/loss"]) / 3
    assert int(rows[-1]["train/bytes_down"]) == 4 * TRAINED_BYTES
    sizes = {path.stat().st_ino: path.stat().st_size for path in killed.glob("ckpt_*/*")}
    assert len([*killed.glob("ckpt_*")]) == 5
    assert 2 * BASE_BYTES < sum(sizes.values()) < 2.3 * BASE_BYTES

    encoder = fedtrain.load(killed, round=0).model().get_layer("encoder")
    embedding = encoder(np.array([IDS + [0] * 6], np.int32))
    np.testing.assert_allclose(embedding[0, :6], EMBEDDING, atol=1e-4)
