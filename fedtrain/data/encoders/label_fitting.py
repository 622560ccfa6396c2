"""Judging what kind of label a column holds, and finding its classes."""

import dataclasses
import logging

import numpy as np

from fedtrain.core.errors import UsageError
from fedtrain.data import limits
from fedtrain.data.encoders import cells
from fedtrain.data.encoders.labels import BOOLEAN_KEYS, Labels, as_known, flattened, is_one_hot
from fedtrain.data.names import fold, listing, suggestion
from fedtrain.data.numerals import read_cell
from fedtrain.data.records import Records
from fedtrain.data.settings import DataSettings

_log = logging.getLogger(__name__)

# With this many different whole numbers, a table's label could be either classes or an amount.
_UNCLEAR_COUNTS = range(21, 101)


def fit_labels(
    records: Records, column: str, settings: DataSettings, missing: list[str], tokens: int | None
) -> Labels:
    """Finds what kind of label a column holds, and its classes.

    `tokens` is the number of token ids, if the inputs are integers of the labels' shape.
    """
    records = flattened(records, column)
    labels = Labels(column, "regression", 1, missing)
    if records.columns[column].ndim > 1:
        return _fit_vectors(labels, records, settings, tokens)
    if settings.asks_yes_or_no:
        return _fit_yes_or_no(labels, records, settings)
    values, unread = cells.numbers_in(records, column, missing)
    kind = settings.label_type or ("classification" if settings.num_classes else None)
    kind = kind or judge_kind(records, column, values, unread)
    if kind == "multilabel":
        raise UsageError(
            f"--label_type=multilabel needs rows of 0 and 1, or tags joined by `|`, and "
            f"{column!r} in {records.name} holds single numbers. Leave the flag out."
        )
    if kind == "regression":
        return labels
    counts_from_zero = bool((values >= 0).all() and (values % 1 == 0).all())
    if counts_from_zero and (records.kind == "arrays" or settings.num_classes):
        count = _checked_count(records, column, settings.num_classes or int(values.max()) + 1)
        return Labels(column, kind, count, missing, names=[str(i) for i in range(count)])
    keys, names = _classes(records, column, missing)
    return Labels(column, kind, _checked_count(records, column, len(keys)), missing, names, keys)


def judge_kind(records: Records, column: str, values: np.ndarray, unread: np.ndarray) -> str:
    if records.kind == "images" or _are_words(records, column, values, unread):
        return "classification"
    present = values[~np.isnan(values)]
    if (present % 1 != 0).any():
        return "regression"
    count = len(np.unique(present))
    if records.kind == "arrays":
        is_sparse = count > _UNCLEAR_COUNTS[0] and present.max() > 4 * count
        is_unclear = is_sparse and records.columns[column].dtype.kind == "f"
    else:
        is_unclear = count in _UNCLEAR_COUNTS or 10 < count == len(present) < _UNCLEAR_COUNTS[0]
    if is_unclear:
        raise UsageError(
            f"{records.name}: the label {column!r} has {count:,} different whole numbers, which "
            "could be classes or an amount. Pass --label_type=classification or regression."
        )
    is_amount = records.kind == "table" and count > _UNCLEAR_COUNTS[-1]
    return "regression" if is_amount else "classification"


def _are_words(records: Records, column: str, values: np.ndarray, unread: np.ndarray) -> bool:
    """Whether the labels are words. A few words among numbers are more likely mistakes."""
    if not len(unread) or records.kind != "table":
        return bool(len(unread))
    cells.refuse_unclear_cells(records, column, unread)
    is_mostly_numbers = len(unread) < np.count_nonzero(~np.isnan(values))
    if is_mostly_numbers and not cells.is_boolean(cells.categories_in(records, column).keys):
        fix = " If it is a class, pass --label_type=classification."
        cells.refuse_number(records, column, unread, fix)
    return True


def _classes(records: Records, column: str, missing: list[str]) -> tuple[list[str], list[str]]:
    found = cells.categories_in(records, column, missing)
    if not cells.is_boolean(found.keys) or len({cells.truth(key) for key in found.keys}) < 2:
        return found.keys, found.names
    name_of = {cells.truth(key): name for key, name in zip(found.keys, found.names, strict=True)}
    return BOOLEAN_KEYS, [name_of[False], name_of[True]]


def _fit_yes_or_no(labels: Labels, records: Records, settings: DataSettings) -> Labels:
    labels = dataclasses.replace(labels, kind="classification", num_outputs=2, names=["no", "yes"])
    if settings.positive_labels:
        keys, names = _classes(records, labels.column, labels.missing)
        positive = positive_keys(settings, keys)
        for key in positive:
            if key not in keys:
                raise UsageError(
                    f"--positive_labels names {key!r}, which {labels.column!r} in {records.name} "
                    "never holds. " + suggestion(key, names)
                )
        others = [name for key, name in zip(keys, names, strict=True) if key not in positive]
        _log.info("Yes: %s. No: %s.", listing(positive), listing(others))
        labels = dataclasses.replace(labels, keys=keys, positive=positive)
    else:
        labels = dataclasses.replace(labels, above=settings.positive_above)
    answers = np.unique(labels.encode(records))
    if len(answers) < 2:
        flag = "--positive_labels" if settings.positive_labels else "--positive_above"
        raise UsageError(
            f"{flag} makes every label in {records.name} {labels.names[answers[0]]!r}. "
            "Choose a value that divides them."
        )
    return labels


def positive_keys(settings: DataSettings, keys: list[str]) -> list[str]:
    """Returns --positive_labels as keys among `keys`."""
    typed = (cells.category_key(fold(v), read_cell(v)[0]) for v in settings.positive_labels)
    return sorted({as_known(key, keys) for key in typed})


def _fit_vectors(
    labels: Labels, records: Records, settings: DataSettings, tokens: int | None
) -> Labels:
    if settings.asks_yes_or_no:
        raise UsageError(
            f"Only a single label can be turned into yes or no, and each one in {records.name} "
            "is an array. Leave out --positive_labels and --positive_above."
        )
    values = labels.numbers(records, labels.column)
    width = values[0].size
    is_binary = bool(np.isin(values, (0, 1)).all())
    kind: str | None = settings.label_type
    if (
        kind is None
        and tokens
        and not is_binary
        and records.columns[labels.column].dtype.kind != "f"
    ):
        kind, width = "next_token", settings.num_classes or max(tokens, int(values.max()) + 1)
    elif kind is None:
        kind = "classification" if is_one_hot(values) else "multilabel"
        kind = kind if is_binary else "regression"
    names = [str(i) for i in range(width)] if kind in ("classification", "multilabel") else []
    return Labels(labels.column, kind, width, names=names)


def _checked_count(records: Records, column: str, count: int) -> int:
    if count > limits.MAX_CLASSES:
        raise UsageError(
            f"{records.name}: the label {column!r} makes {count:,} classes; the limit is "
            f"{limits.MAX_CLASSES:,}. Check --label_column, or pass --label_type=regression."
        )
    if count < 2:
        raise UsageError(
            f"{records.where(0, column)}: every example has this one label, so there is nothing "
            "to learn. Check the labels, and --label_column."
        )
    return count
