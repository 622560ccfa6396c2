"""A process that trains cells in turn, so that a crash costs one cell and the backend loads once.

It reads a job a line from standard input, answers with the exit status, and dies with its parent.
"""

import contextlib
import dataclasses
import gc
import json
import os
import queue
import re
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, cast

from fedtrain.core.machine import child_environment
from fedtrain.loop.signals import SIGNALS
from fedtrain.storage.folder import open_folder
from fedtrain.storage.ownership import LOG_MARK, OwnFiles
from fedtrain.storage.staging import scratch_folder

_CELLS_PER_PROCESS = 20  # TensorFlow never frees all of a graph.
_STATUSES_ON_LEAVING = [status for number in SIGNALS for status in (128 + number, -number)]


@dataclasses.dataclass(frozen=True)
class Job:
    name: str
    program: str  # The module that calls `serve` when it is run.
    command: list[str]  # What follows `fedtrain`.
    working_dir: str
    sweep_dir: str  # An absolute path or a URL.
    # Jobs share a process only if this is equal. None is for users' code, which may keep state.
    process_key: str | None
    deadline: float | None = None  # The `time.time()` by which it must have saved and left.
    can_use_gpu: bool = False

    @property
    def log_name(self) -> str:
        return log_name(self.name)


@dataclasses.dataclass(frozen=True)
class Outcome:
    name: str
    status: int  # The exit status, or minus the signal that killed the process.
    last_words: str = ""

    @property
    def has_failed(self) -> bool:
        """Whether the cell failed. One that saved and left on a signal did not."""
        return self.status not in (0, *_STATUSES_ON_LEAVING)


class CellProcess:
    """The parent's end. One thread at a time runs jobs; any may call `terminate`."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        self._variables = variables  # Added to its environment.
        self._process: subprocess.Popen[str] | None = None
        self._key: str | None = None
        self._jobs_left = 0
        self._is_terminated = False

    def run(self, job: Job) -> Outcome:
        if job.deadline is not None:
            if (secs := job.deadline - time.time()) <= 0:
                return Outcome(job.name, 128 + signal.SIGTERM)
            job = dataclasses.replace(job, command=[*job.command, f"--max_wall_secs={secs}"])
        with _log_file(job) as path:
            earlier = path.stat().st_size
            status = self._exchange(job, str(path))
            if status < 0:
                cause = f"Its process was killed by {signal.Signals(-status).name}."
                advice = " If memory ran out, lower --parallel." * (status == -signal.SIGKILL)
                return Outcome(job.name, status, cause + advice)
            return Outcome(job.name, status, _last_words(path, earlier) if status else "")

    def _exchange(self, job: Job, log_path: str) -> int:
        if self._process is None or not self._fits(job):
            self.close()
            self._process = _start_process(job.program, self._variables)
            self._key, self._jobs_left = job.process_key, _CELLS_PER_PROCESS
        process = self._process
        if self._is_terminated:  # Just as this job was starting.
            process.terminate()
        requests, answers = cast(IO[str], process.stdin), cast(IO[str], process.stdout)
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps([job.command, job.working_dir, log_path]), file=requests)
        answer = answers.readline()
        status = int(answer) if answer else process.wait() or 1
        self._jobs_left = 0 if status else self._jobs_left - 1
        return status

    def terminate(self) -> None:
        """Asks the cell in flight to save and stop. This object is then of no more use."""
        self._is_terminated = True
        if process := self._process:
            process.terminate()

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            process.communicate()

    def _fits(self, job: Job) -> bool:
        return self._jobs_left > 0 and job.process_key is not None and job.process_key == self._key


@contextlib.contextmanager
def _log_file(job: Job) -> Iterator[Path]:
    """Yields a local file to append to. A bucket gets it when the cell ends."""
    folder = open_folder(job.sweep_dir)
    files, entry = OwnFiles(folder), folder.entry(job.log_name)
    if folder.is_local:
        if not entry or not entry.size:
            files.write(job.log_name, LOG_MARK)
        yield Path(folder.path(job.log_name))
        return
    with scratch_folder() as scratch:
        (path := scratch / "log").write_bytes(folder.read(job.log_name) if entry else LOG_MARK)
        yield path
        files.write(job.log_name, path.read_bytes(), is_log)


def log_name(cell: str) -> str:
    return f"logs/{cell}.log"


def is_log(content: bytes) -> bool:
    """Recognises a cell's log of release 0.1.0, which had no mark, by how `train` begins."""
    return re.search(rb"^(Data: |Downloading |Run folder: |error: )", content, re.M) is not None


def _last_words(log: Path, start: int) -> str:
    with log.open("rb") as file:
        file.seek(max(start, log.stat().st_size - 8192))
        lines = file.read().decode(errors="replace").strip().splitlines()
    errors = [place for place, line in enumerate(lines) if line.startswith("error: ")]
    return "\n".join(lines[errors[-1] :][:10] if errors else lines[-1:]).removeprefix("error: ")


def _start_process(program: str, variables: Mapping[str, str]) -> subprocess.Popen[str]:
    return subprocess.Popen(
        [sys.executable, "-P", "-m", program],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        bufsize=1,
        env={**child_environment(), **variables},
        process_group=0,  # Ctrl-C goes to the parent alone, which passes it on once.
    )


def serve(run_command: Callable[[list[str]], int]) -> None:
    """The child's end."""
    # Private copies of the pipes: users' code must neither read jobs nor write answers.
    requests, answers = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    jobs: queue.SimpleQueue[str] = queue.SimpleQueue()

    def listen() -> None:
        for line in requests:
            jobs.put(line)
        os._exit(0)  # The parent is done or dead. Left running, this would hold a cell's lock.

    threading.Thread(target=listen, daemon=True).start()
    while True:
        command, working_dir, log_path = json.loads(jobs.get())
        with open(log_path, "ab") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        try:
            if os.path.isdir(working_dir):  # A cluster's nodes may share only a bucket.
                os.chdir(working_dir)
            status = run_command(command)
        except Exception:
            traceback.print_exc()
            status = 1
        sys.stdout.flush()
        sys.stderr.flush()
        print(status, file=answers)
        gc.collect()
