"""Weights with which a model ignores its inputs, and gives the labels' mean."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fedtrain.core.errors import UsageError
from fedtrain.core.state import ModelWeights
from fedtrain.data.clients import Client, Task
from fedtrain.data.inference import takes_logits
from fedtrain.models import keras_internals
from fedtrain.models.building import build_model, weights_of

_SMALLEST_SHARE = 1e-7  # Keeps the logarithm finite for a class that nobody has.
_ACTIVATIONS = ("linear", "relu", "sigmoid", "softmax")


class _Head(NamedTuple):
    """The weights that give one of a model's outputs."""

    kernel: Any
    bias: Any
    activation: str  # That takes the bias to the labels' mean, in the model or in its loss.
    rank: int  # Of a batch of the output.
    ignored_class: int | None


def constant_weights(
    model_fn: Callable[[], Any], seed: int, clients: Sequence[Client], task: Task
) -> ModelWeights:
    """Each output's last kernel is 0, and its bias is the mean before the activation."""
    model = build_model(model_fn, seed)
    heads = _heads_in_graph(model) if task.target_dtype else [_usual_head(model, task)]
    means = _means(model, task, heads, clients)
    for head, mean in zip(heads, means, strict=True):
        shares = np.clip(mean, _SMALLEST_SHARE, 1 - _SMALLEST_SHARE)
        inverses = {"sigmoid": np.log(shares / (1 - shares)), "softmax": np.log(shares)}
        head.kernel.assign(np.zeros(head.kernel.shape))
        head.bias.assign(inverses.get(head.activation, mean))
    if not task.target_dtype:
        _check_gives_one_of((means[0], heads[0].bias.numpy()), model, task)
    return weights_of(model)


def _means(
    model: Any, task: Task, heads: list[_Head], clients: Sequence[Client]
) -> list[np.ndarray]:
    totals, counts = [np.zeros(head.bias.shape) for head in heads], [0] * len(heads)
    for client in clients:
        if not client.num_examples:
            continue
        y = client.load()[1]
        for place, labels in enumerate(_by_output(model, y) if task.target_dtype else [y]):
            total, count = _sum_and_count(labels, heads[place], task)
            totals[place] += total
            counts[place] += count
    return [total / count for total, count in zip(totals, counts, strict=True)]


def _sum_and_count(y: np.ndarray, head: _Head, task: Task) -> tuple[np.ndarray, int]:
    """Returns the sum of the labels over all examples and positions, and how many those are."""
    (width,), is_one_column = head.bias.shape, y.shape[-1] == 1
    if task.kind != "regression" and width > 1 and (y.ndim < head.rank or is_one_column):
        classes = y[(y >= 0) & (y < width) & (y != head.ignored_class)].astype(np.intp)
        return np.bincount(classes, minlength=width), classes.size
    rows = y.reshape(-1, 1 if is_one_column else width)
    return rows.sum(axis=0), len(rows)


def _usual_head(model: Any, task: Task) -> _Head:
    """Takes the last weights for the head that the task calls for. That needs no graph."""
    if task.kind == "reconstruction":
        raise UsageError("--baseline=majority needs labels, which an autoencoder has none of.")
    last = model.trainable_weights[-2:]
    is_dense = len(last) == 2 and last[0].name.endswith("kernel") and last[1].name.endswith("bias")
    if not is_dense or len(last[1].shape) != 1:
        raise _unusual_head()
    kernel, bias = last
    is_one_of_many = task.kind in ("classification", "next_token") and bias.shape[0] > 1
    activation = "softmax" if is_one_of_many else "sigmoid"
    activation = "linear" if task.kind == "regression" else activation
    kernel.assign(np.zeros(kernel.shape))
    bias.assign(np.ones(bias.shape))
    if _is_close(_constant_of(model, task), 1 / (1 + np.exp(-1))):  # Any head may end in a sigmoid.
        activation = "sigmoid"
    if task.kind == "next_token":
        return _Head(kernel, bias, activation, rank=3, ignored_class=0)
    return _Head(kernel, bias, activation, rank=2, ignored_class=None)


def _check_gives_one_of(answers: Sequence[np.ndarray], model: Any, task: Task) -> None:
    """Another activation, or a layer after the last weights, would give some other constant."""
    values, width = _constant_of(model, task), len(answers[0])
    if values.size % width or not any(_is_close(values.reshape(-1, width), a) for a in answers):
        raise _unusual_head()


def _constant_of(model: Any, task: Task) -> np.ndarray:
    import keras

    from fedtrain.models.checks import probe_batch

    outputs = keras_internals.call(model, probe_batch(task)[0], training=False)
    return np.asarray(keras.ops.cast(keras.tree.flatten(outputs)[0], "float32"))


def _is_close(values: np.ndarray, expected: Any) -> bool:
    return np.allclose(values, expected, rtol=0.02, atol=1e-3)  # Loose enough for bfloat16.


def _unusual_head() -> UsageError:
    return UsageError(
        "--baseline=majority needs a model that ends in a Dense layer with a bias, and with the "
        "labels' usual activation or none. The model makes no other difference to it, so use a "
        "built-in one."
    )


def _heads_in_graph(model: Any) -> list[_Head]:
    """For labels that only the compiled model knows the meaning of."""
    outputs: list[Any] = getattr(model, "outputs", None) or [None]
    found = [_last_layer_of(model, output) for output in outputs]
    heads = []
    for (layer, activation), output, loss in zip(found, outputs, _losses(model), strict=True):
        if activation == "linear" and takes_logits(loss):
            activation = "sigmoid" if "binary" in loss.name else "softmax"
        ignored = loss.get_config().get("ignore_class") if hasattr(loss, "get_config") else None
        heads.append(_Head(layer.kernel, layer.bias, activation, len(output.shape), ignored))
    return heads


def _by_output(model: Any, y: Any) -> list[np.ndarray]:
    import keras

    is_named = isinstance(y, dict) and not isinstance(getattr(model, "output", None), dict)
    labels = [y[name] for name in model.output_names] if is_named else keras.tree.flatten(y)
    if len(labels) != len(model.outputs):
        raise UsageError(
            "--baseline=majority needs labels for each of the model's outputs.\n"
            "Give --model one without the outputs that have none."
        )
    return [np.asarray(each, np.float64) for each in labels]  # They may come in any type.


def _losses(model: Any) -> list[Any]:
    """Returns the loss of each output, in their order."""
    import keras

    if isinstance(model.loss, dict) and not isinstance(getattr(model, "output", None), dict):
        return [model.loss[name] for name in model.output_names]
    losses = keras.tree.flatten(model.loss)
    return losses * len(model.outputs) if len(losses) == 1 else losses


def _last_layer_of(model: Any, output: Any) -> tuple[Any, str]:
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
