"""`fedtrain status`: how far a run has come."""

import dataclasses
import datetime
import json
import re
from collections.abc import Iterator
from typing import Any

from fedtrain.checkpoint import inspection
from fedtrain.cli import flags
from fedtrain.core.settings import setting
from fedtrain.storage.folder import open_folder

USAGE = """fedtrain status RUN [--json]

Shows a run as of its newest sound checkpoint, and changes nothing. Exits with 1 if it has none."""

_EVENTS_SHOWN = 5
# Counters, rates and the spread over clients would bury the few figures that people look for.
_DETAIL = re.compile(
    r"/(num_|bytes_|update_non_finite|\w+_learning_rate|client_(mean|worst|p10|std)/)"
)


@dataclasses.dataclass(frozen=True)
class OutputSettings:
    """Output."""

    json: bool = setting(False, "Print one JSON object, for scripts.")


def main(argv: list[str]) -> int:
    arguments = flags.parse(argv, OutputSettings, usage=USAGE, positional=["RUN"])
    status = inspection.status(open_folder(arguments.positional[0]))
    if arguments.settings(OutputSettings).json:
        print_json(status)
    else:
        for label, text in _lines(status):
            print(f"{label:<12}{text}")
    return 1 if status["status"] == "damaged" else 0


def print_json(value: Any) -> None:
    """JSON has no NaN or infinity, so those become null."""
    plain = json.loads(json.dumps(value, default=str), parse_constant=lambda _: None)
    print(json.dumps(plain, indent=2))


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
    for name, value in shown.items():
        text = format(value, ".6g" if isinstance(value, float) else "")
        round_num = status["metric_rounds"][name]
        age = "" if round_num == status["round"] else f" (round {round_num})"
        yield f"{name:<{width}}  {text}{age}"
    if hidden := len(status["metrics"]) - len(shown):
        yield f"{hidden} more, which --json shows"
