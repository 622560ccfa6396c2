"""Choosing the labels' encoder for a compiled model: its loss and output decide.

Where the guess already gives the model what it takes, the guess stays, with its scores and names.
"""

import contextlib
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedtrain.core.errors import UsageError
from fedtrain.data import nests
from fedtrain.data.encoders import cells
from fedtrain.data.encoders.label_columns import LabelColumns
from fedtrain.data.encoders.label_fitting import fit_labels, judge_kind
from fedtrain.data.encoders.labels import Labels, flattened
from fedtrain.data.encoders.targets import (
    AmountColumns,
    Amounts,
    ArrayTarget,
    OneHotClasses,
    Outputs,
)
from fedtrain.data.names import column_key, listing
from fedtrain.data.records import Records
from fedtrain.data.settings import DataSettings
from fedtrain.data.signature import Output

_OF_NUMBERS = ("distance", "amount")


def fit_to_output(
    records: Records,
    column: str,
    settings: DataSettings,
    missing: list[str],
    tokens: int | None,
    output: Output,
) -> Labels:
    """Like `fit_labels`."""
    if flattened(records, column).columns[column].ndim > 1:
        return _fit_arrays(records, column, settings, tokens, output)
    marks_no_class = output.ignored_class not in (None, *range(output.width))
    if (
        records.kind == "arrays"
        and marks_no_class
        and output.ignored_class in records.columns[column]
    ):
        return _as_it_is(records, column, output)
    records = flattened(records, column)
    kind = None if _says_the_kind(settings) else _kind_for(records, column, missing, output)
    if kind == "regression":
        return _as(Amounts, Labels(column, kind, 1, missing))
    settings = dataclasses.replace(settings, label_type=kind or settings.label_type)
    labels = fit_labels(records, column, settings, missing, tokens)
    if (
        labels.kind == "regression"
        and records.kind == "table"
        and output.loss in ("amount", "binary")
    ):
        return _as(Amounts, labels)
    if labels.num_outputs > 2 and output.size == 1 and output.loss in _OF_NUMBERS:
        raise UsageError(
            f"{records.name}: {column!r} holds {labels.num_outputs:,} classes "
            f"({listing(labels.names, 3)}), and the model's loss takes a number.\nEnd the model "
            f"in Dense({labels.num_outputs}, 'softmax'), and compile it with "
            "sparse_categorical_crossentropy."
        )
    return classes_for(labels, output)


def classes_for(labels: Labels, output: Output | None) -> Labels:
    """Returns classes as numbers or one-hot, as the output takes them. Other labels stay."""
    if labels.kind != "classification" or isinstance(labels, LabelColumns):
        return labels
    if output and (output.loss == "one_hot" or (output.loss == "binary" and output.width > 1)):
        return _one_hot(labels, output)
    return _as(Labels, labels)


def columns_for(labels: LabelColumns, output: Output) -> LabelColumns:
    """Several columns, for one output."""
    if output.loss == "sparse":
        return dataclasses.replace(labels, kind="classification")
    if labels.kind == "classification" and output.size != 1:
        return dataclasses.replace(labels, kind="multilabel")  # They stay one-hot.
    is_scaled = output.loss == "distance"
    return labels if is_scaled else AmountColumns(**dataclasses.asdict(labels))


def fit_outputs(
    records: Records,
    columns: dict[str, list[str]],
    settings: DataSettings,
    outputs: Sequence[Output],
) -> Outputs:
    """A column for each output: the leaves of a nested `y`, or columns that were named."""
    if _says_the_kind(settings):
        raise UsageError(
            "--label_type, --positive_labels, --positive_above and --num_classes are for one "
            f"output, and each of {listing(columns)} has its own. Leave them out."
        )
    paths = [nests.path_in("y", column) for column in columns]
    if all(paths):
        matched = [_output_at(path, outputs) for path in paths]
    else:
        matched = list(_outputs_named(list(columns), outputs))
        paths = [output.path for output in matched if output]
    parts: list[Labels] = []
    for (column, missing), output in zip(columns.items(), matched, strict=True):
        if records.kind == "arrays" and records.columns[column].dtype != object:
            parts.append(_as_it_is(records, column, output))
        elif output:
            parts.append(fit_to_output(records, column, settings, missing, None, output))
        else:
            parts.append(fit_labels(records, column, settings, missing, None))
    return Outputs.of(parts, paths)


def _output_at(path: nests.Path, outputs: Sequence[Output]) -> Output | None:
    placed = (output for output in outputs if list(output.path) == list(path))
    return next(placed, None) or next((each for each in outputs if [each.name] == path), None)


def _outputs_named(columns: list[str], outputs: Sequence[Output]) -> Sequence[Output]:
    """Goes by the names, or by the order if no name is shared."""
    by_key = {column_key(output.name): output for output in outputs}
    named = [by_key[key] for key in map(column_key, columns) if key in by_key]
    is_in_order = len(outputs) == 1 or all(
        isinstance(key, int) for output in outputs for key in output.path
    )
    if len(columns) == len(outputs) and (len(named) == len(outputs) or (is_in_order and not named)):
        return named or outputs
    raise UsageError(
        f"The model has the outputs {listing(o.name for o in outputs)}, and the labels are "
        f"{listing(columns)}.\nGive --label_column a column for each, and name each output as its "
        f"column, as in Dense(1, name={columns[0]!r})."
    )


def _says_the_kind(settings: DataSettings) -> bool:
    return bool(settings.asks_yes_or_no or settings.label_type or settings.num_classes)


def _kind_for(records: Records, column: str, missing: list[str], output: Output) -> str | None:
    """Returns the kind of single labels, or None where the guess will do."""
    values, unread = cells.numbers_in(records, column, missing)
    distinct = np.unique(values[~np.isnan(values)])
    if len(unread) or (distinct % 1 != 0).any():
        return None
    if output.loss in ("sparse", "one_hot", "binary"):
        return "classification"
    guess = None
    with contextlib.suppress(UsageError):  # It could be either.
        guess = judge_kind(records, column, values, unread)
    if guess == "regression" or (output.loss == "own" and output.size is None):
        return None
    if output.loss in _OF_NUMBERS:
        is_yes_or_no = distinct.tolist() == [0, 1] and output.width <= 1
        return None if is_yes_or_no else "regression"
    # A loss of the user's own takes classes if the output has room for them.
    is_numbered = records.kind == "arrays"
    count = distinct.max(initial=0) + 1 if is_numbered else len(distinct)
    if is_numbered and distinct.min(initial=0) < 0:
        count = len(distinct) if output.width > 1 else math.inf
    return "classification" if count <= max(output.width, 2) else "regression"


def _fit_arrays(
    records: Records, column: str, settings: DataSettings, tokens: int | None, output: Output
) -> Labels:
    shape = records.columns[column].shape[1:]
    is_flat = output.shape is None or len(output.shape) <= 1
    is_flattened = is_flat and output.size == math.prod(shape)
    if not (is_flattened or _says_the_kind(settings) or sum(side > 1 for side in shape) <= 1):
        return _as_it_is(records, column, output)
    guess = fit_labels(records, column, settings, [], tokens)
    if guess.kind == "next_token":
        has_scores = not is_flat and output.width >= guess.num_outputs
        fits = output.loss in ("sparse", "own") and (output.shape is None or has_scores)
    elif guess.kind == "classification":
        fits = is_flat and len(shape) == 1
        if fits and output.size != 1 and output.loss == "binary":
            return dataclasses.replace(guess, kind="multilabel")
        if fits and output.size != 1 and output.loss != "sparse":
            return _one_hot(guess, output)
    else:
        is_alike = len(shape) == 1 and output.size in (None, shape[0])
        fits = output.loss != "sparse" and (is_flattened or is_alike)
    if fits:
        return guess
    target = _as_it_is(records, column, output)
    return dataclasses.replace(target, stratifies=guess.kind == "regression")


def _as_it_is(records: Records, column: str, output: Output | None) -> ArrayTarget:
    values = records.columns[column]
    shape, dtype = list(values.shape[1:]), values.dtype.name.replace("float64", "float32")
    target = ArrayTarget(column, "compiled", math.prod(shape), shape=shape, dtype=dtype)
    if output is None or output.shape is None:
        return target
    if output.loss == "sparse":
        return dataclasses.replace(target, classes=output.width, ignored_class=output.ignored_class)
    positions = list(output.shape[:-1])
    if output.loss == "one_hot" and output.width > 1 and shape in (positions, [*positions, 1]):
        return dataclasses.replace(target, shape=positions, classes=output.width, is_one_hot=True)
    return dataclasses.replace(target, is_binary=output.loss == "binary" and not output.is_signed)


def _one_hot(labels: Labels, output: Output) -> Labels:
    return _as(OneHotClasses, labels, width=max(labels.num_outputs, output.width))


def _as(kind: type[Labels], labels: Labels, **more: Any) -> Labels:
    return kind(**{f.name: getattr(labels, f.name) for f in dataclasses.fields(Labels)}, **more)
