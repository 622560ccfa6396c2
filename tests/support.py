"""Helpers that tests of several areas share."""

import contextlib
import csv
import dataclasses
import hashlib
import io
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

REPO = Path(__file__).resolve().parent.parent
# Keras runs on one backend in a process, so `make test-jax` runs the tests again with this set.
BACKEND = os.environ.get("FEDTRAIN_TEST_BACKEND", "tensorflow")
HAS_GPU = bool(os.environ.get("FEDTRAIN_TEST_GPU"))  # `make test-gpu` says so.


@dataclasses.dataclass(frozen=True)
class Outcome:
    status: int
    stdout: str
    stderr: str


def on_backend(args):
    """Returns a command's words, with the backend under test unless that is the default."""
    words = [str(word) for word in args]
    if BACKEND != "tensorflow" and words[:1] in (["train"], ["sweep"]):
        words.insert(1, f"--backend={BACKEND}")
    return words


def run_cli(*args, status=0):
    """Runs `fedtrain *args` in this process, and checks its exit status unless that is None.

    A user's mistake exits with 2, and any other explained failure with 1.
    """
    from fedtrain.cli.main import run_command

    stdout, stderr = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        outcome = Outcome(run_command(on_backend(args)), stdout.getvalue(), stderr.getvalue())
    assert status in (None, outcome.status), f"exit status {outcome.status}\n{outcome.stderr}"
    return outcome


def start_cli(*args, env=None, **popen_arguments):
    """Starts `fedtrain *args` as a real process, with both output streams piped as text."""
    paths = os.pathsep.join(filter(None, [str(REPO), os.environ.get("PYTHONPATH")]))
    defaults = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(
        [sys.executable, "-m", "fedtrain", *on_backend(args)],
        env={**os.environ, "PYTHONPATH": paths, **(env or {})},
        **{**defaults, **popen_arguments},
    )


def run_python(program, *args, env=None, cwd=None):
    """Runs a program in a new interpreter, and returns how it ended."""
    paths = os.pathsep.join(filter(None, [str(REPO), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(program), *map(str, args)],
        env={**os.environ, "PYTHONPATH": paths, **(env or {})},
        cwd=cwd,
        capture_output=True,
        text=True,
    )
    return Outcome(done.returncode, done.stdout, done.stderr)


def read_results(run_dir, clocks=False):
    """Returns a run's results.csv as dicts of text, without the clock columns unless asked."""
    with open(Path(run_dir) / "results.csv", newline="", encoding="utf-8") as file:
        return [
            {name: text for name, text in row.items() if clocks or not name.endswith("_secs")}
            for row in csv.DictReader(file)
        ]


def documented_rng(seed, round_num, client_id, purpose):
    """The manual's recipe for derived randomness, written out apart from the product's."""
    key = f'[{seed}, {round_num}, "{client_id}", "{purpose}"]'.encode("ascii")
    digest = hashlib.blake2b(key, digest_size=8).digest()
    return np.random.default_rng(int.from_bytes(digest, "little") // 2)


def snapshot(folder):
    """Returns everything under a folder, to show that a command left it as it was."""
    return {
        str(path.relative_to(folder)): path.read_bytes() if path.is_file() else None
        for path in sorted(Path(folder).rglob("*"))
    }
