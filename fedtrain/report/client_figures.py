"""Figures of the clients' data and scores. Each is None if there is nothing to draw."""

from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
import pandas as pd

from fedtrain.report import comparison, drawing
from fedtrain.report.comparison import Group, title_of
from fedtrain.report.drawing import Picture, short

_MAX_CLASSES = 20
_MAX_NAMED_CLIENTS = 16


def client_spread(groups: Sequence[Group], names: Sequence[str]) -> Picture | None:
    """Draws each client's score, averaged over seeds, in a panel for each metric in `names`.

    A few clients get a named row each. Many are summed up in a box plot for each group.
    """
    series = []
    for group in groups:
        tuned = len(comparison.client_scores(group, "after_finetune", "num_examples"))
        splits = {"before_finetune": "", "after_finetune": "fine-tuned"} if tuned else {"eval": ""}
        for split, suffix in splits.items():
            scores = [comparison.client_scores(group, split, name).mean(axis=1) for name in names]
            if scores and len(scores[0]) > 1:
                series.append((", ".join(filter(None, (group.label, suffix))), scores))
    if not series:
        return None
    clients = list(dict.fromkeys(client for _, scores in series for client in scores[0].index))
    by_name = len(clients) <= _MAX_NAMED_CLIENTS and len(series) <= len(drawing.COLOURS)
    rows = clients if by_name else [label for label, _ in series]
    row_height = max(0.25, 0.11 * len(series)) if by_name else 0.45
    figure, axes = drawing.panels(len(names), 0.5 + row_height * len(rows), sharey=True)
    marks = []
    for column, (name, panel) in enumerate(zip(names, axes, strict=True)):
        for place, (_, scores) in enumerate(series):
            colour = drawing.COLOURS[place % len(drawing.COLOURS)]
            if by_name:
                y = np.arange(len(clients)) + 0.7 * ((place + 0.5) / len(series) - 0.5)
                x = scores[column].reindex(clients)
                marks += panel.plot(x, y, "osD^vP*"[place], color=colour, markersize=5.5)
            else:
                _draw_box(panel, place, scores[column].dropna().to_numpy(), colour)
        panel.set_title(short(title_of(f"eval/{name}")))
        panel.set_yticks(range(len(rows)), [short(row) for row in rows])
        panel.set_ylim(len(rows) - 0.5, -0.5)
        panel.set_yticks(np.arange(len(rows) - 1) + 0.5, minor=True)
        panel.grid(False, axis="y")
        panel.grid(True, axis="y", which="minor")
        panel.tick_params(axis="y", which="both", length=0)
    if by_name and len(series) > 1:
        drawing.add_legend(figure, marks[: len(series)], [label for label, _ in series])
    caption = "Each mark is a client at the last evaluation, averaged over seeds."
    if not by_name:
        caption += " Boxes span the middle half, and whiskers the 10th to the 90th percentile."
    return drawing.picture(figure, "client_spread", "Spread over clients", caption)


def _draw_box(panel: Any, place: int, values: np.ndarray, colour: str) -> None:
    """Draws a box plot in row `place`, over a dot for each of up to 500 clients."""
    if not len(values):
        return
    shown = np.sort(values)[np.unique(np.linspace(0, len(values) - 1, 500).astype(int))]
    jitter = np.random.default_rng(0).uniform(-0.22, 0.22, len(shown))
    panel.plot(shown, place + jitter, ".", color=colour, alpha=0.45, markersize=4)
    p10, p25, median, p75, p90 = np.percentile(values, [10, 25, 50, 75, 90])
    panel.hlines([place, place], [p10, p75], [p25, p90], color="#222222", linewidth=1)
    panel.barh(place, p75 - p25, 0.55, p25, fill=False, edgecolor="#222222", zorder=3)
    panel.vlines(median, place - 0.275, place + 0.275, color="#222222", linewidth=2, zorder=3)


def label_mix(groups: Sequence[Group]) -> Picture | None:
    """Draws each client's examples by class, with a panel for each of up to four partitions."""
    mixes: dict[str, tuple[str, pd.DataFrame]] = {}
    for group in groups:
        if (mix := group.runs[0].label_mix) is not None and len(mixes) < 4:
            mixes.setdefault(mix.to_csv(), (group.label, mix))
    if not mixes:
        return None
    totals = pd.concat([mix for _, mix in mixes.values()]).sum()
    commonest = totals.nlargest(_MAX_CLASSES - (len(totals) > _MAX_CLASSES)).index
    classes = [name for name in totals.index if name in commonest]
    palette = matplotlib.colormaps["tab10" if len(classes) <= 10 else "tab20"]
    colours = drawing.COLOURS if len(classes) < 7 else [palette(i) for i in range(len(classes))]
    most = max(len(mix) for _, mix in mixes.values())
    figure, axes = drawing.panels(len(mixes), min(3.2, 0.7 + 0.3 * most), per_row=2)
    handles = {}
    for (label, mix), panel in zip(mixes.values(), axes, strict=True):
        counts = mix.reindex(columns=classes, fill_value=0)
        if len(totals) > len(classes):
            counts["all others"] = mix.sum(axis=1) - counts.sum(axis=1)
        is_named = len(mix) <= 12
        if not is_named:  # Sorting by commonest class puts similar clients side by side.
            counts = counts.iloc[np.argsort(counts.to_numpy().argmax(axis=1), kind="stable")]
        left, edges = np.zeros(len(mix)), np.arange(len(mix) + 1)
        for name, colour in zip(counts, [*colours, "#bbbbbb"], strict=False):
            right = left + counts[name].to_numpy()
            if is_named:
                handles[name] = panel.barh(edges[:-1], right - left, 0.7, left, color=colour)
            else:
                handles[name] = panel.stairs(right, edges, baseline=left, fill=True, color=colour)
            left = right
        if is_named:
            panel.set_yticks(edges[:-1], [short(client) for client in counts.index])
            panel.set(xlabel="Training examples", ylim=(len(mix) - 0.5, -0.5))
        else:
            panel.set(xlabel="Clients", ylabel="Training examples", xlim=(0, len(mix)), xticks=[])
            panel.set_ylim(0, None)
        panel.grid(False, axis="y")
        panel.set_title(short(label) if len(mixes) > 1 else "")
    drawing.add_legend(figure, list(handles.values()), list(handles))
    caption = "A colour for each class. Of a large population, up to 100 clients are shown."
    return drawing.picture(figure, "label_mix", "Label mix by client", caption)
