"""How the figures look, and how each is saved. Nothing here touches pyplot's global state."""

import contextlib
import dataclasses
import io
import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from fedtrain.report.table import printable

WIDTH = 9.6  # Inches.
# These are Okabe and Ito's colours, which readers with colour blindness can tell apart. Their
# yellow is left out.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#444444")
_STYLE: Any = {
    "text.parse_math": False,  # A dollar sign in a user's text must not start a formula.
    "font.size": 9.5,
    "axes.titlesize": 10.5,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#777777",
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
    "lines.linewidth": 1.6,
    "figure.constrained_layout.use": True,
    "pdf.fonttype": 42,  # Publishers refuse Type 3 fonts.
    "svg.fonttype": "none",  # Text stays text, so the browser can draw any script.
    "svg.hashsalt": "fedtrain",
    "savefig.dpi": 160,
}


@dataclasses.dataclass(frozen=True)
class Picture:
    name: str  # The stem of its files' names.
    title: str
    caption: str
    files: dict[str, bytes]  # The content of each file, by suffix.


@contextlib.contextmanager
def house_style() -> Iterator[None]:
    """Applies the report's style to the figures that are made inside the block."""
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()  # A user's matplotlibrc may ask for LaTeX.
        matplotlib.rcParams.update(_STYLE)
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def panels(count: int, height: float, *, per_row: int = 3, **options: Any) -> tuple[Figure, Any]:
    """Returns a figure and its `count` axes, in rows of `height` inches."""
    columns = 2 if count == 4 else min(count, per_row)
    rows = -(-count // columns)
    figure = Figure(figsize=(WIDTH if count > 1 else 0.75 * WIDTH, height * rows + 0.4))
    axes = figure.subplots(rows, columns, squeeze=False, **options).ravel()
    for unused in axes[count:]:
        unused.remove()
    return figure, axes[:count]


def line_styles() -> Iterator[dict[str, Any]]:
    for dashes, colour in itertools.product(("-", "--", ":"), COLOURS):
        yield {"color": colour, "linestyle": dashes}


def short(text: str, limit: int = 44) -> str:
    """Cuts the middle out of a long label, since labels tend to differ at their ends."""
    text = printable(text)
    half = (limit - 1) // 2
    return text if len(text) <= limit else f"{text[:half]}\N{HORIZONTAL ELLIPSIS}{text[-half:]}"


def add_legend(figure: Figure, handles: Sequence[Any], labels: Sequence[str]) -> None:
    """Puts the legend under the panels, in as many columns as fit, and makes room for it."""
    # The leading space keeps matplotlib from hiding a label that starts with an underscore.
    labels = [" " + short(label, 90) for label in labels]
    width, height = figure.get_size_inches()
    columns = max(1, min(len(labels), int(width / (0.08 * max(map(len, labels)) + 0.6))))
    figure.set_size_inches(width, height + 0.2 * ((len(labels) - 1) // columns))
    figure.legend(handles, labels, loc="outside lower center", ncols=columns, handletextpad=0.4)


def picture(figure: Figure, name: str, title: str, caption: str) -> Picture:
    """Saves a figure as PNG, PDF and SVG. Dates are left out, so the bytes are repeatable."""
    files = {}
    for suffix, no_date in (("png", {}), ("pdf", {"CreationDate": None}), ("svg", {"Date": None})):
        file = io.BytesIO()
        figure.savefig(file, format=suffix, metadata=no_date)
        figure.set_layout_engine("none")  # Laying out is the slow part, and once is enough.
        files[suffix] = file.getvalue()
    return Picture(name, title, caption, files)
