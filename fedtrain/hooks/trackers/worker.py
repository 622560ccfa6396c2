"""The process that holds a tracker's library, and both ends of the pipes to it.

These libraries draw from the global random generators, set up logging and signal handlers, and can
hang. In a process of their own none of that reaches training.
"""

import contextlib
import importlib
import json
import os
import re
import select
import signal
import subprocess
import sys
import threading
import time
from typing import IO, Any, cast

from fedtrain.core.machine import child_environment

_LAST_WORDS_SECS = 5.0  # To report a killed job. Short, so that it ends before a restart.


class TrackerError(Exception):
    """The tracker did not do what it was asked."""


class Worker:
    """The parent's end. One thread asks, and any may call `close`."""

    def __init__(self, library: str) -> None:
        self._library = library
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        self._is_closed = False
        self._environment = child_environment()

    def request(self, method: str, arguments: dict[str, Any]) -> None:
        """Calls a method of the library's `Tracker`. A process that has ended is replaced."""
        try:
            with self._lock:
                if self._is_closed:
                    raise TrackerError("it took too long")
                process = self._process = self._process or self._start()
            unsent = memoryview(json.dumps([method, arguments]).encode() + b"\n")
            with contextlib.suppress(BrokenPipeError):  # `answer` says how it ended.
                while unsent:
                    unsent = unsent[cast(IO[bytes], process.stdin).write(unsent) :]
        except OSError as error:
            raise TrackerError(f"its process could not be started ({error})") from error

    def has_answered(self, within_secs: float) -> bool:
        answers = select.poll()
        answers.register(self._answers, select.POLLIN)
        return bool(answers.poll(within_secs * 1000))

    def answer(self) -> Any:
        line = self._answers.readline()
        if not line.endswith(b"\n"):
            raise TrackerError(f"its process ended with status {self.discard()}")
        problem, result = json.loads(line)
        if problem:
            raise TrackerError(problem)
        return result

    def discard(self) -> int | None:
        """Ends the process, closes its pipes, and returns its status."""
        with self._lock:
            self.kill()
            process, self._process = self._process, None
            with process or contextlib.nullcontext():
                return process.wait() if process else None

    def kill(self) -> None:
        if (process := self._process) and process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self.kill()
            if self._process:
                self._process.wait()

    @property
    def _answers(self) -> IO[bytes]:
        return cast(IO[bytes], cast(subprocess.Popen[bytes], self._process).stdout)

    def _start(self) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, self._library],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            env=self._environment,
            start_new_session=True,  # With no terminal, a library cannot prompt for a login.
        )


def _serve(library: str) -> None:
    """The child's end. A request is a line of JSON, and so is its answer."""
    # Private copies of the pipes, which the library can neither read nor print into.
    requests, answers = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w", buffering=1)
    for descriptor in (0, 1):
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    threading.Thread(target=_leave_after_parent, args=(os.getppid(),), daemon=True).start()
    tracker: Any = None
    is_open = False
    with contextlib.suppress(BrokenPipeError, ValueError):  # The parent died in mid-line.
        for method, arguments in map(json.loads, requests):
            problem = result = None
            try:
                if method == "load":
                    module = importlib.import_module(f"{__package__}.{library}_run")
                    tracker = module.Tracker()
                else:
                    result = getattr(tracker, method)(**arguments)
            except Exception as error:
                problem = _summary(error)
            is_open = not problem and method not in ("load", "finish")
            print(json.dumps([problem, result]), file=answers)
    if is_open:  # The job was killed, and cannot say so itself.
        tracker.finish("interrupted")


def _summary(error: Exception) -> str:
    """One line with no password in it. A long message has the address first and the cause last."""
    text = " ".join(f"{type(error).__name__}: {error}".split()).rstrip(".")
    text = re.sub(r"(?<=://)[^/ ]*@", "", text)
    return text if len(text) < 300 else f"{text[:130]} ... {text[-130:]}"


def _leave_after_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    time.sleep(_LAST_WORDS_SECS)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    _serve(sys.argv[1])
