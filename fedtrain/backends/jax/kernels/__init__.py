"""Code for stock Keras layers that stays fast under `vmap` and with deterministic kernels."""

import functools
from typing import Any

from keras import layers

from fedtrain.backends.jax.kernels import embedding, recurrent, windows
from fedtrain.backends.recurrent_layers import is_plain_lstm_or_gru
from fedtrain.models.keras_internals import all_layers

_CONVOLUTIONS = (layers.Conv1D, layers.Conv2D, layers.Conv3D)
_POOLINGS = (layers.MaxPooling1D, layers.MaxPooling2D, layers.MaxPooling3D)


def accelerate(model: Any, on_gpu: bool) -> None:
    """Swaps that code into a private copy of a model. Subclassed layers keep their own."""
    avoid_cudnn(model)
    for layer in all_layers(model):
        if type(layer) in _CONVOLUTIONS and windows.covers_convolution(layer):
            layer.convolution_op = functools.partial(windows.convolve, layer)
        elif type(layer) in _POOLINGS and windows.covers_pooling(layer):
            layer.call = functools.partial(windows.max_pool, layer)
        elif type(layer) is layers.Embedding and not layer.quantization_mode:
            layer.call = functools.partial(embedding.embed, layer)
        elif is_plain_lstm_or_gru(layer):
            layer.inner_loop = functools.partial(recurrent.inner_loop, layer, on_gpu)


def avoid_cudnn(model: Any) -> None:
    """JAX cannot put cuDNN's LSTM under `vmap`, and it takes neither masks nor bfloat16."""
    for layer in all_layers(model):
        if hasattr(layer, "use_cudnn"):
            layer.use_cudnn = False
