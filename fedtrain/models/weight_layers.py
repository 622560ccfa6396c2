"""Which layer holds each of a model's weights."""

from typing import Any

from fedtrain.models import keras_internals


def holders(model: Any) -> dict[int, Any]:
    """Returns the innermost layer that has each variable, by the variable's id."""
    layers = keras_internals.all_layers(model)  # A layer comes before those inside it.
    return {id(variable): layer for layer in layers for variable in layer.weights}
