"""Whether a short batch can be padded to full size, and its padding masked, without any effect.

That needs each row to be treated apart from the others. Only what is listed here is taken to do
so: a layer, operation, loss or metric that we do not know rules padding out.
"""

import re
from typing import Any

import keras
import numpy as np

from fedtrain.models import keras_internals, objectives

_ROW_BY_ROW_LAYERS = re.compile(
    r"InputLayer|Identity|Dense|Embedding|Flatten|Reshape|Permute|RepeatVector|Masking|Rescaling"
    r"|Activation|Softmax|ELU|(Leaky|P)?ReLU|(Spatial|Gaussian)?Dropout(\dD)?|GaussianNoise"
    r"|(Layer|Group|RMS|Unit)?Normalization|(Depthwise|Separable)?Conv\dD(Transpose)?"
    r"|(Global)?(Max|Average)Pooling\dD|(ZeroPadding|Cropping|UpSampling)\dD"
    r"|LSTM|GRU|SimpleRNN|(MultiHead|Additive)?Attention"
    r"|Add|Subtract|Multiply|TrueDivide|NotEqual|Average|Maximum|Minimum|Concatenate"
)
_ROW_BY_ROW_LOSSES = frozenset({
    "binary_crossentropy", "categorical_crossentropy", "huber", "mean_absolute_error",
    "mean_squared_error", "sparse_categorical_crossentropy",
})  # fmt: skip
_ROW_BY_ROW_METRICS = re.compile(
    r"accuracy|error|crossentropy|precision|recall|auc|score|iou", re.I
)


def layers_keep_rows_apart(model: Any, *, but_for_batch_norm: bool = False) -> bool:
    """With `but_for_batch_norm`, the caller masks that layer's statistics or does not train."""
    if not _is_stock(type(model)) or getattr(model, "activity_regularizer", None):
        return False
    name, inner = type(model).__name__, None
    if name in ("Functional", "Sequential"):
        inner = [
            node.operation for node in keras_internals.graph_nodes(model) or ()
        ] or model.layers
    elif name == "Bidirectional":
        inner = [model.forward_layer, model.backward_layer]
    if inner is not None:
        return all(
            layers_keep_rows_apart(op, but_for_batch_norm=but_for_batch_norm) for op in inner
        )
    if name == "BatchNormalization":
        return but_for_batch_norm and model.axis == -1
    activation = getattr(model, "activation", None)
    return (
        bool(_ROW_BY_ROW_LAYERS.fullmatch(name))
        and 0 not in np.ravel(getattr(model, "axis", -1))
        and not getattr(model, "stateful", False)
        and (activation is None or _is_stock(activation))
    )


def loss_keeps_rows_apart(model: Any, outputs: Any) -> bool:
    """`outputs` stand for the model's, by their structure and shape."""
    if model.loss is None or isinstance(model.loss, dict | list | tuple):
        return False
    loss = keras.losses.get(model.loss)
    function = keras_internals.wrapped_function(loss)
    return (
        has_stock_compute_loss(model)
        and len(getattr(outputs, "shape", ())) >= 2  # The last axis is reduced, so not the rows.
        and _is_stock(loss)
        and _is_stock(function)
        and getattr(function, "__name__", "") in _ROW_BY_ROW_LOSSES
        and getattr(loss, "reduction", "mean") in ("mean", "sum", "sum_over_batch_size")
        and getattr(loss, "axis", -1) == -1
    )


def metrics_add_up_by_row(model: Any) -> bool:
    """Whether the variables of the compiled metrics, which must be built, are sums over rows."""
    functions = [keras_internals.wrapped_function(metric) for metric in metrics_of(model)]
    names = [getattr(function, "__name__", type(function).__name__) for function in functions]
    return type(model).compute_metrics is keras.Model.compute_metrics and all(
        function.__module__ == objectives.__name__
        or (_is_stock(function) and _ROW_BY_ROW_METRICS.search(name))
        for function, name in zip(functions, names, strict=True)
    )


def has_stock_compute_loss(model: Any) -> bool:
    return type(model).compute_loss is keras.Model.compute_loss


def metrics_of(model: Any) -> list[Any]:
    compiled = keras_internals.compiled_metrics(model)
    return compiled.metrics if compiled else []


def _is_stock(value: Any) -> bool:
    return getattr(value, "__module__", "").startswith("keras.")
