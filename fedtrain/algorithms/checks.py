"""Checks what users' methods return, before any of it reaches the weights."""

import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from fedtrain.algorithms.contract import ClientUpdate
from fedtrain.core.arrays import library_of
from fedtrain.core.errors import UsageError
from fedtrain.core.nest import children
from fedtrain.core.state import Arrays


def conform(arrays: Any, weights: Arrays, source: str) -> Arrays:
    """Returns the arrays in the weights' dtypes. NumPy would broadcast a wrong shape silently."""
    expected = [tuple(weight.shape) for weight in weights]
    if not isinstance(arrays, list | tuple) and not len(getattr(arrays, "shape", ())):
        raise UsageError(
            f"{source} gave {_kind_of(arrays)}. It must give a list with an array for each "
            f"trainable weight: {expected}."
        )
    if (found := [*map(_shape_of, arrays)]) != expected:
        raise UsageError(
            f"{source} gave arrays of shapes {found}. It must give one for each trainable "
            f"weight: {expected}."
        )
    arrays = [a if hasattr(a, "__array_namespace__") else np.asarray(a) for a in arrays]
    if wrong := [array.dtype for array in arrays if array.dtype.kind in "OSUTcmM"]:
        raise UsageError(f"{source} gave an array of {wrong[0]}. Weights take real numbers.")
    with np.errstate(over="ignore"):
        return [
            library_of(array).asarray(array, weight.dtype)
            for array, weight in zip(arrays, weights, strict=True)
        ]


def _shape_of(array: Any) -> Any:
    try:
        return tuple(np.shape(array))
    except ValueError:
        return "ragged"


def as_names(given: Any, source: str) -> list[str]:
    """Returns the names that a user's method gave as a list. A single name is allowed too."""
    is_several = isinstance(given, Iterable) and not isinstance(given, str)
    names = [*given] if is_several else [given]
    if wrong := [name for name in names if not isinstance(name, str)]:
        raise UsageError(f"{source} gave {_kind_of(wrong[0])}. It must give a list of names.")
    return names


def check_extras(extras: Any, source: str) -> None:
    """Refuses extras that are not arrays or numbers, since they are inputs of a compiled step."""
    if isinstance(extras, numbers.Number) or hasattr(extras, "dtype"):
        return
    if (items := children(extras)) is None:
        raise UsageError(
            f"{source} gave client.train extras that hold {_kind_of(extras)}. They take only "
            "arrays and numbers, in lists, tuples and dicts."
        )
    for item in items.values():
        check_extras(item, source)


def pair(returned: Any, source: str, expected: str) -> tuple[Any, Any]:
    """Checks that a user's method returned a tuple of two.

    A list is refused, since the update of a model with two weights would pass for a pair.
    """
    if not isinstance(returned, tuple) or len(returned) != 2:
        raise UsageError(f"{source} returned {_kind_of(returned)}. Return the pair {expected}.")
    return returned


def check_update(update: Any, name: str) -> None:
    if not isinstance(update, ClientUpdate):
        raise UsageError(
            f"{name}.client_update returned a {type(update).__name__}. "
            "Return fedtrain.ClientUpdate(delta)."
        )
    for part in ("extras", "metrics"):
        if not isinstance(given := getattr(update, part), Mapping):
            raise UsageError(f"{name} must give its {part} as a dict, not as {_kind_of(given)}.")
    for key, arrays in update.extras.items():
        if not isinstance(arrays, list) or not all(hasattr(a, "dtype") for a in arrays):
            raise UsageError(f"{name} must send its extra {key!r} as a list of NumPy arrays.")
    for key, value in update.metrics.items():
        is_array = getattr(value, "shape", None) == () and value.dtype.kind not in "OSUTc"
        if not isinstance(key, str) or not (is_array or isinstance(value, numbers.Real)):
            raise UsageError(
                f"{name} gave {_kind_of(value)} as its metric {key!r}. A metric is one number, "
                "under a name that is text."
            )


def refuse_extras(sender: str, defence: str) -> UsageError:
    return UsageError(
        f"With {sender}, clients send more than their update, and that would bypass {defence}. "
        "Drop one of the two."
    )


def _kind_of(value: Any) -> str:
    if hasattr(value, "shape"):
        return f"an array of shape {tuple(value.shape)}"
    return "None" if value is None else f"a {type(value).__name__}"
