"""Labels in the form that a compiled model takes, where that is not the one we would guess."""

import dataclasses
import math
from typing import Any

import numpy as np

from fedtrain.core.errors import UsageError
from fedtrain.data import nests
from fedtrain.data.encoders.label_columns import LabelColumns
from fedtrain.data.encoders.labels import Labels
from fedtrain.data.records import Records


@dataclasses.dataclass(frozen=True)
class Amounts(Labels):
    """Numbers that reach the loss unscaled."""

    def standardized(self, train: Records) -> "Amounts":
        return self


@dataclasses.dataclass(frozen=True)
class AmountColumns(LabelColumns):
    def standardized(self, train: Records) -> "AmountColumns":
        return self


@dataclasses.dataclass(frozen=True)
class OneHotClasses(Labels):
    """They are kept as class numbers until a client is loaded."""

    width: int = 0

    def finish(self, y: np.ndarray) -> np.ndarray:
        return one_hot(y, self.width)

    def none(self) -> np.ndarray:
        return np.zeros((0, self.width), np.float32)


@dataclasses.dataclass(frozen=True)
class ArrayTarget(Labels):
    """An array of any shape, as it is."""

    shape: list[int] = dataclasses.field(default_factory=list)
    dtype: str = "float32"
    classes: int = 0  # If it holds class numbers, the number of those that the model has.
    ignored_class: int | None = None
    is_one_hot: bool = False  # The class numbers become one-hot as a client is loaded.
    is_binary: bool = False
    stratifies: bool = False  # The holdout goes by its first value, as a regression's does.

    def encode(self, records: Records) -> np.ndarray:
        column = records.require(self.column, "--label_column")
        values = records.columns[column]
        if values.dtype == object:
            raise UsageError(f"{records.name}: {column!r} holds text. Give its labels as numbers.")
        if _squeezed(values.shape[1:]) != _squeezed(self.shape):
            raise UsageError(
                f"{records.name}: a label in {column!r} has shape {values.shape[1:]}, and the "
                f"model takes {tuple(self.shape)}. Give labels like those that it was trained on."
            )
        with np.errstate(invalid="ignore", over="ignore"):
            y = values.astype(self.dtype, copy=False)
        if y.dtype.kind == "f":
            records.refuse(column, ~np.isfinite(y), "is no label")
        elif y is not values:
            records.refuse(column, y != values, f"is no {self.dtype}, as the training labels are")
        if self.classes:
            is_wrong = (y < 0) | (y >= self.classes) | (y % 1 != 0)
            records.refuse(
                column,
                is_wrong if self.ignored_class is None else is_wrong & (y != self.ignored_class),
                f"is not a class from 0 to {self.classes - 1}, which the model's output has",
                "Correct it, widen that output, or give the sparse loss an ignore_class.",
            )
        if self.is_binary:
            fix = (
                "Divide a mask of 0 and 255 by 255. For more than two classes, give the output a "
                "channel for each, and compile with sparse_categorical_crossentropy."
            )
            records.refuse(column, (y < 0) | (y > 1), "is not from 0 to 1, as the loss needs", fix)
        return y.reshape(len(y), *self.shape)

    def standardized(self, train: Records) -> "ArrayTarget":
        return self

    def finish(self, y: np.ndarray) -> np.ndarray:
        return one_hot(y, self.classes) if self.is_one_hot else y

    def none(self) -> np.ndarray:
        return self.finish(np.zeros((0, *self.shape), self.dtype))

    def strata(self, records: Records) -> np.ndarray | None:
        return self.values(records).reshape(len(records), -1)[:, 0] if self.stratifies else None


@dataclasses.dataclass(frozen=True)
class Outputs(Labels):
    """A dict or tuple of targets. Each of `parts` encodes the one that has its place in `paths`."""

    parts: list[Labels] = dataclasses.field(default_factory=list)
    paths: list[list[Any]] = dataclasses.field(default_factory=list)

    @classmethod
    def of(cls, parts: list[Labels], paths: list[nests.Path]) -> "Outputs":
        size = sum(math.prod(part.none().shape[1:]) for part in parts)
        column = ",".join(part.column for part in parts)
        return cls(column, "compiled", size, parts=parts, paths=list(map(list, paths)))

    @property
    def columns(self) -> dict[str, list[str]]:
        return {part.column: part.missing for part in self.parts}

    def standardized(self, train: Records) -> "Outputs":
        parts = [p.standardized(train) if p.kind == "regression" else p for p in self.parts]
        return dataclasses.replace(self, parts=parts)

    def encode(self, records: Records) -> Any:
        return nests.nest_of(self.paths, [part.encode(records) for part in self.parts])

    def finish(self, y: Any) -> Any:
        pairs = zip(self.parts, self.paths, strict=True)
        return nests.nest_of(self.paths, [part.finish(nests.at(y, path)) for part, path in pairs])

    def none(self) -> Any:
        return nests.nest_of(self.paths, [part.none() for part in self.parts])

    def strata(self, records: Records) -> np.ndarray | None:
        """Goes by the first output that has one class for each example."""
        for part in self.parts:
            has_classes = isinstance(part, ArrayTarget) and part.classes and part.num_outputs == 1
            if has_classes or part.kind == "classification":
                return part.encode(records).ravel().astype(np.int32)
        return None


def one_hot(classes: np.ndarray, width: int) -> np.ndarray:
    return (classes[..., None] == np.arange(width)).astype(np.float32)


def _squeezed(shape: Any) -> list[int]:
    return [side for side in shape if side != 1]
