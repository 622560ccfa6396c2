"""What the rest of fedtrain needs to live beside TensorFlow Federated. It never imports TFF."""

import contextlib
import importlib.util
import os
import subprocess
import sys
import types
import weakref
from collections.abc import Mapping
from typing import Any

from fedtrain.core.errors import UsageError

_TFF = "tensorflow_federated"
_LAUNCHER = f"{_TFF}.python.core.impl.executor_stacks.executor_factory"

# Its standard input closes when we end, however that happens. psutil will not signal a stranger
# that has been given the same process id in the meantime.
_WATCHDOG = """
import contextlib, sys, time, psutil
with contextlib.suppress(psutil.NoSuchProcess):
    worker = psutil.Process(int(sys.argv[1]))
    sys.stdin.read()
    worker.kill()
    while worker.status() != psutil.STATUS_ZOMBIE:
        time.sleep(0.01)
"""


def require_tff() -> None:
    """Raises an error with the install command unless TFF can be imported."""
    if importlib.util.find_spec(_TFF) is None:
        raise UsageError(
            "TensorFlow Federated is not installed. It needs Python 3.11 and TensorFlow 2.14, so "
            "it has an environment of its own. In a clone of fedtrain, run:\n"
            "  python3.11 -m venv .venv-tff\n"
            "  .venv-tff/bin/pip install --no-deps -r requirements/tff.txt .\n"
            "Then use .venv-tff/bin/fedtrain, or leave out --engine=tff."
        )


def tie_workers() -> None:
    """Makes TFF's `worker_binary` children, present and future, end when this process does.

    TFF leaves them running, and they hold the caller's pipes open.
    """
    launcher: Any = sys.modules.get(_LAUNCHER)
    if launcher is None or launcher.subprocess is not subprocess:
        return
    import psutil  # TFF depends on it.

    # TFF starts a worker whenever it finds none, from a function that it does not expose.
    launcher.subprocess = types.SimpleNamespace(Popen=_TiedWorker)
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.NoSuchProcess):
            if child.name() == "worker_binary":
                _start_watchdog(child.pid)


class _TiedWorker(subprocess.Popen):
    def __init__(self, args: list[str], **_streams: Any) -> None:
        # TFF passes on sys.stdout and sys.stderr, which need not be files.
        super().__init__(args, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
        _start_watchdog(self.pid)


def _start_watchdog(pid: int) -> None:
    watchdog = subprocess.Popen(
        [sys.executable, "-P", "-c", _WATCHDOG, str(pid)],
        stdin=subprocess.PIPE,
        start_new_session=True,  # A signal to our process group must not end it first.
    )
    owner = os.getpid()

    def end_worker() -> None:
        if os.getpid() == owner:
            watchdog.communicate()

    # Unlike atexit's, this runs after the finalizers by which TFF frees values on the worker.
    weakref.finalize(sys.modules[__name__], end_worker)


def adapt(process: Any) -> Any:
    """Returns a process that the loop can drive. Only TFF's own are wrapped."""
    tff = sys.modules.get(_TFF)
    if tff is None:
        return process
    tie_workers()  # Whatever the process is, it may call TFF.
    if isinstance(process, tff.templates.IterativeProcess):
        return _IterativeProcess(process)
    return process


class _IterativeProcess:
    """TFF's `next` may take the state alone, and may return it alone or before other results."""

    def __init__(self, process: Any) -> None:
        self._process = process
        signature = process.next.type_signature
        self._returns_state_alone = process.state_type.is_assignable_from(signature.result)
        takes_state_alone = signature.parameter is process.state_type
        self._num_inputs = 0 if takes_state_alone else len(signature.parameter) - 1

    def initialize(self) -> Any:
        return _without_structs(self._process.initialize())

    def next(self, state: Any, client_data: Any) -> tuple[Any, dict[str, Any]]:
        output = self._process.next(state, *self._inputs(client_data))
        if self._returns_state_alone:
            return _without_structs(output), {}
        (_, state), *others = _fields(_without_structs(output)).items()
        return state, _metrics(dict(others))

    def _inputs(self, client_data: Any) -> Any:
        if self._num_inputs < 2:
            return [client_data][: self._num_inputs]
        if not isinstance(client_data, tuple) or len(client_data) != self._num_inputs:
            raise UsageError(
                f"This process's `next` takes {self._num_inputs} arguments after the state. "
                "Have client_datasets_fn return them as a tuple."
            )
        return client_data


def _without_structs(nest: Any) -> Any:
    """Replaces TFF's anonymous tuples by the Python containers that TFF takes in their place."""
    import tree  # TFF depends on it.

    structure = sys.modules[_TFF].structure

    def convert(node: Any) -> Any:
        return structure.to_odict_or_tuple(node) if isinstance(node, structure.Struct) else None

    return tree.traverse(convert, nest)


def _fields(record: Any) -> dict[Any, Any]:
    import attrs  # TFF depends on it.

    if attrs.has(type(record)):
        return attrs.asdict(record, recurse=False)
    if hasattr(record, "_asdict"):
        return record._asdict()
    return dict(record) if isinstance(record, Mapping) else dict(enumerate(record))


def _metrics(results: dict[Any, Any]) -> dict[str, Any]:
    """Names the results after the state, and repeats the model's metrics at the top level."""
    if len(results) == 1:
        (only,) = results.values()
        if isinstance(only, Mapping) or hasattr(only, "_asdict"):
            results = _fields(only)
    metrics = {k if isinstance(k, str) else f"output_{k}": v for k, v in results.items()}
    client_work = metrics.get("client_work")
    if isinstance(client_work, Mapping) and isinstance(client_work.get("train"), Mapping):
        return {**client_work["train"], **metrics}
    return metrics
