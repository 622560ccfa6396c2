"""Reads what a report needs from a run or a sweep. Takes no lock, and loads no user's code."""

import contextlib
import dataclasses
import io
import logging
import math
import os
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fedtrain.algorithms.catalog import unused_options
from fedtrain.checkpoint import loading, reading
from fedtrain.checkpoint.contents import Checkpoint
from fedtrain.checkpoint.errors import NoCheckpointError
from fedtrain.core.csv_text import original_text
from fedtrain.core.errors import FedtrainError
from fedtrain.hooks.selection import best_model
from fedtrain.loop.views import RESULTS_FILE
from fedtrain.storage.folder import RunFolder, open_folder, split_location
from fedtrain.sweep.plan import Plan, newest_checkpoint, read_plan

# Adds to a checkpoint's settings the defaults of later flags, so that old and new runs compare.
Completion = Callable[[dict[str, Any]], dict[str, Any]]

SIMULATED_TIME = "train/simulated_time"
STOPPED = "stopped early"
UNREADABLE = "damaged or unreadable, and left out"

_SHOWN = loading.summary("evaluation", "label_mix")

_log = logging.getLogger(__name__)


class Best(NamedTuple):
    round_num: int
    metric: str


@dataclasses.dataclass(frozen=True, eq=False)
class Run:
    name: str
    settings: dict[str, str]
    status: str = "not started"
    is_finished: bool = False
    rows: pd.DataFrame = dataclasses.field(default_factory=pd.DataFrame)  # Numbers, by round.
    elapsed_secs: float = 0.0
    events: Sequence[tuple[int, str]] = ()
    # By split: the last evaluation in the checkpoint, with a row a client.
    client_scores: dict[str, pd.DataFrame] = dataclasses.field(default_factory=dict)
    label_mix: pd.DataFrame | None = None  # A row a client and a column a class.
    best: Best | None = None
    grid: tuple[str, ...] = ()  # The flags that its sweep varies.
    own_flags: tuple[str, ...] = ()  # Those of the binary that made it.
    sweep: str = ""  # The folder of the sweep that it is a cell of.

    @property
    def last_round(self) -> int:
        return int(self.rows.index[-1]) if len(self.rows) else 0

    def series(self, column: str) -> pd.Series:
        return self.rows[column].dropna() if column in self.rows else pd.Series(dtype=float)

    def value(self, column: str, round_num: int) -> float:
        return float(self.series(column).get(round_num, math.nan))

    def final(self, column: str) -> float:
        """The value at the last evaluation, even if that is NaN and an earlier one was not."""
        rounds = self.series(column.partition("/")[0] + "/num_examples").index
        rounds = rounds if len(rounds) else self.series(column).index
        return self.value(column, rounds[-1]) if len(rounds) else math.nan

    def bytes_sent_by(self, rounds: Any) -> np.ndarray:
        """The total in both directions up to each of `rounds`. NaN if the run did not count."""
        if "train/bytes_up" not in self.rows:
            return np.full(len(rounds), math.nan)
        each = self.rows.filter(items=["train/bytes_down", "train/bytes_up"]).sum(axis=1)
        return np.interp(rounds, self.rows.index, each.cumsum())

    def simulated_secs_by(self, rounds: Any) -> np.ndarray:
        """The simulated clock at each of `rounds`. NaN unless the run had one from its start."""
        clock = self.series(SIMULATED_TIME)
        if not len(clock) or clock.index[0] > self.rows.index[0] + 1:
            return np.full(len(rounds), math.nan)
        return np.interp(rounds, [clock.index[0] - 1, *clock.index], [0, *clock], right=math.nan)


def load_runs(locations: Sequence[str], complete: Completion) -> list[tuple[str, Run]]:
    """Returns the runs in or under each location. One that cannot be read is named and left out."""
    found, failures = [], []
    for location in locations:
        top = open_folder(location)
        for folder, plan in _runs_and_sweeps(top):
            name = os.path.relpath(str(folder), str(top))
            try:
                if plan is not None:
                    runs = load_cells(folder, plan, complete)
                    inside = "" if folder is top else f"{name}/"
                    runs = [dataclasses.replace(run, name=inside + run.name) for run in runs]
                else:
                    name = split_location(top)[1] if folder is top else name
                    runs = [
                        _read(folder, name, reading.load_checkpoint(folder, needs=_SHOWN), complete)
                    ]
            except NoCheckpointError:
                raise
            except (FedtrainError, OSError) as error:
                failures.append(error)
                runs = [Run(name, {}, UNREADABLE)]
            found += [(location, run) for run in runs]
    if len(failures) == len(found):
        raise failures[0]
    for failure in failures:
        _log.warning("Leaving out a run. %s", failure)
    return found


def _runs_and_sweeps(top: RunFolder) -> list[tuple[RunFolder, Plan | None]]:
    if (plan := read_plan(top)) is not None:
        return [(top, plan)]
    found: dict[str, tuple[RunFolder, Plan | None]] = {}
    for run in reading.find_runs(top):
        parent = split_location(run)[0]
        if str(parent) not in found:
            plan = None if run is top else read_plan(parent)
            folder = run if plan is None else parent
            found[str(folder)] = folder, plan
    return list(found.values()) or [(top, None)]


def load_cells(
    sweep: RunFolder, plan: Plan, complete: Completion, outdated: Container[str] = ()
) -> list[Run]:
    """Where a cell in `outdated` is finished, that was with other settings, so it is left out."""
    runs = []
    for name, flags in plan.items():
        run, checkpoint = Run(name, {}), newest_checkpoint(sweep, name, _SHOWN)
        if checkpoint and not (checkpoint.finished and name in outdated):
            run = _read(open_folder(sweep, name), name, checkpoint, complete)
        elif not checkpoint and reading.open_store(open_folder(sweep, name)).names():
            _log.warning("Leaving out %s: no checkpoint of it can be read.", sweep.location(name))
            run = Run(name, {}, UNREADABLE)
        settings = {**run.settings, **flags}
        runs.append(dataclasses.replace(run, settings=settings, grid=(*flags,), sweep=str(sweep)))
    return runs


def _read(folder: RunFolder, name: str, checkpoint: Checkpoint, complete: Completion) -> Run:
    rows = _rows(folder, checkpoint)
    best = best_model(checkpoint.hook_results)
    status = STOPPED if checkpoint.stopped else "finished"
    if not checkpoint.finished:
        status = "unfinished"
        status += f", of {checkpoint.total_rounds} rounds" if checkpoint.total_rounds else ""
    clock = rows.get("train/elapsed_secs", pd.Series([0.0])).max()
    settings = complete(checkpoint.settings)
    unused = unused_options(settings) if "model" in settings else set()
    return Run(
        name,
        {flag: _text(value) for flag, value in settings.items() if flag not in unused},
        status,
        checkpoint.finished,
        rows,
        max(checkpoint.elapsed_secs, clock),
        [(event["round"], _describe(event)) for event in checkpoint.events],
        _last_client_scores(checkpoint.hook_results.get("evaluation")),
        _label_mix(checkpoint.hook_results.get("label_mix")),
        best and Best(best.round_num, best.metric),
        own_flags=tuple(checkpoint.config.get("_own_flags", ())),
    )


def _text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ", ".join(map(str, value))
    return "" if value is None else str(value)


def _describe(event: dict[str, Any]) -> str:
    kind = event["kind"].replace("_", " ").capitalize()
    return f"{kind}: {event['detail']}" if event["detail"] else kind


def _rows(folder: RunFolder, checkpoint: Checkpoint) -> pd.DataFrame:
    """Returns the checkpoint's rows, and for a run under way the later ones of results.csv."""
    rows = pd.DataFrame(checkpoint.rows or {"round": []})
    if not checkpoint.finished:
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            whole_lines = folder.read(RESULTS_FILE).rpartition(b"\n")[0]
            live = pd.read_csv(io.BytesIO(whole_lines)).rename(columns=original_text)
            if len(later := live[live["round"] > checkpoint.round_num]):
                rows = pd.concat([rows, later])
    return rows.set_index("round").select_dtypes("number")


def _last_client_scores(saved: Any) -> dict[str, pd.DataFrame]:
    if not saved or not len(saved["csv"]):
        return {}
    # An id such as None, NA or 007 is text like any other.
    options = {"dtype": {"client_id": str}, "keep_default_na": False, "na_values": [""]}
    table = pd.read_csv(io.BytesIO(saved["csv"].tobytes()), **options).rename(columns=original_text)
    last = table[table["round"] == table["round"].max()]
    last = last.assign(client_id=last["client_id"].fillna("").map(original_text))
    return {str(split): rows.set_index("client_id") for split, rows in last.groupby("split")}


def _label_mix(saved: Any) -> pd.DataFrame | None:
    if not saved or not saved["client_ids"]:
        return None
    return pd.DataFrame(saved["counts"], saved["client_ids"], saved["class_names"])
