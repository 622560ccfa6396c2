"""Convolutions as one matrix product over shifted copies of the input.

Inside a loop, such as the one over a client's steps, XLA's own convolution on a CPU is many times
slower. Under `vmap` it would become a grouped convolution, which is slow too.
"""

import functools
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import keras

from fedtrain.models.keras_internals import all_layers

_LAYERS = (keras.layers.Conv1D, keras.layers.Conv2D, keras.layers.Conv3D)
_MOST_SHIFTS = 128  # Each is a copy of the input, and more code to compile.


def accelerate(model: Any) -> None:
    """Swaps the product into a private copy of a model. Subclassed layers keep their own code."""
    for layer in all_layers(model):
        if (
            type(layer) in _LAYERS
            and (layer.groups, layer.data_format) == (1, "channels_last")
            and math.prod(layer.kernel_size) <= _MOST_SHIFTS
        ):
            layer.convolution_op = functools.partial(_convolve, layer)


def _convolve(layer: Any, inputs: Any, kernel: Any) -> Any:
    """Stands in for `convolution_op`. A causal layer has padded its inputs already."""
    axes = list(zip(layer.kernel_size, layer.dilation_rate, strict=True))
    reach = [(size - 1) * dilation + 1 for size, dilation in axes]
    if layer.padding == "same":
        margins = jax.lax.padtype_to_pads(inputs.shape[1:-1], reach, layer.strides, "SAME")
        inputs = jnp.pad(inputs, [(0, 0), *margins, (0, 0)])
    shifts = []
    for offsets in itertools.product(
        *(range(0, r, d) for r, (_, d) in zip(reach, axes, strict=True))
    ):
        ends = [n - r + o + 1 for n, r, o in zip(inputs.shape[1:-1], reach, offsets, strict=True)]
        limits = len(inputs), *ends, inputs.shape[-1]
        shifts.append(jax.lax.slice(inputs, (0, *offsets, 0), limits, (1, *layer.strides, 1)))
    matrix = keras.ops.convert_to_tensor(kernel, inputs.dtype).reshape(-1, layer.filters)
    return jnp.concatenate(shifts, axis=-1) @ matrix
