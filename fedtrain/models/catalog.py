"""What `--model` may name, and which data each built-in model fits."""

import math
import os
from typing import NamedTuple

from fedtrain.core.errors import UsageError
from fedtrain.core.messages import did_you_mean
from fedtrain.data.clients import Task

_MOST_CHARACTERS = 300  # A larger vocabulary is of words.
_PREDICTIONS = ("classification", "regression", "multilabel")
_LABELS = {
    "classification": "class labels",
    "regression": "numbers to predict",
    "multilabel": "sets of tags",
    "next_token": "text whose next token is predicted",
    "reconstruction": "inputs to reconstruct",
    "compiled": "targets that only a compiled model of your own can take",
}


class BuiltIn(NamedTuple):
    builder: str  # A function of `architectures`.
    kinds: tuple[str, ...]
    min_image_side: int = 0  # 0 for a model that does not need images.


BUILT_IN = {
    "linear": BuiltIn("linear", _PREDICTIONS),
    "2nn": BuiltIn("two_nn", _PREDICTIONS),
    "cnn": BuiltIn("cnn", _PREDICTIONS, min_image_side=4),
    "cnn_dropout": BuiltIn("cnn_dropout", _PREDICTIONS, min_image_side=6),
    "autoencoder": BuiltIn("autoencoder", ("reconstruction",)),
    "resnet18_gn": BuiltIn("resnet18_gn", _PREDICTIONS, min_image_side=4),
    "char_lstm": BuiltIn("char_lstm", ("next_token",)),
    "word_lstm": BuiltIn("word_lstm", ("next_token",)),
    "tag_regression": BuiltIn("linear", ("multilabel",)),
}


def default_for(task: Task) -> str:
    """Returns the built-in model that a run uses when `--model` is left out."""
    if task.kind == "next_token":
        return "char_lstm" if task.num_outputs <= _MOST_CHARACTERS else "word_lstm"
    return {"reconstruction": "autoencoder", "multilabel": "linear"}.get(task.kind, "2nn")


def check_exists(model: str) -> None:
    """Refuses a `--model` that names nothing, without importing anything."""
    if model in BUILT_IN:
        return
    source, colon, _ = model.rpartition(":")
    path = model if model.endswith(".keras") else source if source.endswith(".py") else None
    if path is not None and not os.path.isfile(os.path.expanduser(path)):
        raise UsageError(f"--model: there is no file {path}. Give the path where it is now.")
    if model.endswith(".py"):
        raise UsageError(
            f"--model={model} does not say which function builds the model. "
            f"Write --model={model}:FUNCTION."
        )
    if path is None and not colon:
        raise UsageError(
            f"There is no model {model!r}.{did_you_mean(model, BUILT_IN)}\n"
            f"--model takes {', '.join(BUILT_IN)}, a .keras file, or file.py:function."
        )


def check_fits(model: str, task: Task) -> None:
    """Refuses a built-in model that cannot be sized for this task."""
    if model in BUILT_IN and (problem := _misfit(BUILT_IN[model], task)):
        fitting = [name for name, entry in BUILT_IN.items() if not _misfit(entry, task)]
        raise UsageError(
            f"--model={model} {problem}.\n"
            f"Use {', '.join(fitting) + ', or ' if fitting else ''}"
            "a model of your own as --model=file.py:function."
        )


def _misfit(entry: BuiltIn, task: Task) -> str | None:
    shape = task.input_shape
    if task.vocabulary_sizes:
        return f"has no Embedding for the ids in {', '.join(task.vocabulary_sizes)}"
    if isinstance(shape, dict):
        return f"takes one input, but the data has several: {', '.join(shape)}"
    if not isinstance(task.input_dtype, str):
        return "takes one input, but the data has several"
    if task.kind not in entry.kinds:
        return f"does not fit this data, which holds {_LABELS[task.kind]}"
    if side := entry.min_image_side:
        if len(shape) == 1 and math.isqrt(shape[0]) ** 2 == shape[0]:
            shape = (math.isqrt(shape[0]),) * 2
        if len(shape) not in (2, 3) or min(shape[:2]) < side:
            return (
                f"takes images of at least {side} by {side}, "
                f"but an example has shape {task.input_shape}"
            )
    return None
