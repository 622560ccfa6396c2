"""What starting either framework takes."""

import contextlib
import ctypes
import os
import platform
import sys
import tempfile
from collections.abc import Iterator, Mapping

import numpy as np

from fedtrain import __version__

# Names from glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3


@contextlib.contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Sets variables that a library reads once, as it starts. Child processes do not get them."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def versions(**framework: str) -> dict[str, str]:
    keras = sys.modules["keras"].__version__
    return {"fedtrain": __version__, **framework, "keras": keras, "numpy": np.__version__}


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
