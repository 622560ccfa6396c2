import time

import psutil

PATIENCE_SECS = 240  # Enough for a busy machine.


def wait_until(condition, what):
    """Returns the condition's first true value. The limit only keeps a failure from hanging."""
    deadline = time.monotonic() + PATIENCE_SECS
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.1)
    return value


def has_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
