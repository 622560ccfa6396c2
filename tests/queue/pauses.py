"""A hook that holds a real run in a known round, for a test to signal it."""

import os
import signal
import time
from pathlib import Path


def until_terminated(state, metrics, round_num):
    """Pauses once in each of two rounds. The link `paused_ROUND` names the process."""
    mark, received = Path(f"paused_{round_num}"), []
    if round_num in (3, 7) and not mark.is_symlink():
        handler = signal.signal(signal.SIGTERM, lambda *arguments: received.append(arguments))
        mark.symlink_to(str(os.getpid()))
        while not received:
            time.sleep(0.05)
        signal.signal(signal.SIGTERM, handler)
        handler(*received[0])
