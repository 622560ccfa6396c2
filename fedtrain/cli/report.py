"""`fedtrain report`: one HTML page of runs or sweeps, with its figures and tables as files."""

import collections
import dataclasses
import logging

from fedtrain.assembly.config import FLAG_NAMES, with_later_defaults
from fedtrain.cli import flags
from fedtrain.core.errors import UsageError
from fedtrain.core.settings import setting
from fedtrain.storage.folder import open_folder, split_location

USAGE = """fedtrain report RUN... [--flag=value ...]

Each RUN is a run's folder, a sweep's, or a folder of runs, finished or not. Runs that differ by
seed alone are averaged. With --tune, each method is shown at its best setting."""

_MAX_CLIENTS_PRINTED = 12
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class ReportSettings:
    """Report."""

    output: str | None = setting(
        None,
        "The page to write. Figures and tables go in a folder of the same name without .html. "
        "Default: report.html, in the folder if one is given and otherwise here.",
    )
    metric: str | None = setting(
        None, "The column of results.csv to compare by. Default: test accuracy, or else loss."
    )
    target: float | None = setting(
        None,
        "The value of --metric to count rounds to. Default: about 95% of the way from round 0 to "
        "the best result.",
    )
    tune: tuple[str, ...] = setting(
        (),
        "Flags to tune, separated by commas. Each method's best setting of them is chosen by the "
        "mean of --metric on validation data, and reported on test data.",
    )
    title: str | None = setting(None, "The page's heading. Default: the folders' names.")

    def __post_init__(self) -> None:
        if self.output is not None and not self.output.endswith(".html"):
            raise UsageError(f"--output={self.output} must name a file that ends in .html.")


def main(argv: list[str]) -> int:
    arguments = flags.parse(argv, ReportSettings, usage=USAGE, positional=["RUN..."])
    settings, locations = arguments.settings(ReportSettings), [*dict.fromkeys(arguments.positional)]

    from fedtrain.report.page import build_report
    from fedtrain.report.runs import load_runs
    from fedtrain.report.table import printable
    from fedtrain.report.writing import write_report

    found = load_runs(locations, with_later_defaults)
    uses = collections.Counter(run.name for _, run in found)
    runs = [
        dataclasses.replace(run, name=f"{location}: {run.name}") if uses[run.name] > 1 else run
        for location, run in found
    ]
    names = [split_location(location)[1] for location in locations]
    title = settings.title or (", ".join(names) if len(names) <= 3 else f"{len(runs)} runs")
    tuned = [FLAG_NAMES.get(name.lstrip("-"), name.lstrip("-")) for name in settings.tune]
    report = build_report(runs, title, settings.metric, settings.target, [*dict.fromkeys(tuned)])

    home = open_folder(locations[0] if len(locations) == 1 else ".")
    folder, page = split_location(settings.output) if settings.output else (home, "report.html")
    beside = page.removesuffix(".html")
    write_report(report, folder, page)

    headline = "tuned" if tuned else "summary"
    for name, table in report.tables.items():
        is_brief = name.startswith("clients_") and len(table.rows) <= _MAX_CLIENTS_PRINTED
        is_asked_for = name == headline or (name == "rounds_to_target" and settings.target)
        if is_asked_for or (is_brief and not tuned):
            needs_note = name == "tuned" or "train/epsilon" in table.header
            note = f"{table.caption}\n" if needs_note else ""
            print(f"{table.title}\n{table.to_text()}\n{note}", flush=True)
    for warning in report.warnings:
        _log.warning("%s", printable(warning))
    print(f"Wrote {folder.location(page)}, with figures and tables in {folder.location(beside)}/")
    return 0
