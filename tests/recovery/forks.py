"""Real processes that start in milliseconds: each is forked from a parent with the imports done.

The parent is a process of its own, because the test process may have TensorFlow's threads in it.
"""

import dataclasses
import importlib
import json
import logging
import os
import signal
import subprocess
import sys
import time
import traceback
from pathlib import Path

from tests.recovery import toy
from tests.support import REPO


@dataclasses.dataclass
class Job:
    parent: "WarmParent"
    pid: int
    log_path: Path

    def send(self, signal_number):
        os.kill(self.pid, signal_number)  # Still our job's: it is not reaped until `wait`.

    def has_ended(self):
        return self.parent.ask({"peek": self.pid}) == 1

    def wait(self):
        """Returns the exit status, or minus the number of the signal that killed the job."""
        self.parent.running.remove(self)
        return self.parent.ask({"wait": self.pid})

    @property
    def log(self):
        return self.log_path.read_text()

    def wait_for(self, text):
        deadline = time.monotonic() + 60
        while text not in self.log:
            assert time.monotonic() < deadline, f"never saw {text!r} in:\n{self.log}"
            time.sleep(0.001)


class WarmParent:
    def __init__(self, log_folder, *preload):
        self._log_folder, self._count, self.running = log_folder, 0, []
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__, *preload],
            cwd=REPO,
            env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def start(self, function, *args, **kwargs):
        """Calls a function of jobs.py in a new process."""
        self._count += 1
        log_path = self._log_folder / f"{self._count}.log"
        log_path.touch()
        request = {"call": function.__name__, "args": args, "kwargs": kwargs, "log": log_path}
        request["format"] = toy.FORMAT
        self.running.append(Job(self, self.ask(request), log_path))
        return self.running[-1]

    def ask(self, request):
        print(json.dumps(request, default=str), file=self._process.stdin, flush=True)
        return int(self._process.stdout.readline())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for job in list(self.running):
            job.send(signal.SIGKILL)
            job.wait()
        self._process.communicate()


def _serve():
    from tests.recovery import jobs

    for module in ["fedtrain.loop.rounds", *sys.argv[1:]]:
        importlib.import_module(module)
    toy.train(None, 1)  # Sets off the imports that wait for first use.
    for request in map(json.loads, sys.stdin):
        if "wait" in request:
            print(os.waitstatus_to_exitcode(os.waitpid(request["wait"], 0)[1]), flush=True)
        elif "peek" in request:
            ended = os.waitid(os.P_PID, request["peek"], os.WEXITED | os.WNOHANG | os.WNOWAIT)
            print(int(ended is not None), flush=True)
        elif pid := os.fork():
            print(pid, flush=True)
        else:
            _run_job(getattr(jobs, request["call"]), request)


def _run_job(function, request):
    status = 1
    try:
        log = os.open(request["log"], os.O_WRONLY | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        logging.basicConfig(format="%(message)s")
        logging.getLogger("fedtrain").setLevel(logging.INFO)
        if request["format"] == 2:
            toy.use_format_2(setattr)
        function(*request["args"], **request["kwargs"])
        status = 0
    except SystemExit as stop:
        status = stop.code
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


if __name__ == "__main__":
    _serve()
