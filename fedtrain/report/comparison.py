"""Gathers runs that differ by seed alone into groups, and works out what is compared."""

import dataclasses
import logging
import math
import os
import re
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from fedtrain.core.settings import options_of
from fedtrain.data.settings import DataSettings
from fedtrain.evaluation.metrics import higher_is_better
from fedtrain.report.runs import Run

# These say where or how a run was carried out, not what the experiment was.
INCIDENTAL = {
    *("seed", "exp_name", "root_output_dir", "workers", "ray_address", "tensorboard"),
    *("allow_config_change", "on_corrupt", "keep_checkpoints", "checkpoint_prefix"),
    *("rounds_per_checkpoint", "checkpoint_every_secs", "max_wall_secs", "lease_secs"),
    *("allow_fresh_start", "data_cache_dir", "data_mirror", "max_client_file_mb"),
    *("keep_every", "trackers"),
}
_SELF_EXPLANATORY = (
    *("baseline", "algorithm", "aggregator", "attack", "sampler", "model", "partition", "data"),
)
_WHEN_UNSET = {
    "client_profiles": "no clock",
    "round_deadline_secs": "no deadline",
    "buffer_size": "synchronous",
}

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Group:
    """One configuration, with a run for each seed."""

    label: str
    settings: dict[str, str]  # Those that differ among the groups.
    runs: list[Run]

    @property
    def counted(self) -> list[Run]:
        """The runs that tables average: the finished ones or, if none is, those under way."""
        finished = [run for run in self.runs if run.is_finished]
        return finished or [run for run in self.runs if len(run.rows)]

    def curves(self, column: str) -> pd.DataFrame:
        """Returns a row a round and a column a run. A finished run keeps its last value."""
        found = [(run, series) for run in self.counted if len(series := run.series(column))]
        if not found:
            return pd.DataFrame()
        rounds = np.unique(np.concatenate([series.index for _, series in found]))
        frame = pd.concat([series.reindex(rounds) for _, series in found], axis=1)
        for place, (run, series) in enumerate(found):
            if run.is_finished:
                frame.iloc[rounds > series.index[-1], place] = series.iloc[-1]
        return frame.dropna()

    def curves_by_time(self, column: str) -> pd.DataFrame:
        """As `curves`, with a row for each simulated second at which some run was scored.

        Seeds reach a round at different times, so each is interpolated between its own scores.
        """
        found = []
        for run in self.counted:
            series = run.series(column)
            times = run.simulated_secs_by(series.index)
            # Rounds that took no time leave the last of their scores.
            if len(series := series.groupby(times).last()):
                found.append((run, series))
        times = np.unique(np.concatenate([[], *(series.index for _, series in found)]))
        curves = [
            np.interp(times, s.index, s, left=math.nan, right=None if run.is_finished else math.nan)
            for run, s in found
        ]
        return pd.DataFrame(dict(enumerate(curves)), times).dropna()

    def final_values(self, column: str) -> list[float]:
        return [run.final(column) for run in self.counted]


def group_runs(runs: Sequence[Run]) -> list[Group]:
    """Keeps the order of the runs, and labels groups by the fewest settings that part them."""
    started = [run for run in runs if len(run.rows)]
    varied = [name for run in runs for name in run.grid if name != "seed"]
    ignored = set(INCIDENTAL)
    if len(_split_by(["data_fingerprint"], started)) == 1:  # The same data, wherever it lay.
        ignored |= {"data", "test_data"}
    if len(_split_by(["profiles_fingerprint"], started)) == 1:  # Likewise.
        ignored.add("client_profiles")
    ignored |= _own_incidental_flags(started)
    saved = [name for run in started for name in run.settings]
    saved.sort(key=lambda name: "." in name)  # An object's attributes follow from its flags.
    differing = [
        name
        for name in dict.fromkeys([*varied, *_SELF_EXPLANATORY, *saved])
        if name in varied or name not in ignored
        if len(_split_by([name], runs if name in varied else started)) > 1
    ]
    telling: list[str] = []
    for name in differing:
        judged = runs if name in varied else started
        if len(_split_by([*telling, name], judged)) > len(_split_by(telling, judged)):
            telling.append(name)
    if _mixes_data(started) and "data_fingerprint" not in telling:
        telling.append("data_fingerprint")
    folders = {name: _common_folder(run.settings.get(name, "") for run in runs) for name in telling}
    groups = []
    for values, members in _split_by(telling, runs).items():
        fullest = max((run.settings for run in members), key=len)
        shown = dict(zip(telling, values, strict=True))
        # Another method's or model's flag says nothing of this one.
        shown = {name: value for name, value in shown.items() if name in fullest} or shown
        label = ", ".join(
            _describe(
                name, os.path.relpath(value, folders[name]) if os.path.isabs(value) else value
            )
            for name, value in shown.items()
        )
        label = label or (members[0].name if len(members) == 1 else "all seeds")
        groups.append(Group(label, {name: fullest.get(name, "") for name in differing}, members))
    return groups


def _split_by(names: Sequence[str], runs: Sequence[Run]) -> dict[tuple[str, ...], list[Run]]:
    members: dict[tuple[str, ...], list[Run]] = {}
    for run in runs:
        members.setdefault(tuple(run.settings.get(name, "") for name in names), []).append(run)
    return members


def _own_incidental_flags(runs: Sequence[Run]) -> set[str]:
    """Returns those of a binary's own flags that only repeat a run's seed or place."""
    found = set()
    for name in {name for run in runs for name in run.own_flags}:
        twins = ("seed",) if "seed" in name else ("exp_name", "root_output_dir")
        if name.rpartition("/")[2] in INCIDENTAL or any(
            all(run.settings.get(name) == run.settings.get(twin) for run in runs) for twin in twins
        ):
            found.add(name)
    return found


def _mixes_data(runs: Sequence[Run]) -> bool:
    """Whether runs that read the same file in the same way found other content in it."""
    for members in _split_by(list(options_of(DataSettings)), runs).values():
        path = members[0].settings.get("data", "")
        if os.path.isabs(path) and len(_split_by(["data_fingerprint"], members)) > 1:
            _log.warning("%s changed between these runs, so they may not compare.", path)
            return True
    return False


def _common_folder(values: Iterable[str]) -> str:
    folders = {os.path.dirname(value) for value in values if os.path.isabs(value)}
    return os.path.commonpath(list(folders)) if folders else "/"


def _describe(name: str, value: str) -> str:
    if name == "baseline":
        return "federated" if value == "none" else value
    if name == "attack" and value in ("none", ""):
        return "no attack"
    if not value:
        return _WHEN_UNSET.get(name, f"default {name}")
    return value if name in _SELF_EXPLANATORY else f"{name}={value}"


def columns_of(groups: Iterable[Group]) -> list[str]:
    return list(dict.fromkeys(name for g in groups for run in g.runs for name in run.rows.columns))


def pooled_metrics(columns: Iterable[str], split: str) -> list[str]:
    """Returns the columns like `eval/accuracy`, the most telling first."""
    found = [
        column
        for column in columns
        if re.fullmatch(f"{split}/[^/]+", column)
        and not re.search(r"/num_|_secs$|bytes|learning_rate", column)
    ]
    order = {"accuracy": 0, "auc": 1, "balanced_accuracy": 3, "loss": 4}
    return sorted(found, key=lambda column: order.get(column.partition("/")[2], 2))


def headline_metric(columns: Sequence[str]) -> str | None:
    for split in ("eval", "validation", "train"):
        found = pooled_metrics(columns, split)
        for ending in ("accuracy", "recall_at_5", "loss"):
            if matches := [column for column in found if column.endswith(ending)]:
                return matches[0]
    return next((name for name in columns if not name.endswith("_secs")), None)


def sign_of(column: str) -> int:
    """Returns the factor that makes higher better."""
    return -1 if higher_is_better(column) is False else 1


def known_signs(columns: Iterable[str]) -> dict[str, int]:
    """Returns `sign_of` for those columns whose name tells which way is better."""
    return {column: sign_of(column) for column in columns if higher_is_better(column) is not None}


def mean_and_deviation(values: Iterable[float]) -> tuple[float, float]:
    """The sample's deviation, which one value does not have. Undefined values are left out."""
    known = [value for value in values if not math.isnan(value)]
    with np.errstate(all="ignore"):
        return (
            float(np.mean(known)) if known else math.nan,
            float(np.std(known, ddof=1)) if len(known) > 1 else math.nan,
        )


def default_target(groups: Sequence[Group], column: str) -> float:
    """Returns --stop_at, or a round figure 95% of the way from round 0 to the best result."""
    for run in (run for group in groups for run in group.runs):
        if run.settings.get("stop_at") and run.best and run.best.metric == column:
            return float(run.settings["stop_at"])
    sign = sign_of(column)
    means = [sign * curves.mean(axis=1) for g in groups if len(curves := g.curves(column))]
    best = max(means, key=lambda mean: mean.max())
    level = best.iloc[0] + 0.95 * (best.max() - best.iloc[0])
    if not math.isfinite(level) or not level:
        return 0.0
    digits = 1 - math.floor(math.log10(abs(level)))
    return sign * round(math.floor(level * 10**digits) / 10**digits, digits)


def rounds_to_target(series: pd.Series, target: float, sign: int) -> float:
    """Reads the best-so-far curve, interpolating between evaluations. NaN if never reached."""
    best, rounds = np.maximum.accumulate(sign * series.to_numpy(float)), series.index
    after = int(np.searchsorted(best, sign * target))
    if after == len(best):
        return math.nan
    if after == 0:
        return float(rounds[0])
    share = (sign * target - best[after - 1]) / (best[after] - best[after - 1])
    return float(rounds[after - 1] + share * (rounds[after] - rounds[after - 1]))


def client_scores(group: Group, split: str, name: str) -> pd.DataFrame:
    """Returns the last evaluation's scores, with a row a client and a column a run."""
    found = [
        frame[name]
        for run in group.counted
        if (frame := run.client_scores.get(split)) is not None and name in frame
    ]
    return pd.concat(found, axis=1) if found else pd.DataFrame()


def title_of(column: str) -> str:
    """Returns "Test accuracy" for `eval/accuracy`, and "AUC" for `auc`."""
    splits = {"eval": "test", "train": "training"}
    words = [splits.get(word, word) for word in re.split("[/_]", column)]
    text = " ".join(word.upper() if word in ("auc", "mae", "rmse") else word for word in words)
    return text[:1].upper() + text[1:]
