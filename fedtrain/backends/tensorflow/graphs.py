"""Helpers for building TensorFlow graphs and deciding how to run them."""

import collections
import contextlib
import logging
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from fedtrain.backends.batching import MOST_PADDING_BYTES
from fedtrain.backends.tensorflow import internals
from fedtrain.core.state import Arrays

_ONE_THREAD = "SINGLE_THREADED_EXECUTOR"
_CALLS_BY_DEVICE: collections.Counter[str] = collections.Counter()
_CALLS_LOCK = threading.Lock()


class Function:
    """A function traced once for nests of tensor specs. Where it can, a call keeps to one thread.

    One that `convolves` cannot: only the usual executor gives a loop oneDNN's convolutions.
    """

    def __init__(self, function: Callable[..., Any], *specs: Any, convolves: bool = False) -> None:
        executor = None if convolves or has_gpu() else _ONE_THREAD
        flat = tf.function(
            lambda *flat: function(*tf.nest.pack_sequence_as(specs, flat)), autograph=False
        )
        # Traced under the single-threaded executor, loops take a form that either one can run.
        with tf.experimental.function_executor_type(executor):
            self._concrete = flat.get_concrete_function(*tf.nest.flatten(specs))
        graph = self._concrete.graph.as_graph_def()
        nodes = [*graph.node, *(node for body in graph.library.function for node in body.node_def)]
        _warn_of_unseeded_randomness(nodes)
        self._executor = None if any(map(_waits_for_pool, nodes)) else executor

    def __call__(self, *nests: Any) -> Any:
        """Takes tensors that fit the specs, which is not checked."""
        with _least_busy_device(), tf.experimental.function_executor_type(self._executor):
            captures = self._concrete.captured_inputs
            return internals.call_unchecked(self._concrete, tf.nest.flatten(nests), captures)


def has_gpu() -> bool:
    return bool(tf.config.get_visible_devices("GPU"))


@contextlib.contextmanager
def _least_busy_device() -> Iterator[None]:
    """Places a call on a GPU if there is one, else on one of the CPU's logical devices."""
    devices = tf.config.list_logical_devices("GPU" if has_gpu() else "CPU")
    with _CALLS_LOCK:
        name = min((device.name for device in devices), key=_CALLS_BY_DEVICE.__getitem__)
        _CALLS_BY_DEVICE[name] += 1
    try:
        with tf.device(name):
            yield
    finally:
        with _CALLS_LOCK:
            _CALLS_BY_DEVICE[name] -= 1


def xla_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a part of a graph that XLA compiles, once for each shape that it meets."""
    return tf.function(function, jit_compile=True, autograph=False)


def pad_rows(tensor: tf.Tensor, axis: int = 0) -> tf.Tensor:
    """Pads an axis to 4, 8, ..., 32, 40, 48, ..., so that XLA meets few shapes and few zeros."""
    if internals.is_in_xla():  # The shape is fixed already.
        return tensor
    row = [length or 1 for i, length in enumerate(tensor.shape) if i != axis]
    if math.prod(row) * tensor.dtype.size > MOST_PADDING_BYTES // 4:  # Compiling is the less dear.
        return tensor
    size = tf.shape(tensor)[axis]
    doublings = tf.reduce_sum(tf.cast(size > 32 << np.arange(26, dtype=np.int32), tf.int32))
    extra = -size % tf.bitwise.left_shift(4, doublings)
    padded = tf.pad(tensor, [[0, extra if i == axis else 0] for i in range(tensor.shape.rank)])
    padded.set_shape([None if i == axis else length for i, length in enumerate(tensor.shape)])
    return padded


def num_rows(tensor: tf.Tensor) -> Any:
    return tf.shape(tensor)[0] if tensor.shape[0] is None else tensor.shape[0]


def leading(tensor: tf.Tensor, *sizes: Any) -> tf.Tensor:
    """Cuts padding off. Where there is none, this and its gradient copy nothing, unlike `[:n]`."""
    sizes += tuple(tensor.shape[len(sizes) :])
    cut = tf.slice(tensor, [0] * len(sizes), sizes)
    cut.set_shape([size if isinstance(size, int) else None for size in sizes])
    return cut


def repeat(body: Callable[[tf.Tensor, Any], Any], start: Any, end: Any, value: Any) -> Any:
    """Applies `body(index, value)` for each index of a range, as a loop of the graph."""

    def advance(index: tf.Tensor, flat: Arrays) -> tuple[tf.Tensor, Arrays]:
        new = tf.nest.flatten(body(index, tf.nest.pack_sequence_as(value, flat)))
        return index + 1, [_like(*pair) for pair in zip(new, flat, strict=True)]

    _, flat = tf.while_loop(
        lambda index, _: index < end,
        advance,
        (start, tf.nest.flatten(value)),
        parallel_iterations=1,
    )
    return tf.nest.pack_sequence_as(value, flat)


def _like(new: Any, old: tf.Tensor) -> tf.Tensor:
    new = tf.cast(new, old.dtype)
    new.set_shape(old.shape)
    return new


def _waits_for_pool(node: Any) -> bool:
    """Finds branches and nested functions, for which the single-threaded executor is not safe.

    It blocks while they wait for the shared pool, and each of the pool's threads may run a client.
    """
    calls = any(value.HasField("func") or value.list.func for value in node.attr.values())
    return calls and not internals.is_xla_call(node) and node.op not in ("While", "StatelessWhile")


def _warn_of_unseeded_randomness(operations: list[Any]) -> None:
    if any(node.op.startswith(("Random", "TruncatedNormal", "Multinomial")) for node in operations):
        logging.getLogger(__name__).warning(
            "The model draws from tf.random, which cannot be seeded by round, so a resumed run "
            "will differ from an unbroken one. Draw from keras.random instead."
        )
