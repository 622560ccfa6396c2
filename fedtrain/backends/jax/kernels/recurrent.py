"""An LSTM and a GRU whose loops over time hold one small product each.

The input's product and the gradients of both kernels become large products outside the loops.
Sequences are time-major here, and the gates lie in Keras's order.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import keras
from jax.nn import sigmoid

_UNROLLED_ON_A_GPU = 8  # Time steps in one turn of a loop. More take long to compile.

# (what the inputs give, the last output times the recurrent kernel, states) -> states
Cell = Callable[[Any, Any, list[Any]], list[Any]]


def inner_loop(
    layer: Any, on_gpu: bool, sequences: Any, initial_state: Any, mask: Any, training: bool = False
) -> tuple[Any, Any, list[Any]]:
    """Stands in for the layer's method of this name."""
    cell = layer.cell
    tensor = functools.partial(keras.ops.convert_to_tensor, dtype=cell.compute_dtype)
    if training and cell.dropout:
        sequences *= cell.get_dropout_mask(sequences[:, 0])[:, None]
    direction = -1 if layer.go_backwards else 1
    gates = tensor(sequences).swapaxes(0, 1)[::direction] @ tensor(cell.kernel)
    # A GRU has a second bias, for the recurrent product.
    biases = [*tensor(cell.bias).reshape(-1, gates.shape[-1])] if cell.use_bias else []
    gates = gates + biases[0] if biases else gates
    live = None
    if masks := jax.tree.leaves(mask):
        live = masks[0].astype(bool).reshape(sequences.shape[:2]).T[::direction, :, None]
    hidden, states = _recur(
        _lstm if type(layer) is keras.layers.LSTM else _gru,
        _UNROLLED_ON_A_GPU if on_gpu else 1,
        (gates, live),
        [*map(tensor, initial_state)],
        tensor(cell.recurrent_kernel),
        biases[1] if len(biases) == 2 else None,
    )
    if live is not None:
        # A masked step repeats the output before it, and there is none before the first live one.
        hidden = jnp.where(live if layer.zero_output_for_mask else live.cumsum(0) > 0, hidden, 0)
    return hidden[-1], hidden.swapaxes(0, 1), states


def _lstm(from_inputs: Any, from_hidden: Any, states: list[Any]) -> list[Any]:
    i, f, g, o = jnp.split(from_inputs + from_hidden, 4, axis=-1)
    carry = sigmoid(f) * states[1] + sigmoid(i) * jnp.tanh(g)
    return [sigmoid(o) * jnp.tanh(carry), carry]


def _gru(from_inputs: Any, from_hidden: Any, states: list[Any]) -> list[Any]:
    (x_z, x_r, x_h), (h_z, h_r, h_h) = (jnp.split(a, 3, -1) for a in (from_inputs, from_hidden))
    kept = sigmoid(x_z + h_z)
    return [kept * states[0] + (1 - kept) * jnp.tanh(x_h + sigmoid(x_r + h_r) * h_h)]


def _step(cell: Cell, live: Any, from_inputs: Any, from_hidden: Any, states: list[Any]) -> Any:
    new = cell(from_inputs, from_hidden, states)
    return new if live is None else jax.tree.map(functools.partial(jnp.where, live), new, states)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _recur(cell: Cell, unroll: int, steps: Any, states: Any, kernel: Any, bias: Any) -> Any:
    """Returns every step's output and the last states. `steps` has the gates, and a mask."""
    return _forward(cell, unroll, steps, states, kernel, bias)[0]


def _forward(cell: Cell, unroll: int, steps: Any, states: Any, kernel: Any, bias: Any) -> Any:
    def turn(states: list[Any], step: Any) -> Any:
        from_inputs, live = step
        from_hidden = states[0] @ kernel if bias is None else states[0] @ kernel + bias
        return _step(cell, live, from_inputs, from_hidden, states), (from_hidden, states)

    last, (from_hidden, earlier) = jax.lax.scan(turn, states, steps, unroll=unroll)
    hidden = jnp.concatenate([earlier[0][1:], last[0][None]])
    return (hidden, last), (steps, from_hidden, earlier, kernel, bias)


def _backward(cell: Cell, unroll: int, kept: Any, gradients: Any) -> Any:
    (steps, from_hidden, earlier, kernel, bias), (d_hidden, d_last) = kept, gradients

    def turn(d_states: list[Any], step: Any) -> Any:
        (from_inputs, live), from_hidden, states, d_output = step
        _, pull_back = jax.vjp(
            functools.partial(_step, cell, live), from_inputs, from_hidden, states
        )
        d_inputs, d_product, d_states = pull_back([d_states[0] + d_output, *d_states[1:]])
        d_states[0] += d_product @ kernel.T
        return d_states, (None if cell is _lstm else d_inputs, d_product)  # An LSTM's are equal.

    d_first, (d_inputs, d_products) = jax.lax.scan(
        turn, d_last, (steps, from_hidden, earlier, d_hidden), reverse=True, unroll=unroll
    )
    d_kernel = jnp.einsum("teu,teg->ug", earlier[0], d_products)
    d_steps = d_products if d_inputs is None else d_inputs, None
    return d_steps, d_first, d_kernel, None if bias is None else d_products.sum((0, 1))


_recur.defvjp(_forward, _backward)
