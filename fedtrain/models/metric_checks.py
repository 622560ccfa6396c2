"""Tries each compiled metric on its labels, so that one that cannot fit them is named."""

import contextlib
import functools
import math
import re
from typing import Any

import keras

from fedtrain.core.errors import UsageError
from fedtrain.models import keras_internals
from fedtrain.models.padding import is_stock

# These take labels of the wrong kind without an error, and give a number that means nothing.
_ONE_HOT = re.compile(r"(top_k_)?categorical_\w+|OneHot\w+")
_SPARSE = re.compile(r"sparse_\w+")


def check_metrics(model: Any, y: Any, outputs: Any, sample_weight: Any, label: str) -> None:
    if keras_internals.is_keras_2() or not (compiled := keras_internals.compiled_metrics(model)):
        return
    # An untrained model's outputs for made-up inputs may be out of any range.
    outputs = keras.tree.map_structure(lambda array: keras.ops.full_like(array, 0.5), outputs)
    if not compiled.built:
        compiled.build(y, outputs)
    with contextlib.ExitStack() as stack:
        for metric in {id(metric): metric for metric in compiled.metrics}.values():
            checked = functools.partial(_try, metric, metric.update_state, label)
            stack.enter_context(keras_internals.updated_by(metric, checked))
        compiled.update_state(y, outputs, sample_weight)


def _try(
    metric: Any, update_state: Any, label: str, y: Any, outputs: Any, *args: Any, **kwargs: Any
) -> None:
    labels, given = tuple(y.shape[1:]), tuple(outputs.shape[1:])
    misfit = (
        f"{label}: the metric {metric.name} does not fit labels of shape {labels} with outputs of "
        f"shape {given}"
    )
    function = keras_internals.wrapped_function(metric)
    kind = getattr(function, "__name__", type(function).__name__)
    has_classes = math.prod(given[-1:]) > 1
    are_numbers = has_classes and labels in (given[:-1], (*given[:-1], 1))
    advice = (
        "The labels are class numbers, for which there is sparse_categorical_accuracy."
        if are_numbers
        else "Compile the model without it, or with a metric for such labels."
    )
    if is_stock(function):
        if _ONE_HOT.fullmatch(kind) and are_numbers:
            raise UsageError(f"{misfit}, as it takes one-hot labels.\n{advice}")
        if _SPARSE.fullmatch(kind) and has_classes and labels == given:
            raise UsageError(
                f"{misfit}, as it takes class numbers.\n"
                "For one-hot labels there is categorical_accuracy."
            )
    try:
        update_state(y, outputs, *args, **kwargs)
    except Exception as error:  # Each backend has errors of its own.
        cause = re.sub(r"\{\{.*?\}\}", "", str(error)).strip().partition("\n")[0]  # Less TF's node.
        raise UsageError(f"{misfit} ({type(error).__name__}: {cause}).\n{advice}") from error
