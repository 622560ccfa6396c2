"""What a reader must know before trusting the tuned table."""

from collections.abc import Iterator, Sequence

from fedtrain.report.tuning import (
    DIVERGED,
    UNFINISHED,
    Method,
    Trial,
    Tuning,
    chose_on_test_data,
    in_order,
    number_in,
)

_MOST_NAMED = 4


def warnings_about(tuning: Tuning) -> list[str]:
    found = list(_of_all_runs(tuning))
    for method in tuning.methods:
        start = f"{method.label}: " if len(tuning.methods) > 1 else ""
        texts = [*_of_left_out(method), *_of_choice(method, tuning)]
        found += [start + text for text in texts]
    return found


def _of_all_runs(tuning: Tuning) -> Iterator[str]:
    runs = [run for method in tuning.methods for run in method.group.runs]
    if any(map(chose_on_test_data, runs)):
        yield (
            "Some runs chose their best round on test data. That would flatter them, so they "
            "count at their last evaluation."
        )
    differing = tuning.methods[0].group.settings
    if "total_rounds" in differing and not any("total_rounds" in run.grid for run in runs):
        yield (
            "The runs differ in --total_rounds, and only those of one length are compared. If a "
            "sweep is being extended, let it finish first."
        )
    for flag in tuning.flags:
        if len({trial.values.get(flag) for m in tuning.methods for trial in m.trials}) < 2:
            yield f"Every run has the same --{flag}, so it was not tuned. Sweep it with --grid."
        elif all(len(_values(method.trials, flag)) < 2 for method in tuning.methods):
            yield (
                f"No method has two values of --{flag}, because it changes together with other "
                f"settings. The rows differ in {', '.join(differing)}. Add to --tune those that "
                "should be chosen with it."
            )


def _of_left_out(method: Method) -> Iterator[str]:
    if unfinished := [trial for trial in method.trials if trial.fault == UNFINISHED]:
        yield (
            f"Left out, because a seed failed or has not finished: {_names(unfinished)}. The "
            "choice may change once the runs are complete."
        )
    if diverged := [trial for trial in method.trials if trial.fault == DIVERGED]:
        yield f"Left out, because a seed's validation score is NaN or infinite: {_names(diverged)}."


def _of_choice(method: Method, tuning: Tuning) -> Iterator[str]:
    if (best := method.best) is None:
        return
    sound = [trial for trial in method.trials if not trial.fault]
    if len({tuple(sorted(r.settings.get("seed", "") for r in t.runs)) for t in sound}) > 1:
        yield "The settings were run with different seeds, and each counts by its own mean."
    score = best.mean(tuning.criterion)
    if tied := [t for t in sound if t is not best and t.mean(tuning.criterion) == score]:
        yield (
            f"{best.name} ties on {tuning.criterion} with {_names(tied)}. The lower validation "
            "loss decides, and then the order of the runs."
        )
    for flag, text in best.values.items():
        if len(_values(method.trials, flag)) > 1:
            yield from _of_edge(method, best, flag)
        elif any(len(_values(other.trials, flag)) > 1 for other in tuning.methods):
            yield f"--{flag}={text} is the only value that was tried, so it was not tuned."


def _of_edge(method: Method, best: Trial, flag: str) -> Iterator[str]:
    """Each optimizer, say, has a range of rates of its own, so only like trials are neighbours."""
    words = {f: text for f, text in best.values.items() if number_in(text) is None}
    alike = [trial for trial in method.trials if words.items() <= trial.values.items()]
    numbers = [text for text in _values(alike, flag) if number_in(text) is not None]
    if (text := best.values[flag]) in (*numbers[:1], *numbers[-1:]):
        side = "other" if len(numbers) == 1 else "lower" if text == numbers[0] else "higher"
        yield (
            f"The best --{flag}, {text}, lies at the edge of the grid ({', '.join(numbers)}). "
            f"Add {side} values, if there are any."
        )


def _values(trials: Sequence[Trial], flag: str) -> list[str]:
    return in_order([trial.values[flag] for trial in trials if flag in trial.values])


def _names(trials: Sequence[Trial]) -> str:
    more = f" and {len(trials) - _MOST_NAMED} more" if len(trials) > _MOST_NAMED else ""
    return "; ".join(trial.name or "its only setting" for trial in trials[:_MOST_NAMED]) + more
