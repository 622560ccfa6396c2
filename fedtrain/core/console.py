"""What every command has in common: log lines on standard error, and an exit status."""

import contextlib
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator

from tqdm import tqdm

from fedtrain.core.errors import FedtrainError, UsageError


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        # A closed terminal or pipe must not end a run that is still saving checkpoints.
        with contextlib.suppress(OSError):
            tqdm.write(prefix + self.format(record), file=sys.stderr)  # It clears a bar away.


@contextlib.contextmanager
def logging_to_console() -> Iterator[None]:
    """Shows fedtrain's INFO lines on standard error, without the root logger's decorations."""
    logger = logging.getLogger("fedtrain")
    level, propagate, handler = logger.level, logger.propagate, _ConsoleHandler()
    logger.setLevel(logging.INFO)
    logger.propagate = False
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


def exit_status_of(command: Callable[[], int]) -> int:
    """Runs a command. A failure that we can explain is shown as a few lines, not a traceback."""
    try:
        with logging_to_console():
            return command()
    except SystemExit as stop:
        if isinstance(stop.code, int | None):
            return stop.code or 0
        raise
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # As in `fedtrain predict ... | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (FedtrainError, OSError) as error:
        if os.environ.get("FEDTRAIN_TRACEBACK"):
            raise
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
