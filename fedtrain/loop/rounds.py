"""The round loop."""

import contextlib
import dataclasses
import operator
import platform
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from fedtrain.checkpoint import changes
from fedtrain.checkpoint.checkpointer import Checkpointer, NoCheckpoints
from fedtrain.checkpoint.contents import Checkpoint
from fedtrain.checkpoint.settings import CheckpointSettings
from fedtrain.compat.tff import support as tff_support
from fedtrain.core import nest
from fedtrain.core.errors import UsageError
from fedtrain.loop.hook_protocol import STOP, Hook, Hooks, RoundMetrics
from fedtrain.loop.last_finished import LastFinishedRound
from fedtrain.loop.signals import Preemption
from fedtrain.loop.views import ResultsTable, View
from fedtrain.storage.folder import Location, open_folder

__all__ = ["STOP", "run"]


def run(
    process: Any,
    client_datasets_fn: Callable[[int], Any],
    total_rounds: int = 100,
    output_dir: Location | None = None,
    *,
    hooks: Iterable[Hook] = (),
    config: changes.Config | None = None,
    assets: Any = None,
    environment: Mapping[str, Any] | None = None,
    views: Iterable[View] = (),
    warm_start: Callable[[Checkpoint], Checkpoint] | None = None,
    started_at: float | None = None,
    **checkpoint_flags: Any,
) -> Any:
    """Runs a process to `total_rounds`, from the newest sound checkpoint if there is one.

    A round is: cohort, `next`, hooks, row, then the checkpoint if one is due. On SIGTERM, SIGINT or
    SIGUSR1 it saves the last finished round and raises SystemExit(128 + the signal's number).

    Args:
      process: Has `initialize()`, and `next(state, client_data)` that gives `(state, metrics)`.
      client_datasets_fn: Gives the client data of a round. Rounds count from 1.
      total_rounds: The last round.
      output_dir: The run folder: a path, or an s3:// or gs:// address. None writes nothing.
      hooks: Called as `hook(server_state, train_metrics, round_num)` for round 0 and after each
        round. Each returns None, a mapping that joins the row, or `fedtrain.STOP`.
      config: Internal. Each setting's value and `OnChange`, saved and then checked on resume.
      assets: Internal. A nest that is saved with every checkpoint.
      environment: Internal. Versions and the like; a resume elsewhere gets a notice.
      views: Internal. Files and displays that follow the run, besides results.csv.
      warm_start: Internal. Changes how a run begins. Not called once it has checkpoints.
      started_at: Internal. The `time.monotonic()` that `max_wall_secs` counts from.
      **checkpoint_flags: `rounds_per_checkpoint`, `keep_checkpoints` and the other checkpoint
        flags of the command line, by the same names.

    Returns:
      The last state.
    """
    settings = _checked_settings(checkpoint_flags)
    total_rounds = _checked_rounds(total_rounds)
    process = tff_support.adapt(process)
    folder = None if output_dir is None else open_folder(output_dir)

    with contextlib.ExitStack() as stack:
        preemption = Preemption(folder is not None, settings.max_wall_secs, started_at)
        stack.enter_context(preemption)
        hook_list = stack.enter_context(Hooks(hooks))
        with preemption.interruptible():
            saver = (
                stack.enter_context(Checkpointer(folder, settings)) if folder else NoCheckpoints()
            )
            fresh = _fresh_run(process, total_rounds, config or {}, assets, environment)
        job = _Job(process, client_datasets_fn, hook_list, saver, preemption, latest=fresh)
        del fresh  # It holds a whole state.
        job.resume_or_begin(config or {}, warm_start)

        views = [ResultsTable(saver.check_lock), *views]
        for view in views:
            stack.callback(view.close)
            view.start(folder, job.latest)
        job.run_rounds(views)
        for view in views:
            view.finish(job.latest)
        return job.latest.state


@dataclasses.dataclass
class _Job:
    """One stretch of a run, from a start or a restart to an exit."""

    process: Any
    client_datasets_fn: Callable[[int], Any]
    hooks: Hooks
    saver: Checkpointer | NoCheckpoints
    preemption: Preemption
    latest: Checkpoint  # The run after its last finished round.
    waited_secs: float = 0.0  # For saves, since the last row.

    def resume_or_begin(
        self, config: changes.Config, warm_start: Callable[[Checkpoint], Checkpoint] | None
    ) -> None:
        resumed = self.saver.resume(self.latest, config)
        self.latest = resumed or (warm_start(self.latest) if warm_start else self.latest)
        self.hooks.start(self.latest.round_num, self.latest.hook_results)
        if not resumed:
            if not self.latest.history:
                self._end_round(self.latest.state, RoundMetrics(0), self.latest.elapsed_secs)
            self._save(wait=True)  # A folder that cannot take a checkpoint fails before round 1.

    def run_rounds(self, views: list[View]) -> None:
        if self.latest.finished:
            return
        last_finished = LastFinishedRound(self.latest, self.hooks.results, self.saver.saves)
        origin = time.monotonic() - self.latest.elapsed_secs
        try:
            while not self.latest.finished:
                self.preemption.before_round()
                state, metrics = self._train(last_finished, origin)
                last_finished.before_hooks()
                self._end_round(state, metrics, time.monotonic() - origin)
                last_finished.update(self.latest)
                for view in views:
                    view.add_row(metrics.row, self.latest)
                self.waited_secs = 0.0
                if self.saver.is_due(self.latest):
                    self._save(wait=self.latest.finished)
        except BaseException as cause:
            self.saver.save_before_exit(last_finished.get, cause)
            raise

    def _train(self, last_finished: LastFinishedRound, origin: float) -> tuple[Any, RoundMetrics]:
        metrics = RoundMetrics(self.latest.round_num + 1)
        started = time.monotonic()
        with self.preemption.interruptible():
            client_data = self.client_datasets_fn(metrics.round_num)
        prepared = time.monotonic()
        with self.preemption.interruptible(not last_finished.state_changes_in_place):
            last_finished.before_training()
            state, train_metrics = _split(self.process.next(self.latest.state, client_data))
        trained = time.monotonic()
        clocks = {
            "prepare_datasets_secs": prepared - started,
            "training_secs": trained - prepared,
            "total_round_secs": trained - started,
            "write_checkpoint_secs": self.waited_secs,
            "elapsed_secs": trained - origin,
        }
        metrics.add(train_metrics, "train/")
        metrics.add({name: round(secs, 6) for name, secs in clocks.items()}, "train/")
        return state, metrics

    def _end_round(self, state: Any, metrics: RoundMetrics, elapsed_secs: float) -> None:
        stopped = self.hooks.call(state, metrics)
        self.latest = dataclasses.replace(
            self.latest,
            state=state,
            round_num=metrics.round_num,
            stopped=stopped,
            elapsed_secs=elapsed_secs,
            history=self.latest.history.with_row(metrics.row),
        )

    def _save(self, wait: bool) -> None:
        started = time.monotonic()
        self.latest = dataclasses.replace(self.latest, hook_results=self.hooks.results())
        self.saver.save(self.latest, wait)
        self.waited_secs = time.monotonic() - started


def _fresh_run(
    process: Any,
    total_rounds: int,
    config: changes.Config,
    assets: Any,
    environment: Mapping[str, Any] | None,
) -> Checkpoint:
    state = process.initialize()
    return Checkpoint(
        state,
        total_rounds=total_rounds,
        config={name: value for name, (value, _) in config.items()},
        assets=assets,
        environment=dict(environment or {"numpy": np.__version__, "machine": platform.machine()}),
        initial_layout=nest.layout(state),
    )


def _split(output: Any) -> tuple[Any, Any]:
    if hasattr(output, "state") and hasattr(output, "metrics"):
        return output.state, output.metrics
    if isinstance(output, tuple | list) and len(output) == 2:
        return output[0], output[1]
    raise UsageError(
        f"The process's `next` returned a {type(output).__name__}. It must return (state, metrics)."
    )


def _checked_settings(flags: dict[str, Any]) -> CheckpointSettings:
    known = [field.name for field in dataclasses.fields(CheckpointSettings)]
    if unknown := sorted(flags.keys() - known):
        raise UsageError(
            f"fedtrain.run has no argument {unknown[0]!r}. Its checkpoint arguments are "
            f"{', '.join(known)}."
        )
    return CheckpointSettings(**flags)


def _checked_rounds(total_rounds: Any) -> int:
    if not hasattr(total_rounds, "__index__") or total_rounds < 0:
        raise UsageError(f"total_rounds must be a whole number from 0 up, not {total_rounds!r}.")
    return operator.index(total_rounds)
