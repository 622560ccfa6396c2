"""One client's training as graph code: its start, one step, and what it adds to its block."""

import dataclasses
from typing import Any, NamedTuple

import tensorflow as tf

from fedtrain.algorithms.work import ClientSetup, GradientRule, Tensors
from fedtrain.backends.pure_model import PureModel, SideState


@dataclasses.dataclass(frozen=True)
class Variant:
    """The options that need a trace of their own."""

    gradient_rule: GradientRule | None = None
    fixes_optimizer_state: bool = False
    tracks_gradients: bool = False
    moves_weights: bool = True


class Broadcast(NamedTuple):
    """What every client of a block starts from."""

    trainable: Tensors
    non_trainable: Tensors
    learning_rate: Any
    optimizer_state: Any
    extras: Any


class Sums(NamedTuple):
    """Over the clients of a block: `metrics` plainly, the others by the clients' weights."""

    delta: Tensors
    gradients: Tensors  # Each step's times its batch size, and likewise their norms.
    gradient_norms: Tensors
    moved: dict[int, Any]
    metrics: Tensors


class Progress(NamedTuple):
    """One client, between two steps."""

    trainable: Tensors
    side: SideState
    optimizer_state: Any
    loss: Any
    gradients: Tensors
    gradient_norms: Tensors


@dataclasses.dataclass(frozen=True)
class ClientSteps:
    model: PureModel
    setup: ClientSetup
    variant: Variant

    @property
    def is_plain_sgd(self) -> bool:
        setup = self.setup
        return self.variant == Variant() and setup.optimizer is None and setup.clip_norm is None

    def start(self, broadcast: Broadcast, dropout_seed: tf.Tensor) -> Progress:
        tracked = self.variant.tracks_gradients
        return Progress(
            trainable=broadcast.trainable,
            side=self.model.start(broadcast.non_trainable, dropout_seed),
            optimizer_state=broadcast.optimizer_state,
            loss=tf.zeros(()),
            gradients=[tf.zeros_like(weight) for weight in broadcast.trainable] if tracked else [],
            gradient_norms=[tf.zeros(len(broadcast.trainable))] if tracked else [],
        )

    def step(
        self, broadcast: Broadcast, progress: Progress, batch: Any, num_rows: Any = None
    ) -> Progress:
        """With `num_rows`, the batch's later rows are padding."""
        variant, optimizer = self.variant, self.setup.optimizer
        weights, state = progress.trainable, progress.optimizer_state
        x, y = batch
        loss, gradients, side = self.model.loss_and_gradients(
            weights, progress.side, x, y, num_rows
        )
        if num_rows is None:
            num_rows = tf.shape(tf.nest.flatten(batch)[0])[0]
        size = tf.cast(num_rows, tf.float32)
        progress = progress._replace(side=side, loss=progress.loss + loss * size)
        if variant.tracks_gradients:
            norms = tf.stack([tf.cast(tf.norm(gradient), tf.float32) for gradient in gradients])
            progress = progress._replace(
                gradients=_add_scaled(progress.gradients, gradients, size),
                gradient_norms=_add_scaled(progress.gradient_norms, [norms], size),
            )
        if not variant.moves_weights:
            return progress
        if variant.gradient_rule is not None:
            gradients = variant.gradient_rule(
                gradients, weights, broadcast.trainable, broadcast.extras
            )
        if self.setup.clip_norm is not None:
            gradients, _ = tf.clip_by_global_norm(gradients, self.setup.clip_norm)
        if optimizer is None:
            weights = _add_scaled(weights, gradients, -broadcast.learning_rate)
        else:
            new_state, weights = optimizer.next(state, weights, gradients, broadcast.learning_rate)
            if not variant.fixes_optimizer_state:
                state = new_state
        return progress._replace(trainable=self.model.constrain(weights), optimizer_state=state)

    def empty_sums(self, broadcast: Broadcast) -> Sums:
        variant = self.variant
        zeros = [tf.zeros_like(weight) for weight in broadcast.trainable]
        return Sums(
            delta=zeros if variant.moves_weights else [],
            gradients=zeros if variant.tracks_gradients else [],
            gradient_norms=[tf.zeros(len(zeros))] if variant.tracks_gradients else [],
            moved={i: tf.zeros(broadcast.non_trainable[i].shape) for i in self.model.moving},
            metrics=[tf.zeros(())]
            + [tf.zeros(metric.shape, metric.dtype) for metric in self.model.side.metrics],
        )

    def add_client(
        self, sums: Sums, broadcast: Broadcast, progress: Progress, weight: tf.Tensor
    ) -> Sums:
        trained = zip(progress.trainable, broadcast.trainable, strict=True)
        client = Sums(
            delta=[new - old for new, old in trained] if self.variant.moves_weights else [],
            gradients=progress.gradients,
            gradient_norms=progress.gradient_norms,
            moved={
                position: tf.cast(progress.side.non_trainable[position], tf.float32)
                - tf.cast(broadcast.non_trainable[position], tf.float32)
                for position in sums.moved
            },
            metrics=[],
        )
        weighted = tf.nest.map_structure(
            lambda total, value: _add_scaled([total], [value], weight)[0],
            sums._replace(metrics=[]),
            client,
        )
        metrics = _add_scaled(sums.metrics, [progress.loss, *progress.side.metrics], 1)
        return weighted._replace(metrics=metrics)


def _add_scaled(totals: Tensors, values: Tensors, scale: tf.Tensor) -> Tensors:
    return [
        total + tf.cast(scale, value.dtype) * value
        for total, value in zip(totals, values, strict=True)
    ]
