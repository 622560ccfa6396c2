"""Numbers as people write them: `1,234.5`, `1.234,5`, `1 234,5`, `$12`, `45%`, `(3)`.

`1,234` and `1.234` have two readings. Other cells of the column, or failing that of the file, may
show which decimal mark is in use. Where nothing does, such a cell is left unread.
"""

import dataclasses
import math
import re
import unicodedata
from collections.abc import Sequence

import numpy as np

_COMMON_BLANKS = frozenset(("", "NA", "N/A", "NaN", "nan", "null", "NULL", "?"))
_PLAIN_CHARACTERS = re.compile(r"[-+0-9.eE\n]*")
_CURRENCY = r"(?:[$€£¥₹₩₽]|R\$|US\$|USD|EUR|GBP|CHF)"
_DECORATED = re.compile(
    rf"(?P<sign>[-+]?) ?(?:{_CURRENCY} ?)?(?P<inner_sign>-?)"
    r"(?P<digits>[0-9.,](?:[0-9.,' ]*[0-9.,])?)(?P<exponent>[eE][-+]?[0-9]+)?"
    rf"(?P<last_sign>-?) ?(?:(?P<percent>%)|{_CURRENCY})?"
)
_WITH_POINT = re.compile(r"(\d*|[1-9]\d{0,2}(?:(?:,\d\d)*(?:,\d{3})+|(?:[ ']\d{3})+))(?:\.(\d*))?")
_WITH_COMMA = re.compile(r"(\d*|[1-9]\d{0,2}(?:(?:\.\d{3})+|(?:[ ']\d{3})+))(?:,(\d+))?")
_RAISED_OR_LOWERED = re.compile(r"[\u00b2\u00b3\u00b9\u2070-\u209f]")
_SIGNS = str.maketrans("\u2212\u2013\u2019", "--'")


@dataclasses.dataclass(frozen=True)
class Readings:
    """Each cell's value if the decimal mark is a point, and if it is a comma.

    A value is NaN where the cell is no number under that mark.
    """

    point: np.ndarray
    comma: np.ndarray

    def marks_shown(self) -> set[str]:
        """Returns each decimal mark that is the only way to read some cell."""
        by_point, by_comma = ~np.isnan(self.point), ~np.isnan(self.comma)
        shown = {"point": by_point & ~by_comma, "comma": by_comma & ~by_point}
        return {mark for mark, cells in shown.items() if cells.any()}

    def unclear(self) -> np.ndarray:
        """Marks the cells that have two readings."""
        return (self.point != self.comma) & ~np.isnan(self.point) & ~np.isnan(self.comma)

    def settle(self, mark: str | None) -> np.ndarray:
        """Returns one value a cell. One with two readings follows `mark`, or is NaN without."""
        values = np.where(np.isnan(self.point), self.comma, self.point)
        unclear = self.unclear()
        values[unclear] = getattr(self, mark)[unclear] if mark else np.nan
        return values


def read_cells(cells: Sequence[str], declared_mark: str | None = None) -> Readings:
    """Returns both readings of each cell, or only the one that the column leaves possible."""
    plain = None if declared_mark == "comma" else _read_plain(cells)
    if plain is not None:
        return plain
    pairs = np.array([read_cell(cell) for cell in cells], np.float64).reshape(-1, 2)
    return Readings(pairs[:, 0], pairs[:, 1])


def read_cell(cell: str) -> tuple[float, float]:
    """Returns a cell's value with a decimal point, and with a decimal comma."""
    if not cell.isascii():
        if _RAISED_OR_LOWERED.search(cell):  # Normalising would turn 10³ into 103.
            return math.nan, math.nan
        cell = unicodedata.normalize("NFKC", cell).translate(_SIGNS)
    if cell[:1] == "(" and cell[-1:] == ")":  # As accountants write a loss.
        cell = "-" + cell[1:-1]
    match = _DECORATED.fullmatch(cell)
    if match is None:
        return math.nan, math.nan
    sign = match["sign"] + match["inner_sign"] + match["last_sign"]
    if len(sign) > 1:
        return math.nan, math.nan
    point, comma = (_value(form, match, sign) for form in (_WITH_POINT, _WITH_COMMA))
    return point, comma


def _value(form: re.Pattern[str], cell: re.Match[str], sign: str) -> float:
    parts = form.fullmatch(cell["digits"])
    if parts is None or not (parts[1] or parts[2]):
        return math.nan
    whole = re.sub(r"\D", "", parts[1])
    exponent = float((cell["exponent"] or "e0")[1:]) - (2 if cell["percent"] else 0)
    if abs(exponent) > 400:
        return math.nan
    value = float(f"{sign}{whole}.{parts[2] or '0'}e{exponent:.0f}")
    return value if math.isfinite(value) else math.nan


def _read_plain(cells: Sequence[str]) -> Readings | None:
    """A fast path for a column of plain numbers such as `-1.5e3`. Returns None for any other."""
    filled = [cell for cell in cells if cell not in _COMMON_BLANKS]
    joined = "\n".join(filled)
    if not _PLAIN_CHARACTERS.fullmatch(joined):
        return None
    try:
        values = np.array([math.nan if c in _COMMON_BLANKS else float(c) for c in cells])
    except ValueError:
        return None
    values[np.isinf(values)] = np.nan
    if "." not in joined:
        return Readings(values, values)
    if any("." in cell and math.isnan(read_cell(cell)[1]) for cell in filled):
        return Readings(values, np.full(len(values), np.nan))
    return None
