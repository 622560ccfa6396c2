"""What starting either framework takes."""

import contextlib
import ctypes
import functools
import logging
import os
import platform
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from fedtrain import __version__
from fedtrain.core import caller, machine

# Names from glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3


@contextlib.contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Sets variables that a library reads once, as it starts. Child processes do not get them."""
    restore = caller.remember_variables(*variables)
    os.environ.update(variables)
    try:
        yield
    finally:
        restore()


def set_defaults(variables: Mapping[str, str]) -> None:
    """Sets those variables that the user has not, until the library call or the command ends."""
    for name in variables.keys() - os.environ.keys():
        remember = functools.partial(caller.remember_variables, name)
        caller.before_changing("variable", remember, which=name)
        os.environ[name] = variables[name]


def show_errors_only(logger: logging.Logger) -> None:
    """Likewise quietens a library's logger."""
    restore = functools.partial(logger.setLevel, logger.level)
    caller.before_changing("log level", lambda: restore, which=logger.name)
    logger.setLevel(logging.ERROR)


def versions(**framework: str) -> dict[str, str]:
    keras = sys.modules["keras"].__version__
    return {"fedtrain": __version__, **framework, "keras": keras, "numpy": np.__version__}


def hardware(gpus: Sequence[str]) -> dict[str, str]:
    """The number of GPUs is left out, since it changes no bit."""
    if gpus:
        return {"device": "GPU", "processor": " and ".join(sorted(set(gpus)))}
    return {"device": "CPU", "processor": machine.processor_name()}


def keep_freed_memory() -> None:
    """Stops glibc from giving each freed tensor back to the kernel, to fault it in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 512 << 20)
        libc.mallopt(_M_TOP_PAD, 64 << 20)


@contextlib.contextmanager
def stderr_hidden() -> Iterator[None]:
    """Holds back what C++ code writes to standard error, and shows it only after a failure."""
    sys.stderr.flush()
    with tempfile.TemporaryFile() as held, os.fdopen(os.dup(2), "wb") as stderr:
        os.dup2(held.fileno(), 2)
        try:
            yield
        except Exception:
            held.seek(0)
            stderr.write(held.read())
            raise
        finally:
            os.dup2(stderr.fileno(), 2)
