import pytest

from fedtrain.core.machine import Gpu, nvidia_gpus
from tests.fake_gpus import CARDS, put_nvidia_smi


def test_cards_are_listed_by_uuid(monkeypatch, tmp_path):
    put_nvidia_smi(
        monkeypatch, tmp_path, ["WARNING: a, b, c, d", CARDS[1], "2, GPU-c, [N/A], X, Y"]
    )
    assert nvidia_gpus() == [Gpu("GPU-ab22", "Tesla P4", 8192), Gpu("GPU-c", "X, Y")]


@pytest.mark.parametrize(
    ("visible", "expected"),
    [
        ("", {}),
        ("-1", {}),
        ("NoDevFiles", {}),
        ("1, 0", {"1": "Tesla P4", "0": "NVIDIA H100"}),
        ("0,7,1", {"0": "NVIDIA H100"}),
        ("GPU-ab22,GPU-aa", {"GPU-ab22": "Tesla P4", "GPU-aa": "NVIDIA H100"}),
        ("GPU-a", {}),
        ("MIG-77", {"MIG-77": "NVIDIA H100 (MIG)"}),
    ],
)
def test_only_visible_cards_count(monkeypatch, tmp_path, visible, expected):
    put_nvidia_smi(monkeypatch, tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [(gpu.id, gpu.name) for gpu in nvidia_gpus()] == list(expected.items())


@pytest.mark.parametrize("then", ["exit 9", "exec sleep 60"])
def test_a_broken_driver_means_no_gpu(monkeypatch, tmp_path, then):
    monkeypatch.setattr("fedtrain.core.machine._LIST_GPUS_SECS", 0.1)
    put_nvidia_smi(monkeypatch, tmp_path, then=then)
    assert nvidia_gpus() == []


def test_no_driver_means_no_gpu(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert nvidia_gpus() == []
