"""Runs a command to its end, watching its memory, and leaves none of its children behind."""

import contextlib
import dataclasses
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

import psutil

from experiments.benchmark.environments import REPOSITORY

_POLL_EVERY_SECS = 0.05


class CommandFailed(Exception):
    """Its message is the end of the command's output."""


@dataclasses.dataclass(frozen=True)
class Usage:
    memory_mib: list[float]  # Of all the command's processes, sampled evenly over its life.
    output: str
    wall_secs: float


def run_watched(
    command: Sequence[str],
    timeout_secs: float = 600,
    variables: Mapping[str, str] | None = None,
    sample_every_secs: float = 0.2,
    on_poll: Callable[[], object] = lambda: None,
) -> Usage:
    family: set[psutil.Process] = set()
    memory = []
    started = next_sample = time.monotonic()
    deadline = started + timeout_secs
    environment = {**os.environ, **(variables or {})}
    # A file, because TFF leaves a child that would hold a pipe open.
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = psutil.Popen(
            command, stdout=log, stderr=subprocess.STDOUT, cwd=REPOSITORY, env=environment
        )
        try:
            while process.poll() is None and time.monotonic() < deadline:
                if time.monotonic() >= next_sample:
                    family.update([process, *process.children(recursive=True)])
                    memory.append(_resident_mib(family))
                    next_sample = time.monotonic() + sample_every_secs
                on_poll()
                time.sleep(_POLL_EVERY_SECS)
            status, wall_secs = process.poll(), time.monotonic() - started
        finally:
            kill([process, *family])
        log.seek(0)
        output = log.read()
    if status != 0:
        ending = f"ran past {timeout_secs} s" if status is None else f"exited with {status}"
        raise CommandFailed(f"{' '.join(command)}\n{ending}:\n{output[-3000:]}")
    return Usage(memory, output, wall_secs)


def kill(processes: Iterable[psutil.Process]) -> None:
    """Kills those still alive. psutil checks that an id has not passed to another process."""
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def _resident_mib(processes: Iterable[psutil.Process]) -> float:
    """Counts libraries and shared memory once. Exact shares take too long to read."""
    private, shared = 0, 0
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            memory = process.memory_info()
            private += memory.rss - memory.shared
            shared = max(shared, memory.shared)
    return (private + shared) / 2**20
