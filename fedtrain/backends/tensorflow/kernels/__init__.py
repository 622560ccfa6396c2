"""Faster CPU code for stock Keras layers, with the same values within rounding."""

import functools
from collections.abc import Callable
from typing import Any

from keras import layers

from fedtrain.backends.recurrent_layers import is_plain_lstm_or_gru
from fedtrain.backends.tensorflow import graphs, internals
from fedtrain.backends.tensorflow.kernels import embedding, group_norm, images, products, recurrent
from fedtrain.models.keras_internals import all_layers, is_keras_2
from fedtrain.models.weight_layers import count_parameters

_FEWEST_WEIGHTS = 3000


def is_tiny(model: Any) -> bool:
    """Tells whether compiling most kinds of layer would take longer than it is likely to save."""
    return count_parameters(model.weights) < _FEWEST_WEIGHTS


def may_replace(layer: Any) -> bool:
    return not (is_keras_2() or graphs.has_gpu()) and layer.dtype_policy.name == "float32"


def accelerate(model: Any) -> None:
    """Swaps the faster code into a private copy of a model. Subclassed layers keep their own."""
    candidates = [*filter(may_replace, all_layers(model))]
    tiny = not candidates or is_tiny(model)
    for layer in candidates:
        kind = type(layer)
        if kind is layers.Conv2D and images.covers_convolution(layer):
            _replace(layer, "call", images.convolve)
        elif kind is layers.MaxPooling2D and images.covers_pooling(layer):
            _replace(layer, "call", images.max_pool)
        elif kind is layers.Embedding:
            _replace(layer, "call", embedding.look_up)
        elif tiny and kind is not layers.LSTM:
            continue
        elif is_plain_lstm_or_gru(layer):
            _replace(layer, "inner_loop", recurrent.inner_loop)
        elif kind is layers.GroupNormalization and group_norm.covers(layer):
            _replace(layer, "call", group_norm.normalize)
        elif kind is layers.Dense:
            _replace(layer, "call", products.dense)


def _replace(layer: Any, name: str, faster: Callable[..., Any]) -> None:
    def method(layer: Any, *arguments: Any, **options: Any) -> Any:
        # A tape is the model's own, whose gradient is differentiated in turn. Ours cannot be.
        chosen = getattr(type(layer), name) if internals.is_taped() else faster
        return chosen(layer, *arguments, **options)

    setattr(layer, name, functools.partial(method, layer))
