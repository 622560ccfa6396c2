"""A step on a loss that a method gave to `client.train`, as code that either backend traces."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

from keras import ops

from fedtrain.backends.pure_model import ModelState, PureModel
from fedtrain.core.errors import UsageError
from fedtrain.core.identity import Function
from fedtrain.core.messages import did_you_mean
from fedtrain.core.state import Arrays
from fedtrain.data.clients import Examples, first_array
from fedtrain.models import keras_internals, padding, weight_layers


@dataclasses.dataclass(frozen=True)
class StepModel:
    """The `StepModel` of the contract. No call changes the state that the step began with."""

    _model: PureModel
    _state: ModelState
    _batch: Examples
    _num_rows: Any  # Unless it is None, later rows are padding.
    _owner: str  # Whose loss this is, for messages.
    ops = ops

    def __call__(self, weights: Arrays, x: Any, layer: str | None = None) -> Any:
        if layer is not None:
            return self._seen_by(self._layer_named(layer), weights, x)[1]
        with self._holding(weights):
            return self._model.outputs_of(x, self._num_rows)

    def features(self, weights: Arrays, x: Any) -> Any:
        last = weight_layers.holders(self._model.model)[id(self._model.trainable[-1])]
        return self._seen_by(last, weights, x)[0]

    def loss(self, weights: Arrays, x: Any, y: Any) -> Any:
        model = self._model.model
        if not padding.has_stock_compute_loss(model):
            raise UsageError(
                f"{self._owner} needs the loss of each example, and the model's own compute_loss "
                "gives only a batch's. Compile it with a loss instead, or choose another method."
            )
        by_row = functools.partial(_reducing_by_row, ops.shape(first_array(x))[0], self._num_rows)
        with self._holding(weights), keras_internals.losses_reduced_by(by_row):
            outputs = self._model.outputs_of(x, self._num_rows)
            return keras_internals.compiled_loss(model, y, outputs)

    def gradients(self, weights: Arrays, x: Any, y: Any) -> Arrays:
        if len(self._batch) > 2 and x is not self._batch[0]:
            raise UsageError(
                f"{self._owner} calls model.gradients on other inputs than the batch's, so it is "
                "not clear which sample weights they have. Pass x as it is, or train without them."
            )
        weights = [*map(ops.stop_gradient, self._checked(weights))]
        batch = (x, y, *self._batch[2:])
        found = self._model.loss_and_gradients(weights, self._state, batch, self._num_rows)[1]
        return [*map(ops.stop_gradient, found)]

    def _holding(self, weights: Arrays) -> contextlib.AbstractContextManager[Any]:
        return self._model.holding(self._checked(weights), self._state)

    def _checked(self, weights: Any) -> Arrays:
        expected = [tuple(variable.shape) for variable in self._model.trainable]
        is_list = isinstance(weights, list | tuple) and all(hasattr(w, "shape") for w in weights)
        if not is_list or [tuple(weight.shape) for weight in weights] != expected:
            raise UsageError(
                f"{self._owner} must call the model with weights first: a list of arrays of the "
                f"shapes {expected}."
            )
        return list(weights)

    def _layer_named(self, name: str) -> Any:
        layers = keras_internals.all_layers(self._model.model, include_self=False)
        if len(found := [layer for layer in layers if layer.name == name]) != 1:
            names = [layer.name for layer in layers]
            raise UsageError(
                f"{self._owner} asks for the layer {name!r}, and the model has {len(found)} of "
                f"that name.{did_you_mean(str(name), names)} It has: {', '.join(names)}."
            )
        return found[0]

    def _seen_by(self, layer: Any, weights: Arrays, x: Any) -> tuple[Any, Any]:
        """Returns a layer's first input and its output."""
        with self._holding(weights), _noting_calls(layer) as calls:
            self._model.outputs_of(x, self._num_rows)
        if len(calls) != 1:
            raise UsageError(
                f"{self._owner} asks for what the layer {layer.name!r} computes, but the model "
                f"calls it {len(calls)} times. Name a layer that it calls once."
            )
        return calls[0]


def loss_and_gradients(
    model: PureModel,
    loss: Function,
    extras: Any,
    trainable: Arrays,
    state: ModelState,
    batch: Examples,
    num_rows: Any,
) -> tuple[Any, Arrays, ModelState]:
    """As `PureModel`'s. The loss that it returns, and the state, are those of a plain step."""
    step_model = StepModel(model, state, batch, num_rows, str(loss))

    def objective(weights: Arrays) -> tuple[Any, Any]:
        plain, penalty, new = model.forward(weights, state, batch, num_rows)
        values = _one_for_each(loss(step_model, weights, *batch[:2], extras), batch, str(loss))
        mean = _mean(values, batch[2:], num_rows, str(loss))
        if getattr(model.model.loss, "reduction", None) == "mean_with_sample_weight":
            mean = ops.divide_no_nan(mean, _mean(ops.ones_like(values), batch[2:], num_rows, ""))
        return mean + penalty, (ops.mean(plain), new)

    gradients, (plain, new) = model.gradients_of(objective, trainable)
    return plain, gradients, new


def _one_for_each(values: Any, batch: Examples, owner: str) -> Any:
    shape = tuple(values.shape) if hasattr(values, "shape") else None
    rows = (first_array(batch).shape[0], None)  # TensorFlow may not know their number yet.
    if not shape or shape[0] not in rows or any(length != 1 for length in shape[1:]):
        found = f"a {type(values).__name__}" if shape is None else f"an array of shape {shape}"
        raise UsageError(
            f"{owner} returned {found}. A loss returns one value for each example, and takes no "
            "mean over the batch."
        )
    return ops.cast(ops.reshape(values, (-1,)), "float32")


def _mean(values: Any, sample_weights: Examples, num_rows: Any, owner: str) -> Any:
    for weights in sample_weights:
        if not hasattr(weights, "shape") or any(length != 1 for length in weights.shape[1:]):
            raise UsageError(
                f"{owner} gives one value for each example, so it cannot take sample weights by "
                "output or by position. Give one weight for each example."
            )
        values = values * ops.cast(ops.reshape(weights, (-1,)), "float32")
    if num_rows is None:
        return ops.mean(values)
    is_real = ops.arange(ops.shape(values)[0]) < num_rows
    return ops.sum(ops.where(is_real, values, 0)) / ops.cast(num_rows, "float32")


def _reducing_by_row(size: Any, num_rows: Any, reduce: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a Keras loss give a value for each row, whose mean is what it would have given.

    Where a mask hides some positions, that is more than the mean of each row's own.
    """

    def by_row(values: Any, sample_weight: Any, mask: Any, reduction: Any, dtype: Any) -> Any:
        if not len(values.shape):
            return ops.ones((size,), dtype) * values
        if num_rows is not None:
            like = values if mask is None else mask
            is_real = ops.reshape(ops.arange(size) < num_rows, (-1, *[1] * (len(like.shape) - 1)))
            mask = ops.logical_and(is_real, ops.ones_like(like, "bool") if mask is None else mask)
        ones = ops.ones_like(values)
        scale = ops.divide_no_nan(
            ops.sum(reduce(ones, sample_weight, mask, reduction, dtype)),
            ops.sum(reduce(ones, sample_weight, mask, None, dtype)),
        )
        each = reduce(values, sample_weight, mask, None, dtype)
        sums = ops.sum(each, tuple(range(1, len(each.shape)))) if each.shape[1:] else each
        return sums * (scale * ops.cast(size if num_rows is None else num_rows, scale.dtype))

    return by_row


@contextlib.contextmanager
def _noting_calls(layer: Any) -> Iterator[list[tuple[Any, Any]]]:
    """Python looks for `__call__` on the class, and `call` may be swapped for faster code."""
    calls, kind = [], type(layer)
    original, had_own = kind.__call__, "__call__" in vars(kind)

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        outputs = original(self, *args, **kwargs)
        if self is layer:
            calls.append(([*args, *kwargs.values()][0], outputs))
        return outputs

    kind.__call__ = call
    try:
        yield calls
    finally:
        if had_own:
            kind.__call__ = original
        else:
            del kind.__call__
