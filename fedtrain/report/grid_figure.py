"""Draws the grid that a report was tuned on, with the validation score of every setting."""

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from fedtrain.report import drawing
from fedtrain.report.comparison import title_of
from fedtrain.report.drawing import Picture, short
from fedtrain.report.table import Estimate
from fedtrain.report.tuning import Trial, Tuning, in_order

_MAX_COLUMNS, _MAX_ROWS = 24, 80
_NOT_USED = "not used"


def tuning_grid(tuning: Tuning) -> Picture | None:
    """The flag with most values runs across. None if there are too many cells to read."""
    trials = [trial for method in tuning.methods for trial in method.trials]
    axes = {f: in_order([t.values.get(f, _NOT_USED) for t in trials]) for f in tuning.flags}
    across = max(axes, key=lambda flag: len(axes[flag]))
    columns, rows = axes.pop(across), _rows(tuning, axes)
    if len(columns) > _MAX_COLUMNS or len(rows) > _MAX_ROWS:
        return None
    labels = [short(label, 70) for label, _ in rows]
    width = 0.075 * max(map(len, labels)) + max(0.9 * len(columns), 3.6) + 0.4
    figure = Figure(figsize=(width, 0.34 * len(rows) + 1.0))
    panel = figure.subplots()
    # By rank, because one loss that explodes would give all the others the same colour.
    ranked = np.unique([tuning.sign * t.mean(tuning.criterion) for t in trials if not t.fault])
    for y, (_, members) in enumerate(rows):
        for trial in members:
            x = columns.index(trial.values.get(across, _NOT_USED))
            text, share, colour = trial.fault, 0.0, matplotlib.colors.to_rgba("#eeeeee")
            if text is None:
                score = trial.mean(tuning.criterion)
                share = (int(np.searchsorted(ranked, tuning.sign * score)) + 1) / len(ranked)
                text, colour = str(Estimate(score)), matplotlib.colormaps["Blues"](0.85 * share)
            corner = (x - 0.5, y - 0.5)
            panel.add_patch(Rectangle(corner, 1, 1, facecolor=colour, edgecolor="white"))
            if is_best := any(trial is method.best for method in tuning.methods):
                frame = Rectangle(corner, 1, 1, fill=False, clip_on=False, zorder=3)
                frame.set(edgecolor=drawing.COLOURS[4], linewidth=2.5)
                panel.add_patch(frame)
            ink, weight = "white" if share > 0.7 else "black", "bold" if is_best else "normal"
            panel.text(x, y, text, ha="center", va="center", color=ink, fontweight=weight)
    panel.set_xticks(range(len(columns)), [short(text or "unset", 12) for text in columns])
    panel.set_yticks(range(len(rows)), labels)
    panel.set(xlim=(-0.5, len(columns) - 0.5), ylim=(len(rows) - 0.5, -0.5))
    panel.set(title=short(title_of(tuning.criterion)), xlabel=short(across))
    panel.grid(False)
    panel.spines[:].set_visible(False)
    panel.tick_params(length=0)
    caption = "Means over seeds. Darker is better, and each method's choice has a frame."
    return drawing.picture(figure, "tuning_grid", "The grid", caption)


def _rows(tuning: Tuning, axes: dict[str, list[str]]) -> list[tuple[str, list[Trial]]]:
    """Returns a labelled row for each method and each combination of the flags in `axes`."""
    rows = []
    for method in tuning.methods:
        by_place: dict[tuple[int, ...], list[Trial]] = {}
        for trial in method.trials:
            place = tuple(axes[flag].index(trial.values.get(flag, _NOT_USED)) for flag in axes)
            by_place.setdefault(place, []).append(trial)
        for _, members in sorted(by_place.items()):
            parts = [method.label] if len(tuning.methods) > 1 else []
            parts += [
                f"{f}={text or 'unset'}" for f, text in members[0].values.items() if f in axes
            ]
            rows.append((", ".join(parts), members))
    return rows
