"""One column of a table as an input: judging whether it holds numbers or categories, and how."""

import dataclasses
import logging
import re

import numpy as np

from fedtrain.core.errors import UsageError
from fedtrain.data import limits
from fedtrain.data.encoders import cells
from fedtrain.data.names import listing
from fedtrain.data.records import Records, as_text, factorize

_log = logging.getLogger(__name__)

_UNNAMED = re.compile(r"Unnamed: \d+|__index_level_\d+__")
_IDENTIFIER = re.compile(r"(?i:id|index|uuid|.*[ _.-]id|id[ _.-].*)|.*[a-z]I[Dd]")
_DATE = re.compile(
    r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{2,4}|\d\d?[ -][a-z]{3,9}[ -]\d{2,4}"
    r"|[a-z]{3,9}\.? \d\d?, \d{4})([ t].*)?"
)
_MEASUREMENT = re.compile(r"[-+]?\d[\d.,]* ?[^\W\d][\w/.]*|[-+]?\d[\d.,]* ?°[cf]?")
_FEW_CATEGORIES = 20


@dataclasses.dataclass(frozen=True)
class Column:
    """One input column. If training rows have blanks in it, one more input marks them."""

    name: str
    kind: str  # number or category
    missing: list[str]
    marks_blanks: bool
    mean: float = 0.0
    deviation: float = 1.0
    is_boolean: bool = False
    categories: list[str] = dataclasses.field(default_factory=list)

    @property
    def width(self) -> int:
        return (1 if self.kind == "number" else len(self.categories)) + self.marks_blanks

    @property
    def counts(self) -> list[int | None]:
        """Its part of `OneHot.counts`."""
        own = None if self.kind == "number" else len(self.categories)
        return [own, None] if self.marks_blanks else [own]

    def encode_into(self, out: np.ndarray, records: Records) -> None:
        column = records.require(self.name, "the model")
        if self.kind == "number":
            values, unread = cells.numbers_in(records, column, self.missing, self.is_boolean)
            if len(unread):
                cells.refuse_number(records, column, unread)
            blank = np.isnan(values)
            scaled = np.where(blank, 0, (values - self.mean) / self.deviation)
            _refuse_huge(records, column, scaled)
            out[:, 0] = scaled
        else:
            found = cells.categories_in(records, column, self.missing)
            blank = found.codes < 0
            out[:, 0] = self._positions(found, records, column)
        if self.marks_blanks:
            out[:, -1] = blank

    def _positions(self, found: cells.Categories, records: Records, column: str) -> np.ndarray:
        known = {key: position for position, key in enumerate(self.categories)}
        unseen = [code for code, key in enumerate(found.keys) if key not in known]
        if unseen:
            _log.warning(
                "%s: no training row has %s. The model gets none of this column's categories "
                "for %d such row(s).",
                records.where(found.first_row(unseen[0]), column),
                listing(found.names[code] for code in unseen),
                np.isin(found.codes, unseen).sum(),
            )
        return np.array([*(known.get(key, -1) for key in found.keys), -1])[found.codes]


def advise_on_ids(train: Records, column: Column) -> None:
    is_amount = column.kind == "number" and not column.is_boolean
    if _IDENTIFIER.fullmatch(column.name) and (is_amount or column.width > _FEW_CATEGORIES):
        _log.warning(
            "%s: the column %r is named like an id, but becomes %s. For a model with an Embedding, "
            "add it to --embedding_columns; otherwise to --categorical_columns or --drop_columns.",
            train.name,
            column.name,
            "a standardised amount" if is_amount else f"{column.width:,} inputs",
        )


def is_identifier(train: Records, name: str) -> bool:
    """Whether a column only numbers or names the rows, in which case it warns.

    Such a column must not be an input: in a sorted file, the row number gives the label away.
    """
    if _UNNAMED.fullmatch(name):
        reason = "has no name"
    elif _IDENTIFIER.fullmatch(name) and len(factorize(train.columns[name])[0]) == len(train):
        reason = "identifies each row"
    else:
        return False
    _log.warning("%s: the column %r %s, so it is not an input.", train.name, name, reason)
    return True


def fit_column(train: Records, name: str, missing: list[str]) -> Column:
    values, unread = cells.numbers_in(train, name, missing)
    if len(unread):
        cells.refuse_unclear_cells(train, name, unread)
        if cells.is_boolean(cells.categories_in(train, name, missing).keys):
            values, unread = cells.numbers_in(train, name, missing, booleans=True)
        elif len(unread) > np.count_nonzero(~np.isnan(values)) and not _is_spread(values):
            return fit_categories(train, name, missing, is_declared=False)
        else:
            fix = f" If the column holds categories, add {name!r} to --categorical_columns."
            cells.refuse_number(train, name, unread, fix)
    present = values[~np.isnan(values)]
    if not len(present):
        _log.warning("%s: the column %r is blank in every training row.", train.name, name)
        return Column(name, "category", missing, marks_blanks=False)
    _refuse_huge(train, name, values)
    _warn_of_codes(train, name)
    is_constant = present.min() == present.max()
    return Column(
        name,
        "number",
        missing,
        marks_blanks=len(present) < len(values),
        mean=float(present.mean()),
        deviation=1.0 if is_constant else float(present.std()),
        is_boolean=bool(np.isin(present, (0, 1)).all()),
    )


def _refuse_huge(records: Records, column: str, values: np.ndarray) -> None:
    fix = "Correct it, or, if it stands for a missing value, add it to --missing_values."
    records.refuse(column, abs(values) > np.finfo(np.float32).max, "is too large", fix)


def _is_spread(values: np.ndarray) -> bool:
    """Whether a column has enough different numbers to be a measurement.

    It then stays one even if most of its cells are words, such as `not done`.
    """
    return len(np.unique(values[~np.isnan(values)])) > _FEW_CATEGORIES


def _warn_of_codes(train: Records, name: str) -> None:
    """Warns of numbers with leading zeros, which are likelier to be codes than amounts."""
    if name not in train.numbers:
        return
    for row, cell in enumerate(map(as_text, train.columns[name][:1000])):
        if len(cell) > 1 and cell[0] == "0" and cell.isdigit():
            _log.warning(
                "%s: %r is read as a number. If it is a code, add the column to "
                "--categorical_columns or --drop_columns.",
                train.where(row, name),
                cell,
            )
            return


def fit_categories(train: Records, name: str, missing: list[str], is_declared: bool) -> Column:
    found = cells.categories_in(train, name, missing)
    count = len(found.keys)
    if count > limits.MAX_CATEGORIES:
        raise UsageError(
            f"{train.name}: the column {name!r} has {count:,} categories; the limit is "
            f"{limits.MAX_CATEGORIES:,}. Add it to --embedding_columns, for a model with an "
            "Embedding, or to --drop_columns; or group its values."
        )
    if not is_declared and (problem := _unlike_categories(found)):
        raise UsageError(
            f"{train.where(found.first_row(0), name)}: the column holds {problem}, such as "
            f"{listing(found.names[:1])}. Turn it into plain numbers, or add {name!r} to "
            "--drop_columns, or to --categorical_columns to make each value a category, or to "
            "--embedding_columns if they are ids."
        )
    return Column(name, "category", missing, bool((found.codes < 0).any()), categories=found.keys)


def _unlike_categories(found: cells.Categories) -> str | None:
    """Returns what a column of text seems to hold, if that is not categories."""

    def most_match(pattern: re.Pattern[str]) -> bool:
        return 2 * sum(bool(pattern.fullmatch(key)) for key in found.keys) > len(found.keys)

    if most_match(_DATE):
        return "dates"
    if len(found.keys) <= _FEW_CATEGORIES:
        return None
    if most_match(_MEASUREMENT):
        return "numbers with units"
    if 2 * len(found.keys) > np.count_nonzero(found.codes >= 0):
        return "names or free text (see --text_column), different in most rows"
    return None
