"""The rule that says which models XLA compiles.

XLA and graph mode round differently, so the choice depends on the model, never on a stopwatch.
"""

from typing import Any

import numpy as np

# Layers that XLA runs faster on a CPU. Its own convolutions there are several times slower.
_XLA_LAYERS = frozenset({
    "Activation", "Add", "Average", "BatchNormalization", "Concatenate", "Dense", "Dropout", "ELU",
    "Flatten", "Functional", "Identity", "InputLayer", "LayerNormalization", "LeakyReLU",
    "Multiply", "Normalization", "PReLU", "ReLU", "Rescaling", "Reshape", "Sequential", "Softmax",
    "Subtract",
})  # fmt: skip
_ROW_BY_ROW_LOSSES = frozenset({
    "binary_crossentropy", "categorical_crossentropy", "huber", "mean_absolute_error",
    "mean_squared_error", "sparse_categorical_crossentropy",
})  # fmt: skip


def uses_xla(model: Any, batch_size: int) -> bool:
    """Tells whether the model, its loss and metrics are stock, and XLA is fast on every layer."""
    from fedtrain.backends.tensorflow.kernels import images

    if batch_size == -1:  # Each client would be a new shape to compile.
        return False
    layers = model._flatten_layers(include_self=False)
    config = model._compile_config.config if model.compiled else {}
    return _is_stock([model, config.get("loss"), config.get("metrics"), layers]) and all(
        type(layer).__name__ in _XLA_LAYERS or images.is_fast_in_xla(layer) for layer in layers
    )


def ignores_masked_rows(model: Any) -> bool:
    """Tells whether a stock model trains on a padded and masked batch as on the true one."""
    import keras

    if len(getattr(model, "outputs", ())) != 1 or isinstance(model.loss, dict | list | tuple):
        return False
    loss = keras.losses.get(model.loss)
    metrics = model._compile_metrics.metrics if model._compile_metrics else []
    return (
        len(model.outputs[0].shape) == 2
        and getattr(getattr(loss, "fn", loss), "__name__", "") in _ROW_BY_ROW_LOSSES
        and getattr(loss, "reduction", "mean") in ("mean", "sum", "sum_over_batch_size")
        and all(isinstance(metric, keras.metrics.MeanMetricWrapper) for metric in metrics)
        and not any(map(_mixes_rows, model._flatten_layers()))
    )


def _mixes_rows(layer: Any) -> bool:
    axes = np.ravel(getattr(layer, "axis", -1))
    return bool(
        type(layer).__name__ == "BatchNormalization" or layer.activity_regularizer or 0 in axes
    )


def convolves(model: Any) -> bool:
    """Tells whether the model has a convolution layer, or a weight shaped for one."""
    return any(len(weight.shape) >= 4 for weight in model.weights) or any(
        "Conv" in type(layer).__name__ for layer in model._flatten_layers()
    )


def _is_stock(value: Any) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return all(map(_is_stock, value))
    value = getattr(value, "fn", None) or getattr(value, "_fn", None) or value
    return value is None or isinstance(value, str) or value.__module__.startswith("keras.")
