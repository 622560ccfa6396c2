"""One client's local steps, as code that either backend traces."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from keras import ops

from fedtrain.algorithms.work import ClientWork
from fedtrain.backends import own_loss
from fedtrain.backends.passes import Start, TrainingTotals, TrainOptions
from fedtrain.backends.pure_model import ModelState, PureModel
from fedtrain.backends.trainer import ClientSetup
from fedtrain.core.errors import UsageError
from fedtrain.core.state import Arrays
from fedtrain.data.clients import Examples, first_array
from fedtrain.optimizers.rules import SGD


class ServerMessage(NamedTuple):
    """What a client's pass starts from."""

    trainable: Arrays
    non_trainable: Arrays
    learning_rate: Any
    optimizer_state: Any
    extras: Any = ()  # For the loss and the gradient rule.
    received: Any = ()  # The gradient rule's `server_weights`, where they are not `trainable`.

    @classmethod
    def of(cls, work: ClientWork, optimizer_state: Any) -> "ServerMessage":
        trainable, non_trainable = (list(part.values()) for part in work.weights)
        return cls(trainable, non_trainable, work.learning_rate, optimizer_state)

    def changed(self, start: Start) -> "ServerMessage":
        def replaced(arrays: Arrays, others: Mapping[int, Any]) -> Arrays:
            return [others.get(position, array) for position, array in enumerate(arrays)]

        return ServerMessage(
            replaced(self.trainable, start.trainable),
            replaced(self.non_trainable, start.non_trainable),
            self.learning_rate if start.learning_rate is None else start.learning_rate,
            self.optimizer_state if start.optimizer_state is None else start.optimizer_state,
            start.extras,
            () if start.received is None else replaced(self.trainable, start.received),
        )


class LocalState(NamedTuple):
    """One client, between two steps. The last three are sums, by the batches' sizes."""

    trainable: Arrays
    model_state: ModelState  # Without the frozen weights.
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
            model_state=self._carried(self.model.start(message.non_trainable, dropout_key)),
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
        loss, gradients, model_state = self._forward(message, local, batch, num_rows)
        size = ops.shape(first_array(batch))[0] if num_rows is None else num_rows
        size = ops.cast(size, "float32")
        model_state = self._carried(model_state)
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
            received = message.received or message.trainable
            gradients = options.gradient_rule(gradients, weights, received, message.extras)
            _check_gradients(gradients, weights, str(options.gradient_rule))
        if options.frozen:
            gradients = self._unless_frozen(gradients, [*map(ops.zeros_like, weights)])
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
        # A decay or a constraint would move even a weight that has no gradient.
        weights = self._unless_frozen(self.model.constrain(weights), local.trainable)
        return local._replace(trainable=weights, optimizer_state=state)

    def totals(self, message: ServerMessage, local: LocalState) -> TrainingTotals:
        """Returns what the steps since `start` add up to."""
        moved = self._whole(message, local.model_state).non_trainable
        trained = zip(local.trainable, message.trainable, strict=True)
        return TrainingTotals(
            delta=[new - old for new, old in trained] if self.options.moves_weights else [],
            gradients=local.gradients,
            gradient_norms=local.gradient_norms,
            statistics={
                position: ops.cast(moved[position], "float32")
                - ops.cast(message.non_trainable[position], "float32")
                for position in (() if self.options.only_scores else self.model.moving)
            },
            metric_sums=[local.loss, *local.model_state.metrics],
        )

    def _forward(
        self, message: ServerMessage, local: LocalState, batch: Examples, num_rows: Any
    ) -> tuple[Any, Arrays, ModelState]:
        arguments = local.trainable, self._whole(message, local.model_state), batch, num_rows
        if self.options.only_scores:
            loss, _, state = self.model.forward(*arguments, training=False)
            return ops.mean(loss), [], state
        if self.options.loss is None:
            return self.model.loss_and_gradients(*arguments)
        return own_loss.loss_and_gradients(
            self.model, self.options.loss, message.extras, *arguments
        )

    def _carried(self, state: ModelState) -> ModelState:
        """What goes round a loop is copied, and under `vmap` once for each client."""
        return state._replace(non_trainable=[state.non_trainable[i] for i in self.model.moving])

    def _whole(self, message: ServerMessage, carried: ModelState) -> ModelState:
        moved = dict(zip(self.model.moving, carried.non_trainable, strict=True))
        weights = [moved.get(i, sent) for i, sent in enumerate(message.non_trainable)]
        return carried._replace(non_trainable=weights)

    def _unless_frozen(self, arrays: Arrays, instead: Arrays) -> Arrays:
        pairs = enumerate(zip(arrays, instead, strict=True))
        return [other if i in self.options.frozen else array for i, (array, other) in pairs]


def add_scaled(totals: Arrays, values: Arrays, scale: Any) -> Arrays:
    return [
        total + ops.cast(scale, value.dtype) * value
        for total, value in zip(totals, values, strict=True)
    ]


def _check_gradients(gradients: Any, weights: Arrays, source: str) -> None:
    expected = [tuple(weight.shape) for weight in weights]
    is_list = isinstance(gradients, list | tuple)
    found = [tuple(getattr(each, "shape", ())) for each in gradients] if is_list else None
    # A number broadcasts as its author would expect, and TensorFlow may not know a length yet.
    if (
        found is None
        or len(found) != len(expected)
        or any(
            shape and None not in shape and shape != wanted
            for shape, wanted in zip(found, expected, strict=True)
        )
    ):
        raise UsageError(
            f"{source} gave {f'shapes {found}' if is_list else f'a {type(gradients).__name__}'}. A "
            f"gradient_rule returns a list with an array for each trainable weight: {expected}."
        )


def _sum_of_squares(array: Any) -> Any:
    return ops.cast(ops.sum(array * array), "float32")


def _clip(gradients: Arrays, bound: float) -> Arrays:
    norm = ops.sqrt(sum(map(_sum_of_squares, gradients)))
    # An infinite norm must give NaN, so that the client is left out, and not a silent step of 0.
    factor = bound / ops.maximum(norm, bound) + (norm - norm)
    return [gradient * ops.cast(factor, gradient.dtype) for gradient in gradients]
