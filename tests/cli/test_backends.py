"""Choosing a backend, and moving a run between the two. JAX runs in processes of its own."""

import json

import numpy as np
import pytest

import fedtrain
from fedtrain.checkpoint.reading import load_checkpoint
from tests.algorithms.problem import vector
from tests.fake_gpus import put_nvidia_smi
from tests.support import read_results, run_cli, run_python

pytestmark = [pytest.mark.tensorflow, pytest.mark.usefixtures("here")]

FLAGS = (
    *("--model=linear", "--partition=dirichlet", "--clients_per_round=6", "--algorithm=scaffold"),
    *("--server_optimizer=adamax", "--server_adamax_epsilon=0.01", "--clients_per_block=4"),
)


def on_jax(*commands):
    """Runs commands in one new process, which must never load TensorFlow."""
    program = """
        import json, sys
        from fedtrain.cli.main import run_command
        for command in json.loads(sys.argv[1]):
            assert run_command(command) == 0
        assert "jax" in sys.modules and "tensorflow" not in sys.modules
    """
    done = run_python(program, json.dumps(commands))
    assert done.status == 0, done.stderr
    return done


@pytest.mark.slow
def test_the_backends_agree_and_a_run_moves_between_them(backend):
    run_cli("train", *FLAGS, "--exp_name=tensorflow", "--total_rounds=4")
    run_cli("train", *FLAGS, "--exp_name=moved", "--total_rounds=2")
    moved = ["resume", "runs/moved", "--total_rounds=4", "--backend=jax", "--clients_per_block=4"]
    assert "--allow_config_change" in run_cli(*moved, status=2).stderr
    done = on_jax(
        ["train", *FLAGS, "--exp_name=jax", "--total_rounds=4", "--backend=jax"],
        [*moved, "--allow_config_change"],
        ["evaluate", "runs/jax", "--json"],  # It takes the run's backend.
    )

    expected = read_results("runs/tensorflow")
    for run in ("runs/jax", "runs/moved"):
        weights = [vector(load_checkpoint(each).state) for each in (run, "runs/tensorflow")]
        np.testing.assert_allclose(*weights, atol=1e-5)
        for row, wanted in zip(read_results(run), expected, strict=True):
            assert list(row) == list(wanted)
            numbers = [[float(cell or 0) for cell in each.values()] for each in (row, wanted)]
            np.testing.assert_allclose(*numbers, atol=1e-4)
    assert "settings_changed" in [event["kind"] for event in load_checkpoint("runs/moved").events]
    here = json.loads(run_cli("evaluate", "runs/jax", "--json", "--backend=tensorflow").stdout)
    assert here == pytest.approx(json.loads(done.stdout), abs=1e-5)
    run_cli("export", "runs/jax", "--format=saved_model", "--backend=tensorflow")


def test_keras_cannot_move_to_another_backend_in_one_process(backend, here):
    with pytest.raises(
        fedtrain.UsageError, match=r"already running on tensorflow.*KERAS_BACKEND=jax"
    ):
        fedtrain.train(backend="jax")
    assert not any(here.iterdir())


def test_a_missing_extra_gets_its_install_command(here):
    program = "import sys; sys.modules['jax'] = None; from fedtrain.cli.main import main; main()"
    done = run_python(program, "train", "--backend=jax")
    assert done.status == 2
    assert 'pip install ".[jax]"' in done.stderr
    assert not any(here.iterdir())


@pytest.mark.parametrize("order", ["own, ours", "ours, own"])
def test_a_binarys_own_flag_stands_where_ours_came_later(order):
    program = f"""
        import sys
        from absl import flags
        import fedtrain
        from fedtrain.cli import binaries

        def own():
            flags.DEFINE_string("backend", "gloo", "The binary's own.")
            flags.DEFINE_integer("encoding", 1, "Likewise.")

        def ours():
            fedtrain.define_flags(clients_per_block=2)

        for define in ({order}):
            define()
        flags.FLAGS(["binary", "--backend=nccl", "--encoding=8", "--seed=5"])
        binaries.train = lambda **settings: print(sorted(settings.items()))
        fedtrain.train_from_flags()
        print(flags.FLAGS.backend, flags.FLAGS.encoding)
    """
    done = run_python(program)
    given = "[('clients_per_block', 2), ('optimizer_arguments', ()), ('seed', 5)]"
    assert done.stdout == f"{given}\nnccl 8\n", done.stderr


def test_a_flag_file_with_a_byte_order_mark_is_told_how_to_save_it(here):
    (here / "a.flags").write_text("--total_rounds=2\n", encoding="utf-8-sig")
    assert "Save it as UTF-8 without" in run_cli("train", "--flagfile=a.flags", status=2).stderr


def test_a_run_names_its_device_and_a_gpu_that_lies_idle(backend, tmp_path, monkeypatch):
    command = "train", f"--root_output_dir={tmp_path}", "--model=linear", "--total_rounds=0"
    command += ("--rounds_per_eval=0",)
    put_nvidia_smi(monkeypatch, tmp_path)
    log = run_cli(*command).stderr
    assert "Device: CPU (" in log
    assert f"has a GPU (NVIDIA H100) that the {backend.name} backend cannot use" in log
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "GPU" not in run_cli(*command).stderr
