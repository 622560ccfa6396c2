"""The label column as targets: a class, yes or no, numbers, or several labels at once."""

import dataclasses
import logging
from typing import Any

import numpy as np

from fedtrain.core.errors import UsageError
from fedtrain.data.encoders import cells
from fedtrain.data.names import suggestion
from fedtrain.data.records import Records

_log = logging.getLogger(__name__)

BOOLEAN_KEYS = ["false", "true"]


@dataclasses.dataclass(frozen=True)
class Labels:
    """How the label column becomes targets. Checkpoints store these fields."""

    column: str
    kind: Any  # A Task's kind.
    num_outputs: int
    missing: list[str] = dataclasses.field(default_factory=list)
    names: list[str] = dataclasses.field(default_factory=list)
    # The values that the column may hold. This is empty if it holds class numbers.
    keys: list[str] = dataclasses.field(default_factory=list)
    positive: list[str] = dataclasses.field(default_factory=list)
    above: float | None = None
    mean: float = 0.0
    deviation: float = 1.0

    @property
    def columns(self) -> dict[str, list[str]]:
        """Each column that the labels are read from, with its codes for a missing value."""
        return {self.column: self.missing}

    def values(self, records: Records) -> np.ndarray:
        """Returns the labels as numbers, unscaled."""
        return self.numbers(records, records.require(self.column, "--label_column"))

    def standardized(self, train: Records) -> "Labels":
        values = self.values(train)
        mean, deviation = float(values.mean()), float(values.std()) or 1.0
        _log.info("The label is standardised: an error of 1 is %.6g of %r.", deviation, self.column)
        return dataclasses.replace(self, mean=mean, deviation=deviation)

    @property
    def is_scaled(self) -> bool:
        return bool(np.any(self.mean) or np.any(np.not_equal(self.deviation, 1)))

    def unscaled(self, outputs: np.ndarray) -> np.ndarray:
        """Returns a regression's outputs, or targets, in the units of the label column."""
        return np.asarray(outputs, np.float64) * self.deviation + self.mean

    def encode(self, records: Records) -> np.ndarray:
        column = records.require(self.column, "--label_column")
        records = flattened(records, column)
        if self.above is not None:
            return (self.numbers(records, column) > self.above).astype(np.int32)
        if self.keys:
            return self._named_classes(records, column)
        values = self.numbers(records, column)
        if self.kind in ("classification", "next_token"):
            return self._numbered_classes(records, column, values)
        if values.size != len(values) * self.num_outputs:
            raise UsageError(
                f"{records.name}: a label has shape {values.shape[1:]}, and the model has "
                f"{self.num_outputs} outputs. Give labels like those that it was trained on."
            )
        values = values.reshape(len(values), self.num_outputs)
        if self.kind == "multilabel":
            records.refuse(column, ~np.isin(values, (0, 1)), "is not 0 or 1")
        return ((values - self.mean) / self.deviation).astype(np.float32)

    def finish(self, y: Any) -> Any:
        """Returns what `encode` gave as the model takes it, where that needs more memory."""
        return y

    def none(self) -> Any:
        """Returns the finished labels of no examples."""
        if self.kind == "classification":
            return np.zeros(0, np.int32)
        return np.zeros((0, self.num_outputs), np.float32)

    def strata(self, records: Records) -> np.ndarray | None:
        """Returns each record's class or number to stratify by, or None for other kinds."""
        # Scaling could round two labels to one value, and a resumed run, which has the scale
        # already, would then get another split.
        if self.kind == "regression":
            return self.values(records).reshape(len(records), -1)[:, 0]
        return self.encode(records) if self.kind == "classification" else None

    def numbers(self, records: Records, column: str) -> np.ndarray:
        if records.columns[column].ndim == 1 and records.columns[column].dtype == object:
            values, unread = cells.numbers_in(records, column, self.missing)
            if len(unread):
                cells.refuse_number(records, column, unread)
        else:
            values = records.numbers_in(column)
        records.refuse(column, ~(abs(values) <= np.finfo(np.float32).max), "is no label")
        return values

    def _numbered_classes(self, records: Records, column: str, values: np.ndarray) -> np.ndarray:
        if self.kind == "classification" and values.ndim > 1:
            if not is_one_hot(values):
                raise UsageError(
                    f"{records.name}: a label has shape {values.shape[1:]}, and is not one-hot. "
                    "Give one class for each example, or another --label_type."
                )
            values = values.argmax(axis=1)
        records.refuse(
            column,
            (values < 0) | (values >= self.num_outputs) | (values % 1 != 0),
            f"is not a class from 0 to {self.num_outputs - 1}",
            fix="Correct it, or start a new run with a --num_classes that covers it.",
        )
        return values.astype(np.int32)

    def _named_classes(self, records: Records, column: str) -> np.ndarray:
        if records.columns[column].ndim > 1:
            raise UsageError(f"{records.name}: give one class for each example in {column!r}.")
        found = cells.categories_in(records, column, self.missing)
        records.refuse(column, found.codes < 0, "is no label")
        known = {key: index for index, key in enumerate(self.keys)}
        classes = []
        for code, key in enumerate(found.keys):
            key = as_known(key, self.keys)
            if key not in known:
                raise UsageError(
                    f"{records.where(found.first_row(code), column)}: the model has no class "
                    f"{found.names[code]!r}. "
                    + suggestion(key, self.keys if self.positive else self.names)
                )
            classes.append(int(key in self.positive) if self.positive else known[key])
        return np.array(classes, np.int32)[found.codes]


def without_unlabelled(records: Records, column: str, missing: list[str]) -> Records:
    """Returns a table without the rows whose label is missing."""
    unlabelled = unlabelled_rows(records, column, missing)
    if not unlabelled.any():
        return records
    place = records.where(int(unlabelled.argmax()), column)
    if unlabelled.all():
        raise UsageError(f"{place}: this label and all others are missing. Check --label_column.")
    _log.warning("%s: left out %d row(s) with no label, from here on.", place, unlabelled.sum())
    return records.take(np.flatnonzero(~unlabelled))


def unlabelled_rows(records: Records, column: str, missing: list[str]) -> np.ndarray:
    if records.kind != "table":
        return np.zeros(len(records), bool)
    values, unread = cells.numbers_in(records, column, missing)
    if len(unread):
        return cells.categories_in(records, column, missing).codes < 0
    return np.isnan(values)


def as_known(key: str, keys: list[str]) -> str:
    """Returns `key` as `keys` spells it: for a boolean label, `yes` and `1` become `true`."""
    answer = cells.truth(key) if keys == BOOLEAN_KEYS else None
    return key if answer is None else BOOLEAN_KEYS[answer]


def is_one_hot(values: np.ndarray) -> bool:
    return values.ndim == 2 and bool(np.isin(values, (0, 1)).all() and (values.sum(1) == 1).all())


def flattened(records: Records, column: str) -> Records:
    """Returns the records with a column of shape (n, 1) turned into one of shape (n,)."""
    values = records.columns[column]
    if values.shape[1:] != (1,):
        return records
    return dataclasses.replace(records, columns={**records.columns, column: values[:, 0]})
