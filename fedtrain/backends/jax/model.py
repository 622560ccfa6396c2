"""A Keras model's loss, gradients and metrics as JAX functions, with padded rows masked."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import keras

from fedtrain.backends.batching import with_weights
from fedtrain.backends.jax import logits
from fedtrain.backends.jax.programs import explaining_traces
from fedtrain.backends.pure_model import ModelState, PureModel
from fedtrain.core.errors import UsageError
from fedtrain.core.state import Arrays
from fedtrain.data.clients import Examples, count_rows
from fedtrain.models import keras_internals, padding


class JaxModel(PureModel):
    """A `PureModel` that also says whether its batches may be padded.

    Attributes:
      pads_layers: Whether padded rows leave the other rows' outputs as they are.
      pads_objectives: Whether the loss and the metrics can leave padded rows out.
    """

    def __init__(self, model: keras.Model, example: Examples, seed_generator: Any = None) -> None:
        super().__init__(model, example, seed_generator)
        self.pads_layers = padding.layers_keep_rows_apart(model, but_for_batch_norm=True)
        self.pads_objectives = padding.loss_keeps_rows_apart(model, self.outputs, *example[1:])
        self.pads_objectives &= padding.metrics_add_up_by_row(model)

    def try_out(self, function: Callable[..., Any], *arrays: Any) -> Any:
        if any(array.dtype.kind in "OSUT" for array in jax.tree.leaves(arrays)):
            raise UsageError(
                "The model reads text, and only TensorFlow has tensors of text. Turn it into "
                "numbers before the model, or use --backend=tensorflow."
            )
        advice = "Write its layers, loss and metrics with keras.ops, or use --backend=tensorflow."
        with explaining_traces("The model", advice):
            return jax.eval_shape(function, *arrays)

    @contextlib.contextmanager
    def holding(self, trainable: Arrays, state: ModelState) -> Iterator[Callable[[], ModelState]]:
        with logits.used_by_losses(), super().holding(trainable, state) as read_state:
            yield read_state

    def differentiate(
        self, function: Callable[[Arrays], tuple[Any, Any]], weights: Arrays
    ) -> tuple[Arrays, Any]:
        def summed(weights: Arrays) -> tuple[Any, Any]:
            loss, others = function(weights)
            return loss.sum(), others

        return jax.grad(summed, has_aux=True)(weights)

    def outputs_of(self, x: Any, num_rows: Any, training: bool = True) -> Any:
        with self._masking_batch_norm(_real_rows(x, num_rows)):
            return keras_internals.call(self.model, x, training=training)

    def batch_loss(
        self, batch: Examples, outputs: Any, num_rows: Any, training: bool = True
    ) -> Any:
        if (is_real := _real_rows(batch, num_rows)) is not None:
            outputs = with_rows_masked(outputs, keras_internals.mask_of(outputs), is_real)
        return super().batch_loss(batch, outputs, num_rows, training)

    def update_metrics(self, batch: Examples, outputs: Any, num_rows: Any) -> None:
        if (is_real := _real_rows(batch, num_rows)) is None:
            super().update_metrics(batch, outputs, num_rows)
            return
        masks, outputs = masks_of(outputs), jax.lax.stop_gradient(outputs)
        _, y, weights = with_weights(batch)
        added = self.add_rows(self.empty_metrics(), is_real, y, weights, outputs, masks)
        for variable, value in zip(self.state.metrics, added, strict=True):
            variable.assign_add(value)

    def add_batch(self, metrics: Arrays, y: Any, weights: Any, outputs: Any, masks: Any) -> Arrays:
        """Returns the metrics' variables after a batch. `masks` are as `masks_of` gives them."""
        with self.holding_metrics(metrics) as scope:
            if compiled := keras_internals.compiled_metrics(self.model):
                compiled.update_state(y, with_masks(outputs, masks), weights)
        return [scope.get_current_value(variable) for variable in self.state.metrics]

    def add_rows(self, metrics: Arrays, is_real: Any, *batch: Any) -> Arrays:
        """Like `add_batch`, for the real rows alone. Many metrics would pay a mask no heed."""

        def of_one_row(*row: Any) -> Arrays:
            return self.add_batch(self.empty_metrics(), *jax.tree.map(lambda a: a[None], row))

        each = jax.vmap(of_one_row)(*batch)
        return [total + sum_where(is_real, rows) for total, rows in zip(metrics, each, strict=True)]

    @contextlib.contextmanager
    def _masking_batch_norm(self, is_real: Any) -> Iterator[None]:
        """Keras would lose a mask at the first convolution, so each such layer is given it."""

        def call(layer: Any, inputs: Any, training: Any = None, mask: Any = None) -> Any:
            return type(layer).call(layer, inputs, training, _row_mask(inputs, mask, is_real))

        layers = [] if is_real is None else keras_internals.all_layers(self.model)
        layers = [layer for layer in layers if type(layer) is keras.layers.BatchNormalization]
        for layer in layers:
            vars(layer)["call"] = functools.partial(call, layer)
        try:
            yield
        finally:
            for layer in layers:
                del vars(layer)["call"]


def masks_of(outputs: Any) -> list[Any]:
    """Returns Keras's mask, or None, for each array of the outputs."""
    return [*map(keras_internals.mask_of, jax.tree.leaves(outputs))]


def with_masks(outputs: Any, masks: Any) -> Any:
    arrays, structure = jax.tree.flatten(outputs)
    return jax.tree.unflatten(structure, map(_with_mask, arrays, masks))


def _with_mask(outputs: Any, mask: Any) -> Any:
    """Returns the outputs as a new array, which carries this mask and no other."""
    if mask is None:
        return outputs
    masked = jnp.copy(outputs)
    keras_internals.set_mask(masked, mask)
    logits.attach(masked, logits.logits_of(outputs))
    return masked


def with_rows_masked(outputs: Any, mask: Any, is_real: Any) -> Any:
    return _with_mask(outputs, _row_mask(outputs, mask, is_real))


def sum_where(counts: Any, array: Any) -> Any:
    """Sums over the first axis. What does not count may be NaN."""
    return jnp.where(_along_first_axis(counts, array.ndim), array, 0).sum(0)


def _real_rows(examples: Any, num_rows: Any) -> Any:
    return None if num_rows is None else jnp.arange(count_rows(examples)) < num_rows


def _row_mask(features: Any, mask: Any, is_real: Any) -> Any:
    """Returns a Keras mask, which has no axis for the features, that also hides padded rows."""
    rows = jnp.broadcast_to(_along_first_axis(is_real, features.ndim - 1), features.shape[:-1])
    return rows if mask is None else rows & mask


def _along_first_axis(vector: Any, rank: int) -> Any:
    return vector.reshape(-1, *[1] * (rank - 1))
