"""The rule that says which models XLA compiles.

XLA and graph mode round differently, so the choice depends on the model, never on a stopwatch.
"""

from typing import Any

import keras

from fedtrain.backends.recurrent_layers import is_plain_lstm_or_gru
from fedtrain.backends.tensorflow import kernels
from fedtrain.backends.tensorflow.kernels import images
from fedtrain.models import keras_internals, padding

# Layers that XLA runs faster on a CPU. Its own convolutions there are several times slower.
_XLA_LAYERS = frozenset({
    "Activation", "Add", "Average", "BatchNormalization", "Concatenate", "Dense", "Dropout", "ELU",
    "Flatten", "Functional", "Identity", "InputLayer", "LayerNormalization", "LeakyReLU",
    "Multiply", "Normalization", "PReLU", "ReLU", "Rescaling", "Reshape", "Sequential", "Softmax",
    "Subtract",
})  # fmt: skip
# Those that it also runs faster, but takes seconds to compile, and again for each shape of example.
_SLOW_TO_COMPILE = frozenset({
    "Bidirectional", "EinsumDense", "Embedding", "GRUCell", "GlobalAveragePooling1D",
    "GlobalAveragePooling2D", "GlobalMaxPooling1D", "GlobalMaxPooling2D", "GroupNormalization",
    "LSTMCell", "Masking", "MultiHeadAttention", "RMSNormalization", "ZeroPadding2D",
})  # fmt: skip
_CHEAP_PADDING = 8  # Rows.
_LAYER_PARTS = ("activation", "activity_regularizer")


def uses_xla(model: Any, batch_size: int) -> bool:
    """Tells whether the model, its loss and metrics are stock, and XLA is fast on every layer."""
    if batch_size == -1:  # Each client would be a new shape to compile.
        return False
    layers = keras_internals.all_layers(model, include_self=False)
    config = keras_internals.compile_arguments(model)
    objectives = [config.get(name) for name in ("loss", "metrics", "weighted_metrics")]
    if not _is_stock([model, objectives, layers]) or not padding.knows_all_operations(model):
        return False
    may_compile_long = _is_worth_a_long_compile(model)
    return all(_is_fast_in_xla(layer, may_compile_long) for layer in layers)


def fewest_rows_to_pad(model: Any, batch_size: int) -> int:
    """Where rows are dear, a much shorter batch is faster outside XLA than padded."""
    if not is_slow_to_compile(model) or kernels.is_tiny(model):
        return 1
    return max(1, min(batch_size // 2, batch_size - _CHEAP_PADDING))


def is_slow_to_compile(model: Any) -> bool:
    layers = keras_internals.all_layers(model)
    return convolves(model) or any(type(layer).__name__ in _SLOW_TO_COMPILE for layer in layers)


def looks_up_ids(model: Any) -> bool:
    return any(type(layer) is keras.layers.Embedding for layer in keras_internals.all_layers(model))


def has_only_stock_parts(model: Any) -> bool:
    """Tells whether no activation, regulariser or constraint is the user's own code."""
    layers = keras_internals.all_layers(model)
    return _is_stock(
        [getattr(layer, name, None) for layer in layers for name in _LAYER_PARTS]
        + [[weight.regularizer, weight.constraint] for weight in model.weights]
    )


def ignores_masked_rows(model: Any, y: Any, sample_weight: Any = None) -> bool:
    """Tells whether a mask on a model's outputs is all that the padding of a batch needs."""
    outputs = getattr(model, "outputs", [])
    return (
        len(outputs) == 1
        and not isinstance(getattr(model, "output", None), dict | list | tuple)
        and len(outputs[0].shape) == 2
        and padding.layers_keep_rows_apart(model)
        and padding.loss_keeps_rows_apart(model, outputs[0], y, sample_weight)
        # Other kinds of metric pay a mask no heed.
        and all(isinstance(m, keras.metrics.MeanMetricWrapper) for m in padding.metrics_of(model))
    )


def convolves(model: Any) -> bool:
    """Tells whether the model has a convolution layer, or a weight shaped for one."""
    return any(len(weight.shape) >= 4 for weight in model.weights) or any(
        "Conv" in type(layer).__name__ for layer in keras_internals.all_layers(model)
    )


def _is_fast_in_xla(layer: Any, may_compile_long: bool) -> bool:
    name = type(layer).__name__
    if name in _SLOW_TO_COMPILE or is_plain_lstm_or_gru(layer):
        return may_compile_long and kernels.may_replace(layer)
    return name in _XLA_LAYERS or images.is_fast_in_xla(layer, may_compile_long)


def _is_worth_a_long_compile(model: Any) -> bool:
    shapes = [tensor.shape[1:] for tensor in getattr(model, "inputs", None) or ()]
    has_one_shape = bool(shapes) and all(None not in shape for shape in shapes)
    return has_one_shape and kernels.may_replace(model) and not kernels.is_tiny(model)


def _is_stock(value: Any) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return all(map(_is_stock, value))
    value = keras_internals.wrapped_function(value)
    return value is None or isinstance(value, str) or value.__module__.startswith("keras.")
