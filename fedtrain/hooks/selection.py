"""Hooks that watch one column: the best model so far, and when to stop."""

import dataclasses
import logging
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fedtrain.core.arrays import read_only
from fedtrain.core.errors import UsageError
from fedtrain.core.messages import did_you_mean
from fedtrain.core.state import ModelWeights
from fedtrain.evaluation.metrics import higher_is_better
from fedtrain.loop.hook_protocol import STOP, RoundMetrics

_log = logging.getLogger(__name__)


class BestRecord(NamedTuple):
    round_num: int
    metric: str
    value: float
    weights: ModelWeights


def best_model(hook_results: Mapping[str, Any]) -> BestRecord | None:
    """Returns the best model that a checkpoint holds, if it holds one."""
    saved = hook_results.get(BestModel.name)
    if not saved:
        return None
    weights = ModelWeights(saved["trainable"], saved["non_trainable"])
    return BestRecord(saved["round"], saved["metric"], saved["value"], weights)


@dataclasses.dataclass(frozen=True)
class Criterion:
    """Which column is watched, and which way is better."""

    metric: str  # A column, or what follows `split/` in one.
    split: str
    mode: str = "auto"

    def __post_init__(self) -> None:
        if self.mode == "auto" and higher_is_better(self.metric) is None:
            raise UsageError(
                f"The name of --best_metric={self.metric} does not tell whether more is better. "
                "Add --best_mode=max or --best_mode=min."
            )

    def read(self, row: Mapping[str, Any]) -> tuple[str, float] | None:
        for column in (self.metric, f"{self.split}/{self.metric}"):
            if isinstance(row.get(column), int | float):
                return column, row[column]
        return None

    def improves(self, column: str, value: float, best: Mapping[str, Any], by: float = 0) -> bool:
        """Whether `value` beats `best`. A best value of another column, after a resume, loses."""
        if best.get("metric") != column:
            return not math.isnan(value)
        return self.gain(value, best["value"]) > by

    def gain(self, value: float, over: float) -> float:
        maximise = higher_is_better(self.metric) if self.mode == "auto" else self.mode == "max"
        return value - over if maximise else over - value

    def read_on_schedule(self, metrics: RoundMetrics, every: int) -> tuple[str, float] | None:
        """Like `read`, but ignores a last round's extra evaluation, which an extension undoes."""
        return None if metrics.round_num % max(every, 1) else self.read(metrics.row)


class BestModel:
    """Keeps the weights of the first round with the best value."""

    name = "best_model"
    is_repeatable = True

    def __init__(self, criterion: Criterion, expected_by: int, is_required: bool) -> None:
        """A column not seen by round `expected_by` is an error, or if not required, a warning."""
        self._criterion, self._expected_by, self._is_required = criterion, expected_by, is_required
        self.results: dict[str, Any] = {}
        self._has_run = False

    def __call__(self, state: Any, metrics: RoundMetrics, round_num: int) -> None:
        if self.results and not self._has_run:
            self._share_frozen_weights(state.model.non_trainable)
        self._has_run = True
        found = self._criterion.read(metrics.row)
        if found and self._criterion.improves(*found, self.results):
            self.results = {
                "round": round_num,
                "metric": found[0],
                "value": found[1],
                "trainable": _read_only(state.model.trainable),
                "non_trainable": _read_only(state.model.non_trainable),
            }
        if not found and not self.results and round_num == self._expected_by:
            columns = [name for name in metrics.row if name.count("/") < 2 and name != "round"]
            message = (
                f"round {round_num} has no column for --best_metric={self._criterion.metric}."
                f"{did_you_mean(self._criterion.metric, columns)}\nIt has {', '.join(columns)}."
            )
            if self._is_required:
                raise UsageError(message)
            _log.warning("%s", message)

    def _share_frozen_weights(self, live: Mapping[str, np.ndarray]) -> None:
        """Drops the second copy of the frozen weights that loading a format 1 checkpoint makes."""
        saved = self.results["non_trainable"]
        same = {n: live[n] for n, w in saved.items() if n in live and _is_copy(w, live[n])}
        self.results = {**self.results, "non_trainable": _read_only({**saved, **same})}

    def close(self) -> None:
        if best := best_model({self.name: self.results}):
            _log.info("Best %s: %.4g, at round %d.", best.metric, best.value, best.round_num)


def _is_copy(saved: np.ndarray, live: Any) -> bool:
    is_alike = (saved.dtype, saved.shape) == (live.dtype, live.shape)
    return saved.flags.writeable and is_alike and saved.tobytes() == np.asarray(live).tobytes()


def _read_only(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Returns read-only views, which the loop knows that it need not copy."""
    return {name: read_only(np.asarray(array)) for name, array in arrays.items()}


class EarlyStopping:
    """Stops once `patience` values in a row have been no better than the best before them."""

    name = "early_stopping"

    def __init__(self, criterion: Criterion, patience: int, min_delta: float, every: int) -> None:
        self._criterion, self._patience, self._min_delta = criterion, patience, min_delta
        self._every = every
        self.results: dict[str, Any] = {"waited": 0}

    def __call__(self, state: Any, metrics: RoundMetrics, round_num: int) -> Any:
        found = self._criterion.read_on_schedule(metrics, self._every)
        if found is None:
            return None
        if self._criterion.improves(*found, self.results, by=self._min_delta):
            self.results = {"waited": 0, "metric": found[0], "value": found[1]}
            return None
        self.results = {**self.results, "waited": self.results["waited"] + 1}
        if self.results["waited"] < self._patience:
            return None
        _log.info("%s was no better in %d evaluations in a row.", found[0], self._patience)
        return STOP


@dataclasses.dataclass(frozen=True)
class StopAt:
    """Stops at the first value that is as good as `target`."""

    criterion: Criterion
    target: float
    every: int
    name = "stop_at"

    def __call__(self, state: Any, metrics: RoundMetrics, round_num: int) -> Any:
        found = self.criterion.read_on_schedule(metrics, self.every)
        return STOP if found and self.criterion.gain(found[1], self.target) >= 0 else None
