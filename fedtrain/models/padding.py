"""Whether a short batch can be padded to full size, and its padding masked, without any effect.

That needs each row to be treated apart from the others. Only what is listed here is taken to do
so: a layer, operation, loss or metric that we do not know rules padding out.
"""

import re
from typing import Any

import keras
import numpy as np

from fedtrain.models import keras_internals, objectives
from fedtrain.models.building import has_input_penalty

_ROW_BY_ROW_LAYERS = re.compile(
    r"InputLayer|Identity|Dense|Embedding|Flatten|Reshape|Permute|RepeatVector|Masking|Rescaling"
    r"|Activation|Softmax|ELU|(Leaky|P)?ReLU|(Spatial|Gaussian)?Dropout(\dD)?|GaussianNoise"
    r"|(Layer|Group|RMS|Unit)?Normalization|(Depthwise|Separable)?Conv\dD(Transpose)?"
    r"|(Global)?(Max|Average)Pooling\dD|(ZeroPadding|Cropping|UpSampling)\dD"
    r"|LSTM|GRU|SimpleRNN|(MultiHead|Additive)?Attention"
    r"|Add|Subtract|Multiply|Average|Maximum|Minimum|Concatenate|Dot"
)
# Those of `keras.ops`. Some others, such as Reshape and Average, are named like a layer.
_ROW_BY_ROW_OPERATIONS = re.compile(
    r"Add|Subtract|Multiply|(True)?Divide|NotEqual|Maximum|Minimum|Concatenate|Softmax|Negative"
    r"|Abs(olute)?|Square|Sqrt|Exp|Log|Relu|Gelu|Silu|Tanh|Sigmoid|Cast"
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
    if not is_stock(type(model)) or getattr(model, "activity_regularizer", None):
        return False
    name, inner = type(model).__name__, None
    if name in ("Functional", "Sequential"):
        if not all(map(_leaves_first_axis_alone, keras_internals.graph_nodes(model) or ())):
            return False
        inner = model.layers
    elif name == "Bidirectional":
        inner = [model.forward_layer, model.backward_layer]
    if inner is not None:
        return all(
            layers_keep_rows_apart(op, but_for_batch_norm=but_for_batch_norm) for op in inner
        )
    if name == "BatchNormalization":
        return but_for_batch_norm and model.axis == -1
    activations = [getattr(model, name, None) for name in ("activation", "recurrent_activation")]
    return (
        bool(_ROW_BY_ROW_LAYERS.fullmatch(name))
        and 0 not in np.ravel(getattr(model, "axis", -1))
        and not getattr(model, "stateful", False)
        and all(map(is_stock, filter(None, activations)))
    )


def knows_all_operations(model: Any) -> bool:
    """Whether each call of `keras.ops` in the model's graph, at any depth, is of a listed kind."""
    return all(
        _is_known_operation(node.operation)
        for layer in keras_internals.all_layers(model)
        for node in keras_internals.graph_nodes(layer) or ()
        if not isinstance(node.operation, keras.Layer)
    )


def can_mix_clients(model: Any, num_penalties: int) -> bool:
    """Whether a client is scored as it would be alone, when others' examples share its batch."""
    return (
        not has_input_penalty(model, num_penalties)
        and has_stock_compute_loss(model)
        and (keras_internals.is_keras_2() or layers_keep_rows_apart(model, but_for_batch_norm=True))
    )


def _is_known_operation(operation: Any) -> bool:
    kind = type(operation)
    return is_stock(kind) and bool(_ROW_BY_ROW_OPERATIONS.fullmatch(kind.__name__))


def _leaves_first_axis_alone(node: Any) -> bool:
    operation, axis = node.operation, getattr(node.operation, "axis", -1)
    ranks = {len(tensor.shape) for tensor in node.input_tensors}
    if not isinstance(operation, keras.Layer):
        # Broadcasting between two ranks would lay the rows along another axis.
        ranks |= {len(tensor.shape) for tensor in node.outputs}
        if not _is_known_operation(operation) or len(ranks) > 1 or axis is None:
            return False
    has_axis = hasattr(operation, "axis") or hasattr(operation, "activation")
    return not has_axis or all(
        first not in np.ravel(axis) for rank in ranks for first in (0, -rank)
    )


def loss_keeps_rows_apart(model: Any, outputs: Any, y: Any, sample_weight: Any = None) -> bool:
    """The arrays stand for a batch's, by their structure and shapes."""
    arrays = [outputs, y] if sample_weight is None else [outputs, y, sample_weight]
    if model.loss is None or any(map(keras.tree.is_nested, [model.loss, *arrays])):
        return False
    loss = keras.losses.get(model.loss)
    function = keras_internals.wrapped_function(loss)
    name, rank = getattr(function, "__name__", ""), len(outputs.shape)
    # The mask lacks the outputs' last axis, and so must the loss's values and their weights.
    label_ranks = (1, 2) if rank == 2 else (rank - name.startswith("sparse"),)
    return (
        has_stock_compute_loss(model)
        and rank >= 2
        and len(y.shape) in label_ranks
        and (sample_weight is None or len(sample_weight.shape) == rank - 1)
        and is_stock(loss)
        and is_stock(function)
        and name in _ROW_BY_ROW_LOSSES
        and getattr(loss, "reduction", "mean") in ("mean", "sum", "sum_over_batch_size")
        and getattr(loss, "axis", -1) == -1
    )


def metrics_add_up_by_row(model: Any) -> bool:
    """Whether the variables of the compiled metrics, which must be built, are sums over rows."""
    functions = [keras_internals.wrapped_function(metric) for metric in metrics_of(model)]
    names = [getattr(function, "__name__", type(function).__name__) for function in functions]
    return type(model).compute_metrics is keras.Model.compute_metrics and all(
        function.__module__ == objectives.__name__
        or (is_stock(function) and _ROW_BY_ROW_METRICS.search(name))
        for function, name in zip(functions, names, strict=True)
    )


def has_stock_compute_loss(model: Any) -> bool:
    return type(model).compute_loss is keras.Model.compute_loss


def metrics_of(model: Any) -> list[Any]:
    compiled = keras_internals.compiled_metrics(model)
    return compiled.metrics if compiled else []


def is_stock(value: Any) -> bool:
    """Whether a class, function or object is one of Keras's own."""
    return getattr(value, "__module__", "").startswith("keras.")
