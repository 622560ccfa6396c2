"""A run in MLflow. Only the tracker's own process imports this."""

import contextlib
import math
import os
from typing import Any

import filelock
from mlflow import MlflowClient, get_tracking_uri
from mlflow.entities import Metric, Param, Run, RunTag

from fedtrain.checkpoint.history import Row
from fedtrain.core.settings import text_of
from fedtrain.hooks.trackers.names import path_like, valid_text

_ID_TAG, _OUTCOME_TAG, _CHANGED_TAG = "fedtrain.run_id", "fedtrain.outcome", "fedtrain.changed."
_STATUSES = {
    "finished": "FINISHED",
    "stopped": "FINISHED",
    "interrupted": "KILLED",
    "failed": "FAILED",
}
_LONGEST_VALUE = 5000


class Tracker:
    def __init__(self) -> None:
        # The courier tries again by itself, and first asks what arrived. MLflow's own retries
        # would hide an outage for minutes, and could create a run twice.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")

    def open(
        self,
        run_id: str,
        name: str,
        folder: str | None,
        settings: dict[str, Any],
        is_training: bool,
    ) -> str:
        """Finds or makes the run, and returns where it is."""
        with _one_at_a_time():
            self._client = MlflowClient()
            run = self._find_or_create(run_id, name)
        self._id, self._began_at = run.info.run_id, run.info.start_time
        outcome = run.data.tags.get(_OUTCOME_TAG, "")
        self._outcome = outcome if run.info.status == _STATUSES.get(outcome) else None
        # By column, because a large batch goes in several requests, of which some may be lost.
        self._last_steps = {metric.key: metric.step for metric in run.data.to_proto().metrics}
        self._record(run, folder, settings)
        if is_training:
            self._mark_running()
        return f"run {self._id} of experiment {run.info.experiment_id}"

    def log(self, rows: list[Row]) -> None:
        metrics = []
        for row in rows:
            # With a time that the row alone decides, MLflow drops a point that arrives twice.
            time = self._began_at + round(1000 * row.get("train/elapsed_secs", 0))
            for column, value in row.items():
                if column != "round" and isinstance(value, int | float):
                    key = path_like(column)
                    if row["round"] > self._last_steps.get(key, -1):
                        metrics.append(Metric(key, _as_float(value), time, row["round"]))
        if metrics:
            self._client.log_batch(self._id, metrics=metrics, synchronous=True)
            self._mark_running()

    def finish(self, outcome: str) -> None:
        if outcome != self._outcome:  # A finished run that is started again keeps its end time.
            self._client.set_terminated(self._id, _STATUSES[outcome])
            self._client.set_tag(self._id, _OUTCOME_TAG, outcome, synchronous=True)

    def _mark_running(self) -> None:
        if self._outcome != "running":
            self._client.set_tag(self._id, _OUTCOME_TAG, "running", synchronous=True)
            self._client.update_run(self._id, status="RUNNING")
            self._outcome = "running"

    def _find_or_create(self, run_id: str, name: str) -> Run:
        experiment = os.environ.get("MLFLOW_EXPERIMENT_ID") or "0"
        if title := os.environ.get("MLFLOW_EXPERIMENT_NAME"):
            known = self._client.get_experiment_by_name(title)
            experiment = known.experiment_id if known else self._client.create_experiment(title)
        found = self._client.search_runs(
            [experiment], f"tags.`{_ID_TAG}` = '{run_id}'", order_by=["start_time ASC"]
        )
        if found:
            return found[0]
        return self._client.create_run(
            experiment, tags={_ID_TAG: run_id}, run_name=valid_text(name)[:250]
        )

    def _record(self, run: Run, folder: str | None, settings: dict[str, Any]) -> None:
        """A parameter cannot change, so a tag holds the present value of one that has."""
        params, tags = [], {"fedtrain.folder": valid_text(folder or "")}
        for name, value in settings.items():
            key, text = path_like(name), valid_text(text_of(value))[:_LONGEST_VALUE]
            if key not in run.data.params:
                params.append(Param(key, text))
            elif text != run.data.params[key]:
                tags[_CHANGED_TAG + key] = text
        changed = [RunTag(*tag) for tag in tags.items() if tag not in run.data.tags.items()]
        if params or changed:
            self._client.log_batch(self._id, params=params, tags=changed, synchronous=True)
        for key in run.data.tags.keys() - tags.keys():
            if key.startswith(_CHANGED_TAG):
                self._client.delete_tag(self._id, key)


def _one_at_a_time() -> contextlib.AbstractContextManager[Any]:
    """Cells of a sweep that create an SQLite file's tables together leave it unusable."""
    before, _, path = get_tracking_uri().partition("sqlite:///")
    if before or not path:
        return contextlib.nullcontext()
    return filelock.FileLock(path.partition("?")[0] + ".lock")


def _as_float(value: float) -> float:
    try:
        return float(value)
    except OverflowError:
        return math.inf if value > 0 else -math.inf
