"""Several label columns, as the columns of one array of targets."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedtrain.core.errors import UsageError
from fedtrain.data.encoders import cells
from fedtrain.data.encoders.labels import Labels, flattened
from fedtrain.data.names import listing
from fedtrain.data.records import Records
from fedtrain.data.settings import DataSettings

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class LabelColumns(Labels):
    """`names` are the columns. `mean` and `deviation` have an entry for each."""

    mean: Any = dataclasses.field(default_factory=list)
    deviation: Any = dataclasses.field(default_factory=list)
    missing_by_column: list[list[str]] = dataclasses.field(default_factory=list)

    @classmethod
    def fit(
        cls, parts: Sequence[Records], columns: Mapping[str, list[str]], settings: DataSettings
    ) -> "LabelColumns":
        if settings.asks_yes_or_no or settings.num_classes:
            raise UsageError(
                "--positive_labels, --positive_above and --num_classes are for a single label, "
                f"and --label_column names {listing(columns)}. Leave them out."
            )
        names, count = list(columns), len(columns)
        labels = cls(
            ",".join(names),
            "regression",
            count,
            names=names,
            mean=[0.0] * count,
            deviation=[1.0] * count,
            missing_by_column=list(columns.values()),
        )
        are_answers = all(np.isin(labels.values(part), (0, 1)).all() for part in parts)
        kind = settings.label_type or ("multilabel" if are_answers else "regression")
        return dataclasses.replace(labels, kind=kind)

    @property
    def columns(self) -> dict[str, list[str]]:
        return dict(zip(self.names, self.missing_by_column, strict=True))

    def standardized(self, train: Records) -> "LabelColumns":
        values = self.values(train)
        is_amount = ~np.isin(values, (0, 1)).all(axis=0)  # A flag, such as an event, stays 0 or 1.
        mean = np.where(is_amount, values.mean(axis=0), 0.0)
        deviation = np.where(is_amount & (values.std(axis=0) > 0), values.std(axis=0), 1.0)
        for name, unit in zip(np.array(self.names)[is_amount], deviation[is_amount], strict=True):
            _log.info("The label is standardised: an error of 1 is %.6g of %r.", unit, str(name))
        return dataclasses.replace(self, mean=mean.tolist(), deviation=deviation.tolist())

    def encode(self, records: Records) -> np.ndarray:
        values = self.values(records)
        if self.kind == "regression":
            return ((values - self.mean) / self.deviation).astype(np.float32)
        for name, column in zip(self.names, values.T, strict=True):
            records.refuse(
                records.require(name, "--label_column"), ~np.isin(column, (0, 1)), "is not 0 or 1"
            )
        if self.kind == "multilabel":
            return values.astype(np.float32)
        if len(wrong := np.flatnonzero(values.sum(axis=1) != 1)):
            raise UsageError(
                f"{records.where(wrong[0], self.column)}: as classes, these columns need exactly "
                "one 1 in each row. Correct it, or leave out --label_type."
            )
        return values.argmax(axis=1).astype(np.int32)

    def values(self, records: Records) -> np.ndarray:
        return np.stack([_numbers(records, *pair) for pair in self.columns.items()], axis=1)


def _numbers(records: Records, name: str, missing: list[str]) -> np.ndarray:
    column = records.require(name, "--label_column")
    records = flattened(records, column)
    if records.columns[column].ndim > 1:
        raise UsageError(
            f"{records.name}: each of several labels is one number an example, and {column!r} has "
            f"shape {records.columns[column].shape[1:]}. Join them into one array."
        )
    values, unread = cells.numbers_in(records, column, missing, booleans=True)
    if len(unread):
        fix = " Each of several labels must hold numbers, or yes and no."
        cells.refuse_number(records, column, unread, fix)
    records.refuse(column, ~(abs(values) <= np.finfo(np.float32).max), "is no label")
    return values
