"""Makes this machine look as if it had NVIDIA GPUs, to programs that do not compute on them."""

import os

from fedtrain.assembly.sweep_cells import Cell
from tests.support import run_cli

CARDS = ("0, GPU-aa11, 81920 MiB, NVIDIA H100", "1, GPU-ab22, 8192 MiB, Tesla P4")
_SET_BY_USERS = (
    *("CUDA_VISIBLE_DEVICES", "JAX_PLATFORMS"),
    *("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"),
)
# Reports its card and its share. It waits until --total_rounds cells have, so they run at once.
_REPORTER = """
import os, pathlib, time
from fedtrain.sweep.cell_process import serve

def report(command):
    flags = dict(word.split("=", 1) for word in command[1:])
    sweep = pathlib.Path(flags["--root_output_dir"])
    names = "CUDA_VISIBLE_DEVICES", "XLA_PYTHON_CLIENT_MEM_FRACTION"
    seen = " ".join(os.environ.get(name) or "-" for name in names)
    (sweep / f"{flags['--exp_name']}.seen").write_text(seen)
    deadline = time.monotonic() + 60
    while len(list(sweep.glob("*.seen"))) < int(flags["--total_rounds"]):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return 0

serve(report)
"""


def put_nvidia_smi(monkeypatch, folder, rows=CARDS, then="exit 0"):
    script = folder / "nvidia-smi"
    script.write_text("\n".join(["#!/bin/sh", *(f"echo '{row}'" for row in rows), then, ""]))
    script.chmod(0o755)
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)
    for name in _SET_BY_USERS:
        monkeypatch.delenv(name, raising=False)


def stand_in_for_training(monkeypatch, folder):
    """Gives cells a real process that loads no backend."""
    (folder / "reporter.py").write_text(_REPORTER)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    job = Cell.job
    monkeypatch.setattr(Cell, "job", lambda cell, _, *rest: job(cell, "reporter", *rest))


def sweep_and_report(root, at_once, *flags):
    """Returns the sweep's log, and the card and the share that each cell had."""
    log = run_cli("sweep", f"--root_output_dir={root}", f"--total_rounds={at_once}", *flags).stderr
    return log, sorted(path.read_text() for path in root.glob("sweep/*.seen"))


def give_cuda_to(monkeypatch, *backends):
    for module in ("fedtrain.cli.sweep", "fedtrain.assembly.sweep_cells"):
        monkeypatch.setattr(f"{module}.has_cuda", lambda backend: backend in backends)
