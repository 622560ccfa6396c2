"""Puts back what a library call changed in its caller's process.

Code that changes something process-wide says here how to undo it. What the caller's own hooks and
functions change is theirs, and stays. A command owns its process, and undoes nothing.
"""

import contextlib
import os
import threading
from collections.abc import Callable, Hashable, Iterator

Undo = Callable[[], object]
IMPORT_PATH = "sys.path"

_lock = threading.RLock()
_calls = 0
_undos: dict[tuple[str, Hashable], Undo] = {}


@contextlib.contextmanager
def left_as_found(but: str | None = None) -> Iterator[None]:
    """Marks a library call, as a decorator. `but` is a kind of change that must outlast the call.

    Calls that nest or overlap still need each other's changes, so the last one to end undoes all.
    """
    global _calls
    with _lock:
        _calls += 1
    try:
        yield
    finally:
        with _lock, contextlib.ExitStack() as stack:
            _calls -= 1
            if not _calls:
                for (kind, _), undo in _undos.items():
                    if kind != but:
                        stack.callback(undo)
                _undos.clear()


def before_changing(kind: str, remember: Callable[[], Undo], which: Hashable = None) -> None:
    """`remember` notes how a thing is, and returns what restores that. A call asks it only once."""
    with _lock:
        if _calls and (kind, which) not in _undos:
            _undos[kind, which] = remember()


def remember_variables(*names: str) -> Undo:
    """Returns what gives these environment variables their present values again, or none."""
    before = {name: os.environ.get(name) for name in names}

    def restore() -> None:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    return restore
