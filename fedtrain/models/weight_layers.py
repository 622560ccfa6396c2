"""Which layer holds each of a model's weights."""

import contextlib
import math
from collections.abc import Iterable
from typing import Any

from fedtrain.models import keras_internals


def holders(model: Any) -> dict[int, Any]:
    """Returns the innermost layer that has each variable, by the variable's id."""
    layers = keras_internals.all_layers(model)  # A layer comes before those inside it.
    return {id(variable): layer for layer in layers for variable in layer.weights}


def count_parameters(weights: Iterable[Any]) -> int:
    return sum(math.prod(weight.shape) for weight in weights)


def products_an_example(model: Any) -> float:
    """Counts the weights of a model that uses each once an example, and is infinite for others."""
    for layer in {id(layer): layer for layer in holders(model).values()}.values():
        with contextlib.suppress(AttributeError, ValueError):  # A subclassed model does not say.
            if len(layer.input.shape) == len(layer.output.shape) == 2:
                continue
        return math.inf
    return count_parameters(model.weights)
