"""Labels as classes, whether a model takes them as numbers or one-hot."""

from typing import Any

import numpy as np

from fedtrain.core.errors import UsageError


def num_classes_of(outputs: Any) -> int | None:
    """Returns the number of classes of a model's outputs. A single column stands for two."""
    shape = getattr(outputs, "shape", None)
    return None if shape is None else max(shape[-1] if len(shape) > 1 else 1, 2)


def classes_of(y: Any, num_classes: int | None, needed_by: str) -> np.ndarray:
    if num_classes and isinstance(y, np.ndarray) and y.dtype.kind in "biuf":
        is_one_hot = y.shape[1:][-1:] == (num_classes,) and np.isin(y, (0, 1)).all()
        if is_one_hot and (y.sum(-1) == 1).all():
            return y.argmax(-1)
        if not is_one_hot and np.isin(y, range(num_classes)).all():
            return y.astype(np.int64)
    raise UsageError(
        f"{needed_by} needs labels that are classes: whole numbers below the size of the model's "
        "one output, or one-hot rows. These are not."
    )


def labels_like(y: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Undoes `classes_of`."""
    if classes.shape == y.shape:
        return classes.astype(y.dtype)
    return (classes[..., None] == np.arange(y.shape[-1])).astype(y.dtype)
