"""Reads what a report needs from a run or a sweep. Takes no lock, and loads no user's code."""

import contextlib
import dataclasses
import functools
import io
import math
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fedtrain.checkpoint import reading
from fedtrain.checkpoint.contents import Checkpoint
from fedtrain.core.csv_text import csv_cell
from fedtrain.hooks.selection import best_model
from fedtrain.loop.views import RESULTS_FILE
from fedtrain.storage.folder import RunFolder, open_folder, split_location
from fedtrain.sweep.plan import Plan, newest_checkpoint, read_plan

# Adds to a checkpoint's settings the defaults of later flags, so that old and new runs compare.
Completion = Callable[[dict[str, Any]], dict[str, Any]]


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


def load_runs(location: str, complete: Completion) -> list[Run]:
    """Returns the run at `location`, or those of the sweep or the folder of runs there."""
    folder = open_folder(location)
    plan = read_plan(folder)
    if plan is not None:
        return load_cells(folder, plan, complete)
    if not reading.open_store(folder).names():
        children = [name for name, entry in sorted(folder.list().items()) if entry.kind == "folder"]
        if names := [name for name in children if RESULTS_FILE in folder.list(name)]:
            return [run for name in names for run in load_runs(folder.location(name), complete)]
    return [_read(folder, split_location(folder)[1], reading.load_checkpoint(folder), complete)]


def load_cells(
    sweep: RunFolder, plan: Plan, complete: Completion, outdated: Container[str] = ()
) -> list[Run]:
    """Where a cell in `outdated` is finished, that was with other settings, so it is left out."""
    runs = []
    for name, flags in plan.items():
        run, checkpoint = Run(name, {}), newest_checkpoint(sweep, name)
        if checkpoint and not (checkpoint.finished and name in outdated):
            run = _read(open_folder(sweep, name), name, checkpoint, complete)
        runs.append(dataclasses.replace(run, settings={**run.settings, **flags}, grid=tuple(flags)))
    return runs


def _read(folder: RunFolder, name: str, checkpoint: Checkpoint, complete: Completion) -> Run:
    rows = _rows(folder, checkpoint)
    best = best_model(checkpoint.hook_results)
    status = "stopped early" if checkpoint.stopped else "finished"
    if not checkpoint.finished:
        status = "unfinished"
        status += f", of {checkpoint.total_rounds} rounds" if checkpoint.total_rounds else ""
    clock = rows.get("train/elapsed_secs", pd.Series([0.0])).max()
    return Run(
        name,
        {flag: _text(value) for flag, value in complete(checkpoint.settings).items()},
        status,
        checkpoint.finished,
        rows,
        max(checkpoint.elapsed_secs, clock),
        [(event["round"], _describe(event)) for event in checkpoint.events],
        _last_client_scores(checkpoint.hook_results.get("evaluation")),
        _label_mix(checkpoint.hook_results.get("label_mix")),
        best and Best(best.round_num, best.metric),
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
            live = pd.read_csv(io.BytesIO(whole_lines))
            if len(later := live[live["round"] > checkpoint.round_num]):
                rows = pd.concat([rows, later])
    return rows.set_index("round").select_dtypes("number")


def _last_client_scores(saved: Any) -> dict[str, pd.DataFrame]:
    if not saved or not len(saved["csv"]):
        return {}
    table = pd.read_csv(
        io.BytesIO(saved["csv"].tobytes()), converters={"client_id": _original_text}
    )
    last = table[table["round"] == table["round"].max()]
    return {str(split): rows.set_index("client_id") for split, rows in last.groupby("split")}


@functools.lru_cache(maxsize=2**16)
def _original_text(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and csv_cell(cell[1:]) == cell else cell


def _label_mix(saved: Any) -> pd.DataFrame | None:
    if not saved or not saved["client_ids"]:
        return None
    return pd.DataFrame(saved["counts"], saved["client_ids"], saved["class_names"])
