"""The tables of `--tune`: each method at its best setting, and every setting that was tried."""

from fedtrain.report import comparison, summaries
from fedtrain.report.table import Cell, Estimate, Table
from fedtrain.report.tuning import Trial, Tuning, scored_round


def tuned(tuning: Tuning) -> Table:
    """Returns the test scores of each method's choice, with the best of each column marked."""
    columns = [tuning.criterion, *summaries.summary_columns(tuning.chosen, tuning.metric)]
    rows: list[list[Cell]] = []
    for method in tuning.methods:
        best = method.best
        rows.append(
            [
                method.label + " *" * method.is_provisional,
                *_values(tuning, best),
                len(best.runs) if best else 0,
                summaries.span([scored_round(run) for run in best.runs]) if best else "",
                *(_estimate(best, column) for column in columns),
            ]
        )
    caption = (
        f"Each method's setting is chosen by its mean {tuning.criterion}. The eval/ columns are "
        "on test data. A run counts at its best round if it kept one by validation data, and "
        "otherwise at its last evaluation. Mean \N{PLUS-MINUS SIGN} standard deviation over "
        "seeds, blank where a seed has no value."
    )
    if any(method.is_provisional for method in tuning.methods):
        caption += " * Some of its settings have not finished, so the choice may change."
    caption += summaries.epsilon_note(tuning.chosen, columns)
    header = ["", *tuning.flags, "seeds", "round", *columns]
    signs = comparison.known_signs(columns)
    signs |= dict.fromkeys((tuning.criterion, tuning.metric), tuning.sign)
    title = "Each method at its best setting"
    return Table("tuned", title, caption, header, rows, signs=signs)


def trials(tuning: Tuning) -> Table:
    rows: list[list[Cell]] = [
        [
            method.label,
            *_values(tuning, trial),
            len(trial.runs),
            _estimate(None if trial.fault else trial, tuning.criterion),
            "chosen" if trial is method.best else trial.fault or "",
        ]
        for method in tuning.methods
        for trial in method.trials
    ]
    header = ["", *tuning.flags, "seeds", tuning.criterion, "outcome"]
    return Table("tuning_scores", "Every setting, on validation data", "", header, rows)


def _values(tuning: Tuning, trial: Trial | None) -> list[str]:
    values = trial.values if trial else {}
    return [(values[flag] or "unset") if flag in values else "" for flag in tuning.flags]


def _estimate(trial: Trial | None, column: str) -> Estimate:
    return Estimate.of_all(trial.scores(column) if trial else [])
