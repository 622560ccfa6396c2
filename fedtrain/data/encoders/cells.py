"""What a column's cells mean: missing, a number, true or false, or a category."""

import collections
import dataclasses
import logging
import math
import re
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

import numpy as np

from fedtrain.core.errors import UsageError
from fedtrain.data.names import fold, listing, natural_order, tidy
from fedtrain.data.numerals import read_cell
from fedtrain.data.records import Records, as_text, factorize

_log = logging.getLogger(__name__)

MISSING = frozenset(("", "na", "n/a", "n.a.", "nan", "null", "<na>", "#n/a", "#na", "\\n", "?"))
# These count as missing only among numbers. As categories they may mean something, such as no
# symptoms or a negative test.
MISSING_NUMBER = MISSING | {"none", "nil", "missing", "-", "--", "."}
_FULL_STOP = re.compile(r"(?<=[^\W\d])\.$")  # A full stop that ends a word, as in `normal.`
TRUE = frozenset(("true", "yes", "t", "y", "1", "wahr", "ja", "vrai", "oui", "verdadero", "sí"))
FALSE = frozenset(("false", "no", "f", "n", "0", "falsch", "nein", "faux", "non", "falso"))
_INFINITIES = ({"inf", "+inf", "infinity", "+infinity"}, {"-inf", "-infinity"})
_ROUNDED_ID = re.compile(r"\d[.,]\d{1,5}e\+\d\d")
_SPREADSHEET_ERROR = re.compile(r"#(div/0!|value!|ref!|name\?|num!|null!|#+)")


class Categories(NamedTuple):
    """A column as categories, in their natural order."""

    keys: list[str]  # For each category, the folded text that its spellings share.
    names: list[str]  # For each category, its commonest spelling.
    codes: np.ndarray  # Each cell's index among them, or -1 if it is missing.

    def first_row(self, code: int) -> int:
        return int(np.argmax(self.codes == code))


class Numbers(NamedTuple):
    """A column as numbers."""

    values: np.ndarray  # NaN if missing or unread.
    unread: np.ndarray  # The rows that are neither a number nor missing.


def missing_codes(records: Records, column: str, declared: Sequence[str]) -> list[str]:
    """Returns the entries of --missing_values that apply to a column."""
    codes = []
    for entry in declared:
        name, _, code = entry.rpartition("=")
        if not name or records.require(name, "--missing_values") == column:
            codes.append(fold(code))
    return codes


def with_infinities(missing: Sequence[str]) -> list[str]:
    """Returns the codes, with every spelling of an infinity that is among them."""
    return [
        *missing,
        *(code for same in _INFINITIES if same & set(missing) for code in sorted(same)),
    ]


def truth(key: str) -> bool | None:
    return True if key in TRUE else False if key in FALSE else None


def is_boolean(keys: Sequence[str]) -> bool:
    """Whether these categories are yes and no. A lone `F` or `N` could be anything."""
    truths = {truth(key) for key in keys}
    is_clear = len(truths) == 2 or all(len(key) > 1 for key in keys)
    return bool(keys) and None not in truths and is_clear


def category_key(text: str, number: float = math.nan) -> str:
    """Returns the key that a category's spellings share, such as `2` for `2.0` and `2,00`.

    Text that is all digits stays as it is, so that `007` and `7` remain different.
    """
    if math.isnan(number) or text.isdigit():
        return _FULL_STOP.sub("", fold(text))
    return as_text(number)


def key_in_flag(text: str) -> str:
    """Returns the `category_key` of a value that a flag names, where the mark is a point."""
    return category_key(text, read_cell(text)[0])


def categories_in(records: Records, column: str, missing: Sequence[str] = ()) -> Categories:
    """Reads a column as categories."""
    distinct, codes = factorize(records.columns[column])
    numbers = np.full(len(distinct), np.nan)
    if column in records.numbers:
        numbers[codes] = records.numbers[column]
    texts = [tidy(as_text(value)) for value in distinct]
    keys = [category_key(*cell) for cell in zip(texts, numbers.tolist(), strict=True)]
    absent = {"", *missing, *map(key_in_flag, missing)}
    if records.kind == "table":
        absent |= set(map(category_key, MISSING))
    names = [t if category_key(t) == key else key for t, key in zip(texts, keys, strict=True)]
    return _merge(names, ["" if key in absent else key for key in keys], codes)


def with_client_ids(records: Records, column: str | None) -> Records:
    """Returns the records with their clients, from `column` if given, and one spelling for each."""
    values = records.clients if column is None else records.columns[column]
    if values is None:
        return records
    if values.size != len(values):
        raise UsageError(f"{records.name}: {column!r} must hold one client id for each example.")
    distinct, codes = factorize(values.ravel())
    names = [re.sub(r"^(\d+)[.,]0$", r"\1", tidy(as_text(value))) for value in distinct]
    clients = _merge(names, [fold(name) for name in names], codes)
    if (clients.codes < 0).any():
        raise UsageError(
            f"{records.where(clients.first_row(-1), column or 'client')}: the client is blank. "
            "Fill it in, or remove the row."
        )
    for code, key in enumerate(clients.keys):
        if _ROUNDED_ID.fullmatch(key):
            raise UsageError(
                f"{records.where(clients.first_row(code), column or 'client')}: a spreadsheet has "
                f"rounded this id to {clients.names[code]}, which may merge clients. Export the "
                "column again, as text."
            )
    if "total" in clients.keys:
        _log.warning("%s: 'Total' counts as a client. Remove any subtotals.", records.name)
    merged = sorted(set(names) - set(clients.names))
    if merged:
        _log.warning(
            "%s: client ids that differ only in letter case count as one client: %s.",
            records.name,
            listing(merged),
        )
    bare = [key.lstrip("0") if key.isdigit() else _FULL_STOP.sub("", key) for key in clients.keys]
    counts = collections.Counter(bare)
    twins = [name for name, key in zip(clients.names, bare, strict=True) if counts[key] > 1]
    if twins:
        _log.warning("%s: the ids %s count as different clients.", records.name, listing(twins))
    return dataclasses.replace(records, clients=np.array(clients.names, object)[clients.codes])


def numbers_in(
    records: Records, column: str, missing: Sequence[str] = (), booleans: bool = False
) -> Numbers:
    """Reads a column as numbers. With `booleans`, yes is 1 and no is 0."""
    values = records.numbers_in(column)
    missing = with_infinities(missing)
    values[np.isin(values, [float(code) for code in ("inf", "-inf") if code in missing])] = np.nan
    unread = np.isinf(values)
    rest = np.flatnonzero(np.isnan(values))
    distinct, codes = factorize(records.columns[column][rest])
    keys = [fold(as_text(value)) for value in distinct]
    truths = np.array([truth(key) if booleans else None for key in keys], np.float64)
    is_text = np.array([key not in MISSING_NUMBER and key not in missing for key in keys], bool)
    values[rest] = truths[codes]
    unread[rest] = (is_text & np.isnan(truths))[codes]
    declared = [read_cell(code)[0] for code in missing]
    if records.columns[column].dtype == np.float32:  # It holds -99.9 only roughly.
        declared += [float(np.float32(code)) for code in declared if abs(code) < 1e38]
    values[unread | np.isin(values, declared)] = np.nan
    return Numbers(values, np.flatnonzero(unread))


def refuse_number(records: Records, column: str, rows: np.ndarray, fix: str = "") -> NoReturn:
    """Raises the error for cells that should be numbers."""
    first = rows[0 if records.rows is None else records.rows[rows].argmin()]
    cell = as_text(records.columns[column][first])
    place = records.where(first, column)
    point, comma = read_cell(cell)
    if point != comma and not math.isnan(point + comma):
        raise UsageError(
            f"{place}: {cell!r} could be {as_text(point)} or {as_text(comma)}. "
            "Pass --decimal_mark=point for the first reading, or --decimal_mark=comma."
        )
    if not (math.isnan(point) and math.isnan(comma)):
        unlike = "the numbers with no % sign" if cell.endswith("%") else "--decimal_mark"
        raise UsageError(
            f"{place}: {cell!r} does not go with {unlike}. Write the column's numbers in one way."
        )
    others = f" ({len(rows) - 1:,} more cells of the column are not)" if len(rows) > 1 else ""
    raise UsageError(
        f"{place}: {listing([cell])} is not a number{others}. Correct it, or, if it stands for a "
        f"missing value, add it to --missing_values.{fix}"
    )


def refuse_unclear_cells(records: Records, column: str, rows: np.ndarray) -> None:
    """Refuses an ambiguous number or a spreadsheet error, which would pass for a category."""
    distinct, codes = factorize(records.columns[column][rows])
    is_unclear = [
        bool(not np.isnan(read_cell(cell)).all() or _SPREADSHEET_ERROR.fullmatch(fold(cell)))
        for cell in map(as_text, distinct)
    ]
    if any(is_unclear):
        refuse_number(records, column, rows[np.array(is_unclear)[codes]])


def _merge(names: list[str], keys: list[str], codes: np.ndarray) -> Categories:
    """Merges the spellings that share a key into one category. An empty key means missing."""
    counts = np.bincount(codes, minlength=len(names)).tolist()
    name_of: dict[str, str] = {}
    for _, name, key in sorted(zip([-count for count in counts], names, keys, strict=True)):
        if key:
            name_of.setdefault(key, name)
    ordered = sorted(name_of, key=natural_order)
    index = {key: code for code, key in enumerate(ordered)}
    new_codes = np.array([index.get(key, -1) for key in keys], np.intp)[codes]
    return Categories(ordered, [name_of[key] for key in ordered], new_codes)
