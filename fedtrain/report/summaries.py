"""The report's tables. Each function returns None where the runs have nothing to put in it."""

import math
from collections.abc import Sequence

from fedtrain.algorithms.aggregators.accounting import assumptions_in
from fedtrain.report import comparison
from fedtrain.report.comparison import Group
from fedtrain.report.runs import SIMULATED_TIME, Run
from fedtrain.report.table import Cell, Estimate, Table

_UNITS = (("GB", 1e9), ("MB", 1e6), ("kB", 1e3))


def _over_seeds(groups: Sequence[Group]) -> str:
    has_seeds = any(len(group.runs) > 1 for group in groups)
    return "Mean \N{PLUS-MINUS SIGN} standard deviation over seeds." if has_seeds else ""


def span(rounds: Sequence[int]) -> Cell:
    return f"{min(rounds)} to {max(rounds)}" if len(set(rounds)) > 1 else rounds[0]


def summary(groups: Sequence[Group], metric: str | None) -> Table:
    """Returns each group's results at its last evaluation, with the best of each column marked."""
    columns = summary_columns(groups, metric)
    rows: list[list[Cell]] = []
    for group in groups:
        finished = sum(run.is_finished for run in group.runs)
        rows.append(
            [
                group.label,
                f"{finished} of {len(group.runs)}" + (" *" if finished < len(group.runs) else ""),
                span([run.last_round for run in group.counted] or [0]),
                *(Estimate.of_all(group.final_values(column)) for column in columns),
            ]
        )
    caption = f"At the last evaluation. {_over_seeds(groups)}".strip()
    if not all(run.is_finished for group in groups for run in group.runs):
        caption += (
            " * Unfinished runs are left out; where none has finished, they are shown so far."
        )
    caption += epsilon_note(groups, columns)
    flags = {name: [group.settings[name] for group in groups] for name in groups[0].settings}
    header, signs = ["", "finished", "rounds", *columns], comparison.known_signs(columns)
    return Table("summary", "Results", caption, header, rows, csv_only=flags, signs=signs)


def at_best_round(groups: Sequence[Group], metric: str | None) -> Table | None:
    """Returns each group's results at the round of its best model, where runs kept one."""
    columns = summary_columns(groups, metric)
    rows: list[list[Cell]] = []
    for group in groups:
        if chosen := [(run, run.best) for run in group.counted if run.best]:
            rows.append(
                [
                    group.label,
                    chosen[0][1].metric,
                    Estimate.of((best.round_num for _, best in chosen), decimals=0),
                    *(
                        Estimate.of_all([run.value(column, best.round_num) for run, best in chosen])
                        for column in columns
                    ),
                ]
            )
    header = ["", "chosen by", "round", *columns]
    caption = (_over_seeds(groups) + epsilon_note(groups, columns)).strip()
    signs = comparison.known_signs(columns)
    return Table("best", "The best model", caption, header, rows, signs=signs) if rows else None


def epsilon_note(groups: Sequence[Group], columns: Sequence[str]) -> str:
    """Says what each epsilon assumes, since those of different samplers are not alike."""
    settings = [run.settings for group in groups for run in group.runs if len(run.rows)]
    notes = [
        f" With sampler={each.get('sampler', 'uniform')}, epsilon is for {assumes}."
        for each in settings
        if "train/epsilon" in columns and (assumes := assumptions_in(each))
    ]
    return "".join(dict.fromkeys(notes))


def summary_columns(groups: Sequence[Group], metric: str | None) -> list[str]:
    if metric is None:
        return []
    known = comparison.columns_of(groups)
    split, _, name = metric.partition("/")
    extras = (f"{split}/client_worst/{name}", f"after_finetune/{name}", "train/epsilon")
    wanted = (metric, *comparison.pooled_metrics(known, split)[:5], *extras)
    return [column for column in dict.fromkeys(wanted) if column in known]


def to_target(groups: Sequence[Group], metric: str, target: float) -> Table:
    """Returns the rounds, bytes and simulated time that `metric` needed to reach `target`."""
    sign = comparison.sign_of(metric)
    found, clocks = [], []
    for group in groups:
        runs = [run for run in group.runs if len(run.series(metric))]
        rounds = [comparison.rounds_to_target(run.series(metric), target, sign) for run in runs]
        reached = [(run, at) for run, at in zip(runs, rounds, strict=True) if not math.isnan(at)]
        found.append((group.label, rounds, [run.bytes_sent_by([at])[0] for run, at in reached]))
        clocks.append([run.simulated_secs_by([at])[0] for run, at in reached])
    least = min((size for *_, sent in found for size in sent if size > 0), default=0)
    unit, per_unit = next(((unit, size) for unit, size in _UNITS if least >= size), _UNITS[-1])
    rows: list[list[Cell]] = [
        [
            label,
            f"{len(sent)} of {len(rounds)}",
            Estimate.of(rounds, decimals=1),
            Estimate.of((size / per_unit for size in sent), decimals=1),
        ]
        for label, rounds, sent in found
    ]
    caption = (
        "Read off each run's best value so far, interpolated between evaluations. "
        "The means are over the seeds that reached it."
    )
    header = ["", "reached", "rounds", f"{unit} sent"]
    if any(SIMULATED_TIME in run.rows for group in groups for run in group.runs):
        header.append("simulated seconds")
        for row, secs in zip(rows, clocks, strict=True):
            row.append(Estimate.of(secs, decimals=1))
    return Table("rounds_to_target", f"Rounds to {metric} of {target:g}", caption, header, rows)


def per_client(groups: Sequence[Group], name: str) -> Table | None:
    """Returns the metric `name`, with a row for each client and a column for each group."""
    scores = [(group.label, comparison.client_scores(group, "eval", name)) for group in groups]
    scores = [(label, frame) for label, frame in scores if len(frame)]
    sizes = {
        client_id: int(size)
        for group in groups
        for client_id, size in comparison.client_scores(group, "eval", "num_examples")
        .max(axis=1)
        .items()
    }
    if not scores or len(sizes) < 2:
        return None
    rows: list[list[Cell]] = [
        [
            str(client_id),
            size,
            *(Estimate.of(f.loc[client_id] if client_id in f.index else ()) for _, f in scores),
        ]
        for client_id, size in sizes.items()
    ]
    caption = "On each client's own test examples at the last evaluation, blank where undefined. "
    caption += _over_seeds(groups)
    header = ["client", "examples", *(label for label, _ in scores)]
    return Table(f"clients_{name}", f"{comparison.title_of(name)} by client", caption, header, rows)


def run_list(runs: Sequence[Run], metric: str | None) -> Table:
    columns = [metric] if metric else []
    rows: list[list[Cell]] = [
        [
            run.name,
            run.status,
            run.last_round,
            Estimate(run.elapsed_secs, decimals=1),
            *(Estimate(run.final(column)) for column in columns),
        ]
        for run in runs
    ]
    header = ["run", "status", "round", "seconds", *columns]
    return Table("runs", "Runs", "Time adds up across restarts.", header, rows)


def events(runs: Sequence[Run]) -> Table | None:
    rows: list[list[Cell]] = [[run.name, *event] for run in runs for event in run.events]
    title, header = "Restarts and fallbacks", ["run", "round", "what happened"]
    return Table("events", title, "", header, rows) if rows else None


def differing_settings(groups: Sequence[Group]) -> Table | None:
    if len(groups) < 2:
        return None
    rows: list[list[Cell]] = [
        [
            group.label,
            *group.settings.values(),
            ", ".join(run.settings.get("seed", "") for run in group.runs),
        ]
        for group in groups
    ]
    header = ["", *groups[0].settings, "seeds"]
    return Table("settings", "Settings that differ", "", header, rows)


def shared_settings(runs: Sequence[Run]) -> Table | None:
    rows: list[list[Cell]] = [
        [name, value]
        for name, value in runs[0].settings.items()
        if value and all(run.settings.get(name) == value for run in runs)
    ]
    title = "Settings in common" if len(runs) > 1 else "Settings"
    return Table("shared_settings", title, "", ["flag", "value"], rows) if rows else None
