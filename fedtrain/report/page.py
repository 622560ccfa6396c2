"""Puts the figures and tables together as one page, and names the files that go beside it."""

import base64
import dataclasses
from collections.abc import Sequence

import jinja2

from fedtrain import __version__
from fedtrain.core.csv_text import csv_bytes
from fedtrain.core.errors import UsageError
from fedtrain.core.messages import did_you_mean
from fedtrain.report import client_figures, comparison, drawing, figures, tuned_tables
from fedtrain.report import summaries as tables
from fedtrain.report.comparison import Group
from fedtrain.report.drawing import Picture
from fedtrain.report.grid_figure import tuning_grid
from fedtrain.report.runs import UNREADABLE, Run
from fedtrain.report.table import Table
from fedtrain.report.tuning import Tuning, tune
from fedtrain.report.tuning_warnings import warnings_about

_MAX_GROUPS_DRAWN = 14


@dataclasses.dataclass(frozen=True)
class Report:
    html: str
    files: dict[str, bytes]  # Each figure and table, by file name.
    tables: dict[str, Table]
    warnings: list[str]


def build_report(
    runs: Sequence[Run],
    title: str,
    metric: str | None = None,
    target: float | None = None,
    tuned_flags: Sequence[str] = (),
) -> Report:
    """Returns the page that compares `runs`, with its figures and tables as files.

    `metric` is the column to compare by, and `target` is the value that rounds are counted to. Both
    are chosen from the runs if left out. With `tuned_flags`, the figures and the clients' scores
    are those of each method's best setting.
    """
    listed = runs
    runs = [run for run in listed if run.grid or run.status != UNREADABLE]
    groups = comparison.group_runs(runs)
    metric = _checked_metric(comparison.columns_of(groups), metric)
    tuning = tune(runs, tuned_flags, metric) if tuned_flags else None
    compared, metric = (tuning.chosen, tuning.metric) if tuning else (groups, metric)
    warnings = warnings_about(tuning) if tuning else []
    drawn = _best_groups(compared, metric)
    with drawing.house_style():
        parts: dict[str, list[Picture | Table | None]] = {
            "Tuning": _tuning(tuning) if tuning else [],
            "Results": [tables.summary(groups, metric), tables.at_best_round(groups, metric)],
            "Learning": _learning(compared, drawn, metric, target) if metric else [],
            "Clients": [*_clients(compared, drawn, metric), client_figures.label_mix(drawn)],
            "Time and restarts": [
                figures.time_spent(drawn),
                tables.events(runs),
                tables.run_list(listed, metric),
            ],
            "Settings": [tables.differing_settings(groups), tables.shared_settings(runs)],
        }
    sections = {name: list(filter(None, items)) for name, items in parts.items() if any(items)}
    items = [item for section in sections.values() for item in section]
    files = {}
    for item in items:
        if isinstance(item, Table):
            files[f"{item.name}.csv"] = csv_bytes(item.to_csv())
            files[f"{item.name}.tex"] = item.to_latex().encode(errors="replace")
        else:
            files.update({f"{item.name}.{kind}": item.files[kind] for kind in ("pdf", "png")})
    html = _template().render(
        title=title,
        sections=sections,
        num_runs=len(runs),
        num_unfinished=sum(not run.is_finished for run in runs),
        unreadable=[run.name for run in listed if run.status == UNREADABLE],
        personal=[g.label for g in groups if _has_personal_scores(g)],
        num_groups=len(groups),
        num_compared=len(compared),
        num_drawn=len(drawn),
        warnings=warnings,
        version=__version__,
    )
    by_name = {item.name: item for item in items if isinstance(item, Table)}
    return Report(html, files, by_name, warnings)


def _tuning(tuning: Tuning) -> list[Picture | Table | None]:
    return [tuned_tables.tuned(tuning), tuning_grid(tuning), tuned_tables.trials(tuning)]


def _has_personal_scores(group: Group) -> bool:
    return any(name.endswith("/num_personal_models") for name in comparison.columns_of([group]))


def _checked_metric(columns: list[str], metric: str | None) -> str | None:
    if metric is None or not columns:
        return comparison.headline_metric(columns)
    for column in (metric, f"eval/{metric}"):
        if column in columns:
            return column
    listed = ", ".join(name for name in columns if name.count("/") < 2)
    raise UsageError(
        f"No run has a column for --metric={metric}.{did_you_mean(metric, columns)}\n"
        f"They have {listed}."
    )


def _best_groups(groups: list[Group], metric: str | None) -> list[Group]:
    """Returns the best groups by `metric`, as many as a figure can show, in the given order."""
    if metric is None:
        return groups[:_MAX_GROUPS_DRAWN]

    def rank(group: Group) -> tuple[bool, float]:
        mean, _ = comparison.mean_and_deviation(group.final_values(metric))
        # A group whose mean is NaN comes last.
        return mean != mean, -comparison.sign_of(metric) * mean

    best = {group.label for group in sorted(groups, key=rank)[:_MAX_GROUPS_DRAWN]}
    return [group for group in groups if group.label in best]


def _learning(
    groups: list[Group], drawn: list[Group], metric: str, target: float | None
) -> list[Picture | Table | None]:
    if not any(len(group.curves(metric)) for group in groups):
        return []
    target = comparison.default_target(groups, metric) if target is None else target
    return [
        figures.learning_curves(drawn, metric),
        figures.best_so_far(drawn, metric, target),
        tables.to_target(groups, metric, target),
        figures.against_time(drawn, metric, target),
        figures.against_bytes(drawn, metric),
    ]


def _clients(
    groups: list[Group], drawn: list[Group], metric: str | None
) -> list[Picture | Table | None]:
    wanted = dict.fromkeys([(metric or "").rpartition("/")[2], "accuracy", "auc"])
    names = [
        name
        for name in wanted
        if any(comparison.client_scores(g, "eval", name).notna().any(axis=None) for g in groups)
    ]
    return [
        client_figures.client_spread(drawn, names),
        *(tables.per_client(groups, n) for n in names),
    ]


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("fedtrain.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    return environment.get_template("page.html")
