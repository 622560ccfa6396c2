"""Arrays and image files as inputs. Pixels stay bytes until a client is loaded."""

import dataclasses
import logging
import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from fedtrain.core.errors import UsageError
from fedtrain.data import nests
from fedtrain.data.clients import Features
from fedtrain.data.encoders import image_files
from fedtrain.data.names import column_key, listing
from fedtrain.data.records import Records
from fedtrain.data.settings import DataSettings

_log = logging.getLogger(__name__)

USUAL_NAMES = ("x", "pixels", "image", "images", "features")
PIXELS = "uint8"


@dataclasses.dataclass(frozen=True)
class ArrayInputs:
    """One array, or several that the model gets as a dict, or in the nest that they came in."""

    columns: list[str]
    shapes: list[list[int]]
    dtypes: list[str]
    resizes: bool = False

    @classmethod
    def fit(
        cls,
        train: Records,
        columns: Sequence[str],
        settings: DataSettings,
        unscaled: Collection[str],
    ) -> "ArrayInputs":
        """`unscaled` are the columns that are known not to hold pixels."""
        if train.images is not None:
            shape = image_files.common_shape(train.columns["file"], settings.image_size)
            return cls(["x"], [list(shape)], [PIXELS], resizes=settings.image_size is not None)
        if not columns:
            raise UsageError(
                f"{train.name} has no inputs, only {listing(train.columns)}. Add an array 'x'."
            )
        arrays = [_numeric(train, train.require(column, "the model")) for column in columns]
        is_raw = settings.preprocessing == "raw"
        shapes = [list(array.shape[1:]) for array in arrays]
        dtypes = [
            _choose_dtype(array, is_raw or column in unscaled)
            for column, array in zip(columns, arrays, strict=True)
        ]
        return cls(list(columns), [[1]] if shapes == [[]] else shapes, dtypes)

    @property
    def shape(self) -> Any:
        return self._one_or_by_name([tuple(shape) for shape in self.shapes])

    @property
    def dtype(self) -> Any:
        return self._one_or_by_name([d if d == "int32" else "float32" for d in self.dtypes])

    @property
    def paths(self) -> list[nests.Path]:
        if len(self.columns) == 1:
            return [()]
        paths = [nests.path_in("x", column) for column in self.columns]
        return paths if all(paths) else [[column] for column in self.columns]

    def _one_or_by_name(self, values: list[Any]) -> Any:
        return nests.nest_of(self.paths, values)

    def encode(self, records: Records) -> Features:
        if records.images is not None and self.dtypes == [PIXELS]:
            return image_files.decode(records.images, self.shape, self.resizes)
        if records.kind != "arrays":
            raise UsageError(
                f"The model was trained on arrays, and {records.name} holds "
                f"{'a table' if records.kind == 'table' else 'image files'}. "
                f"Give an .npz file with {listing(self.columns)}, prepared in the same way."
            )
        if len(self.columns) == 1:
            return self._encode(records, 0, records.find(self.columns[0], *USUAL_NAMES))
        return self._one_or_by_name(
            [self._encode(records, i, None) for i in range(len(self.columns))]
        )

    def _encode(self, records: Records, index: int, column: str | None) -> np.ndarray:
        column = column or records.require(self.columns[index], "the model")
        array, shape = _numeric(records, column), tuple(self.shapes[index])
        if not _same_layout(array.shape[1:], shape):
            raise UsageError(
                f"{records.name}: an example of {column!r} has shape {array.shape[1:]}, and the "
                f"model takes {shape}. Give examples like those that it was trained on."
            )
        dtype = np.dtype(self.dtypes[index])
        if array.dtype == np.uint8 and dtype.kind == "f" and array.max(initial=0) > 1:
            _log.warning(
                "%s: %r holds bytes, and training had floats. They are used unscaled.",
                records.name,
                column,
            )
        with np.errstate(invalid="ignore", over="ignore"):
            result = array.astype(dtype, copy=False)
        if dtype.kind == "f":
            records.refuse(column, ~np.isfinite(result), "is not a finite float32")
        elif array.dtype != dtype:
            bounds = np.iinfo(dtype)
            problem = f"is not a whole number from {bounds.min} to {bounds.max}, as in training"
            records.refuse(column, result != array, problem)
        return result.reshape(len(result), *shape)


def input_columns(records: Records, not_inputs: Collection[str]) -> list[str]:
    """Returns `x` if there is one, and otherwise all arrays that are not named like labels."""
    offered = [name for name in records.columns if name not in not_inputs]
    columns = [name for name in offered if name == records.find("x")]
    columns = (
        columns
        or nests.inside("x", offered)
        or [name for name in offered if not column_key(name).endswith(("label", "labels"))]
    )
    if records.kind == "arrays" and len(columns) < len(offered):
        _log.info("Not used as inputs: %s.", listing(n for n in offered if n not in columns))
    return columns


def _numeric(records: Records, column: str) -> np.ndarray:
    array = records.columns[column]
    if array.dtype == object:
        raise UsageError(
            f"{records.name}: {column!r} holds text, and inputs must be numbers. Add it to "
            "--drop_columns, or name it with --text_column."
        )
    return array


def _choose_dtype(array: np.ndarray, is_raw: bool) -> str:
    """Returns the dtype to keep an input in. Pixels stay bytes, to be scaled when loaded."""
    if array.dtype.kind not in "iu" or not array.size:
        return "float32"
    lowest, highest = int(array.min()), int(array.max())
    could_be_pixels = array.dtype == np.uint8 or (array.ndim > 2 and lowest >= 0 and highest < 256)
    if could_be_pixels and not is_raw:
        return PIXELS if highest > 1 else "float32"
    return "int32" if max(highest, -lowest) < 2**31 else "float32"


def _same_layout(found: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    """Whether reshaping `found` to `wanted` keeps each value's meaning.

    Flattening does, and so does adding an axis of length 1. Channels first to channels last does
    not.
    """
    sides = [[side for side in shape if side != 1] for shape in (found, wanted)]
    is_flat = min(map(len, sides)) <= 1
    return sides[0] == sides[1] or (is_flat and math.prod(found) == math.prod(wanted))
