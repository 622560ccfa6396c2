"""Plain SGD on a first Dense layer, with one pass over its kernel for a group of steps.

A small batch spends its time reading and writing the kernel, not multiplying. But the layer's
inputs X do not depend on the weights, and its SGD steps add up to `X.T @ changes`, where a row of
`changes` is minus the rate times the gradient of that example's product. So at any step

    x @ kernel_now = x @ kernel_before + (x @ X.T) @ changes

and a group of steps needs three large products in place of two small ones and a sum each.
"""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from fedtrain.algorithms.aggregators.base import Sizes
from fedtrain.backends.blocks import MOST_CLIENTS
from fedtrain.backends.steps import LocalState, LocalSteps, ServerMessage
from fedtrain.backends.tensorflow import graphs, internals, xla_rule
from fedtrain.backends.tensorflow.block import (
    BlockFunction,
    BlockTotals,
    StackedBatches,
    at,
)
from fedtrain.backends.tensorflow.block_data import BlockData, EachClient
from fedtrain.core.state import Arrays
from fedtrain.data.clients import Examples, arrays_of
from fedtrain.models import keras_internals

_MOST_ROWS = 64  # In a group of steps. `X @ X.T` grows with its square.
_FEWEST_INPUTS = 2 * _MOST_ROWS  # A smaller kernel is no dearer than the group's own products.
_FIXED_LAYERS = (keras.layers.Flatten, keras.layers.Reshape, keras.layers.Rescaling)


class FirstDenseBlockFunction(BlockFunction):
    """Gives what a `BlockFunction` does, within rounding. Use `find`."""

    def __init__(
        self, steps: LocalSteps, examples: Examples, measures: Sizes, before: list[Any], layer: Any
    ) -> None:
        super().__init__(steps, examples, measures)
        self._before, self._layer = before, layer
        size, trainable = steps.setup.local.batch_size, steps.model.trainable
        self._group_length = 1 << (_MOST_ROWS // size).bit_length() - 1
        self._position = next(i for i, variable in enumerate(trainable) if variable is layer.kernel)
        # It takes the kernel's place among the weights, and is added to the layer's product.
        # Each step starts it at zero, so SGD leaves that step's `changes` in it.
        self._offset = keras.Variable("zeros", (size, layer.units), "float32")
        model = copy.copy(steps.model)
        model.trainable = self._with_kernel(trainable, self._offset)
        self._offset_steps = dataclasses.replace(steps, model=model)

    @classmethod
    def find(
        cls, steps: LocalSteps, examples: Examples, measures: Sizes
    ) -> "FirstDenseBlockFunction | None":
        """Returns None unless the method is exact and faster."""
        model, size = steps.model.model, steps.setup.local.batch_size
        if not steps.is_plain_sgd or not xla_rule.uses_xla(model, size):
            return None
        chain = _chain_from_input(model)
        first = next((i for i, layer in enumerate(chain) if type(layer) not in _FIXED_LAYERS), 0)
        if not chain or type(chain[first]) is not keras.layers.Dense:
            return None
        layer = chain[first]
        applies = (
            2 * size <= _MOST_ROWS
            and len(layer.input.shape) == 2
            and layer.input.shape[1] >= _FEWEST_INPUTS
            and [array.ndim for array in arrays_of(examples[0])] == [len(model.inputs[0].shape)]
            and all(each.dtype_policy.name == "float32" for each in chain[: first + 1])
            and any(variable is layer.kernel for variable in steps.model.trainable)
            and not (layer.kernel.regularizer or layer.kernel.constraint)
            # Anything else that read the kernel would be given the offset in its place.
            and not _is_an_argument(layer.kernel, model)
            and _num_owners(layer.kernel, model) == 1
            and xla_rule.has_only_stock_parts(model)
        )
        return cls(steps, examples, measures, chain[:first], layer) if applies else None

    def _graph_code_for(self, data: BlockData) -> Callable[..., BlockTotals]:
        can_share_kernel = (
            self._are_small(data.clients)
            and not self._measures.entry  # That needs each client's own kernel.
            and len(data.clients.weight) >= MOST_CLIENTS // 2
            and data.clients.num_steps.max() <= self._group_length
        )
        return self._train_on_one_kernel if can_share_kernel else super()._graph_code_for(data)

    def _run_steps(
        self,
        message: ServerMessage,
        local: LocalState,
        batches: StackedBatches,
        num_steps: tf.Tensor,
    ) -> LocalState:
        length = tf.minimum(self._group_length, tf.size(batches.num_rows))
        groups = tf.nest.map_structure(
            lambda array: tf.reshape(array, [-1, length, *array.shape[1:]]), batches
        )

        def group(index: tf.Tensor, local: LocalState) -> LocalState:
            batches = at(groups, index)
            x, kernel = self._inputs(batches), local.trainable[self._position]
            count = tf.minimum(length, num_steps - index * length)
            local, changes = self._run_group(message, batches, x, x @ kernel, count, local)
            kernel += self._change_of_kernel(x, changes)
            return local._replace(trainable=self._with_kernel(local.trainable, kernel))

        return graphs.repeat(group, 0, -(-num_steps // length), local)

    def _train_on_one_kernel(self, message: ServerMessage, data: BlockData) -> BlockTotals:
        """For a block of clients whose steps each fit in one group."""
        return self._in_one_call(self._run_small_clients, message, data)

    def _run_small_clients(
        self, message: ServerMessage, batches: StackedBatches, clients: EachClient, count: tf.Tensor
    ) -> BlockTotals:
        """Every client starts from the server's kernel, so none needs a copy of it.

        One product gives all their first outputs, and another the sum of their kernels' changes.
        """
        x, kernel = self._inputs(batches), message.trainable[self._position]
        inputs = tf.reshape(x, [MOST_CLIENTS, -1, x.shape[-1]])
        products = tf.reshape(x @ kernel, [MOST_CLIENTS, -1, kernel.shape[-1]])
        message = message._replace(trainable=self._with_kernel(message.trainable))

        def client(index: tf.Tensor, so_far: tuple[Any, ...]) -> Any:
            totals, outcomes, all_changes = so_far
            each = at(clients, index)
            local = self._steps.start(message, each.dropout_key)
            local, changes = self._run_group(
                message, at(batches, index), inputs[index], products[index], each.num_steps, local
            )
            squares = _squares_of_product(inputs[index], changes) if self._measures.norm else 0.0
            own, outcome = self._weighted(message, local, each, squares)
            changes *= tf.cast(self._share(each, outcome), tf.float32)
            return (
                tf.nest.map_structure(tf.add, totals, own),
                internals.with_row(outcomes, index, outcome),
                internals.with_row(all_changes, index, changes),
            )

        start = *self._no_clients(message, MOST_CLIENTS), tf.zeros_like(products)
        totals, outcomes, changes = graphs.repeat(client, 0, count, start)
        delta = self._with_kernel(totals.delta, self._change_of_kernel(x, changes))
        return BlockTotals(totals._replace(delta=delta), outcomes)

    def _run_group(
        self,
        message: ServerMessage,
        batches: StackedBatches,
        inputs: tf.Tensor,
        products: tf.Tensor,
        num_steps: tf.Tensor,
        local: LocalState,
    ) -> tuple[LocalState, tf.Tensor]:
        """`products` is `inputs @ kernel`. Returns the state less its kernel, and the changes."""
        size, units = self._offset.shape
        products = tf.reshape(products, [-1, size, units])
        overlaps = tf.matmul(inputs, inputs, transpose_b=True)
        overlaps = tf.reshape(overlaps, [-1, size, tf.shape(inputs)[0]])

        def without_kernel(local: LocalState) -> LocalState:
            return local._replace(trainable=self._with_kernel(local.trainable))

        def step(index: tf.Tensor, so_far: tuple[LocalState, tf.Tensor]) -> Any:
            local, changes = so_far
            product = products[index] + overlaps[index] @ tf.reshape(changes, [-1, units])
            with self._product_given(product):
                local = self._step(
                    self._offset_steps, message, batches, index, without_kernel(local)
                )
            changes = internals.with_row(changes, index, local.trainable[self._position])
            return without_kernel(local), changes

        start = without_kernel(local), tf.zeros_like(products)
        local, changes = graphs.repeat(step, 0, num_steps, start)
        return local, tf.reshape(changes, [-1, units])

    def _inputs(self, batches: StackedBatches) -> tf.Tensor:
        """Returns what the layer reads."""
        x = tf.cast(tf.nest.flatten(self._shaped(batches.examples)[0])[0], tf.float32)
        for layer in self._before:
            x = layer(x)
        return x

    def _with_kernel(self, trainable: Arrays, value: Any = None) -> Arrays:
        """Puts a value in the kernel's place; by default the zeros that the offset starts from."""
        value = tf.zeros(self._offset.shape) if value is None else value
        return [*trainable[: self._position], value, *trainable[self._position + 1 :]]

    def _change_of_kernel(self, inputs: tf.Tensor, changes: tf.Tensor) -> tf.Tensor:
        return tf.matmul(inputs, tf.reshape(changes, [-1, self._layer.units]), transpose_a=True)

    @contextlib.contextmanager
    def _product_given(self, product: tf.Tensor) -> Iterator[None]:
        layer = self._layer
        bias = layer.bias if layer.use_bias else 0.0
        vars(layer)["call"] = lambda *_, **__: layer.activation(product + self._offset + bias)
        try:
            yield
        finally:
            del vars(layer)["call"]


def _squares_of_product(inputs: tf.Tensor, changes: tf.Tensor) -> tf.Tensor:
    """Returns the sum of the squares of `inputs.T @ changes`, without that large product.

    It is in float64, since the terms cancel where examples are alike.
    """
    left, right = (tf.cast(rows, tf.float64) for rows in (inputs, changes))
    terms = tf.matmul(left, left, transpose_b=True) * tf.matmul(right, right, transpose_b=True)
    return tf.abs(tf.reduce_sum(terms))


def _chain_from_input(model: Any) -> list[Any]:
    """Returns the leading layers that each run once, on nothing but the output of the last."""
    nodes = keras_internals.graph_nodes(model)
    if not nodes or len(model.inputs) != 1:
        return []
    operations = [node.operation for node in nodes]
    nested = [
        inner
        for layer in model.layers
        for inner in keras_internals.all_layers(layer, include_self=False)
    ]
    chain, tensor = [], model.inputs[0]
    for node in nodes[1:]:
        reads_last = len(node.input_tensors) == 1 and node.input_tensors[0] is tensor
        if not reads_last or (operations + nested).count(node.operation) > 1:
            break
        chain.append(node.operation)
        tensor = node.outputs[0]
    return chain


def _num_owners(variable: Any, model: Any) -> int:
    layers = keras_internals.all_layers(model)
    return sum(any(value is variable for value in vars(layer).values()) for layer in layers)


def _is_an_argument(variable: Any, model: Any) -> bool:
    """Whether an operation of `keras.ops` reads the variable, as in a tied decoder."""
    return any(
        argument is variable
        for layer in keras_internals.all_layers(model)
        for node in keras_internals.graph_nodes(layer) or ()
        for argument in keras.tree.flatten((node.arguments.args, node.arguments.kwargs))
    )
