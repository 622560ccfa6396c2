"""Weights with which a compiled model ignores its inputs, and gives the labels' mean."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fedtrain.core.errors import UsageError
from fedtrain.core.state import ModelWeights
from fedtrain.data.clients import Client
from fedtrain.data.inference import takes_logits
from fedtrain.models import keras_internals
from fedtrain.models.building import build_model, weights_of

_SMALLEST_SHARE = 1e-7  # Keeps the logarithm finite for a class that nobody has.
_ACTIVATIONS = ("linear", "relu", "sigmoid", "softmax")


def constant_weights(
    model_fn: Callable[[], Any], seed: int, clients: Sequence[Client]
) -> ModelWeights:
    """Each output's last kernel is 0, and its bias is the mean before the activation."""
    model = build_model(model_fn, seed)
    heads = [_head_of(model, output) for output in getattr(model, "outputs", None) or [None]]
    totals, counts = [np.zeros(layer.bias.shape) for layer, _ in heads], [0] * len(heads)
    for client in clients:
        if not client.num_examples:
            continue
        for place, y in enumerate(_by_output(model, client.load()[1])):
            total, count = _sum_and_count(y, len(totals[place]), model.outputs[place].shape)
            totals[place] += total
            counts[place] += count
    losses = _losses(model)
    for (layer, activation), total, count, loss in zip(heads, totals, counts, losses, strict=True):
        mean = total / count
        shares = np.clip(mean, _SMALLEST_SHARE, 1 - _SMALLEST_SHARE)
        if activation == "linear" and takes_logits(loss):
            activation = "sigmoid" if "binary" in loss.name else "softmax"
        inverses = {"sigmoid": np.log(shares / (1 - shares)), "softmax": np.log(shares)}
        layer.kernel.assign(np.zeros(layer.kernel.shape))
        layer.bias.assign(inverses.get(activation, mean))
    return weights_of(model)


def _by_output(model: Any, y: Any) -> list[np.ndarray]:
    import keras

    is_named = isinstance(y, dict) and not isinstance(getattr(model, "output", None), dict)
    labels = [y[name] for name in model.output_names] if is_named else keras.tree.flatten(y)
    if len(labels) != len(model.outputs):
        raise UsageError(
            "--baseline=majority needs labels for each of the model's outputs.\n"
            "Give --model one without the outputs that have none."
        )
    return labels


def _losses(model: Any) -> list[Any]:
    """Returns the loss of each output, in their order."""
    import keras

    if isinstance(model.loss, dict) and not isinstance(getattr(model, "output", None), dict):
        return [model.loss[name] for name in model.output_names]
    losses = keras.tree.flatten(model.loss)
    return losses * len(model.outputs) if len(losses) == 1 else losses


def _sum_and_count(y: np.ndarray, width: int, output_shape: Any) -> tuple[np.ndarray, int]:
    """Returns the sum of the labels over all examples and positions, and how many those are."""
    if width > 1 and (y.ndim < len(output_shape) or y.shape[-1] == 1):  # Class numbers.
        classes = y[(y >= 0) & (y < width)].astype(np.intp)
        return np.bincount(classes, minlength=width), classes.size
    return y.reshape(-1, width).sum(axis=0, dtype=np.float64), y.size // width


def _head_of(model: Any, output: Any) -> tuple[Any, str]:
    """Returns the layer whose bias gives an output, and the activation that follows."""
    import keras

    layers = keras.layers
    made_by = {
        id(t): node for node in keras_internals.graph_nodes(model) or () for t in node.outputs
    }
    node = made_by.get(id(output))
    activations: list[Any] = []
    while node is not None:
        layer = node.operation
        is_softmax = type(layer) is layers.Softmax
        activation = getattr(getattr(layer, "activation", None), "__name__", None)
        activations += {"softmax" if is_softmax else activation} - {"linear"}
        if not is_softmax and type(layer) is not layers.Activation:
            has_bias = getattr(layer, "use_bias", False) and hasattr(layer, "kernel")
            is_last_axis = getattr(layer, "data_format", "channels_last") == "channels_last"
            activation, *others = activations or ["linear"]
            if has_bias and is_last_axis and activation in _ACTIVATIONS and not others:
                return layer, activation
            break
        node = made_by.get(id(node.input_tensors[0]))
    raise UsageError(
        "--baseline=majority needs a Sequential or functional model, each of whose outputs comes "
        f"from a Dense or Conv layer with a bias, activated by one of {', '.join(_ACTIVATIONS)}.\n"
        "The layers before make no difference to it, so give --model a small one of that kind."
    )
