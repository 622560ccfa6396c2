"""The processes that these tests start, and their ports."""

import contextlib
import os

import psutil

_LISTENERS = ("slurmctld", "slurmd", "mlflow", "nobody")


def own_port(listener):
    """The network is ours, and the system hands out no port this low, even while it is free."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    return 20_000 + worker * len(_LISTENERS) + _LISTENERS.index(listener)


def only_descendant(is_wanted):
    found = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):  # Others may be ending just now.
            if is_wanted(process):
                found.append(process)
    (process,) = found
    return process


def has_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
