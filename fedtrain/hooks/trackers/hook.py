"""The hook behind --trackers. It knows a run only as any user's hook does."""

import importlib.util
import math
import time
from collections.abc import Iterable
from typing import Any

from fedtrain.core.errors import UsageError
from fedtrain.hooks.trackers.courier import Courier

_SECS_WHEN_INTERRUPTED = 20.0  # Schedulers commonly allow 30 between SIGTERM and SIGKILL.


class Trackers:
    """Goes last among the hooks, where the round's row is whole."""

    def __init__(self, libraries: Iterable[str]) -> None:
        self._libraries = list(dict.fromkeys(libraries))
        self._run: Any = None
        self._couriers: list[Courier] = []
        for library in self._libraries:
            # A mere folder of that name, such as wandb leaves behind, has no origin.
            if not getattr(importlib.util.find_spec(library), "origin", None):
                raise UsageError(
                    f"--trackers={library} needs a package that is not installed. "
                    f'In the fedtrain folder, run: pip install ".[{library}]"'
                )

    def on_open(self, run: Any) -> None:
        self._run = run

    def __call__(self, server_state: Any, train_metrics: Any, round_num: int) -> None:
        if round_num > 0:  # A run that is killed before round 0 is saved gets another id.
            for courier in self._started():
                courier.add(dict(train_metrics.row))

    def close(self) -> None:
        if self._run is not None and (self._couriers or self._run.rows):
            outcome = self._run.outcome
            secs = _SECS_WHEN_INTERRUPTED if outcome == "interrupted" else math.inf
            deadline = time.monotonic() + secs
            for courier in self._started():
                courier.end(outcome)
            for courier in self._couriers:
                courier.wait(deadline)
        self._run, self._couriers = None, []

    def _started(self) -> list[Courier]:
        if not self._couriers:
            self._couriers = [Courier(library, self._run) for library in self._libraries]
        return self._couriers
