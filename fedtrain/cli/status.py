"""`fedtrain status`: how far a run has come."""

import datetime
import logging
import os
import re
from collections.abc import Iterator
from typing import Any

from fedtrain.algorithms.aggregators.accounting import assumptions_in
from fedtrain.checkpoint import inspection, reading
from fedtrain.cli import flags
from fedtrain.cli.json_output import OutputSettings, print_json
from fedtrain.core.errors import FedtrainError
from fedtrain.storage.folder import RunFolder, open_folder

USAGE = """fedtrain status RUN... [--json]

Shows a run as of its newest sound checkpoint, and changes nothing. Exits with 1 if it has none.
Given several runs, a sweep or a folder of runs, it shows a row for each run in or under them.
Of a large checkpoint's weights it checks only the sizes; `fedtrain verify` reads them."""

_log = logging.getLogger(__name__)

_EVENTS_SHOWN = 5
# Counters, rates and the spread over clients would bury the few figures that people look for.
_DETAIL = re.compile(
    r"/(num_|bytes_|update_non_finite|\w+_learning_rate|client_(mean|worst|p10|std)/)"
)


def main(argv: list[str]) -> int:
    arguments = flags.parse(argv, OutputSettings, usage=USAGE, positional=["RUN..."])
    as_json = arguments.settings(OutputSettings).json
    folders = [open_folder(location) for location in arguments.positional]
    seen: set[str] = set()
    runs = [run for folder in folders for run in reading.find_runs(folder, seen)]
    if not runs or (len(folders) == 1 and runs[0] is folders[0]):
        status = inspection.status(folders[0])
        if as_json:
            print_json(status)
        else:
            for label, text in _lines(status):
                print(f"{label:<12}{text}")
        return 1 if status["status"] == "damaged" else 0
    for folder in folders:
        if not (folder.list() or (folder.is_local and os.path.exists(folder.path()))):
            raise reading.no_run_error(folder)
    statuses = [_status_or_trouble(run) for run in runs]
    if as_json:
        print_json(statuses)
    else:
        print(_table(statuses))
    return int(any(status["status"] in ("damaged", "unreadable") for status in statuses))


def _status_or_trouble(run: RunFolder) -> dict[str, Any]:
    try:
        return inspection.status_with_progress(run)
    except (FedtrainError, OSError) as error:
        _log.warning("%s", error)
        return {"run": str(run), "status": "unreadable", "reason": str(error)}


def _table(statuses: list[dict[str, Any]]) -> str:
    from fedtrain.report.comparison import headline_metric
    from fedtrain.report.table import Cell, Table

    rows: list[list[Cell]] = []
    for status in statuses:
        if status.get("round") is None:
            rows.append([status["run"], status["status"], *[""] * 4])
            continue
        total = "" if status["total_rounds"] is None else f" of {status['total_rounds']}"
        name = headline_metric(list(status["metrics"]))
        metric = f"{name} {_value_of(status, name, '.4g')}" if name else ""
        cells = [f"{status['round']}{total}", metric, status["restarts"]]
        rows.append([status["run"], status["status"], *cells, _ago(status["secs_since_progress"])])
    header = ["run", "status", "round", "latest", "restarts", "last progress"]
    return Table("status", "", "", header, rows).to_text()


def _ago(secs: float | None) -> str:
    units = (("days", 86400), ("h", 3600), ("min", 60))
    unit, size = next(((unit, size) for unit, size in units if (secs or 0) >= 2 * size), ("s", 1))
    return "" if secs is None else f"{secs // size:.0f} {unit} ago"


def _lines(status: dict[str, Any]) -> Iterator[tuple[str, str]]:
    job = status["job"] or {}
    explanations = {
        "running": f" (process {job.get('pid')} on {job.get('host')})",
        "stopped": " by a hook",
        "interrupted": "; run the same command again to go on",
        "damaged": "; no checkpoint is sound",
    }
    yield "Run", status["run"]
    yield "Status", status["status"] + explanations.get(status["status"], "")
    if status["checkpoint"]:
        total = "" if status["total_rounds"] is None else f" of {status['total_rounds']}"
        elapsed = datetime.timedelta(seconds=round(status["elapsed_secs"]))
        yield "Round", f"{status['round']}{total} is saved, after {elapsed} of training"
    yield "Checkpoints", " ".join(status["checkpoints"])
    sections = {
        "Damaged": [f"{name}: {reason}" for name, reason in status["damaged"].items()],
        "Latest": list(_metric_lines(status)),
        "Events": [
            f"{event['time']}  {event['kind']}: {event['detail']}"
            for event in status["events"][-_EVENTS_SHOWN:]
        ],
    }
    if (hidden := len(status["events"]) - _EVENTS_SHOWN) > 0:
        sections["Events"].insert(0, f"{hidden} earlier ones, which --json shows")
    for label, lines in sections.items():
        for place, line in enumerate(lines):
            yield "" if place else label, line


def _metric_lines(status: dict[str, Any]) -> Iterator[str]:
    shown = {name: value for name, value in status["metrics"].items() if not _DETAIL.search(name)}
    width = max(map(len, shown), default=0)
    for name in shown:
        assumes = name == "train/epsilon" and assumptions_in(status["config"])
        note = f" ({assumes})" if assumes else ""
        yield f"{name:<{width}}  {_value_of(status, name, '.6g')}{note}"
    if hidden := len(status["metrics"]) - len(shown):
        yield f"{hidden} more, which --json shows"


def _value_of(status: dict[str, Any], name: str, style: str) -> str:
    value, round_num = status["metrics"][name], status["metric_rounds"][name]
    age = "" if round_num == status["round"] else f" (round {round_num})"
    return format(value, style if isinstance(value, float) else "") + age
