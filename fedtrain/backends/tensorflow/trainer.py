"""Trains blocks of clients with TensorFlow, one client after another."""

import itertools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from fedtrain.algorithms.aggregators.base import Sizes
from fedtrain.algorithms.norms import checked_norm
from fedtrain.algorithms.results import ClientResults
from fedtrain.algorithms.work import ClientWork
from fedtrain.backends.batching import ClientBatches
from fedtrain.backends.blocks import blocks_by_examples, blocks_of_width
from fedtrain.backends.contribution import Contribution, Unsummed, results_of
from fedtrain.backends.passes import Start, TrainingTotals, TrainOptions
from fedtrain.backends.steps import LocalSteps, ServerMessage
from fedtrain.backends.tensorflow import internals, kernels
from fedtrain.backends.tensorflow.block import BlockFunction, is_huge
from fedtrain.backends.tensorflow.kernels.first_dense import FirstDenseBlockFunction
from fedtrain.backends.tensorflow.model import TensorFlowModel
from fedtrain.backends.trainer import ClientSetup, LoadedBlock, Trainer
from fedtrain.core import frozen
from fedtrain.core.state import ModelWeights
from fedtrain.data.clients import Client, Examples, take_rows
from fedtrain.models import weight_layers
from fedtrain.models.building import KERAS_LOCK, build_model, weights_of


class TensorFlowTrainer(Trainer):
    def __init__(self, setup: ClientSetup) -> None:
        self._keras_model = build_model(setup.model_fn, setup.seed, internals.borrow)
        super().__init__(setup, self.initial_weights())
        self._products = weight_layers.products_an_example(self._keras_model)
        self._model: TensorFlowModel | None = None
        self._functions: dict[Hashable, BlockFunction] = {}
        self._message: tuple[ClientWork, ServerMessage] | None = None

    def initial_weights(self) -> ModelWeights:
        return weights_of(self._keras_model, shares_frozen=True)

    def split(self, cohort: Sequence[Client]) -> list[list[Client]]:
        if is_huge(self._keras_model):  # A block's running sum is one more copy for each worker.
            return blocks_of_width(cohort, 1)
        return blocks_by_examples(cohort, self._products)

    def run_pass(
        self, work: ClientWork, batches: ClientBatches, options: TrainOptions, start: Start
    ) -> TrainingTotals:
        if start.learning_rate is not None:
            start = start._replace(learning_rate=np.float32(start.learning_rate))
        if options.loss:  # As on JAX. TensorFlow would refuse to mix them with float32.
            start = start._replace(extras=tf.nest.map_structure(_narrowed, start.extras))
        message = _tensors(self._message_of(work).changed(start))
        return self._train(options, message, [batches], [1.0])[0]

    def run_clients(
        self, work: ClientWork, block: LoadedBlock, states: Mapping[str, Any]
    ) -> Iterator[ClientResults]:
        if not work.is_plain_mean and work.bounds is None:
            yield from super().run_clients(work, block, states)
            return
        for _, group in itertools.groupby(block.usable, lambda batches: batches.layout):
            if work.is_plain_mean:
                yield from self._sum_plain_training(work, [*group])
            elif results := self._sum_if_finite(work, alike := [*group], work.bounds):
                yield results
            else:  # On the host a huge update is clipped, and one that is not finite left out.
                yield from super().run_clients(work, block._replace(usable=alike), states)

    def finish(self, cohort: Sequence[Client], results: ClientResults) -> ClientResults:
        self._message = None  # It would keep this round's weights in memory beside the next's.
        return super().finish(cohort, results)

    def metric_values(self, examples: Examples, sums: Sequence[Any]) -> dict[str, float]:
        variables = self.model_for(examples).state.metrics
        values = [tf.constant(s.astype(v.dtype)) for s, v in zip(sums, variables, strict=True)]
        return {name: float(value) for name, value in self._metric_results(values).items()}

    def _sum_plain_training(
        self, work: ClientWork, clients: list[ClientBatches]
    ) -> Iterator[ClientResults]:
        """The faster path: one call trains all the clients and sums their weighted changes."""
        results = self._sum_if_finite(work, clients)
        if not results:
            # Checking each client as it ends would cost every round a pass over the weights.
            sound = [c for c in clients if len(clients) > 1 and self._sum_if_finite(work, [c])]
            if 0 < len(sound) < len(clients):
                results = self._sum_if_finite(work, sound)
            finished = results.finished if results else ()
            yield ClientResults(
                non_finite=[b.client_id for b in clients if b.client_id not in finished]
            )
        if results:
            yield results

    def _sum_if_finite(
        self, work: ClientWork, clients: list[ClientBatches], bounds: Sizes | None = None
    ) -> ClientResults | None:
        """With `bounds`, each client's change is zeroed or clipped before it is added."""
        weights, message = [c.weight(work.weighting) for c in clients], self._message_of(work)
        totals, losses, sizes = self._train(TrainOptions(), message, clients, weights, bounds)
        norms: list[float | None]
        if bounds is not None:
            norms = [own.norm for own in sizes]
            is_finite = totals.is_finite and np.isfinite(sizes).all()
        elif len(clients) == 1:
            norm, is_finite = checked_norm(totals.delta, weights[0])
            norms, is_finite = [norm], is_finite and totals._replace(delta=[]).is_finite
        else:  # Only their sum leaves the graph, and on some paths no client's own is ever formed.
            norms, is_finite = [None] * len(clients), totals.is_finite
        if not is_finite:
            return None
        counts = {} if bounds is None else work.aggregator.counts_at(work.aggregator_state, sizes)
        sums = Contribution(totals.delta, {}, totals.statistics, counts, totals.metric_sums)
        each = map(Unsummed, losses, norms, [len(batches.order) for batches in clients])
        return results_of(work, clients, sums, [*each])

    def _train(
        self,
        options: TrainOptions,
        message: ServerMessage,
        clients: Sequence[ClientBatches],
        weights: Sequence[float],
        bounds: Sizes | None = None,
    ) -> tuple[TrainingTotals, list[float], list[Sizes]]:
        """Returns what a `BlockFunction` does, as NumPy arrays and numbers."""
        measures = Sizes(bounds is not None and bounds.entry < math.inf, bounds is not None)
        key = options, measures, clients[0].layout, _layout(message.extras), bool(message.received)
        with KERAS_LOCK:
            if key not in self._functions:
                examples = clients[0].examples
                steps = LocalSteps(self.model_for(examples), self.setup, options)
                special = FirstDenseBlockFunction.find(steps, examples, measures)
                self._functions[key] = special or BlockFunction(steps, examples, measures)
        totals, outcomes = self._functions[key](message, clients, weights, bounds or Sizes())
        delta, gradients, norms, statistics, metrics = totals
        moved = dict(zip(statistics, _views(statistics.values()), strict=True))
        totals = TrainingTotals(
            _views(delta), _views(gradients), _views(norms), moved, _views(metrics)
        )
        losses, *sizes = internals.view(outcomes)[: len(clients)].T.tolist()
        return totals, losses, [*map(Sizes, *sizes)]

    def _message_of(self, work: ClientWork) -> ServerMessage:
        """Returns the round's weights as tensors, converted once for all of its blocks."""
        with KERAS_LOCK:
            if self._message is None or self._message[0] is not work:
                message = ServerMessage.of(work, self.initial_optimizer_state)
                message = message._replace(learning_rate=np.float32(work.learning_rate))
                lent = [frozen.lent(weight, internals.borrow) for weight in message.non_trainable]
                trainable = [*map(internals.borrow, message.trainable)]
                message = message._replace(trainable=trainable, non_trainable=lent)
                self._message = work, _tensors(message)
            return self._message[1]

    def model_for(self, examples: Examples) -> TensorFlowModel:
        with KERAS_LOCK:
            if self._model is None:
                self._model = model = TensorFlowModel(
                    self._keras_model, take_rows(examples, slice(1))
                )
                specs = [
                    tf.TensorSpec(metric.shape, metric.dtype) for metric in model.state.metrics
                ]
                results = tf.function(model.metric_results, autograph=False)
                self._metric_results = results.get_concrete_function(specs)
                kernels.accelerate(self._keras_model)
            return self._model


def _tensors(nest: Any) -> Any:
    return tf.nest.map_structure(lambda a: a if tf.is_tensor(a) else tf.convert_to_tensor(a), nest)


def _narrowed(value: Any) -> Any:
    return value.astype(np.float32) if getattr(value, "dtype", None) == np.float64 else value


def _layout(nest: Any) -> Hashable:
    """A compiled function takes only the structure, dtypes and shapes that it was traced for."""
    if isinstance(nest, dict):
        return tuple((key, _layout(item)) for key, item in nest.items())
    if isinstance(nest, list | tuple):
        return tuple(map(_layout, nest))
    return nest.dtype.name, *nest.shape


def _views(tensors: Any) -> list[np.ndarray]:
    return [internals.view(tensor) for tensor in tensors]
