"""An LSTM whose loops over time hold one small product each.

The input's product and the gradients of both kernels become large products outside the loops.
Sequences are time-major here, and the gates lie in Keras's order: input, forget, cell, output.
"""

from typing import Any

import keras
import tensorflow as tf

from fedtrain.backends.tensorflow.graphs import pad_rows, xla_function


def covers(layer: Any) -> bool:
    cell = layer.cell
    return (
        cell.activation is keras.activations.tanh
        and cell.recurrent_activation is keras.activations.sigmoid
        and not (cell.recurrent_dropout or layer.stateful)
        and (cell.implementation == 2 or not cell.dropout)
    )


def inner_loop(
    layer: Any, sequences: tf.Tensor, initial_state: Any, mask: Any, training: bool = False
) -> tuple[tf.Tensor, tf.Tensor, list[tf.Tensor]]:
    """Stands in for `keras.layers.LSTM.inner_loop`."""
    cell = layer.cell
    if training and cell.dropout:
        sequences *= cell.get_dropout_mask(sequences[:, 0])[:, None]
    mask = tf.nest.flatten(mask)[0]
    inputs = tf.transpose(sequences, [1, 0, 2])
    live = tf.ones_like(inputs[..., :1], tf.bool)
    if mask is not None:
        live = tf.transpose(tf.reshape(tf.cast(mask, tf.bool), tf.shape(sequences)[:2]))[..., None]
    if layer.go_backwards:
        inputs, live = inputs[::-1], live[::-1]

    rows = tf.shape(sequences)[0]
    bias = cell.bias if cell.use_bias else tf.zeros(4 * cell.units)
    weights = cell.kernel, cell.recurrent_kernel, bias
    padded = [pad_rows(inputs, 1), pad_rows(live, 1), *map(pad_rows, initial_state)]
    hidden, carry = _recur(*padded, *map(tf.convert_to_tensor, weights))
    outputs = hidden = tf.ensure_shape(hidden[:, :rows], [*inputs.shape[:2], cell.units])
    carry = tf.ensure_shape(carry[:rows], hidden.shape[1:])
    if mask is not None:
        # A masked step repeats the output before it, and there is none before the first live one.
        started = tf.cumsum(tf.cast(live, tf.int32)) > 0
        outputs = hidden * tf.cast(live if layer.zero_output_for_mask else started, tf.float32)
    return outputs[-1], tf.transpose(outputs, [1, 0, 2]), [hidden[-1], carry]


@tf.custom_gradient
def _recur(*arguments: tf.Tensor) -> Any:
    """Returns every step's hidden state and the last carry."""
    constants = [tf.stop_gradient(argument) for argument in arguments]
    hidden, carries, gates = _forward(*constants)

    def gradient(d_hidden: tf.Tensor, d_carry: tf.Tensor) -> Any:
        *given, recurrent, _ = constants
        back = tf.transpose(recurrent)  # XLA takes several times as long over this.
        d_inputs, *others = _backward(*given, back, hidden, carries, gates, d_hidden, d_carry)
        return d_inputs, None, *others

    return (hidden, carries[-1]), gradient


@xla_function
def _forward(inputs: Any, live: Any, h: Any, c: Any, kernel: Any, recurrent: Any, bias: Any) -> Any:
    units, steps = h.shape[-1], tf.shape(inputs)[0]
    kernel, recurrent, bias = map(_widened, (kernel, recurrent, bias))
    from_inputs = tf.tensordot(inputs, kernel, 1) + bias
    # sigmoid(x) is (1 + tanh(x / 2)) / 2, so one loop that XLA vectorises serves all four gates.
    scale = _widened(tf.repeat([0.5, 0.5, 1.0, 0.5], units))

    def step(t: tf.Tensor, h: tf.Tensor, c: tf.Tensor, records: list[tf.TensorArray]) -> Any:
        gates = scale * tf.tanh(scale * (from_inputs[t] + h @ recurrent)) + (1 - scale)
        i, f, g, o = _apart(gates, units)
        c = tf.where(live[t], f * c + i * g, c)
        h = tf.where(live[t], o * tf.tanh(c), h)
        return t + 1, h, c, [r.write(t, v) for r, v in zip(records, (h, c, gates), strict=True)]

    records = [tf.TensorArray(tf.float32, steps) for _ in range(3)]
    *_, records = tf.while_loop(lambda t, *_: t < steps, step, (0, h, c, records))
    return [record.stack() for record in records]


@xla_function
def _backward(*arguments: Any) -> Any:
    inputs, live, h0, c0, kernel, back, hidden, carries, gates, d_hidden, d_c = arguments
    units, steps = h0.shape[-1], tf.shape(inputs)[0]
    earlier_hidden = tf.concat([h0[None], hidden[:-1]], 0)
    earlier_carries = tf.concat([c0[None], carries[:-1]], 0)

    def step(t: tf.Tensor, d_h: Any, d_c: Any, back: Any, record: tf.TensorArray) -> Any:
        i, f, g, o = _apart(gates[t], units)
        squashed = tf.tanh(carries[t])
        d_h += d_hidden[t]
        d_new_c = d_c + d_h * o * (1 - squashed * squashed)
        parts = [
            d_new_c * g * i * (1 - i),
            d_new_c * earlier_carries[t] * f * (1 - f),
            d_new_c * i * (1 - g * g),
            d_h * squashed * o * (1 - o),
        ]
        d_gates = tf.concat([tf.where(live[t], part, 0.0) for part in parts], 1)
        d_h = tf.where(live[t], (d_gates @ back)[:, :units], d_h)
        d_c = tf.where(live[t], d_new_c * f, d_c)
        return t - 1, d_h, d_c, back, record.write(t, _widened(d_gates))

    start = steps - 1, tf.zeros_like(h0), d_c, _widened(back), tf.TensorArray(tf.float32, steps)
    _, d_h0, d_c0, _, record = tf.while_loop(lambda t, *_: t >= 0, step, start)
    d_gates = record.stack()
    over_rows = [[0, 1], [0, 1]]
    d_weights = (
        tf.tensordot(inputs, d_gates, over_rows),
        tf.tensordot(earlier_hidden, d_gates, over_rows),
        tf.reduce_sum(d_gates, [0, 1]),
    )
    d_inputs = tf.tensordot(d_gates, _widened(kernel), [[2], [1]])
    return d_inputs, d_h0, d_c0, *(gradient[..., : 4 * units] for gradient in d_weights)


def _widened(matrix: tf.Tensor) -> tf.Tensor:
    """Adds a cache line to each row. Rows a power of two apart would evict one another."""
    return tf.pad(matrix, [[0, 0]] * (matrix.shape.rank - 1) + [[0, 16]])


def _apart(gates: tf.Tensor, units: int) -> list[tf.Tensor]:
    return [gates[:, start : start + units] for start in range(0, 4 * units, units)]
