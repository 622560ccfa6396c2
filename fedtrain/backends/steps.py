"""One client's local steps, as code that either backend traces."""

import dataclasses
from typing import Any, NamedTuple

from keras import ops

from fedtrain.algorithms.work import ClientWork
from fedtrain.backends.client import TrainingTotals, TrainOptions
from fedtrain.backends.pure_model import ModelState, PureModel
from fedtrain.backends.trainer import ClientSetup
from fedtrain.core.state import Arrays
from fedtrain.data.clients import Examples, first_array
from fedtrain.optimizers.rules import SGD


class ServerMessage(NamedTuple):
    """What a client's pass starts from."""

    trainable: Arrays
    non_trainable: Arrays
    learning_rate: Any
    optimizer_state: Any
    extras: Any  # For the gradient rule.

    @classmethod
    def of(cls, work: ClientWork, optimizer_state: Any, extras: Any = ()) -> "ServerMessage":
        trainable, non_trainable = (list(part.values()) for part in work.weights)
        return cls(trainable, non_trainable, work.learning_rate, optimizer_state, extras)


class LocalState(NamedTuple):
    """One client, between two steps. The last three are sums, by the batches' sizes."""

    trainable: Arrays
    model_state: ModelState
    optimizer_state: Any
    loss: Any
    gradients: Arrays
    gradient_norms: Arrays


@dataclasses.dataclass(frozen=True)
class LocalSteps:
    model: PureModel
    setup: ClientSetup
    options: TrainOptions

    @property
    def is_plain_sgd(self) -> bool:
        is_plain = self.options == TrainOptions() and self.setup.local.clip_norm is None
        return is_plain and self.setup.optimizer == SGD()

    def start(self, message: ServerMessage, dropout_key: Any) -> LocalState:
        tracked = self.options.tracks_gradients
        return LocalState(
            trainable=message.trainable,
            model_state=self.model.start(message.non_trainable, dropout_key),
            optimizer_state=message.optimizer_state,
            loss=ops.zeros((), "float32"),
            gradients=[ops.zeros_like(weight) for weight in message.trainable] if tracked else [],
            gradient_norms=[ops.zeros((len(message.trainable),), "float32")] if tracked else [],
        )

    def step(
        self, message: ServerMessage, local: LocalState, batch: Examples, num_rows: Any = None
    ) -> LocalState:
        """With `num_rows`, the batch's later rows are padding."""
        options, weights = self.options, local.trainable
        loss, gradients, model_state = self.model.loss_and_gradients(
            weights, local.model_state, batch, num_rows
        )
        size = ops.shape(first_array(batch))[0] if num_rows is None else num_rows
        size = ops.cast(size, "float32")
        local = local._replace(model_state=model_state, loss=local.loss + loss * size)
        if options.tracks_gradients:
            norms = ops.sqrt(ops.stack([*map(_sum_of_squares, gradients)]))
            local = local._replace(
                gradients=add_scaled(local.gradients, gradients, size),
                gradient_norms=add_scaled(local.gradient_norms, [norms], size),
            )
        if not options.moves_weights:
            return local
        if options.gradient_rule is not None:
            gradients = options.gradient_rule(gradients, weights, message.trainable, message.extras)
        if self.setup.local.clip_norm is not None:
            gradients = _clip(gradients, self.setup.local.clip_norm)
        state = local.optimizer_state
        if self.setup.optimizer == SGD():  # In this form it also suits weights of other dtypes.
            weights = add_scaled(weights, gradients, -message.learning_rate)
        else:
            new, weights = self.setup.optimizer.next(
                state, weights, gradients, message.learning_rate
            )
            state = state if options.fixes_optimizer_state else new
        return local._replace(trainable=self.model.constrain(weights), optimizer_state=state)

    def totals(self, message: ServerMessage, local: LocalState) -> TrainingTotals:
        """Returns what the steps since `start` add up to."""
        trained = zip(local.trainable, message.trainable, strict=True)
        return TrainingTotals(
            delta=[new - old for new, old in trained] if self.options.moves_weights else [],
            gradients=local.gradients,
            gradient_norms=local.gradient_norms,
            statistics={
                position: ops.cast(local.model_state.non_trainable[position], "float32")
                - ops.cast(message.non_trainable[position], "float32")
                for position in self.model.moving
            },
            metric_sums=[local.loss, *local.model_state.metrics],
        )


def add_scaled(totals: Arrays, values: Arrays, scale: Any) -> Arrays:
    return [
        total + ops.cast(scale, value.dtype) * value
        for total, value in zip(totals, values, strict=True)
    ]


def _sum_of_squares(array: Any) -> Any:
    return ops.cast(ops.sum(array * array), "float32")


def _clip(gradients: Arrays, bound: float) -> Arrays:
    norm = ops.sqrt(sum(map(_sum_of_squares, gradients)))
    # An infinite norm must give NaN, so that the client is left out, and not a silent step of 0.
    factor = bound / ops.maximum(norm, bound) + (norm - norm)
    return [gradient * ops.cast(factor, gradient.dtype) for gradient in gradients]
