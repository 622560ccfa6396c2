"""How a sweep on one machine shares its GPUs, which here are made up."""

import sys

import pytest

from fedtrain.core.machine import Gpu, share_of_gpu
from fedtrain.sweep import cards
from fedtrain.sweep.cuda_support import has_cuda
from tests import fake_gpus
from tests.fake_gpus import sweep_and_report
from tests.support import run_python


@pytest.fixture(autouse=True)
def _two_cards_and_many_cores(monkeypatch, tmp_path):
    fake_gpus.put_nvidia_smi(monkeypatch, tmp_path)
    fake_gpus.stand_in_for_training(monkeypatch, tmp_path)
    fake_gpus.give_cuda_to(monkeypatch, "jax")
    monkeypatch.setattr("fedtrain.sweep.on_machine.cells_that_fit", lambda cores: 64)


def test_cells_are_dealt_over_the_cards(tmp_path):
    log, seen = sweep_and_report(tmp_path, 3, "--backend=jax", "--seeds=0,1,2")
    assert seen == ["GPU-aa11 0.462", "GPU-aa11 0.462", "GPU-ab22 -"]
    assert "3 cells at once on 1 x NVIDIA H100 and 1 x Tesla P4, up to 2 to a card" in log


def test_by_default_a_card_takes_only_the_cells_that_it_has_memory_for(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    log, seen = sweep_and_report(tmp_path, 2, "--grid=backend=tensorflow,jax", "--seeds=0,1")
    assert seen == ["1 0.35"] * 4
    assert "2 cells at once on 1 x Tesla P4" in log
    assert cards.cells_that_fit([Gpu("0", "large", 81920), Gpu("1", "large", 81920)]) == 6
    assert cards.cells_that_fit([Gpu("0", "small", 2048)]) == 1


def test_a_backend_without_cuda_is_not_held_to_the_cards(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    log, _ = sweep_and_report(tmp_path, 3, "--seeds=0,1,2")
    assert "Tesla" not in log


def test_a_lone_process_keeps_every_card(tmp_path):
    log, seen = sweep_and_report(tmp_path, 1, "--backend=jax", "--seeds=0,1", "--parallel=1")
    assert seen == ["- -"] * 2
    assert "One cell at a time, on 1 x NVIDIA H100 and 1 x Tesla P4" in log


@pytest.mark.parametrize("name", ["XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"])
def test_the_users_share_stands(name, monkeypatch):
    monkeypatch.setenv(name, "0.2")
    assert cards.deal([Gpu("0", "card")], 2) == [{"CUDA_VISIBLE_DEVICES": "0"}] * 2


def test_shares_stay_above_zero_on_a_crowded_card():
    (share,) = share_of_gpu(64, Gpu("0", "small", 2048)).values()
    assert 0 < float(share) < 1 / 64


def test_cuda_is_found_by_what_is_installed(tmp_path, monkeypatch):
    ask = has_cuda.__wrapped__
    with monkeypatch.context() as patch:
        patch.setattr("ctypes.util.find_library", lambda name: None)
        patch.setattr("sys.path", [str(tmp_path)])
        patch.delitem(sys.modules, "jax_plugins", raising=False)
        assert not ask("jax") and not ask("tensorflow")
        patch.setattr("ctypes.util.find_library", lambda name: f"lib{name}.so.9")
        assert ask("tensorflow")


def test_finding_cuda_loads_no_framework(tmp_path):
    site = tmp_path / "site"
    for file in ("jax_plugins/xla_cuda13/__init__.py", "nvidia_cudnn_cu12-9.dist-info/METADATA"):
        (site / file).parent.mkdir(parents=True)
        (site / file).write_text("raise SystemExit(1)")
    program = """
        import os, sys
        from fedtrain.sweep.cuda_support import has_cuda

        assert has_cuda("jax") and has_cuda("tensorflow")
        assert not {"jax", "tensorflow"} & set(sys.modules)
        os.environ["JAX_PLATFORMS"] = "cpu"
        assert not has_cuda.__wrapped__("jax")
    """
    outcome = run_python(program, cwd=site)
    assert outcome.status == 0, outcome.stderr
