"""A table's columns for a model whose inputs are named after them."""

import dataclasses
import logging
import math
from typing import Any

import numpy as np

from fedtrain.core.errors import UsageError
from fedtrain.data.clients import Features
from fedtrain.data.encoders.columns import Column
from fedtrain.data.encoders.ids import IdColumn
from fedtrain.data.encoders.one_hot import FEATURES
from fedtrain.data.encoders.table import TableInputs, TableWithIds
from fedtrain.data.names import listing
from fedtrain.data.records import Records
from fedtrain.data.settings import DataSettings
from fedtrain.data.signature import Input, Signature

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class NamedColumns(TableWithIds):
    """Each input gets its column, and one called `features` gets all the others."""

    columns_by_input: dict[str, list[str]]  # For the inputs that are not ids.

    @staticmethod
    def suits(signature: Signature, records: Records, settings: DataSettings) -> bool:
        names = set(signature.input_names) - {FEATURES}
        is_by_flag = names == set(settings.embedding_columns)
        return not is_by_flag and bool(names) and all(map(records.find, names))

    @classmethod
    def fit_to(
        cls, signature: Signature, train: Records, not_inputs: set[str], settings: DataSettings
    ) -> "NamedColumns":
        embedded = {train.require(n, "--embedding_columns") for n in settings.embedding_columns}
        own = {each: column for each in signature.inputs if (column := train.find(each.name))}
        ids = [each.name for each in own if each.takes_whole_numbers or own[each] in embedded]
        numbers = {each: column for each, column in own.items() if each.name not in ids}
        if taken := sorted(not_inputs.intersection(numbers.values())):
            raise UsageError(
                f"The model has an input for {taken[0]!r}, which is the label, the client, the "
                "weights or dropped. Remove that input, or for ids add it to --embedding_columns."
            )
        rest = [name for name in train.columns if name not in {*own.values(), *not_inputs}]
        if rest and len(own) == len(signature.inputs):
            _log.info("The model has no input for %s.", listing(rest))
            not_inputs, rest = {*not_inputs, *rest}, []
        settings = dataclasses.replace(settings, embedding_columns=tuple(ids))
        table = TableInputs.fit(train, not_inputs, settings)
        fitted = {fields["name"]: fields for fields in table.fitted}
        for each, column in numbers.items():
            fitted[column] = _sized(each, fitted.get(column), column)
        by_input = {each.name: [column] for each, column in numbers.items()}
        by_input |= {FEATURES: [name for name in fitted if name in rest]} if rest else {}
        return cls(list(fitted.values()), getattr(table, "ids", []), by_input)

    @property
    def shape(self) -> Any:
        widths = {name: (len(places),) for name, places in self._places().items()}
        return dict.fromkeys(self.vocabulary_sizes, (1,)) | widths

    @property
    def dtype(self) -> Any:
        ids = dict.fromkeys(self.vocabulary_sizes, "int32")
        return ids | dict.fromkeys(self.columns_by_input, "float32")

    def is_bulky(self, num_rows: int) -> bool:
        return False

    def encode(self, records: Records) -> Features:
        features = self.one_hot.apply(TableInputs.compact(self, records))
        x = {fields["name"]: IdColumn(**fields).encode(records) for fields in self.ids}
        return x | {name: features.take(at, axis=1) for name, at in self._places().items()}

    def _places(self) -> dict[str, np.ndarray]:
        """Returns where each input's values are among those of all columns."""
        columns = [Column(**fields) for fields in self.fitted]
        owners = np.repeat([c.name for c in columns], [c.width for c in columns])
        by_input = self.columns_by_input.items()
        return {name: np.flatnonzero(np.isin(owners, own)) for name, own in by_input}


def _sized(declared: Input, fields: dict[str, Any] | None, name: str) -> dict[str, Any]:
    """Leaves out the mark of blanks, if the input has no room for it."""
    size = math.prod(side or 0 for side in declared.shape)
    for each in (fields, {**fields, "marks_blanks": False}) if fields else ():
        if size in (0, Column(**each).width):
            return each
    fix = (
        f"Make it keras.Input(({Column(**fields).width},), name={declared.name!r}), or a"
        if fields
        else "A"
    )
    raise UsageError(
        f"The column {name!r} does not fit the model's input of shape {declared.shape}. "
        f"{fix}dd the column to --embedding_columns, for an Embedding."
    )
