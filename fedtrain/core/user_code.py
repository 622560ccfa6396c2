"""Loads what a user names as `file.py:name` or `module:name`."""

import contextlib
import hashlib
import importlib
import logging
import os
import sys
import sysconfig
import threading
import traceback
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fedtrain.core import caller
from fedtrain.core.errors import FedtrainError, StorageError, UsageError
from fedtrain.core.messages import did_you_mean
from fedtrain.core.retries import is_storage_failure

# Stands in a run's settings for something that a program passed as an object.
FROM_PYTHON = "<python>"

_log = logging.getLogger(__name__)
_import_lock = threading.RLock()
_LIBRARY_FOLDERS = (
    str(Path(__file__).parents[1]) + os.sep,
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    "<",
)


def load(reference: str, flag: str) -> Any:
    """Returns the object that `reference` names. Errors blame `flag`, such as "--model"."""
    source, _, name = reference.rpartition(":")
    if not source or not name.isidentifier():
        raise UsageError(
            f"{flag}={reference} does not say what to take from where. "
            "Write it as file.py:name or module:name."
        )
    with _import_lock:
        module = _import_file(source, flag) if source.endswith(".py") else _import(source, flag)
    if not hasattr(module, name):
        defined = [
            key
            for key, value in vars(module).items()
            if getattr(value, "__module__", None) == module.__name__
        ]
        hint = did_you_mean(name, defined) or f" It defines: {', '.join(defined) or 'nothing'}."
        raise UsageError(f"{flag}: {source} has no {name!r}.{hint}")
    return getattr(module, name)


def names_a_file(reference: str) -> bool:
    """Whether a flag's value is `file.py:name` or `module:name`."""
    return ":" in reference and not reference.startswith(FROM_PYTHON)


def blaming_a_file(flag: str) -> contextlib.AbstractContextManager[None]:
    """Like `blaming` if the flag names a file. An error in a Python caller's object stays as is."""
    return blaming(flag) if names_a_file(flag.partition("=")[2]) else contextlib.nullcontext()


def absolute(reference: str) -> str:
    """Returns a reference that names the same object from any working directory."""
    if reference.endswith(".keras"):
        return os.path.abspath(os.path.expanduser(reference))
    source, _, name = reference.rpartition(":")
    return (
        f"{os.path.abspath(os.path.expanduser(source))}:{name}"
        if source.endswith(".py")
        else reference
    )


@contextlib.contextmanager
def blaming(what: str) -> Iterator[None]:
    """Turns an error in the user's code into a few lines that point at the user's own line."""
    try:
        yield
    except FedtrainError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).strip()}"
        kind = StorageError if is_storage_failure(error) else UsageError
        raise kind(f"{what} failed with {cause}{place_of(error)}") from error


def place_of(error: BaseException) -> str:
    """Returns a further line for a message, with the user's own code that raised, if any did."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(_LIBRARY_FOLDERS)]
    return f"\n  at {own[-1].filename}:{own[-1].lineno}: {own[-1].line}" if own else ""


def _import(name: str, flag: str) -> types.ModuleType:
    _add_to_path(os.getcwd())  # `python -m fedtrain` looks here, so `fedtrain` does too.
    if name not in sys.modules:
        _log.info("Importing %s for %s", name, flag)
    with blaming(f"{flag}: importing {name}"):
        return importlib.import_module(name)


def _import_file(source: str, flag: str) -> types.ModuleType:
    path = Path(source).expanduser().resolve()
    if not path.is_file():
        raise UsageError(f"{flag}: there is no file {path}. Give the path where it is now.")
    code = path.read_bytes()
    # Named by path and content: a file runs once, however many threads and flags name it.
    digest = hashlib.blake2b(bytes(path) + code, digest_size=6).hexdigest()
    name = f"{path.stem}_{digest}"
    _add_to_path(str(path.parent))  # As for a script, so that it can import its neighbours.
    if name not in sys.modules:
        _log.info("Importing %s for %s", path, flag)
        module = sys.modules[name] = types.ModuleType(name)
        module.__file__ = str(path)
        try:
            with blaming(f"{flag}: importing {source}"):
                exec(compile(code, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _add_to_path(folder: str) -> None:
    def remove() -> None:
        with contextlib.suppress(ValueError):
            sys.path.remove(folder)

    if folder not in sys.path:
        caller.before_changing(caller.IMPORT_PATH, lambda: remove, which=folder)
        sys.path.append(folder)
