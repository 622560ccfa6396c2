"""Reads from a user's model, as its author compiled it, what data it takes."""

import contextlib
import dataclasses
from typing import Any

import keras

from fedtrain.data import nests
from fedtrain.data.clients import Task, map_examples
from fedtrain.data.inference import loss_at
from fedtrain.data.signature import Input, LossKind, Output, Signature
from fedtrain.models import keras_internals
from fedtrain.models.checks import probe_batch
from fedtrain.models.padding import has_stock_compute_loss, is_stock

_LOSSES: dict[LossKind, str] = {
    "sparse": "sparse_categorical_crossentropy",
    "one_hot": "categorical_crossentropy categorical_focal_crossentropy categorical_hinge "
    "kl_divergence",
    "binary": "binary_crossentropy binary_focal_crossentropy hinge squared_hinge dice tversky",
    "distance": "mean_squared_error mean_absolute_error huber log_cosh",
    "amount": "poisson mean_absolute_percentage_error mean_squared_logarithmic_error",
}
_KINDS = {name: kind for kind, names in _LOSSES.items() for name in names.split()}


def signature_of(model: Any, task: Task | None) -> Signature:
    """Given a task, it calls a model that does not declare its outputs' shapes."""
    if keras_internals.is_keras_2() or not isinstance(model, keras.Model):
        return Signature()
    loss = getattr(model, "loss", None)
    if loss is None and has_stock_compute_loss(model):
        return Signature()
    declared = _declared(model, "output")
    names = (
        dict(zip(map(id, model.outputs), model.output_names, strict=True))
        if (isinstance(declared, tuple) and hasattr(model, "output_names"))
        else {}
    )
    tensors = dict(nests.leaves(declared)) if declared is not None else {}
    shapes = {path: tuple(tensor.shape[1:]) for path, tensor in tensors.items()}
    is_open = not shapes or any(None in shape for shape in shapes.values())
    if is_open and task:
        with contextlib.suppress(Exception):  # The model's check says what is wrong.
            found = keras_internals.call(model, probe_batch(task)[0], training=False)
            found = map_examples(lambda tensor: tensor, found)
            shapes = {path: tuple(tensor.shape[1:]) for path, tensor in nests.leaves(found)}
    outputs = []
    for place, path in enumerate(shapes or _paths_of_losses(loss)):
        name = names.get(id(tensors.get(path))) or "_".join(map(str, path))
        own = loss_at(loss, path, name)
        if own is not None or loss is None:
            shape = shapes[path] if None not in shapes.get(path, [None]) else None
            outputs.append(dataclasses.replace(_output(name, path, shape, own), is_first=not place))
    if names and len(outputs) < len(shapes):  # A tuple of targets could have no gap.
        outputs = [dataclasses.replace(output, path=(output.name,)) for output in outputs]
    given = _declared(model, "input")
    layers = keras_internals.all_layers(model)
    return Signature(
        tuple(_input(path, tensor) for path, tensor in nests.leaves(given) if tensor is not None),
        tuple(outputs),
        has_named_inputs=isinstance(given, dict) or (isinstance(given, tuple) and len(given) > 1),
        has_embeddings=any(isinstance(layer, keras.layers.Embedding) for layer in layers),
        needs_inputs=is_open and not task,
    )


def _declared(model: Any, side: str) -> Any:
    """Returns the nest of symbolic inputs or outputs. A subclassed model has none."""
    if not (flat := getattr(model, f"{side}s", None)):
        return None
    nest = map_examples(lambda tensor: tensor, getattr(model, side, flat))
    return nest[0] if isinstance(nest, tuple) and len(nest) == 1 else nest


def _input(path: nests.Path, tensor: Any) -> Input:
    name = path[0] if len(path) == 1 and isinstance(path[0], str) else tensor.name
    return Input(name, tuple(tensor.shape[1:]), "int" in tensor.dtype)


def _paths_of_losses(loss: Any) -> list[nests.Path]:
    if isinstance(loss, dict):
        return [(key,) for key in loss]
    is_several = isinstance(loss, list | tuple) and len(loss) > 1
    return [(place,) for place in range(len(loss))] if is_several else [()]


def _output(name: str, path: nests.Path, shape: Any, loss: Any) -> Output:
    with contextlib.suppress(ValueError):  # Here too, the model's check says what is wrong.
        loss = keras.losses.get(loss) if isinstance(loss, str) else loss
    function = keras_internals.wrapped_function(loss)
    stock_name = getattr(function, "__name__", "") if is_stock(function) else ""
    config = loss.get_config() if stock_name and isinstance(loss, keras.Loss) else {}
    kind = _KINDS.get(stock_name, "own")
    return Output(name, path, shape, kind, config.get("ignore_class"), "hinge" in stock_name)
