"""The optimizers of the TFF environment as our update rules. Each keeps its own rate."""

from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from fedtrain.core.errors import UsageError
from fedtrain.core.state import Arrays
from fedtrain.models import keras_internals
from fedtrain.optimizers.flars import FLARS
from fedtrain.optimizers.rules import Optimizer


def adapt(optimizer: Any) -> tuple[Optimizer, float]:
    """Returns a TFF or Keras 2 optimizer as an update rule, and the rate that it starts with."""
    if isinstance(optimizer, FLARS):
        return optimizer, optimizer.learning_rate
    if isinstance(optimizer, tff.learning.optimizers.Optimizer):
        state = optimizer.initialize([tf.TensorSpec([1])])
        state = state if isinstance(state, dict) else {}
        scheduled = state.get("optimizer", state)
        return _TffOptimizer(optimizer), float(scheduled.get("learning_rate", 0))
    if isinstance(optimizer, tf.keras.optimizers.Optimizer | tf.keras.optimizers.legacy.Optimizer):
        rate = optimizer.learning_rate
        return _KerasOptimizer(optimizer), float(rate(0) if callable(rate) else rate)
    raise UsageError(
        f"{optimizer!r} is not an optimizer. Give a Keras optimizer, one of "
        "tff.learning.optimizers or, for the server, fedtrain.optimizers.FLARS(1.0)."
    )


def _like(weights: Arrays, result: Any) -> Any:
    """The server works on arrays, and a client's traced step on tensors."""
    if isinstance(weights[0], np.ndarray):
        return tf.nest.map_structure(lambda v: np.array(tf.convert_to_tensor(v).numpy()), result)
    return result


class _TffOptimizer(Optimizer):
    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer

    def initialize(self, weights: Arrays) -> Any:
        specs = [tf.TensorSpec(weight.shape, weight.dtype) for weight in weights]
        return _like(weights, self._optimizer.initialize(specs))

    def next(
        self, state: Any, weights: Arrays, gradients: Arrays, learning_rate: Any
    ) -> tuple[Any, Arrays]:
        tensors = tf.nest.map_structure(tf.convert_to_tensor, (state, weights, gradients))
        return _like(weights, self._optimizer.next(*tensors))


class _KerasOptimizer(Optimizer):
    """Keras 2's optimizers work on variables only, so values pass through a private set."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = type(optimizer).from_config(optimizer.get_config())
        self._weights: list[Any] = []
        self._initial_state: list[np.ndarray] = []

    def initialize(self, weights: Arrays) -> list[np.ndarray]:
        if not self._weights:
            self._weights = [tf.Variable(weight) for weight in weights]
            keras_internals.build_keras_2_optimizer(self._optimizer, self._weights)
            self._initial_state = _like(weights, list(self._optimizer.variables()))
        return self._initial_state

    def next(
        self, state: Any, weights: Arrays, gradients: Arrays, learning_rate: Any
    ) -> tuple[Any, Arrays]:
        variables = (list(self._optimizer.variables()), self._weights)
        tf.nest.map_structure(lambda old, new: old.assign(new), variables, (state, weights))
        gradients = [tf.convert_to_tensor(gradient) for gradient in gradients]
        self._optimizer.apply_gradients(zip(gradients, self._weights, strict=True))
        return _like(weights, tf.nest.map_structure(tf.identity, variables))
