import time

from fedtrain.hooks.trackers import courier, hook

PATIENCE_SECS = 240  # Enough for a busy machine.


def wait_until(condition, what):
    """Returns the condition's first true value. The limit only keeps a failure from hanging."""
    deadline = time.monotonic() + PATIENCE_SECS
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.1)
    return value


class Patient:
    """A hook that does nothing, but makes its process wait as long for a tracker as we do."""

    def __init__(self):
        courier._PATIENCE_SECS = hook._SECS_WHEN_INTERRUPTED = PATIENCE_SECS

    def __call__(self, state, metrics, round_num):
        pass
