"""A Keras 3 model as pure functions of its variables, so that all threads can share one trace."""

import abc
import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from fedtrain.backends import metric_values
from fedtrain.backends.batching import with_weights
from fedtrain.core.errors import UsageError
from fedtrain.core.state import Arrays
from fedtrain.data.clients import Examples, first_array
from fedtrain.models import keras_internals

# The first is that of Keras's `LossScaleOptimizer`. As powers of two, they round nothing.
_FIRST_LOSS_SCALE, _LEAST_LOSS_SCALE, _LOSS_SCALE_STEP = 2.0**15, 2.0**-9, 8.0


class ModelState(NamedTuple):
    """What a forward pass changes."""

    non_trainable: Arrays
    seeds: Arrays
    metrics: Arrays

    def flat(self) -> Arrays:
        return [*self.non_trainable, *self.seeds, *self.metrics]


class PureModel(abc.ABC):
    """Runs a compiled model on given values, and never changes the model's own variables.

    Attributes:
      trainable: The variables that the weights given to its methods stand for.
      state: Likewise, those that a `ModelState` stands for.
      moving: Which non-trainable weights training assigns, unlike frozen ones.
      outputs: Stands for the model's outputs, by their structure and shapes.
    """

    def __init__(self, model: keras.Model, example: Examples, seed_generator: Any = None) -> None:
        if not model.compiled:
            raise UsageError("The model has no loss. Call model.compile(loss=...) on it.")
        self.model = model
        self.trainable = model.trainable_weights
        layers = keras_internals.all_layers(model)
        self._scales_loss = any(layer.compute_dtype == "float16" for layer in layers)
        self._seed_generator = seed_generator or keras.random.SeedGenerator(0)
        with keras.StatelessScope():  # Metrics make their variables as it ends.
            self.outputs = self.try_out(self._first_pass, *example)
        weights = {id(weight) for weight in model.weights}
        metrics = list({id(variable): variable for variable in model.metrics_variables}.values())
        known = weights | {id(variable) for variable in metrics}
        seeds = [variable for variable in model.variables if id(variable) not in known]
        self.state = ModelState(
            model.non_trainable_weights, [*seeds, self._seed_generator.state], metrics
        )

    @abc.abstractmethod
    def try_out(self, function: Callable[..., Any], *arrays: Any) -> Any:
        """Calls a function on NumPy arrays for its effects, and for the shapes of its result."""

    @abc.abstractmethod
    def differentiate(
        self, function: Callable[[Arrays], tuple[Any, Any]], weights: Arrays
    ) -> tuple[Arrays, Any]:
        """Does what `gradients_of` does, without loss scaling."""

    def gradients_of(
        self, function: Callable[[Arrays], tuple[Any, Any]], weights: Arrays
    ) -> tuple[Arrays, Any]:
        """Returns the gradients of the sum of the function's first result, and its second.

        In float16 small gradients would round to 0, so the loss is scaled up. Where that overflows,
        Keras skips the step and lowers its scale. A client has too few steps, so it tries again.
        """
        if not self._scales_loss:
            return self.differentiate(function, weights)

        def at_scale(scale: Any, weights: Arrays) -> tuple[Arrays, Any]:
            def scaled(weights: Arrays) -> tuple[Any, Any]:
                loss, others = function(weights)
                return ops.cast(loss, "float32") * scale, others

            gradients, others = self.differentiate(scaled, weights)
            return [
                ops.reshape(ops.cast(ops.cast(gradient, "float32") / scale, w.dtype), w.shape)
                for gradient, w in zip(gradients, weights, strict=True)
            ], others

        def overflowed(scale: Any, *gradients: Any) -> Any:
            is_finite = ops.all(ops.stack([ops.all(ops.isfinite(each)) for each in gradients]))
            return ops.logical_and(ops.logical_not(is_finite), scale > _LEAST_LOSS_SCALE)

        def again(scale: Any, *_: Any) -> tuple[Any, ...]:
            scale = scale / _LOSS_SCALE_STEP
            return scale, *at_scale(scale, constants)[0]

        scale = ops.convert_to_tensor(_FIRST_LOSS_SCALE, "float32")
        gradients, others = at_scale(scale, weights)
        constants = [*map(ops.stop_gradient, weights)]  # A caller may be differentiating too.
        _, *gradients = ops.while_loop(
            overflowed, again, (scale, *map(ops.stop_gradient, gradients))
        )
        return gradients, others

    # The next three are called inside `holding`. Unless `num_rows` is None, later rows are padding.

    @abc.abstractmethod
    def outputs_of(self, x: Any, num_rows: Any, training: bool = True) -> Any: ...

    def batch_loss(
        self, batch: Examples, outputs: Any, num_rows: Any, training: bool = True
    ) -> Any:
        """Returns the compiled loss, with the layers' penalties."""
        x, y, weights = with_weights(batch)
        with keras_internals.output_losses_diverted(self.model) as values:
            loss = keras_internals.total_loss(self.model, x, y, outputs, weights, training=training)
        for each, value in zip(keras_internals.output_losses(self.model), values, strict=True):
            size = ops.shape(first_array(x))[0] if num_rows is None else num_rows
            each.tracker.update_state(ops.mean(value), ops.cast(size, "float32"))
        return loss

    def update_metrics(self, batch: Examples, outputs: Any, num_rows: Any) -> None:
        x, y, weights = with_weights(batch)
        self.model.compute_metrics(x, y, outputs, weights)

    def forward(
        self,
        trainable: Arrays,
        state: ModelState,
        batch: Examples,
        num_rows: Any,
        training: bool = True,
    ) -> tuple[Any, Any, ModelState]:
        """Returns a batch's loss, the part of it that is the layers' penalties, and the state."""
        with self.holding(trainable, state) as read_state:
            outputs = self.outputs_of(batch[0], num_rows, training)
            loss = ops.cast(self.batch_loss(batch, outputs, num_rows, training), "float32")
            penalty = sum(ops.cast(ops.sum(term), "float32") for term in self.model.losses)
            self.update_metrics(batch, outputs, num_rows)
        return loss, penalty, read_state()

    def loss_and_gradients(
        self, trainable: Arrays, state: ModelState, batch: Examples, num_rows: Any
    ) -> tuple[Any, Arrays, ModelState]:
        """Trains on a batch."""

        def loss_of(trainable: Arrays) -> tuple[Any, tuple[Any, ModelState]]:
            loss, _, new = self.forward(trainable, state, batch, num_rows)
            return loss, (ops.mean(loss), new)  # As in Keras, if it is not reduced.

        gradients, (loss, new) = self.gradients_of(loss_of, trainable)
        return loss, gradients, new

    def start(self, non_trainable: Arrays, dropout_key: Any) -> ModelState:
        """Returns a client's first state, with a stream of its own for each seed generator."""
        seeds = [
            ops.cast(dropout_key + np.array([position, 0]), variable.dtype)
            for position, variable in enumerate(self.state.seeds)
        ]
        return ModelState(non_trainable, seeds, self.empty_metrics())

    def empty_metrics(self) -> Arrays:
        return [ops.zeros(variable.shape, variable.dtype) for variable in self.state.metrics]

    @contextlib.contextmanager
    def holding(self, trainable: Arrays, state: ModelState) -> Iterator[Callable[[], ModelState]]:
        """Lets the model be called with these values. Yields a function that reads its state."""
        values = zip(
            [*self.trainable, *self.state.flat()], [*trainable, *state.flat()], strict=True
        )
        with (
            keras_internals.unseeded_draws_from(self._seed_generator),
            keras.StatelessScope(list(values), collect_losses=True) as scope,
        ):
            yield lambda: ModelState(
                *([*map(scope.get_current_value, part)] for part in self.state)
            )

    def constrain(self, trainable: Arrays) -> Arrays:
        return [
            variable.constraint(weight) if variable.constraint else weight
            for variable, weight in zip(self.trainable, trainable, strict=True)
        ]

    def metric_results(self, metrics: Arrays) -> dict[str, Any]:
        """Returns the metrics of one value each, given their variables."""
        with self.holding_metrics(metrics):
            return metric_values.of_all_metrics(self.model)

    def holding_metrics(self, metrics: Arrays) -> keras.StatelessScope:
        return keras.StatelessScope(list(zip(self.state.metrics, metrics, strict=True)))

    def _first_pass(self, x: Any, y: Any, sample_weight: Any = None) -> Any:
        values = [(weight, weight.value) for weight in self.trainable]
        with (
            keras_internals.unseeded_draws_from(self._seed_generator),
            keras.StatelessScope(values, collect_losses=True) as scope,
        ):
            outputs = keras_internals.call(self.model, x, training=True)
            keras_internals.total_loss(self.model, x, y, outputs, sample_weight, training=True)
            self.model.compute_metrics(x, y, outputs, sample_weight)
        self.moving = [
            position
            for position, variable in enumerate(self.model.non_trainable_weights)
            if scope.get_current_value(variable) is not None
        ]
        return outputs
