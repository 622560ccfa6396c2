"""A table of text and numbers, and how it is written for a terminal, as CSV and as LaTeX."""

import dataclasses
import functools
import math
import re
from collections.abc import Iterable, Sequence

from fedtrain.core.csv_text import csv_line
from fedtrain.report.comparison import mean_and_deviation

_LATEX_ESCAPES = {
    **{character: "\\" + character for character in "&%$#_{}"},
    # LaTeX would take a `[` or `*` that starts a row for an option of the `\\` before it.
    **{character: f"{{{character}}}" for character in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "\N{PLUS-MINUS SIGN}": r"$\pm$",
}


@dataclasses.dataclass(frozen=True)
class Estimate:
    """A mean over seeds with its standard deviation. Either may be NaN."""

    mean: float
    deviation: float = math.nan
    decimals: int = 3

    @classmethod
    def of(cls, values: Iterable[float], decimals: int = 3) -> "Estimate":
        return cls(*mean_and_deviation(values), decimals)

    @classmethod
    def of_all(cls, values: Sequence[float]) -> "Estimate":
        """Is blank if any value is NaN, since a mean over some seeds would pass for that of all."""
        return cls.of(() if any(map(math.isnan, values)) else values)

    def __str__(self) -> str:
        is_plain = not self.mean or 0.01 <= abs(self.mean) < 1e6
        style = f".{self.decimals}f" if is_plain else ".2e"
        known = [value for value in (self.mean, self.deviation) if not math.isnan(value)]
        return " \N{PLUS-MINUS SIGN} ".join(format(value, style) for value in known)


Cell = str | int | Estimate


@dataclasses.dataclass(frozen=True)
class Table:
    name: str  # The stem of its files' names.
    title: str
    caption: str
    header: list[str]
    rows: list[list[Cell]]
    # Further columns, which only the CSV file has.
    csv_only: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    # The columns whose best value is marked, with the factor that makes higher better.
    signs: dict[str, int] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def best_cells(self) -> set[tuple[int, int]]:
        """The row and column of each. Means that are printed alike count as a tie."""
        found = set()
        for name, sign in self.signs.items():
            place = self.header.index(name)
            cells = dict(enumerate(row[place] for row in self.rows))
            means = {
                row: sign * float(str(Estimate(cell.mean, decimals=cell.decimals)))
                for row, cell in cells.items()
                if isinstance(cell, Estimate) and math.isfinite(cell.mean)
            }
            if len(means) > 1:
                found |= {(row, place) for row in means if means[row] == max(means.values())}
        return found

    @functools.cached_property
    def is_numeric(self) -> list[bool]:
        return [
            any(not isinstance(row[place], str) for row in self.rows)
            for place in range(len(self.header))
        ]

    def to_text(self) -> str:
        lines = self._printed()
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join(
            "  ".join(
                text.rjust(width) if numeric else text.ljust(width)
                for text, width, numeric in zip(line, widths, self.is_numeric, strict=True)
            ).rstrip()
            for line in lines
        )

    def to_csv(self) -> str:
        """Returns CSV with unrounded numbers, and a separate column for each deviation."""
        columns: list[list[object]] = []
        for place, name in enumerate(self.header):
            cells = [row[place] for row in self.rows]
            columns.append([name or "configuration", *(_exact(cell, "mean") for cell in cells)])
            if any(isinstance(cell, Estimate) for cell in cells):
                deviations = [
                    _exact(c, "deviation") if isinstance(c, Estimate) else "" for c in cells
                ]
                columns.append([f"{name} (std)", *deviations])
        columns += [[name, *values] for name, values in self.csv_only.items()]
        return "".join(map(csv_line, zip(*columns, strict=True)))

    def to_latex(self) -> str:
        cells = [list(map(_latex, line)) for line in self._printed()]
        for row, place in self.best_cells:
            cells[row + 1][place] = rf"\textbf{{{cells[row + 1][place]}}}"
        header, *rows = (" & ".join(line) + r" \\" for line in cells)
        alignment = "".join("r" if numeric else "l" for numeric in self.is_numeric)
        lines = [
            r"% Needs \usepackage{booktabs}.",
            rf"\begin{{tabular}}{{{alignment}}}",
            *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
            r"\end{tabular}",
        ]
        return "\n".join(lines) + "\n"

    def _printed(self) -> list[list[str]]:
        lines: list[Sequence[Cell]] = [self.header, *self.rows]
        return [[printable(str(cell)) for cell in line] for line in lines]


def printable(text: str) -> str:
    """Replaces line breaks and control characters, which terminals and SVG would act on."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]+", " ", text)


def _latex(text: str) -> str:
    escaped = "".join(_LATEX_ESCAPES.get(character, character) for character in text)
    # LaTeX would join the hyphens of a --flag into one dash.
    return re.sub("-(?=-)", "-{}", escaped)


def _exact(cell: Cell, part: str) -> object:
    if isinstance(cell, Estimate):
        value = getattr(cell, part)
        return "" if math.isnan(value) else value
    return cell
