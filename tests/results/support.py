"""What the tests of sweeps and reports share."""

import csv
import os
import time
from pathlib import Path

import psutil

from tests.support import start_cli


def read_table(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def gate(state, metrics, round_num):
    """A hook that makes the file $GATE in round $GATE_ROUND, and waits until that is removed."""
    if os.environ.get("GATE_ROUND") == str(round_num):
        (file := Path(os.environ["GATE"])).touch()
        while file.exists():
            time.sleep(0.05)


def start_at_the_gate(command, round_num, file):
    """Returns the process of a sweep whose first unfinished cell is held in that round."""
    variables = {"GATE": str(file), "GATE_ROUND": str(round_num)}
    sweep = start_cli(*command, f"--hooks={__name__}:gate", "--parallel=1", env=variables)
    while not file.exists():
        assert sweep.poll() is None, sweep.communicate()
        time.sleep(0.05)
    return sweep


def kill(sweep):
    """Kills the sweep's own process, and waits for its workers to go too and free their cells."""
    workers = psutil.Process(sweep.pid).children(recursive=True)
    sweep.kill()
    sweep.communicate()
    assert workers
    while any(map(_is_alive, workers)):
        time.sleep(0.05)


def _is_alive(process):
    try:
        # The main thread turns into a zombie before the others have let go of the files.
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.NoSuchProcess:
        return False
