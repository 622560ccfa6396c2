"""Checks what a model's Embedding layers are given. Keras would round or clip it in silence."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from fedtrain.core import user_code
from fedtrain.core.errors import UsageError
from fedtrain.data.clients import Task
from fedtrain.models import keras_internals
from fedtrain.models.objectives import ops


def check_embeddings(model: Any, task: Task, x: Any, label: str) -> None:
    """`x` is a made-up batch, of fractions where the inputs are floats, and otherwise of ones."""
    layers = keras_internals.all_layers(model)
    layers = [layer for layer in layers if isinstance(layer, keras.layers.Embedding)]
    if not layers or not (task.has_fractions or task.vocabulary_sizes):
        return
    if isinstance(x, dict):
        x = {name: x[name] * (task.vocabulary_sizes.get(name, 2) - 1) for name in x}
    elif task.vocabulary_sizes:
        x = x * (max(task.vocabulary_sizes.values()) - 1)
    with _recording(layers) as given, user_code.blaming(f"{label}: calling it"):
        keras_internals.call(model, x, training=False)
    for layer, values in given:
        if (values % 1).any():
            raise UsageError(
                f"{label}: the Embedding {layer.name!r} would get fractions, not ids.\n"
                "For text, pass --preprocessing=tokens. For a table, name its columns of ids with "
                "--embedding_columns."
            )
        if task.vocabulary_sizes and (rows := int(values.max()) + 1) > layer.input_dim:
            raise UsageError(
                f"{label}: the Embedding {layer.name!r} has {layer.input_dim:,} rows, and its ids "
                f"need {rows:,}.\nMake it Embedding({rows}, ...), or give the model function an "
                f"argument `vocabulary_sizes`, which gets {dict(task.vocabulary_sizes)}."
            )


@contextlib.contextmanager
def _recording(layers: list[Any]) -> Iterator[list[tuple[Any, np.ndarray]]]:
    """Notes each layer's inputs, and has it look up row 0 in their place."""
    given = []

    def call(layer: Any, inputs: Any) -> Any:
        with contextlib.suppress(NotImplementedError, TypeError):  # Traced, so it has no values.
            given.append((layer, np.asarray(inputs, np.float64)))
        return type(layer).call(layer, ops.zeros_like(inputs))

    stock = [layer for layer in layers if type(layer).call is keras.layers.Embedding.call]
    for layer in stock:
        vars(layer)["call"] = functools.partial(call, layer)
    try:
        yield given
    finally:
        for layer in stock:
            del vars(layer)["call"]
