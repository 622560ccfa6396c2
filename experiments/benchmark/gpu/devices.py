"""Asks each system which device it would use, in a process that then lets go of the card."""

import sys

from experiments.benchmark.gpu.bench import Bench
from experiments.benchmark.processes import CommandFailed

_MARK = "found:"
_ASK_JAX = f"""
import os
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
import jax
device = jax.devices()[0]
print("{_MARK}", device.platform, device.device_kind, "with JAX", jax.__version__)
"""
_ASK_PFL = f"""
import sys, torch
import pfl.aggregate.simulate, pfl.algorithm, pfl.model.pytorch
on_gpu = sys.argv[1] == "gpu" and torch.cuda.is_available()
device = "gpu " + torch.cuda.get_device_name(0) if on_gpu else "cpu cpu"
print("{_MARK}", device, "with PyTorch", torch.__version__)
"""


def describe(bench: Bench, system: str, pfl_python: str) -> str | None:
    """Returns the system's device and framework, or None after saying why it cannot run."""
    python, script, needs = (sys.executable, _ASK_JAX, "JAX")
    if system == "pfl":
        python, script, needs = (pfl_python, _ASK_PFL, "torch and pfl 0.6 (see --pfl_python)")
    try:
        output = bench.run([python, "-c", script, bench.device]).output
    except (CommandFailed, OSError) as error:
        reason = str(error).strip().splitlines()[-1]
        bench.fail(system, f"{python} needs {needs}, which this does not install: {reason}")
        return None
    platform, _, description = output.rpartition(_MARK)[2].splitlines()[0].strip().partition(" ")
    if platform != bench.device:
        bench.fail(system, f"it finds no GPU in {python}. For a trial without, give --device=cpu.")
        return None
    bench.say(f"{system} is on {description}")
    return description
