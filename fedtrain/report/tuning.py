"""Chooses each method's best setting of some flags. No test score takes part in any choice."""

import dataclasses
import math
import statistics
from collections.abc import Sequence

from fedtrain.algorithms import catalog
from fedtrain.algorithms.settings import OPTIMIZER_ARGUMENTS
from fedtrain.core.errors import UsageError
from fedtrain.core.messages import as_list, did_you_mean
from fedtrain.core.settings import options_of
from fedtrain.data.settings import DataSettings
from fedtrain.evaluation.metrics import higher_is_better
from fedtrain.report import comparison
from fedtrain.report.comparison import Group
from fedtrain.report.runs import STOPPED, Run

DIVERGED, UNFINISHED = "diverged", "unfinished"

_TEST_SPLITS = ("eval/", "before_finetune/", "after_finetune/")
# Runs that differ in one of these are validated on other examples, or against other labels.
_CHANGE_THE_QUESTION = {
    *("data", "test_data", "partition", "num_clients", "shards_per_client", "dirichlet_alpha"),
    *("test_fraction", "validation_fraction", "holdout", "split_seed", "num_eval_clients"),
    *("client_column", "label_column", "positive_labels", "positive_above"),
}


@dataclasses.dataclass(frozen=True)
class Trial:
    """One setting of the tuned flags, with a run for each seed."""

    values: dict[str, str]  # Without the flags that its method does not have.
    runs: list[Run]
    criterion: str

    @property
    def fault(self) -> str | None:
        """Why it cannot be chosen. A mean over the seeds that survived would flatter it."""
        finished = [run for run in self.runs if run.is_finished]
        for run in finished:
            # A model of NaNs still has an accuracy.
            watched = [self.criterion, *({"validation/loss"} & set(run.rows))]
            if not all(math.isfinite(run.value(name, scored_round(run))) for name in watched):
                return DIVERGED
        return UNFINISHED if len(finished) < len(self.runs) else None

    @property
    def name(self) -> str:
        return ", ".join(f"{flag}={text or 'unset'}" for flag, text in self.values.items())

    def scores(self, column: str) -> list[float]:
        return [run.value(column, scored_round(run)) for run in self.runs]

    def mean(self, column: str) -> float:
        """Rounded, so that the error of scores in float32 breaks no tie."""
        return float(f"{statistics.fmean(self.scores(column)):.6g}")


@dataclasses.dataclass(frozen=True)
class Method:
    """Runs that differ by the tuned flags and the seed alone."""

    group: Group
    trials: list[Trial]
    best: Trial | None  # None if every trial has a fault.

    @property
    def label(self) -> str:
        return self.group.label

    @property
    def is_provisional(self) -> bool:
        return any(trial.fault == UNFINISHED for trial in self.trials)


@dataclasses.dataclass(frozen=True)
class Tuning:
    flags: list[str]
    criterion: str  # The column that chooses, such as validation/accuracy.
    metric: str  # Its counterpart on the test data.
    sign: int  # The factor that makes higher better.
    methods: list[Method]

    @property
    def chosen(self) -> list[Group]:
        """Each method's best trial, as a group for the report's other tables and figures."""
        return [
            Group(", ".join(filter(None, (m.label, m.best.name))), m.group.settings, m.best.runs)
            for m in self.methods
            if m.best
        ]


def tune(runs: Sequence[Run], flags: Sequence[str], metric: str | None) -> Tuning:
    """Returns each method's trials of `flags`, and its best by `metric` on validation data."""
    runs = _with_expected_settings([_with_optimizer_flags(run) for run in runs], flags)
    _check_flags(runs, flags)
    finished = [run for run in runs if run.is_finished]
    criterion, reported = _columns_for(metric, finished or [r for r in runs if len(r.rows)])
    _check_stops(finished)
    sign = _sign(criterion, finished)
    methods = []
    for group in _methods(runs, flags):
        trials = _trials(group.runs, flags, criterion)
        sound = [trial for trial in trials if not trial.fault]
        best = max(sound, key=lambda trial: _rank(trial, sign), default=None)
        methods.append(Method(group, trials, best))
    if not any(method.best for method in methods):
        raise UsageError(
            "--tune has nothing to choose from: every setting has a seed that diverged, failed or "
            "has not finished. Finish the runs, or try other values. Without --tune, the report "
            "shows the runs so far."
        )
    return Tuning(list(flags), criterion, reported, sign, methods)


def scored_round(run: Run) -> int:
    """The best round if the run kept one by its validation data, or else its last evaluation."""
    if run.best and run.best.metric.startswith("validation/"):
        return run.best.round_num
    columns = [name for name in run.rows if name.startswith("validation/")]
    return int(run.rows[columns].last_valid_index() or 0)


def chose_on_test_data(run: Run) -> bool:
    return run.best is not None and run.best.metric.startswith(_TEST_SPLITS)


def number_in(text: str) -> float | None:
    try:
        return None if math.isnan(number := float(text)) else number
    except ValueError:
        return None


def in_order(values: Sequence[str]) -> list[str]:
    """Returns the distinct values: first the numbers by size, then the others as they came."""
    distinct = list(dict.fromkeys(values))
    numbers = sorted((text for text in distinct if number_in(text) is not None), key=float)
    return list(dict.fromkeys([*numbers, *distinct]))


def _rank(trial: Trial, sign: int) -> tuple[float, float]:
    """Accuracies on a small validation set often tie, and the loss then decides."""
    loss = trial.mean("validation/loss")
    return sign * trial.mean(trial.criterion), -math.inf if math.isnan(loss) else -loss


def _with_optimizer_flags(run: Run) -> Run:
    """A checkpoint records flags such as --server_adam_beta_1 together, as one setting."""
    settings = dict(run.settings)
    entries = filter(None, settings.pop(OPTIMIZER_ARGUMENTS, "").split(", "))
    apart = dict(entry.partition("=")[::2] for entry in entries)
    return dataclasses.replace(run, settings=apart | settings)


def _with_expected_settings(runs: Sequence[Run], flags: Sequence[str]) -> list[Run]:
    """A cell that has not begun knows only its grid's flags, but must count against its trial."""

    def method_of(run: Run) -> tuple[object, ...]:
        return run.sweep, *((n, run.settings[n]) for n in run.grid if n not in (*flags, "seed"))

    def cell_of(run: Run) -> tuple[object, ...]:
        return run.sweep, *((n, run.settings[n]) for n in run.grid if n != "seed")

    known: dict[tuple[object, ...], dict[str, str]] = {}
    for run in (run for run in runs if len(run.rows)):
        plain = {name: text for name, text in run.settings.items() if name not in run.grid}
        known[cell_of(run)] = known[method_of(run)] = plain
    completed = []
    for run in runs:
        expected = {} if len(run.rows) else known.get(cell_of(run), known.get(method_of(run), {}))
        completed.append(dataclasses.replace(run, settings=expected | run.settings))
    return completed


def _methods(runs: Sequence[Run], flags: Sequence[str]) -> list[Group]:
    def masked(run: Run) -> Run:
        settings = {n: text for n, text in run.settings.items() if not _follows_from(flags, n)}
        return dataclasses.replace(run, settings=settings)

    originals = {masked(run): run for run in runs}
    groups = comparison.group_runs(list(originals))
    return [
        Group(g.label if len(groups) > 1 else "tuned", g.settings, [originals[r] for r in g.runs])
        for g in groups
    ]


def _follows_from(flags: Sequence[str], name: str) -> bool:
    """Whether a recorded setting is one of `flags`, or only shows their effect."""
    changes_inputs = any(flag in options_of(DataSettings) for flag in flags)
    if name in flags or name in ("dp_found_multiplier", "clients_per_block"):
        return True
    if name == "data_fingerprint":
        return changes_inputs
    if name == "model_fingerprint":
        return changes_inputs or any(flag.partition("_")[0] == "model" for flag in flags)
    # An object of the user's works out its attributes from the flags of its class.
    return "." in name and any("." not in flag and flag not in catalog.OPTIONS for flag in flags)


def _trials(runs: Sequence[Run], flags: Sequence[str], criterion: str) -> list[Trial]:
    found: dict[tuple[object, ...], Trial] = {}
    spellings: dict[object, str] = {}
    for run in runs:
        values = {}
        for flag in filter(run.settings.__contains__, flags):
            # A sweep keeps 1e-1 as it was typed, where a single run records 0.1.
            number = number_in(text := run.settings[flag])
            values[flag] = text if number is None else spellings.setdefault((flag, number), text)
        trial = found.setdefault(tuple(values.items()), Trial(values, [], criterion))
        if not any(_is_repeat(run, other, criterion) for other in trial.runs):
            trial.runs.append(run)
    return list(found.values())


def _is_repeat(run: Run, other: Run, criterion: str) -> bool:
    """Sweeps with overlapping grids make the same run twice, which is still one seed."""
    is_same_seed = "seed" in run.settings and run.settings["seed"] == other.settings.get("seed")
    are_finished = run.is_finished and other.is_finished
    return is_same_seed and are_finished and run.series(criterion).equals(other.series(criterion))


def _check_flags(runs: Sequence[Run], flags: Sequence[str]) -> None:
    known = {name for run in runs for name in run.settings}
    for flag in flags:
        if flag not in known:
            varied = comparison.group_runs(runs)[0].settings
            hint = did_you_mean(flag, varied) or did_you_mean(flag, known)
            raise UsageError(
                f"--tune={flag}: no run has that flag.{hint}\n"
                f"The runs differ in {', '.join(varied) or 'no flag but the seed'}."
            )
        if flag in comparison.INCIDENTAL:
            raise UsageError(
                f"--tune={flag}: runs that differ in --{flag} are repeats of one setting, and the "
                "report averages them. Leave it out of --tune."
            )
        if flag in _CHANGE_THE_QUESTION:
            raise UsageError(
                f"--tune={flag}: that flag changes the validation data itself, so the scores do "
                "not compare. Leave it out of --tune, and each of its values gets a row."
            )


def _columns_for(metric: str | None, runs: Sequence[Run]) -> tuple[str, str]:
    """Returns `metric`'s column on the validation data and on the test data."""
    for split, kind, flag in (
        ("validation/", "validation", "--validation_fraction=0.1"),
        ("eval/", "test", "--test_fraction=0.2"),
    ):
        if lacking := [r.name for r in runs if not any(c.startswith(split) for c in r.rows)]:
            which = "these runs have" if len(lacking) < len(runs) else "the runs have"
            raise UsageError(
                f"--tune chooses on validation data and reports on test data, but {which} no "
                f"{kind} scores.{as_list(lacking) if len(lacking) < len(runs) else ''}\n"
                f"Train again under a new --exp_name, with {flag} added"
                + (" and without --rounds_per_eval=0." if _never_scored(runs) else ".")
            )
    split, _, name = (metric or "eval/loss").partition("/")
    columns = f"validation/{name}", f"eval/{name}"
    if split not in ("validation", "eval") or any(set(columns) - set(run.rows) for run in runs):
        shared = [
            column.removeprefix("eval/")
            for column in comparison.pooled_metrics(runs[0].rows.columns, "eval")
            if all({column, column.replace("eval/", "validation/")} <= {*r.rows} for r in runs)
        ]
        raise UsageError(
            f"--tune needs a metric that every run has on both validation and test data, and "
            f"{metric} is not one. Set --metric to one of: {', '.join(shared) or 'none'}."
        )
    return columns


def _never_scored(runs: Sequence[Run]) -> bool:
    return any(run.settings.get("rounds_per_eval") == "0" for run in runs)


def _check_stops(runs: Sequence[Run]) -> None:
    if leaky := [run.name for run in runs if run.status == STOPPED and chose_on_test_data(run)]:
        raise UsageError(
            f"These runs stopped early by their test scores, which --tune would then report:"
            f"{as_list(leaky)}\nTrain them again under a new --exp_name, with a --best_metric of "
            f"the validation data, such as --best_metric=validation/loss."
        )


def _sign(criterion: str, runs: Sequence[Run]) -> int:
    modes = {r.settings.get("best_mode") for r in runs if r.best and r.best.metric == criterion}
    if len(stated := modes & {"min", "max"}) == 1:
        return 1 if "max" in stated else -1
    if higher_is_better(criterion) is None:
        raise UsageError(
            f"The name {criterion} does not tell whether more is better. Tune by another --metric, "
            f"such as loss, or train with --best_metric={criterion} and --best_mode=max or min."
        )
    return comparison.sign_of(criterion)
