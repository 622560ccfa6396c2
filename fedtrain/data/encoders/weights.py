"""How much each example counts: by a column of sample weights, or by its class."""

import dataclasses
import logging
import math
import re
from typing import Any

import numpy as np

from fedtrain.core.errors import UsageError
from fedtrain.data import nests
from fedtrain.data.encoders import cells
from fedtrain.data.encoders.labels import BOOLEAN_KEYS, Labels, as_known, flattened
from fedtrain.data.encoders.text import Tags
from fedtrain.data.names import fold, listing, suggestion, without_numpy_types
from fedtrain.data.numerals import read_cell
from fedtrain.data.records import Records

_log = logging.getLogger(__name__)

USUAL_NAMES = ("sample_weight", "sample_weights")
# The weights that Python gives beside a DataFrame. A table's own `sample_weight` is an input.
BESIDE_A_FRAME = "<sample_weight>"
_ENTRY = re.compile(r"\s*(.+?)\s*[=:]\s*([^,=:]+?)\s*(?:,|$)")


@dataclasses.dataclass(frozen=True)
class SampleWeights:
    """They count in training and in evaluation. Data that lacks the column has none."""

    column: str
    shape: list[int] = dataclasses.field(default_factory=list)  # Of one example's weights.

    def column_in(self, records: Records) -> str | None:
        return records.find(self.column) or usual_column(records)

    def none(self) -> Any:
        return np.zeros((0, *self.shape), np.float32)

    def encode(self, records: Records) -> Any:
        if (column := self.column_in(records)) is None:
            return None
        records = flattened(records, column)
        if records.columns[column].ndim == 1 and column in records.numbers:
            values, unread = cells.numbers_in(records, column)
            if len(unread):
                cells.refuse_unclear_cells(records, column, unread)
        else:
            values = records.numbers_in(column)
        is_sound = (values >= 0) & (values <= np.finfo(np.float32).max)
        records.refuse(column, ~is_sound, "is no weight", "Give each example a number from 0 up.")
        if self.shape and math.prod(values.shape[1:]) == math.prod(self.shape):
            values = values.reshape(len(values), *self.shape)
        return values.astype(np.float32)


@dataclasses.dataclass(frozen=True)
class WeightsByOutput(SampleWeights):
    """A dict or tuple of sample weights, in columns such as `sample_weight['price']`."""

    parts: list[SampleWeights] = dataclasses.field(default_factory=list)

    def none(self) -> Any:
        return self._nest([part.none() for part in self.parts])

    def encode(self, records: Records) -> Any:
        if not nests.inside(USUAL_NAMES[0], records.columns):
            return None
        for part in self.parts:
            records.require(part.column, "the model")
        return self._nest([part.encode(records) for part in self.parts])

    def _nest(self, values: list[np.ndarray]) -> Any:
        return nests.nest_of([nests.path_in(USUAL_NAMES[0], p.column) for p in self.parts], values)


@dataclasses.dataclass(frozen=True)
class ClassWeights:
    """They count in training only."""

    by_class: list[float]

    @classmethod
    def fit(cls, given: str, labels: Labels | Tags | None, train: Records) -> "ClassWeights":
        if not isinstance(labels, Labels) or labels.kind != "classification":
            raise UsageError(
                f"--class_weight needs one class for each example, which {train.name} does not "
                "have. Leave it out, or weigh the examples with --weight_column."
            )
        counts = np.bincount(labels.encode(train), minlength=labels.num_outputs)
        if fold(given) == "balanced":  # As in scikit-learn.
            balanced = counts.sum() / (np.count_nonzero(counts) * np.maximum(counts, 1))
            weights = np.where(counts, balanced, 1.0).tolist()
        else:
            named = _by_class(given, labels)
            weights = [named.get(number, 1.0) for number in range(labels.num_outputs)]
        if not np.dot(counts, weights):
            raise UsageError("--class_weight gives every training example the weight 0. Raise one.")
        pairs = (f"{name}={weight:.4g}" for name, weight in zip(labels.names, weights, strict=True))
        _log.info("Class weights: %s.", listing(pairs, 10))
        return cls(weights)

    def none(self) -> np.ndarray:
        return np.zeros(0, np.float32)

    def of(self, classes: np.ndarray) -> np.ndarray:
        return np.array(self.by_class, np.float32)[classes]


def usual_column(records: Records) -> str | None:
    """Of weights by output, returns the first column."""
    if records.kind != "arrays":
        return records.find(BESIDE_A_FRAME)
    return records.find(
        BESIDE_A_FRAME, *USUAL_NAMES, *nests.inside(USUAL_NAMES[0], records.columns)
    )


def _by_class(given: str, labels: Labels) -> dict[int, float]:
    """Reads `yes=9,no=1`, or the text of a Python dict such as Keras takes."""
    text = without_numpy_types(given).strip().removeprefix("{").removesuffix("}")
    if not text or _ENTRY.sub("", text).strip():
        raise UsageError(
            f"--class_weight takes `balanced`, or classes with their weights, as in "
            f"--class_weight={labels.names[-1]}=9,{labels.names[0]}=1; not {given!r}."
        )
    weights: dict[int, float] = {}
    for name, weight in _ENTRY.findall(text):
        number, value = _class_number(name.strip("'\""), labels), read_cell(weight)[0]
        if number in weights:
            raise UsageError(f"--class_weight names {labels.names[number]!r} twice. Remove one.")
        if not 0 <= value < math.inf:
            raise UsageError(f"--class_weight gives {name} {weight!r}. Give a number from 0 up.")
        weights[number] = value
    return weights


def _class_number(name: str, labels: Labels) -> int:
    keys = list(map(cells.key_in_flag, labels.names))
    if cells.is_boolean(keys) and len(keys) == 2:
        keys = BOOLEAN_KEYS
    if (key := as_known(cells.key_in_flag(name), keys)) in keys:
        return keys.index(key)
    # Keras names a class by its number. That is clear unless the classes are numbers themselves.
    if key.isdecimal() and int(key) < len(keys) and not any(map(str.isdecimal, keys)):
        return int(key)
    raise UsageError(
        f"--class_weight names {name!r}, which is no class of {labels.column!r}. "
        + suggestion(name, labels.names)
    )
