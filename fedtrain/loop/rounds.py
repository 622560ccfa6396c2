"""The round loop."""

import contextlib
import dataclasses
import platform
import secrets
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fedtrain.checkpoint import changes
from fedtrain.checkpoint.checkpointer import Checkpointer, ForeignReader, NoCheckpoints
from fedtrain.checkpoint.contents import Checkpoint
from fedtrain.checkpoint.reading import ReadAhead
from fedtrain.checkpoint.settings import CheckpointSettings
from fedtrain.checkpoint.snapshot import Changeable
from fedtrain.core import nest
from fedtrain.core.errors import UsageError
from fedtrain.loop import last_evaluation
from fedtrain.loop.hook_protocol import Hook, Hooks, RoundMetrics, RunInfo
from fedtrain.loop.last_finished import LastFinishedRound
from fedtrain.loop.signals import Preemption
from fedtrain.loop.views import ResultsTable, View, claim_files
from fedtrain.storage.folder import RunFolder


def run(
    process: Any,
    client_datasets_fn: Callable[[int], Any],
    total_rounds: int,
    folder: RunFolder | None,
    settings: CheckpointSettings,
    *,
    hooks: Iterable[Hook],
    config: changes.Config,
    assets: Any,
    environment: Mapping[str, Any] | None,
    views: Iterable[View],
    warm_start: Callable[[Checkpoint], Checkpoint] | None,
    started_at: float | None,
    read_ahead: ReadAhead | None,
    read_foreign: ForeignReader,
    changeable: Changeable,
    as_numpy: Callable[[Any], Any],
    client_slots: Sequence[str],
) -> Any:
    """Does the work of `fedtrain.run`, which describes the arguments."""
    with contextlib.ExitStack() as stack:
        preemption = Preemption(folder is not None, settings.max_wall_secs, started_at)
        stack.enter_context(preemption)
        hook_list = stack.enter_context(Hooks(hooks, as_numpy))
        with preemption.interruptible():
            saver: Checkpointer | NoCheckpoints = NoCheckpoints()
            if folder:
                options = settings, read_foreign, changeable, client_slots, read_ahead
                saver = stack.enter_context(Checkpointer(folder, *options))
            fresh = _fresh_run(process, total_rounds, config, assets, environment)
        job = _Job(process, client_datasets_fn, hook_list, saver, preemption, latest=fresh)
        del fresh  # It holds a whole state.
        views = [ResultsTable(), *views]
        job.resume_or_begin(config, warm_start, views)
        for view in views:
            stack.callback(view.close)
            view.start(saver.files, job.latest)
        job.run_rounds(views, changeable)
        for view in views:
            view.finish(job.latest)
        return as_numpy(job.latest.state)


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
        self,
        config: changes.Config,
        warm_start: Callable[[Checkpoint], Checkpoint] | None,
        views: list[View],
    ) -> None:
        was_finished = True

        def check(saved: Checkpoint | None) -> None:
            nonlocal was_finished
            # Another program's checkpoint does not say, and is never saved again.
            was_finished = not saved or saved.total_rounds is None or saved.finished
            if isinstance(self.saver, Checkpointer):
                # The 2019 code left unfinished checkpoints, which its loop has always cleared away.
                numbered = [name for _, name in self.saver.store.names() if "model" in config]
                claim_files(self.saver.files, views, saved, numbered)

        if resumed := self.saver.resume(self.latest, config, check):
            self._resume(self._shelved(resumed), was_finished)
            return
        self._start_hooks(self._shelved(warm_start(self.latest)) if warm_start else self.latest)
        if not self.latest.history:
            self._end_round(self.latest.state, RoundMetrics(0), self.latest.elapsed_secs)
        self._save(wait=True)  # A folder that cannot take a checkpoint fails before round 1.

    def _shelved(self, start: Checkpoint) -> Checkpoint:
        return dataclasses.replace(start, state=self.saver.shelve(start.state))

    def _resume(self, resumed: Checkpoint, was_finished: bool) -> None:
        is_off_schedule = self.hooks.depend_on_the_end(resumed.round_num)
        replay = last_evaluation.replay_of(resumed, is_off_schedule, was_finished)
        self._start_hooks(replay.previous if replay else resumed)
        if replay:
            before = None
            if not replay.only_repeatable:
                results = nest.private_copy(self.hooks.results())
                before = last_evaluation.before_hooks(self.latest, replay.metrics, results)
            self._end_round(
                resumed.state, replay.metrics, resumed.elapsed_secs, before, replay.only_repeatable
            )
        if self.latest.finished and (replay or not was_finished):
            self.latest = dataclasses.replace(self.latest, hook_results=self.hooks.results())
            self.saver.renew(last_evaluation.for_saving(self.latest))

    def _start_hooks(self, start: Checkpoint) -> None:
        self.latest = start
        folder = self.saver.files.folder if self.saver.files else None
        roster = self.hooks.start(start, RunInfo(folder, lambda: self.latest))
        self.latest = dataclasses.replace(start, hook_roster=roster)

    def run_rounds(self, views: list[View], changeable: Changeable) -> None:
        if self.latest.finished:
            return
        kept = LastFinishedRound(self.latest, self.hooks.results, changeable, self.saver.saves)
        origin = time.monotonic() - self.latest.elapsed_secs
        try:
            while not self.latest.finished:
                self.preemption.before_round()
                state, metrics = self._train(kept, origin)
                before = self._before_hooks(kept, metrics)
                self._end_round(state, metrics, time.monotonic() - origin, before)
                self.saver.check_lock()
                kept.update(self.latest)
                for view in views:
                    view.add_row(metrics.row, self.latest)
                self.waited_secs = 0.0
                if self.saver.is_due(self.latest):
                    self._save(wait=self.latest.finished)
        except BaseException as cause:
            self.saver.save_before_exit(
                lambda: (last := kept.get()) and last_evaluation.for_saving(last), cause
            )
            raise

    def _before_hooks(self, kept: LastFinishedRound, metrics: RoundMetrics) -> Any:
        kept.before_hooks()
        if not self.hooks.depend_on_the_end(metrics.round_num):
            return None
        results = kept.results_so_far(at_any_cost=metrics.round_num == self.latest.total_rounds)
        return last_evaluation.before_hooks(self.latest, metrics, results)

    def _train(self, kept: LastFinishedRound, origin: float) -> tuple[Any, RoundMetrics]:
        metrics = RoundMetrics(self.latest.round_num + 1)
        started = time.monotonic()
        with self.preemption.interruptible():
            client_data = self.client_datasets_fn(metrics.round_num)
        prepared = time.monotonic()
        with self.preemption.interruptible(kept.can_interrupt_training):
            kept.before_training()
            state, train_metrics = _split(self.process.next(self.latest.state, client_data))
        state = self.saver.shelve(state)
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

    def _end_round(
        self,
        state: Any,
        metrics: RoundMetrics,
        elapsed_secs: float,
        before_hooks: Any = None,
        only_repeatable: bool = False,
    ) -> None:
        stopped = self.hooks.call(state, metrics, only_repeatable)
        self.latest = dataclasses.replace(
            self.latest,
            state=state,
            round_num=metrics.round_num,
            stopped=stopped,
            elapsed_secs=elapsed_secs,
            history=self.latest.history.with_row(metrics.row),
            before_hooks=before_hooks,
        )

    def _save(self, wait: bool) -> None:
        started = time.monotonic()
        self.latest = dataclasses.replace(self.latest, hook_results=self.hooks.results())
        self.saver.save(last_evaluation.for_saving(self.latest), wait)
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
        config={name: value for name, (value, *_) in config.items()},
        assets=assets,
        environment=dict(environment or {"numpy": np.__version__, "machine": platform.machine()}),
        initial_layout=nest.layout(state),
        run_id=secrets.token_hex(16),
    )


def _split(output: Any) -> tuple[Any, Any]:
    if hasattr(output, "state") and hasattr(output, "metrics"):
        return output.state, output.metrics
    if isinstance(output, tuple | list) and len(output) == 2:
        return output[0], output[1]
    raise UsageError(
        f"The process's `next` returned a {type(output).__name__}. It must return (state, metrics)."
    )
