"""Makes this machine look as if it had NVIDIA GPUs, to programs that do not compute on them."""

import os

CARDS = ("0, GPU-aa11, 81920 MiB, NVIDIA H100", "1, GPU-ab22, 8192 MiB, Tesla P4")
_SET_BY_USERS = (
    *("CUDA_VISIBLE_DEVICES", "JAX_PLATFORMS"),
    *("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"),
)


def put_nvidia_smi(monkeypatch, folder, rows=CARDS, then="exit 0"):
    script = folder / "nvidia-smi"
    script.write_text("\n".join(["#!/bin/sh", *(f"echo '{row}'" for row in rows), then, ""]))
    script.chmod(0o755)
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)
    for name in _SET_BY_USERS:
        monkeypatch.delenv(name, raising=False)
