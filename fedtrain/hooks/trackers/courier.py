"""Carries a run's rows to one tracker, on a thread, and catches up after any failure.

Nothing about the tracker is saved. Each connection offers it all the rows, and it takes those
that it lacks.
"""

import collections
import logging
import signal
import threading
import time
from typing import Any

from fedtrain.checkpoint.history import Row
from fedtrain.core.settings import text_of
from fedtrain.hooks.trackers.worker import TrackerError, Worker
from fedtrain.loop.signals import SIGNALS

_PATIENCE_SECS = 30.0  # A silence this long gets a warning, and is not waited out at the end.
_RESTART_AFTER_SECS = 300.0
_RETRY_DELAYS_SECS = (1.0, 2.0, 4.0, 8.0, 15.0, 30.0, 60.0)
_LAST_TRIES = 3
_WARN_EVERY_SECS = 3600.0
_SEND_EVERY_SECS = 1.0
_ROWS_AT_ONCE = 200

_log = logging.getLogger(__name__)


class Courier:
    def __init__(self, library: str, run: Any) -> None:
        self._library, self._run = library, run
        self._worker = Worker(library)
        self._new_rows: collections.deque[Row] = collections.deque()
        self._outcome: str | None = None
        self._ending = threading.Event()
        self._asked_at: float | None = None  # Of the request that awaits its answer.
        self._warned_at: float | None = None
        self._owes_good_news = False
        self._failures = 0  # In a row.
        self._problem = "it took too long"
        self._has_connected = False
        self._is_delivered = self._is_abandoned = False
        self._thread = threading.Thread(target=self._work, name=library, daemon=True)
        self._thread.start()

    def add(self, row: Row) -> None:
        self._new_rows.append(row)

    def end(self, outcome: str) -> None:
        self._outcome = outcome
        self._ending.set()

    def wait(self, deadline: float) -> None:
        """Waits for the last rows and the outcome to arrive, while the tracker keeps answering."""
        try:
            while self._thread.is_alive() and time.monotonic() < deadline and not self._is_silent():
                self._thread.join(0.05)
            # Read now, since ending the worker makes the thread fail for another reason.
            problem = _silence() if self._is_silent() else self._problem
        finally:
            self._is_abandoned = True
            self._worker.close()
        if not self._is_delivered:
            _log.warning(
                "The tracker %s is behind: %s. Nothing is lost: it catches up when the same "
                "command is run again, even if the run has finished.",
                *(self._library, problem),
            )

    def _is_silent(self) -> bool:
        asked_at = self._asked_at
        return asked_at is not None and time.monotonic() - asked_at > _PATIENCE_SECS

    def _work(self) -> None:
        # The worker inherits this mask, so it outlives a signal to the whole job and can report it.
        signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        try:
            self._keep_trying()
        finally:
            self._worker.discard()

    def _keep_trying(self) -> None:
        last_tries = _LAST_TRIES
        while last_tries and not self._is_abandoned:
            last_tries -= self._ending.is_set()
            try:
                self._deliver()
                return
            except TrackerError as error:
                self._problem = str(error)
            if self._ending.is_set():
                time.sleep(0.3)
                continue
            self._warn(self._problem)
            self._ending.wait(_RETRY_DELAYS_SECS[min(self._failures, len(_RETRY_DELAYS_SECS) - 1)])
            self._failures += 1
            while len(self._new_rows) > 1:  # The run has them, except perhaps the newest.
                self._new_rows.popleft()

    def _deliver(self) -> None:
        """Connects, and follows the run to its end."""
        run = self._run
        self._ask("load")
        place = self._ask(
            "open",
            run_id=run.id,
            name=run.name,
            folder=run.folder,
            settings={name: _plain(value) for name, value in run.settings.items()},
            is_training=not self._ending.is_set(),
        )
        if not self._has_connected:
            _log.info("Tracked by %s: %s", self._library, place)
        self._has_connected = True
        last_round = self._send(run.rows, after=-1)
        if self._owes_good_news:
            _log.info("The tracker %s has caught up.", self._library)
        self._owes_good_news, is_last = False, False
        while not is_last:
            is_last = self._ending.wait(_SEND_EVERY_SECS)
            rows = [self._new_rows.popleft() for _ in range(len(self._new_rows))]
            last_round = self._send(rows, after=last_round)
            self._failures = 0
        self._ask("finish", outcome=self._outcome)
        self._is_delivered = True

    def _send(self, rows: list[Row], after: int) -> int:
        rows = [row for row in rows if row["round"] > after]
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            self._ask("log", rows=rows[start : start + _ROWS_AT_ONCE])
        return rows[-1]["round"] if rows else after

    def _ask(self, method: str, **arguments: Any) -> Any:
        asked_at = self._asked_at = time.monotonic()
        try:
            self._worker.request(method, arguments)
            while not self._worker.has_answered(within_secs=1.0):
                if self._is_silent() and not self._ending.is_set():
                    self._warn(_silence())
                if time.monotonic() - asked_at > _RESTART_AFTER_SECS:
                    self._worker.kill()
            return self._worker.answer()
        finally:
            self._asked_at = None

    def _warn(self, problem: str) -> None:
        if self._warned_at is None or time.monotonic() - self._warned_at > _WARN_EVERY_SECS:
            self._warned_at, self._owes_good_news = time.monotonic(), True
            _log.warning(
                "The tracker %s is not taking results: %s. Training goes on, and the tracker will "
                "catch up once it works. Check its server and its %s_ variables.",
                *(self._library, problem, self._library.upper()),
            )


def _silence() -> str:
    return f"it has not answered for {_PATIENCE_SECS:g} s"


def _plain(value: Any) -> Any:
    return value if isinstance(value, int | float | None) else text_of(value)
