"""A table's columns as inputs: numbers standardised, categories one-hot, and ids numbered."""

import dataclasses
import logging
from collections.abc import Collection
from typing import Any

import numpy as np

from fedtrain.core.errors import UsageError
from fedtrain.data import limits
from fedtrain.data.clients import Features
from fedtrain.data.encoders import cells
from fedtrain.data.encoders.columns import (
    Column,
    advise_on_ids,
    fit_categories,
    fit_column,
    is_identifier,
)
from fedtrain.data.encoders.ids import IdColumn
from fedtrain.data.encoders.one_hot import FEATURES, OneHot
from fedtrain.data.names import listing
from fedtrain.data.records import Records
from fedtrain.data.settings import DataSettings

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class TableInputs:
    fitted: list[dict[str, Any]]  # The fields of each Column.

    @classmethod
    def fit(
        cls, train: Records, not_inputs: Collection[str], settings: DataSettings
    ) -> "TableInputs":
        categorical = {
            train.require(name, "--categorical_columns") for name in settings.categorical_columns
        }
        embedded = _embedded(train, settings, categorical)
        columns, ids = [], []
        for name in train.columns:
            missing = cells.missing_codes(train, name, settings.missing_values)
            if name in embedded:  # Even the client's column: a recommender embeds its users.
                ids.append(IdColumn.fit(train, embedded[name], missing))
            elif name in not_inputs:
                continue
            elif name in categorical:
                columns.append(fit_categories(train, name, missing, is_declared=True))
            elif not is_identifier(train, name):
                columns.append(fit_column(train, name, missing))
                advise_on_ids(train, columns[-1])
        if not ids and not any(column.width > column.marks_blanks for column in columns):
            raise UsageError(
                f"{train.name} has no input column left beside the label and the client. "
                f"Its columns are {listing(train.columns)}; check --drop_columns."
            )
        by_kind = {
            kind: listing((c.name for c in columns if c.kind == kind), 12) or "none"
            for kind in ("number", "category")
        }
        if columns:
            _log.info("Numbers: %s. Categories: %s.", by_kind["number"], by_kind["category"])
        fitted = [dataclasses.asdict(column) for column in columns]
        return TableWithIds(fitted, list(map(dataclasses.asdict, ids))) if ids else cls(fitted)

    @property
    def columns(self) -> list[str]:
        return [fields["name"] for fields in self.fitted]

    @property
    def shape(self) -> Any:
        return (self.one_hot.width,)

    @property
    def dtype(self) -> Any:
        return "float32"

    @property
    def one_hot(self) -> OneHot:
        return OneHot([count for fields in self.fitted for count in Column(**fields).counts])

    def encode(self, records: Records) -> Features:
        return self.one_hot.apply(self.compact(records))

    def is_bulky(self, num_rows: int) -> bool:
        """Whether the rows should stay `compact` until they are used."""
        return self.one_hot.is_bulky(num_rows)

    def check_client(self, client_id: str, num_rows: int) -> None:
        """Refuses a training client whose one-hot rows would be out of all proportion."""
        one_hot = self.one_hot
        size = 4 * num_rows * one_hot.width
        if size > limits.MAX_ONE_HOT_BYTES and one_hot.width > 32 * len(one_hot.counts):
            widest = max((Column(**fields) for fields in self.fitted), key=lambda c: c.width)
            raise UsageError(
                f"The column {widest.name!r} has {len(widest.categories):,} categories, so the "
                f"{num_rows:,} rows of client {client_id!r} would take {limits.in_units(size)}; "
                f"the limit is {limits.in_units(limits.MAX_ONE_HOT_BYTES)}. Add it to "
                "--embedding_columns, for a model with an Embedding, or to --drop_columns."
            )

    def compact(self, records: Records) -> Features:
        """Returns the inputs with each category as one number, for `one_hot` to expand."""
        if records.kind != "table":
            raise UsageError(
                f"{records.name} is not a table, and the model was trained on one. "
                f"Give a table with the columns {listing(self.columns)}."
            )
        x = np.zeros((len(records), len(self.one_hot.counts)), np.float32, order="F")
        start = 0
        for column in (Column(**fields) for fields in self.fitted):
            column.encode_into(x[:, start : start + len(column.counts)], records)
            start += len(column.counts)
        return np.ascontiguousarray(x)


@dataclasses.dataclass(frozen=True)
class TableWithIds(TableInputs):
    """Each column of ids is an input of its own, and the other columns make one more."""

    ids: list[dict[str, Any]]  # The fields of each IdColumn.

    @property
    def vocabulary_sizes(self) -> dict[str, int]:
        return {fields["name"]: len(fields["ids"]) for fields in self.ids}

    @property
    def columns(self) -> list[str]:
        return [*self.vocabulary_sizes, *super().columns]

    @property
    def shape(self) -> Any:
        return self._one_or_by_name([(1,)] * len(self.ids), super().shape)

    @property
    def dtype(self) -> Any:
        return self._one_or_by_name(["int32"] * len(self.ids), "float32")

    def compact(self, records: Records) -> Features:
        features = super().compact(records)
        return self._one_or_by_name([IdColumn(**f).encode(records) for f in self.ids], features)

    def _one_or_by_name(self, of_ids: list[Any], of_features: Any) -> Any:
        by_name = dict(zip(self.vocabulary_sizes, of_ids, strict=True))
        by_name |= {FEATURES: of_features} if self.fitted else {}
        return by_name if len(by_name) > 1 else of_ids[0]


def _embedded(train: Records, settings: DataSettings, categorical: set[str]) -> dict[str, str]:
    """Returns each column of ids with its name in the flag, which is the one that a model knows."""
    embedded = {
        train.require(name, "--embedding_columns"): name for name in settings.embedding_columns
    }
    dropped = {train.require(name, "--drop_columns") for name in settings.drop_columns}
    for flag, others in (("categorical", categorical), ("drop", dropped)):
        if both := sorted(embedded.keys() & others):
            raise UsageError(
                f"--embedding_columns and --{flag}_columns both name {listing(both)}. Choose one."
            )
    if FEATURES in embedded.values():
        raise UsageError(
            f"{train.name}: a column of ids cannot be called {FEATURES!r}, which is the name of "
            "the input that the other columns make. Rename it."
        )
    return embedded
