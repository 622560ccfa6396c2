"""Convolutions and max pooling, from shifted copies of the input.

Under `vmap`, XLA's own convolution becomes a grouped one, which is slow, and on a CPU it is slow
inside any loop. The gradient of its max pooling is a scatter, which is slow when deterministic.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras

_MOST_SHIFTS = 128  # Each is a copy of the input, and more code to compile.
_POSITIONS_PER_FILTER = 4  # With more, a kernel's gradient for each example takes little memory.


def covers_convolution(layer: Any) -> bool:
    is_plain = (layer.groups, layer.data_format) == (1, "channels_last")
    return is_plain and math.prod(layer.kernel_size) <= _MOST_SHIFTS


def covers_pooling(layer: Any) -> bool:
    return layer.data_format == "channels_last" and math.prod(layer.pool_size) <= _MOST_SHIFTS


def convolve(layer: Any, inputs: Any, kernel: Any) -> Any:
    """Stands in for `convolution_op`. A causal layer has padded its inputs already."""
    shifts = _shifts(layer, inputs, layer.kernel_size, layer.dilation_rate, 0)
    patches = jnp.concatenate(shifts, axis=-1)
    matrix = keras.ops.convert_to_tensor(kernel, inputs.dtype).reshape(-1, layer.filters)
    if math.prod(patches.shape[1:-1]) < _POSITIONS_PER_FILTER * layer.filters:
        return patches @ matrix
    return _product_by_example(patches, matrix)


def max_pool(layer: Any, inputs: Any) -> Any:
    """Stands in for `call`. Of equal values the first takes the gradient, as in Keras."""
    if not jnp.issubdtype(inputs.dtype, jnp.floating):
        return type(layer).call(layer, inputs)
    shifts = _shifts(layer, inputs, layer.pool_size, [1] * len(layer.pool_size), -jnp.inf)
    return functools.reduce(lambda a, b: jnp.where((b > a) | jnp.isnan(b), b, a), shifts)


def _shifts(
    layer: Any, inputs: Any, window: Sequence[int], dilations: Sequence[int], filler: float
) -> list[Any]:
    """Returns, for each place in the window, the inputs that it meets."""
    reach = [(size - 1) * dilation + 1 for size, dilation in zip(window, dilations, strict=True)]
    if layer.padding == "same":
        margins = jax.lax.padtype_to_pads(inputs.shape[1:-1], reach, layer.strides, "SAME")
        inputs = jnp.pad(inputs, [(0, 0), *margins, (0, 0)], constant_values=filler)
    shifts = []
    for offsets in itertools.product(*map(range, [0] * len(reach), reach, dilations)):
        ends = [n - r + o + 1 for n, r, o in zip(inputs.shape[1:-1], reach, offsets, strict=True)]
        limits = len(inputs), *ends, inputs.shape[-1]
        shifts.append(jax.lax.slice(inputs, (0, *offsets, 0), limits, (1, *layer.strides, 1)))
    return shifts


@jax.custom_vjp
def _product_by_example(patches: Any, matrix: Any) -> Any:
    """The matrix's gradient is small and sums over many rows, so one product would idle a GPU."""
    return patches @ matrix


def _product_gradients(operands: tuple[Any, Any], d_outputs: Any) -> tuple[Any, Any]:
    patches, matrix = operands
    rows, d_rows = (a.reshape(len(a), -1, a.shape[-1]) for a in (patches, d_outputs))
    # The barrier keeps XLA from making one product of them again.
    each = jax.lax.optimization_barrier(jnp.einsum("epk,epf->ekf", rows, d_rows))
    return d_outputs @ matrix.T, each.sum(0)


_product_by_example.defvjp(lambda a, b: (a @ b, (a, b)), _product_gradients)
