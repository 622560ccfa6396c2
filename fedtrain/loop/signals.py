"""Ends a run in good order when the scheduler, the user or the clock asks for it."""

import contextlib
import logging
import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any, Self

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)
_logger = logging.getLogger(__name__)


class Preempted(SystemExit):
    """The run was told to leave. The exit status is 128 plus the signal's number."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(128 + signal_number)


@contextlib.contextmanager
def exiting_on_signals() -> Iterator[None]:
    """Covers the time outside the loop, when there is nothing to save.

    Process 1 of a container is sent only the signals that it has a handler for.
    """
    is_main = threading.current_thread() is threading.main_thread()
    unhandled = [n for n in SIGNALS if is_main and signal.getsignal(n) == signal.SIG_DFL]
    for number in unhandled:
        # An exception could be swallowed by the import that it lands in.
        signal.signal(number, lambda number, _: os._exit(128 + number))
    try:
        yield
    finally:
        for number in unhandled:
            signal.signal(number, signal.SIG_DFL)


class Preemption:
    """Notes signals during its `with` block, and acts on them only where that is safe."""

    def __init__(
        self, handle_signals: bool, max_wall_secs: float, started_at: float | None
    ) -> None:
        # Python lets only the main thread set handlers.
        self._handles = handle_signals and threading.current_thread() is threading.main_thread()
        started_at = time.monotonic() if started_at is None else started_at
        self._deadline = started_at + max_wall_secs if max_wall_secs else math.inf
        self._round_started_at: float | None = None
        self._pid = os.getpid()
        self._received: list[int] = []
        self._interruptible = False
        self._earlier_handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        for number in SIGNALS if self._handles else ():
            if number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN:
                continue  # Under nohup.
            self._earlier_handlers[number] = signal.signal(number, self._on_signal)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._earlier_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def before_round(self) -> None:
        """Raises if a signal has come, or if a round like the last would end past the deadline."""
        self._raise_if_signalled()
        now = time.monotonic()
        last_start, self._round_started_at = self._round_started_at, now
        # Every job gets one round, however short its time, so that a run always gets somewhere.
        if last_start is not None and now + (now - last_start) >= self._deadline:
            _logger.warning("Another round would not fit in --max_wall_secs.")
            raise Preempted(signal.SIGTERM)

    @contextlib.contextmanager
    def interruptible(self, enabled: bool = True) -> Iterator[None]:
        """Lets a signal cut the block short."""
        try:
            try:
                self._interruptible = enabled
                if self._received:
                    raise Preempted(self._received[0])
                yield
            finally:
                self._interruptible = False
        except BaseException:
            self._raise_if_signalled()  # Libraries turn an interruption into errors of their own.
            raise

    def _raise_if_signalled(self) -> None:
        if self._received:
            _logger.warning("Received %s.", signal.Signals(self._received[0]).name)
            raise Preempted(self._received[0]) from None

    def _on_signal(self, number: int, frame: object) -> None:
        if os.getpid() != self._pid:  # A forked worker has inherited this handler.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        if number == signal.SIGINT and number in self._received:
            os._exit(128 + number)
        self._received.append(number)
        if self._interruptible:
            self._interruptible = False
            raise Preempted(number)
