"""Converts the 2019 `ServerState`: the model's weights, then the optimizer's variables, unnamed."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fedtrain.compat.saved_models.nests import does_not_fit, fill
from fedtrain.core import nest
from fedtrain.core.state import Arrays, ModelWeights, ServerState


def server_state(
    template: ServerState,
    values: Sequence[Any],
    round_num: int,
    config: Mapping[str, Any],
    path: str,
) -> ServerState:
    """Returns a state like `template`. `config` has the settings of the run that goes on."""
    split = len(template.model.trainable)
    end = split + len(template.model.non_trainable)
    trainable, order = _named(template.model.trainable, values[:split], path)
    non_trainable, _ = _named(template.model.non_trainable, values[split:end], path)

    # The optimizer has a few scalars, then each kind of slot for all weights in their order.
    arrays = [value for value in values[end:] if np.ndim(value)]
    if len(arrays) % split:
        raise does_not_fit(path, [f"{len(arrays)} more arrays than this model has"])
    kinds = [dict(zip(order, arrays[i:], strict=False)) for i in range(0, len(arrays), split)]
    slots = [[kind[name] for name in trainable] for kind in kinds]
    return dataclasses.replace(
        template,
        model=ModelWeights(trainable, non_trainable),
        optimizer_state=_optimizer_state(template.optimizer_state, slots, round_num, config, path),
        round_num=round_num,
    )


def _named(
    weights: dict[str, np.ndarray], values: Sequence[Any], path: str
) -> tuple[dict[str, np.ndarray], list[str]]:
    """Returns the values under the weights' names, and the order in which they were stored.

    In 2019 they were sorted by name. Where the layers have other names now, only each layer's own
    weights are. From 2020 they were in the model's order.
    """
    layers = [name.rpartition("/")[0] for name in weights]
    by_layer = sorted(weights, key=lambda name: (layers.index(name.rpartition("/")[0]), name))
    for order in (sorted(weights), by_layer, list(weights)):
        if _shapes(weights[name] for name in order) == _shapes(values):
            stored = dict(zip(order, values, strict=True))
            return fill(weights, [stored[name] for name in sorted(weights)], path), order
    found, wanted = _shapes(values), _shapes(weights.values())
    raise does_not_fit(path, [f"weights of shapes {found} in the checkpoint, {wanted} here"])


def _shapes(arrays: Iterable[Any]) -> list[tuple[int, ...]]:
    return [np.shape(array) for array in arrays]


def _optimizer_state(
    fresh: Any, slots: list[Arrays], round_num: int, config: Mapping[str, Any], path: str
) -> Any:
    arrays = [array for kind in slots for array in kind]
    if isinstance(fresh, list):  # A Keras optimizer's variables: a few scalars, then the slots.
        scalars = [value for value in fresh if not value.ndim]
        wanted = fresh[len(scalars) :]
        by_weight = [array for group in zip(*slots, strict=True) for array in group]
        stored = by_weight if _shapes(by_weight) == _shapes(wanted) else arrays
        counters = [np.full_like(v, round_num) if v.dtype.kind == "i" else v for v in scalars]
        return counters + fill(wanted, stored, path)
    name = config.get("server_optimizer")
    if not arrays and (name == "flars" or not nest.layout(fresh)):
        return fresh
    if name == "sgd" and fresh and config.get("server_learning_rate"):
        # Keras keeps -rate times what we and TFF keep.
        arrays = [array / -config["server_learning_rate"] for array in arrays]
    elif name != "flars":
        found = "has momentum" if arrays else "has no state"
        raise does_not_fit(
            path, [f"its server optimizer {found}; it must be the same sgd or flars"]
        )
    return fill(fresh, arrays, path)
