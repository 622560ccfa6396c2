"""Figures of learning and of time. Each is None if the runs give it nothing to draw."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import ticker

from fedtrain.report import comparison, drawing
from fedtrain.report.comparison import Group, title_of
from fedtrain.report.drawing import Picture, short
from fedtrain.report.runs import Run

_MAX_POINTS = 1000  # On one curve.
_BANDS = "Lines are means over seeds, and bands span the lowest to the highest seed."
_TIME_UNITS = (("days", 86_400), ("hours", 3600), ("minutes", 60), ("seconds", 1))
_TIME_PARTS = {
    "training": "train/training_secs",
    "choosing clients": "train/prepare_datasets_secs",
    "evaluation": "eval/evaluation_secs",
    "waiting for saves": "train/write_checkpoint_secs",
}


def learning_curves(groups: Sequence[Group], metric: str) -> Picture:
    """Draws `metric` and the related columns against the round, with a panel for each."""
    known = comparison.columns_of(groups)
    split, _, name = metric.partition("/")
    wanted = [metric, f"{split}/auc", f"{split}/perplexity", f"validation/{name}"]
    wanted += ["eval/loss", "validation/loss", "train/loss"]
    columns = [column for column in dict.fromkeys(wanted) if column in known][:6]
    figure, axes = drawing.panels(len(columns), 2.9)
    lines = {}
    for column, panel in zip(columns, axes, strict=True):
        for group, style in zip(groups, drawing.line_styles(), strict=False):
            if len(curves := group.curves(column)):
                lines[group.label] = _draw_band(panel, curves.index.to_numpy(), curves, style)
        panel.set(title=short(title_of(column)), xlabel="Round")
        panel.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
        low, high = panel.dataLim.intervaly
        if comparison.sign_of(column) < 0 and 0 < 30 * low < high:
            _use_log_scale(panel.yaxis, panel.set_yscale)
        elif comparison.sign_of(column) > 0:
            _look_past_the_start(panel)
    if len(groups) > 1 and lines:
        drawing.add_legend(figure, list(lines.values()), list(lines))
    caption = _bands_caption(groups)
    return drawing.picture(figure, "learning_curves", "Learning curves", caption)


def best_so_far(groups: Sequence[Group], metric: str, target: float) -> Picture | None:
    """Draws the best value up to each round, which shows when each group reached `target`."""
    figure, (panel,) = drawing.panels(1, 3.4)
    sign, lines = comparison.sign_of(metric), {}
    for group, style in zip(groups, drawing.line_styles(), strict=False):
        curves = sign * (sign * group.curves(metric)).cummax()
        if len(curves := curves[curves.index > 0]):
            lines[group.label] = _draw_band(panel, curves.index.to_numpy(), curves, style)
    if not lines:
        return None
    _use_log_scale(panel.xaxis, panel.set_xscale)
    if sign > 0:
        _look_past_the_start(panel, target)
    _draw_target(panel, target)
    panel.set(title=f"{short(title_of(metric))}, best so far", xlabel="Round")
    if len(groups) > 1:
        drawing.add_legend(figure, list(lines.values()), list(lines))
    return drawing.picture(figure, "best_so_far", "Towards the target", _bands_caption(groups))


def _draw_target(panel: Any, target: float) -> None:
    panel.axhline(target, color="#888888", linewidth=0.8, linestyle=(0, (4, 3)))
    place = {"xy": (0, target), "xycoords": ("axes fraction", "data")}
    look = {"color": "#666666", "fontsize": 8, "xytext": (4, 2), "textcoords": "offset points"}
    panel.annotate(f"target {target:g}", **place, **look)


def against_bytes(groups: Sequence[Group], metric: str) -> Picture | None:
    """Draws `metric` against the bytes sent so far, to compare what the methods cost."""
    figure, (panel,) = drawing.panels(1, 3.2)
    lines = {}
    for group, style in zip(groups, drawing.line_styles(), strict=False):
        curves = group.curves(metric)
        if len(curves := curves[curves.index > 0]):
            sent = np.mean([run.bytes_sent_by(curves.index) for run in group.counted], axis=0)
            if np.all(sent > 0):
                lines[group.label] = _draw_band(panel, sent, curves, style)
    if not lines:
        return None
    _use_log_scale(panel.xaxis, panel.set_xscale)
    panel.xaxis.set_major_formatter(ticker.EngFormatter("B"))
    panel.set(title=short(title_of(metric)), xlabel="Bytes sent so far, to clients and back")
    if len(groups) > 1:
        drawing.add_legend(figure, list(lines.values()), list(lines))
    caption = _bands_caption(groups)
    if any(group.settings.get("baseline", "none") != "none" for group in groups):
        caption += " Baselines send nothing and are left out."
    return drawing.picture(figure, "against_bytes", f"{title_of(metric)} against bytes", caption)


def against_time(groups: Sequence[Group], metric: str, target: float) -> Picture | None:
    """Draws `metric` against the simulated clock, for the groups that have one."""
    curves = [group.curves_by_time(metric) for group in groups]
    if not any(map(len, curves)):
        return None
    longest = max(each.index[-1] for each in curves if len(each))
    unit, unit_secs = next((u for u in _TIME_UNITS if longest >= 3 * u[1]), _TIME_UNITS[-1])
    figure, (panel,) = drawing.panels(1, 3.2)
    lines = {
        group.label: _draw_band(panel, each.index.to_numpy() / unit_secs, each, style)
        for group, each, style in zip(groups, curves, drawing.line_styles(), strict=False)
        if len(each)
    }
    if comparison.sign_of(metric) > 0:
        _look_past_the_start(panel, target)
    _draw_target(panel, target)
    panel.set(title=short(title_of(metric)), xlabel=f"Simulated time, in {unit}")
    if len(groups) > 1:
        drawing.add_legend(figure, list(lines.values()), list(lines))
    caption = _bands_caption(groups)
    if len(lines) < len(groups):
        caption += " Runs without a clock from their first round are left out."
    title = f"{title_of(metric)} against simulated time"
    return drawing.picture(figure, "against_time", title, caption.strip())


def _look_past_the_start(panel: Any, target: float | None = None) -> None:
    """Fits the y axis to the curves without their first tenth.

    Otherwise the untrained model's low score would stretch the axis and hide the later differences.
    """
    curves = [line.get_ydata() for line in panel.lines]
    later = np.concatenate([[], *(curve[1 + len(curve) // 10 :] for curve in curves)])
    if not np.isfinite(later).any() or min(map(len, curves)) < 6:
        return
    low, high = np.nanmin(later), panel.dataLim.y1
    if target is not None:
        low, high = min(low, target), max(high, target)
    if low < high:
        span = high - low
        panel.set_ylim(max(panel.get_ylim()[0], low - 0.25 * span), high + 0.08 * span)


def _bands_caption(groups: Sequence[Group]) -> str:
    if any(len({run.last_round for run in g.counted if run.is_finished}) > 1 for g in groups):
        return f"{_BANDS} A seed that stopped early keeps its last value."
    return _BANDS if any(len(group.counted) > 1 for group in groups) else ""


def _draw_band(panel: Any, x: np.ndarray, curves: pd.DataFrame, style: dict[str, Any]) -> Any:
    """Draws the mean over seeds in a band from lowest to highest, and returns the line."""
    kept = np.unique(np.linspace(0, len(x) - 1, _MAX_POINTS).round().astype(int))
    x, values = x[kept], curves.to_numpy(float)[kept]
    values[~np.isfinite(values)] = np.nan
    if values.shape[1] > 1:
        low, high = values.min(axis=1), values.max(axis=1)
        panel.fill_between(x, low, high, color=style["color"], alpha=0.18, linewidth=0)
    return panel.plot(x, values.mean(axis=1), marker="o" if len(x) < 3 else None, **style)[0]


def _use_log_scale(axis: Any, set_scale: Any) -> None:
    set_scale("log")
    low, high = axis.get_data_interval()
    axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
    axis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    axis.set_minor_formatter(ticker.NullFormatter())


def time_spent(groups: Sequence[Group]) -> Picture | None:
    """Draws a bar for each group, split into training, evaluation and the rest."""
    groups = [group for group in groups if group.counted]
    if not groups:
        return None
    seconds = pd.DataFrame(
        [pd.DataFrame(map(_seconds_by_part, group.counted)).mean() for group in groups]
    )
    figure, (panel,) = drawing.panels(1, 0.6 + 0.33 * len(groups))
    left, bars = np.zeros(len(groups)), []
    for part, colour in zip(seconds, (*drawing.COLOURS[:4], "#bbbbbb"), strict=True):
        bars.append(panel.barh(range(len(groups)), seconds[part], 0.65, left, color=colour))
        left = left + seconds[part].to_numpy()
    panel.set_yticks(range(len(groups)), [short(group.label) for group in groups])
    panel.set(xlabel="Seconds", xlim=(0, 1.03 * left.max() or 1), ylim=(len(groups) - 0.5, -0.5))
    panel.grid(False, axis="y")
    drawing.add_legend(figure, bars, list(seconds))
    caption = "Means over seeds. The first training and evaluation include compiling the model."
    return drawing.picture(figure, "time_spent", "Where the time went", caption)


def _seconds_by_part(run: Run) -> dict[str, float]:
    parts = {part: float(run.series(column).sum()) for part, column in _TIME_PARTS.items()}
    return {**parts, "other": max(0.0, run.elapsed_secs - sum(parts.values()))}
