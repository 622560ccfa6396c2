"""Any Keras optimizer as a `StatelessOptimizer`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fedtrain.algorithms.work import Tensors
from fedtrain.core.errors import UsageError
from fedtrain.models.building import KERAS_LOCK


class KerasOptimizer:
    """Runs a copy of a Keras 3 optimizer on given values. The state is the list of its variables.

    It takes an optimizer, or its serialized form `{"class_name": "Adam", "config": {...}}`.
    An optimizer with a Keras learning-rate schedule keeps it, and ignores the rate given to `next`.
    """

    def __init__(self, optimizer: Any) -> None:
        if not isinstance(optimizer, Mapping):
            optimizer = {"class": type(optimizer), "config": optimizer.get_config()}
        self._description = optimizer
        self._built: tuple[Any, list[Any]] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {"_description": self._description, "_built": None}

    def initialize(self, weights: Tensors) -> list[np.ndarray]:
        optimizer, _ = self._build(weights)
        return [np.asarray(variable.numpy()) for variable in optimizer.variables]

    def next(
        self, state: Any, weights: Tensors, gradients: Tensors, learning_rate: Any
    ) -> tuple[Any, Tensors]:
        import keras
        import tensorflow as tf

        optimizer, variables = self._build(weights)
        values = zip([*optimizer.variables, *variables], [*state, *weights], strict=True)
        with keras.StatelessScope(list(values)) as scope:
            if isinstance(optimizer._learning_rate, keras.Variable):
                optimizer._learning_rate.assign(learning_rate)
            optimizer.apply([tf.convert_to_tensor(gradient) for gradient in gradients], variables)
        new = tf.nest.map_structure(scope.get_current_value, (list(optimizer.variables), variables))
        if isinstance(weights[0], np.ndarray):
            return tf.nest.map_structure(lambda tensor: np.asarray(tensor.numpy()), new)
        return new

    def _build(self, weights: Tensors) -> tuple[Any, list[Any]]:
        import keras
        import tensorflow as tf

        with KERAS_LOCK, tf.init_scope():
            shapes = [tuple(weight.shape) for weight in weights]
            if self._built is None or [tuple(v.shape) for v in self._built[1]] != shapes:
                optimizer = _stateless_copy(self._description)
                variables = [
                    keras.Variable("zeros", shape, tf.as_dtype(weight.dtype).name)
                    for shape, weight in zip(shapes, weights, strict=True)
                ]
                optimizer.build(variables)
                self._built = optimizer, variables
            return self._built


def _stateless_copy(description: Mapping[str, Any]) -> Any:
    import keras
    from keras.src.backend.tensorflow.optimizer import TFOptimizer
    from keras.src.optimizers.base_optimizer import BaseOptimizer

    kind = description.get("class") or type(keras.optimizers.get(description["class_name"]))
    config = dict(description.get("config", {}))
    if config.get("gradient_accumulation_steps") or config.get("ema_overwrite_frequency"):
        raise UsageError(
            f"{kind.__name__} has gradient_accumulation_steps or ema_overwrite_frequency set, "
            "which fedtrain cannot run. Remove them; a larger batch does what accumulation does."
        )
    # For tf.distribute, Keras's TensorFlow backend writes straight to its variables, past any
    # StatelessScope. The backend-neutral methods that it overrides do not.
    neutral = {
        name: getattr(BaseOptimizer, name)
        for name in vars(TFOptimizer)
        if name.startswith(("assign", "_backend", "_apply", "_var_key"))
        and hasattr(BaseOptimizer, name)
    }
    # As a second base they come after the optimizer's own methods, so `super()` finds them too.
    backend_neutral = type("BackendNeutral", (TFOptimizer,), neutral)
    stateless: Any = type(kind.__name__, (kind, backend_neutral), {})
    return stateless.from_config(config)
