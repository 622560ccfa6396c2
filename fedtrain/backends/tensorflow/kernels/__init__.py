"""Faster CPU code for stock Keras layers, with the same values within rounding."""

import functools
from typing import Any

import keras

from fedtrain.backends.tensorflow import graphs
from fedtrain.backends.tensorflow.kernels import images, lstm
from fedtrain.models.keras_internals import all_layers, is_keras_2


def accelerate(model: Any) -> None:
    """Swaps the faster code into a private copy of a model. Subclassed layers keep their own."""
    if is_keras_2() or graphs.has_gpu():
        return
    for layer in all_layers(model):
        if layer.compute_dtype != "float32":
            continue
        if type(layer) is keras.layers.LSTM and lstm.covers(layer):
            layer.inner_loop = functools.partial(lstm.inner_loop, layer)
        elif type(layer) is keras.layers.Conv2D and images.covers_convolution(layer):
            layer.call = functools.partial(images.convolve, layer)
        elif type(layer) is keras.layers.MaxPooling2D and images.covers_pooling(layer):
            layer.call = functools.partial(images.max_pool, layer)
