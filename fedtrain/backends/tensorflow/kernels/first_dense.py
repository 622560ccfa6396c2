"""Plain SGD on a first Dense layer, several steps to one pass over its kernel.

A small batch spends its time reading and writing the kernel, not multiplying. But the layer's
inputs X do not depend on the weights, and its SGD steps add up to `X.T @ changes`, where a row of
`changes` is minus the rate times the gradient of that example's product. So at any step

    x @ kernel_now = x @ kernel_before + (x @ X.T) @ changes

and a window of steps needs three large products in place of two small ones and a sum each.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from fedtrain.algorithms.work import Tensors
from fedtrain.backends.pure_model import PureModel
from fedtrain.backends.steps import Progress
from fedtrain.backends.tensorflow import graphs

_MOST_ROWS = 64  # In a window. `X @ X.T` grows with its square.
_FEWEST_INPUTS = 2 * _MOST_ROWS  # A smaller kernel is no dearer than the window's own products.
_FIXED_LAYERS = (keras.layers.Flatten, keras.layers.Reshape, keras.layers.Rescaling)


class FirstDense:
    """The Dense layer that reads a model's input. Use `find`."""

    def __init__(self, model: PureModel, before: list[Any], layer: Any, batch_size: int) -> None:
        self._before, self._layer = before, layer
        self._position = next(i for i, v in enumerate(model.trainable) if v is layer.kernel)
        # Stands in the kernel's place and is added to the product, so SGD turns zeros into changes.
        self._probe = keras.Variable("zeros", (batch_size, layer.units), "float32")
        self.model = copy.copy(model)
        self.model.trainable = self.with_slot(model.trainable, self._probe)
        self.window_steps = 1 << (_MOST_ROWS // batch_size).bit_length() - 1

    @classmethod
    def find(cls, model: PureModel, batch_size: int) -> "FirstDense | None":
        """Takes a model of stock layers, and returns None unless the method is exact and faster."""
        chain = _chain_from_input(model.model)
        first = next((i for i, layer in enumerate(chain) if type(layer) not in _FIXED_LAYERS), 0)
        if not chain or type(chain[first]) is not keras.layers.Dense:
            return None
        layer = chain[first]
        applies = (
            2 * batch_size <= _MOST_ROWS
            and len(layer.input.shape) == 2
            and layer.input.shape[1] >= _FEWEST_INPUTS
            and layer.dtype_policy.name == "float32"
            and any(variable is layer.kernel for variable in model.trainable)
            and not (layer.kernel.regularizer or layer.kernel.constraint)
        )
        return cls(model, chain[:first], layer, batch_size) if applies else None

    def inputs(self, x: Any) -> tf.Tensor:
        """Returns what the layer reads, given the model's inputs."""
        x = tf.cast(tf.nest.flatten(x)[0], tf.float32)
        for layer in self._before:
            x = layer(x)
        return x

    def slot(self, trainable: Tensors) -> Any:
        """Returns what stands in the kernel's place."""
        return trainable[self._position]

    def with_slot(self, trainable: Tensors, value: Any = None) -> Tensors:
        """Puts a value in the kernel's place; by default the zeros that a step starts from."""
        value = tf.zeros(self._probe.shape) if value is None else value
        return [*trainable[: self._position], value, *trainable[self._position + 1 :]]

    def run_window(
        self,
        step: Callable[[tf.Tensor, Progress], Progress],
        inputs: tf.Tensor,
        products: tf.Tensor,
        num_steps: tf.Tensor,
        progress: Progress,
    ) -> tuple[Progress, tf.Tensor]:
        """Applies `step(index, progress)`, which must train `self.model`, to each batch in turn.

        `products` is `inputs @ kernel`. Returns the progress without its kernel, and the changes.
        """
        size, units = self._probe.shape
        products = tf.reshape(products, [-1, size, units])
        overlaps = tf.matmul(inputs, inputs, transpose_b=True)
        overlaps = tf.reshape(overlaps, [-1, size, tf.shape(inputs)[0]])

        def emptied(progress: Progress) -> Progress:
            return progress._replace(trainable=self.with_slot(progress.trainable))

        def advance(index: tf.Tensor, so_far: tuple[Progress, tf.Tensor]) -> Any:
            progress, changes = so_far
            product = products[index] + overlaps[index] @ tf.reshape(changes, [-1, units])
            with self._product_given(product):
                progress = step(index, emptied(progress))
            return emptied(progress), graphs.with_row(changes, index, self.slot(progress.trainable))

        start = emptied(progress), tf.zeros_like(products)
        progress, changes = graphs.repeat(advance, 0, num_steps, start)
        return progress, tf.reshape(changes, [-1, units])

    def change_of_kernel(self, inputs: tf.Tensor, changes: tf.Tensor) -> tf.Tensor:
        return tf.matmul(inputs, tf.reshape(changes, [-1, self._layer.units]), transpose_a=True)

    @contextlib.contextmanager
    def _product_given(self, product: tf.Tensor) -> Iterator[None]:
        layer = self._layer
        bias = layer.bias if layer.use_bias else 0.0
        vars(layer)["call"] = lambda *_, **__: layer.activation(product + self._probe + bias)
        try:
            yield
        finally:
            del vars(layer)["call"]


def _chain_from_input(model: Any) -> list[Any]:
    """Returns the leading layers that each run once, on nothing but the output of the last."""
    graph = getattr(model, "_functional", model)
    if len(getattr(graph, "inputs", ())) != 1:
        return []
    depths = sorted(graph._nodes_by_depth, reverse=True)
    nodes = [node for depth in depths for node in graph._nodes_by_depth[depth]]
    operations = [node.operation for node in nodes]
    everywhere = [
        inner for layer in model.layers for inner in layer._flatten_layers(include_self=False)
    ]
    chain, tensor = [], graph.inputs[0]
    for node in nodes[1:]:
        reads_last = len(node.input_tensors) == 1 and node.input_tensors[0] is tensor
        if not reads_last or (operations + everywhere).count(node.operation) > 1:
            break
        chain.append(node.operation)
        tensor = node.outputs[0]
    return chain
