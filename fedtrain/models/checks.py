"""Checks a user's model against the task before round 1, and compiles it if its author did not."""

import itertools
import re
from typing import Any

import keras
import numpy as np

from fedtrain.core import user_code
from fedtrain.core.errors import UsageError
from fedtrain.data.clients import Task, arrays_of, map_examples, map_shapes
from fedtrain.models import keras_internals, objectives
from fedtrain.models.building import has_input_penalty
from fedtrain.models.embeddings import check_embeddings
from fedtrain.models.metric_checks import check_metrics
from fedtrain.models.objectives import ops
from fedtrain.models.padding import has_stock_compute_loss

_PROBE_SIZE = 7  # Unlike any likely number of classes, so that nothing broadcasts by accident.
_MOST_INPUTS = 2**20  # Of one example. Larger ones are probed two at a time, to spare the memory.
_SQUASHING = ("softmax", "sigmoid")


def fit_to_task(model: Any, task: Task, label: str, loss: str = "own_or_guessed") -> None:
    """Builds and compiles `model` in place, or says why it cannot train on this data.

    `loss` is as in `ModelFn`.
    """
    if not isinstance(model, keras.Model):
        raise UsageError(
            f"{label} returned {'nothing' if model is None else f'a {type(model).__name__}'}. "
            "It must return a keras.Model."
        )
    for layer in keras_internals.all_layers(model):
        if getattr(layer, "stateful", False) and isinstance(layer, keras.layers.RNN):
            raise UsageError(
                f"{label}: the layer {layer.name} is stateful, but batches are shuffled, "
                "so none follows from the last.\nRemove stateful=True, and use longer sequences."
            )
    x, y, weights = probe_batch(task)
    _check_inputs(model, x, label)
    check_embeddings(model, task, x, label)
    with user_code.blaming(f"{label}: calling it on inputs of shape {_shapes(x)}"):
        outputs = keras_internals.call(model, x, training=False)
    if not model.trainable_weights:
        raise UsageError(f"{label} has no trainable weights. Unfreeze at least one layer.")
    has_compute_loss = not has_stock_compute_loss(model)
    if has_compute_loss and not keras_internals.is_compiled(model):
        model.compile(optimizer="sgd")
    # Where the task's own loss fits, the terms of `add_loss` are added to it.
    has_added_loss = task.kind == "compiled" and keras_internals.is_compiled(model)
    has_added_loss = has_added_loss and has_input_penalty(model, len(model.losses))
    if getattr(model, "loss", None) is not None:
        _check_own_loss(model, task, (x, y, outputs, weights), label)
    elif not has_compute_loss and loss == "own":
        raise UsageError(
            "The run's saved model lacks the loss that it was trained with, which is not one of "
            "Keras's own.\nSay where the model is built, with --model=file.py:function."
        )
    elif not has_compute_loss and not has_added_loss:
        try:
            _guess_loss(model, task, outputs, label)
        except UsageError:
            if loss != "optional":
                raise
        return
    if type(model).compute_metrics is keras.Model.compute_metrics:
        with user_code.blaming(f"{label}: its metrics, on labels of shape {_shapes(y)},"):
            check_metrics(model, y, outputs, weights, label)
    model.reset_metrics()


def _guess_loss(model: Any, task: Task, outputs: Any, label: str) -> None:
    if task.kind == "compiled":
        raise UsageError(
            f"{label} has no loss, and none can be guessed for labels of shape {task.target_shape}."
            "\nCall model.compile(loss=...) in the function that builds it."
        )
    width = _check_outputs(outputs, task, label)
    objectives.compile_for(model, task, width, not _gives_probabilities(model, outputs, task))


def probe_batch(task: Task) -> tuple[Any, Any, Any]:
    """Makes up a batch of the task's shapes, so that a model can be built without the data."""
    rng = np.random.default_rng(0)
    rows = _PROBE_SIZE if task.num_inputs <= _MOST_INPUTS else 2
    sides = map_shapes(lambda shape, _: set(shape), task.target_shape, task.target_dtype)
    rows = next(n for n in itertools.count(rows) if not any(n in s for s in arrays_of(sides)))

    def ones(shape: tuple[int, ...], dtype: str) -> Any:
        return _tensor(np.ones((rows, *shape), str if dtype == "string" else dtype))

    def made_up(shape: tuple[int, ...], dtype: str) -> Any:
        if dtype != "string" and np.issubdtype(dtype, np.floating):
            return _tensor(rng.normal(scale=3, size=(rows, *shape)).astype(dtype))
        return ones(shape, dtype)

    x = map_shapes(made_up, task.input_shape, task.input_dtype)
    if task.target_dtype:
        y = map_shapes(ones, task.target_shape, task.target_dtype)
    elif task.kind in ("classification", "next_token"):
        y = ones(task.input_shape if task.kind == "next_token" else (), "int32")
    else:
        y = ones((task.num_outputs,), "float32")
    return x, y, map_shapes(ones, task.weight_shape, task.weight_dtype)


def _tensor(array: np.ndarray) -> Any:
    if keras_internals.is_keras_2():
        return ops.constant(array, array.dtype if array.dtype.kind in "biuf" else "string")
    return ops.convert_to_tensor(array)


def _shapes(x: Any) -> Any:
    return map_examples(lambda tensor: tuple(tensor.shape[1:]), x)


def _check_inputs(model: Any, x: Any, label: str) -> None:
    inputs = getattr(model, "inputs", None)  # A subclassed model declares none.
    if not inputs or isinstance(x, dict | tuple):
        return
    if len(inputs) > 1:
        raise UsageError(f"{label} takes {len(inputs)} inputs, but the data has one.")
    expected, found = tuple(inputs[0].shape[1:]), _shapes(x)
    # Keras itself adds or drops a last axis of size 1.
    for candidate in (found, (*found, 1), found[:-1] if found[-1:] == (1,) else found):
        if len(candidate) == len(expected) and all(
            size in (None, actual) for size, actual in zip(expected, candidate, strict=True)
        ):
            return
    reshape = None not in expected and np.prod(expected) == np.prod(found)
    raise UsageError(
        f"{label} takes inputs of shape {expected}, but an example has shape {found}.\n"
        f"Start the model with keras.Input({found})"
        + (f" and keras.layers.Reshape({expected})." if reshape else ".")
    )


def _check_outputs(outputs: Any, task: Task, label: str) -> int:
    """Returns the size of the output's last axis, if the output's shape suits the labels."""
    if not hasattr(outputs, "shape"):
        raise UsageError(
            f"{label} has several outputs, so its loss cannot be guessed. "
            "Compile it with a loss, or return one output."
        )
    found = tuple(outputs.shape[1:])
    leading = task.input_shape if task.kind == "next_token" else ()
    if found and found[:-1] == leading:
        spare_classes = (
            task.kind in ("classification", "next_token") and found[-1] > task.num_outputs
        )
        binary = task.kind == "classification" and (task.num_outputs, found[-1]) == (2, 1)
        if found[-1] == task.num_outputs or spare_classes or binary:
            return found[-1]
    needs = {
        "classification": f"the data has {task.num_outputs} classes",
        "regression": f"each label holds {task.num_outputs} number(s)",
        "multilabel": f"the data has {task.num_outputs} tags",
        "next_token": f"each position needs a score for each of {task.num_outputs} tokens",
        "reconstruction": f"the target is the flattened input, {task.num_outputs} values",
    }
    raise UsageError(
        f"{label} gives outputs of shape {found} for an example, but {needs[task.kind]}.\n"
        f"Make it give {(*leading, task.num_outputs)}, as with a last layer "
        f"keras.layers.Dense({task.num_outputs})."
    )


def _check_own_loss(model: Any, task: Task, batch: tuple[Any, ...], label: str) -> None:
    x, y, outputs, weights = batch
    loss = getattr(model.loss, "name", getattr(model.loss, "__name__", model.loss))
    name = re.sub("[^a-z]", "", loss.lower()) if isinstance(loss, str) else ""
    has_numbers = task.kind in ("classification", "next_token") and not task.target_dtype
    if name == "categoricalcrossentropy" and has_numbers:
        raise UsageError(
            f"{label} is compiled with {loss}, which takes one-hot labels, but the labels are "
            "class numbers.\nCompile it with sparse_categorical_crossentropy."
        )
    if name == "sparsecategoricalcrossentropy" and task.kind == "regression":
        raise UsageError(
            f"{label} is compiled with {loss}, but the labels are numbers to predict, not classes."
            "\nCompile it with mean_squared_error, or leave it uncompiled."
        )
    has_classes = name in ("sparsecategoricalcrossentropy", "binarycrossentropy")
    has_classes |= task.kind == "classification" and bool(task.target_dtype)
    is_as_given = task.kind != "classification" and task.target_dtype
    if has_classes and not is_as_given and hasattr(outputs, "shape"):
        _check_outputs(outputs, task, label)  # A label out of range would only give NaN later.
    shapes = f"labels of shape {_shapes(y)} and outputs of shape {_shapes(outputs)}"
    with user_code.blaming(f"{label}: its loss, on {shapes},"):
        keras_internals.total_loss(model, x, y, outputs, training=True)
    if weights is None:
        return
    try:
        keras_internals.total_loss(model, x, y, outputs, weights, training=True)
    except Exception as error:  # Each backend has errors of its own.
        raise UsageError(
            f"{label}: its loss cannot take sample weights of shape {_shapes(weights)} for an "
            f"example, with {shapes}.\nKeras needs an axis in the weights for each but the last "
            "of an output's, though it may have size 1: for a sequence, weights[:, None]. Weights "
            "for several outputs must be a dict or a tuple, as the outputs are, or one array."
        ) from error


def _gives_probabilities(model: Any, outputs: Any, task: Task) -> bool:
    values = np.asarray(ops.cast(outputs, "float32"))
    if values.min() < 0 or values.max() > 1:
        return False
    if task.kind != "multilabel" and values.shape[-1] > 1:
        return bool(np.allclose(values.sum(-1), 1, atol=0.02))  # Loose enough for bfloat16.
    # Small logits also lie between 0 and 1, so believe a plain last layer over the values.
    last = model.layers[-1] if getattr(model, "inputs", None) else None
    activation = getattr(getattr(last, "activation", None), "__name__", None)
    return activation in _SQUASHING if isinstance(last, keras.layers.Dense) else True
