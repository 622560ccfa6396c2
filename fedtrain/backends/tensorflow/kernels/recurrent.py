"""An LSTM and a GRU whose loops over time hold one small product each.

The input's product and the gradients of both kernels become large products outside the loops.
Sequences are time-major here, and the gates lie in Keras's order.
"""

from typing import Any

import keras
import tensorflow as tf

from fedtrain.backends.tensorflow.graphs import pad_rows, xla_function
from fedtrain.backends.tensorflow.internals import barrier
from fedtrain.backends.tensorflow.kernels.products import as_rows, over_rows, transposed
from fedtrain.core.state import Arrays

_VECTOR_LENGTH = 8
_CACHED_WEIGHTS = 1 << 17  # As many as stay in a core's own cache.


class _Lstm:
    """Its gates are input, forget, cell and output, and its states the output and the carry."""

    NUM_KEPT, NUM_PRODUCTS = 1, 1  # The lengths of those lists, in the results below.

    @staticmethod
    def step(from_inputs: Any, from_hidden: Any, states: Arrays) -> tuple[Arrays, Arrays]:
        """Returns the next states, and what `slopes` needs besides them."""
        units = states[0].shape[-1]
        # sigmoid(x) is (1 + tanh(x / 2)) / 2, so one loop that XLA vectorises serves all four.
        scale = _widened(tf.repeat([0.5, 0.5, 1.0, 0.5], units))[: from_hidden.shape[-1]]
        gates = scale * tf.tanh(scale * (from_inputs + from_hidden)) + (1 - scale)
        i, f, g, o = _apart(gates, units, 4)
        carry = f * states[1] + i * g
        return [o * tf.tanh(carry), carry], [gates]

    @staticmethod
    def slopes(kept: Arrays, before: Arrays, after: Arrays) -> Arrays:
        """Returns, for all steps at once, the factors by which `step_back` multiplies."""
        i, f, g, o = _apart(kept[0], before[0].shape[-1], 4)
        squashed = tf.tanh(after[1])
        by_gate = g * i * (1 - i), before[1] * f * (1 - f), i * (1 - g * g), squashed * o * (1 - o)
        return [tf.stack(by_gate, -2), o * (1 - squashed * squashed), f]

    @staticmethod
    def step_back(slopes: Arrays, d_after: Arrays) -> tuple[Arrays, Arrays]:
        """Returns the gradients of the products by gate, and of the states but through those.

        The input's product is the first and the recurrent one the last. Here one serves for both.
        """
        by_gate, by_carry, f = slopes
        d_h, d_c = d_after[0], d_after[1] + d_after[0] * by_carry
        is_output_gate = tf.range(4)[:, None] == 3
        return [by_gate * tf.where(is_output_gate, d_h[:, None], d_c[:, None])], [0.0, d_c * f]


class _Gru:
    """Likewise. Its gates are update, reset and candidate."""

    NUM_KEPT, NUM_PRODUCTS = 3, 2

    @staticmethod
    def step(from_inputs: Any, from_hidden: Any, states: Arrays) -> tuple[Arrays, Arrays]:
        units = states[0].shape[-1]
        gates = 0.5 * tf.tanh(0.5 * (from_inputs + from_hidden)[:, : 2 * units]) + 0.5
        z, r = _apart(gates, units, 2)
        remembered = _apart(from_hidden, units, 3)[2]
        n = tf.tanh(_apart(from_inputs, units, 3)[2] + r * remembered)
        return [z * states[0] + (1 - z) * n], [gates, remembered, n]

    @staticmethod
    def slopes(kept: Arrays, before: Arrays, after: Arrays) -> Arrays:
        gates, remembered, n = kept
        z, r = _apart(gates, n.shape[-1], 2)
        by_n = (1 - z) * (1 - n * n)
        by_gate = (before[0] - n) * z * (1 - z), by_n * remembered * r * (1 - r)
        return [tf.stack([*by_gate, by_n], -2), tf.stack([*by_gate, by_n * r], -2), z]

    @staticmethod
    def step_back(slopes: Arrays, d_after: Arrays) -> tuple[Arrays, Arrays]:
        (*by_product, z), (d_h,) = slopes, d_after
        return [by_gate * d_h[:, None] for by_gate in by_product], [d_h * z]


_CELLS = {keras.layers.LSTM: _Lstm, keras.layers.GRU: _Gru}


def inner_loop(
    layer: Any, sequences: tf.Tensor, initial_state: Any, mask: Any, training: bool = False
) -> tuple[tf.Tensor, tf.Tensor, Arrays]:
    """Stands in for the layer's method of this name."""
    cell = layer.cell
    if training and cell.dropout:
        sequences *= cell.get_dropout_mask(sequences[:, 0])[:, None]
    direction = -1 if layer.go_backwards else 1
    inputs, live = tf.transpose(sequences, [1, 0, 2])[::direction], None
    if (mask := tf.nest.flatten(mask)[0]) is not None:
        mask = tf.reshape(tf.cast(mask, tf.bool), tf.shape(sequences)[:2])
        live = tf.transpose(mask)[::direction, :, None]

    width = cell.kernel.shape[1]  # A GRU has a second bias, for the recurrent product.
    biases = tf.unstack(tf.reshape(cell.bias, [-1, width])) if cell.use_bias else [tf.zeros(width)]
    hidden, *last = _recur(
        _CELLS[type(layer)],
        None if live is None else pad_rows(live, 1),
        pad_rows(inputs, 1),
        [*map(pad_rows, tf.nest.flatten(initial_state))],
        [*map(tf.convert_to_tensor, (cell.kernel, cell.recurrent_kernel)), *biases],
    )
    rows = tf.shape(sequences)[0]
    outputs = tf.ensure_shape(hidden[:, :rows], [*inputs.shape[:2], cell.units])
    last = [tf.ensure_shape(state[:rows], outputs.shape[1:]) for state in last]
    if live is not None:
        # A masked step repeats the output before it, and there is none before the first live one.
        started = tf.cumsum(tf.cast(live, tf.int32)) > 0
        outputs *= tf.cast(live if layer.zero_output_for_mask else started, tf.float32)
    return outputs[-1], tf.transpose(outputs, [1, 0, 2]), last


def _recur(cell: Any, live: Any, *arguments: Any) -> Arrays:
    """Takes the inputs, first states and weights. Returns every output, and the last states."""

    @tf.custom_gradient
    def recur(*flat: tf.Tensor) -> Any:
        constants = tf.nest.pack_sequence_as(arguments, [*map(tf.stop_gradient, flat)])
        states, kept = _forward(cell, live, *constants)

        def gradient(d_hidden: tf.Tensor, *d_last: tf.Tensor) -> Arrays:
            found = _backward(cell, live, *constants, states, kept, d_hidden, [*d_last])
            return tf.nest.flatten(found)

        return [states[0], *(state[-1] for state in states)], gradient

    return recur(*tf.nest.flatten(arguments))


@xla_function
def _forward(cell: Any, live: Any, inputs: tf.Tensor, first: Arrays, weights: Arrays) -> Any:
    """Returns the states after each step, and what the cell keeps of each."""
    by_columns = _suits_columns(inputs, weights[1])
    kernel, recurrent, bias, *recurrent_bias = weights if by_columns else map(_widened, weights)
    if by_columns:
        recurrent = transposed(recurrent)
    from_inputs = tf.tensordot(inputs, kernel, 1) + bias
    steps = tf.shape(inputs)[0]

    def step(t: tf.Tensor, before: Arrays, records: Any) -> Any:
        from_hidden = sum(recurrent_bias, _times(before[0], recurrent, by_columns))
        after, kept = cell.step(from_inputs[t], from_hidden, before)
        after = _where_live(live, t, after, before)
        return (
            t + 1,
            after,
            tf.nest.map_structure(lambda r, v: r.write(t, v), records, (after, kept)),
        )

    records = _records(len(first), steps), _records(cell.NUM_KEPT, steps)
    *_, records = tf.while_loop(lambda t, *_: t < steps, step, (0, first, records))
    return tf.nest.map_structure(lambda record: record.stack(), records)


@xla_function
def _backward(cell: Any, live: Any, inputs: Any, first: Arrays, weights: Arrays, *rest: Any) -> Any:
    """Returns the gradients of the inputs, the first states and the weights."""
    after, kept, d_hidden, d_last = rest
    kernel, recurrent, *biases = weights
    width, steps = kernel.shape[1], tf.shape(inputs)[0]
    by_columns = _suits_columns(inputs, recurrent)
    back = recurrent if by_columns else transposed(_widened(recurrent))[:width]
    before = [tf.concat([a[None], b[:-1]], 0) for a, b in zip(first, after, strict=True)]
    slopes = cell.slopes(kept, before, after)

    def step(t: tf.Tensor, d_after: Arrays, records: Any) -> Any:
        d_after = [d_after[0] + d_hidden[t], *d_after[1:]]
        d_products, d_before = cell.step_back([slope[t] for slope in slopes], d_after)
        # Fused with the reshape, a loop would divide to find each value's gate.
        d_products = [tf.reshape(barrier(each), [-1, width]) for each in d_products]
        d_products = _where_live(live, t, d_products, [0.0] * len(d_products))
        d_before[0] += _times(d_products[-1], back, by_columns)
        records = [r.write(t, v) for r, v in zip(records, d_products, strict=True)]
        return t - 1, _where_live(live, t, d_before, d_after), records

    start = steps - 1, d_last, _records(cell.NUM_PRODUCTS, steps)
    _, d_first, records = tf.while_loop(lambda t, *_: t >= 0, step, start)
    d_products = [as_rows(record.stack()) for record in records]
    d_weights = [
        over_rows(as_rows(inputs), d_products[0]),
        over_rows(as_rows(before[0]), d_products[-1]),
        *(tf.reduce_sum(each, 0) for each in d_products[: len(biases)]),
    ]
    d_inputs = tf.reshape(tf.matmul(d_products[0], kernel, transpose_b=True), tf.shape(inputs))
    return d_inputs, d_first, d_weights


def _records(count: int, steps: tf.Tensor) -> list[tf.TensorArray]:
    return [tf.TensorArray(tf.float32, steps) for _ in range(count)]


def _where_live(live: Any, t: tf.Tensor, values: Arrays, others: Arrays) -> Arrays:
    if live is None:
        return values
    return [tf.where(live[t], *pair) for pair in zip(values, others, strict=True)]


def _suits_columns(inputs: tf.Tensor, recurrent: tf.Tensor) -> bool:
    """Tells whether the loop's products are faster with an example in each column."""
    rows = inputs.shape[1]
    fills_vectors = rows is not None and rows % _VECTOR_LENGTH == 0
    return fills_vectors and recurrent.shape.num_elements() > _CACHED_WEIGHTS


def _times(rows: tf.Tensor, matrix: tf.Tensor, by_columns: bool) -> tf.Tensor:
    """`by_columns` takes the matrix transposed. On the left, it is read in order and not copied."""
    return transposed(barrier(matrix @ transposed(rows))) if by_columns else rows @ matrix


def _widened(matrix: tf.Tensor) -> tf.Tensor:
    """Adds a cache line to each row. Rows a power of two apart would evict one another."""
    return tf.pad(matrix, [[0, 0]] * (matrix.shape.rank - 1) + [[0, 16]])


def _apart(gates: tf.Tensor, units: int, count: int) -> Arrays:
    return [gates[..., start : start + units] for start in range(0, count * units, units)]
