"""Tells Python's cycle collector what we know of objects' lives, so that it walks fewer of them."""

import contextlib
import gc
from collections.abc import Iterator

from fedtrain.core import caller


@contextlib.contextmanager
def not_collected() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def short_lived() -> Iterator[None]:
    """Frees the cycles that were made meanwhile, and looks at no older object."""
    with not_collected():
        yield
        gc.collect(0)


@contextlib.contextmanager
def long_lived() -> Iterator[None]:
    """For importing a framework, whose half a million objects would cost a second at exit too."""
    with not_collected():
        yield
        if not gc.get_freeze_count():  # Else it is done, or the caller's to undo.
            caller.before_changing("frozen objects", lambda: gc.unfreeze)
            gc.freeze()
