"""Runs blocks of clients in this process, for the local engine's threads and for Ray's actors."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from fedtrain.algorithms.work import ClientSetup, GradientRule, RoundResult, RoundWork, Training
from fedtrain.backends import batching
from fedtrain.backends.pure_model import PureModel
from fedtrain.backends.steps import Broadcast, ClientSteps, Sums, Variant
from fedtrain.backends.tensorflow import kernels as fast_layers
from fedtrain.backends.tensorflow.block import BlockFunction
from fedtrain.core.arrays import all_finite
from fedtrain.core.errors import UsageError
from fedtrain.core.state import Arrays, ModelWeights
from fedtrain.data.clients import Client, Examples
from fedtrain.engine.partial import Partial
from fedtrain.models.building import KERAS_LOCK, build_model, weights_of


class Worker:
    """Keeps one model and its compiled functions between rounds. Threads may share it."""

    def __init__(self, setup: ClientSetup) -> None:
        self.setup = setup
        self._model = build_model(setup.model_fn, setup.seed)
        if not self._model.trainable_weights:
            raise UsageError(
                "The model has no trainable weights. If it is not built yet, start it with "
                "keras.Input(shape) or call it on one batch."
            )
        self._pure_model: PureModel | None = None
        self._functions: dict[tuple[Variant, str], BlockFunction] = {}
        self._broadcast: tuple[RoundWork, Broadcast] | None = None

    def initial_weights(self) -> ModelWeights:
        return weights_of(self._model)

    def run_block(
        self, work: RoundWork, clients: Sequence[Client], inputs: Mapping[str, Any] | None = None
    ) -> Partial:
        """Runs the clients in order, and sums what they send."""
        block = Partial()
        schedules = []
        for client in clients:
            one = client.num_examples and batching.schedule(client, self.setup, work.round_num)
            if one and one.weight(work.weighting):
                schedules.append(one)
            else:
                block.empty.append(client.id)
        if work.client_fn is not None:
            for one in schedules:
                block.add(
                    _LocalClient(self, work, one).contribute((inputs or {}).get(one.client_id))
                )
            return block
        for _, alike in itertools.groupby(schedules, lambda s: batching.example_layout(s.examples)):
            group = list(alike)
            weights = [one.weight(work.weighting) for one in group]
            sums, partial = self.train(Variant(), self.broadcast(work), group, weights)
            if partial.finished:
                partial.weighted_sums["delta"] = sums.delta
            block.add(partial)
        return block

    def finish(self, work: RoundWork, cohort: Sequence[Client], total: Partial) -> RoundResult:
        """Turns the sum of all of a round's blocks into its result."""
        non_trainable = dict(work.weights.non_trainable)
        for position, (name, old) in enumerate(work.weights.non_trainable.items()):
            if position in total.moved:
                new = old + total.moved[position] / np.float32(total.total_weight)
                is_count = np.issubdtype(old.dtype, np.integer)
                non_trainable[name] = np.asarray(np.rint(new) if is_count else new, old.dtype)
        place = {client.id: position for position, client in enumerate(cohort)}
        in_order = functools.partial(sorted, key=place.__getitem__)
        return RoundResult(
            weighted_sums=total.weighted_sums,
            total_weight=total.total_weight,
            sums=total.sums,
            kept={client_id: total.kept[client_id] for client_id in in_order(total.kept)},
            non_trainable=non_trainable,
            metrics=self._metrics(total),
            finished=in_order(total.finished),
            empty=in_order(total.empty),
            non_finite=in_order(total.non_finite),
        )

    def broadcast(self, work: RoundWork) -> Broadcast:
        """Returns the round's weights as tensors, converted once for all of its blocks."""
        with KERAS_LOCK:
            if self._broadcast is None or self._broadcast[0] is not work:
                trainable = list(work.weights.trainable.values())
                optimizer = self.setup.optimizer
                broadcast = Broadcast(
                    trainable=trainable,
                    non_trainable=list(work.weights.non_trainable.values()),
                    learning_rate=np.float32(work.learning_rate),
                    optimizer_state=() if optimizer is None else optimizer.initialize(trainable),
                    extras=(),
                )
                self._broadcast = work, _tensors(broadcast)
            return self._broadcast[1]

    def train(
        self,
        variant: Variant,
        broadcast: Broadcast,
        schedules: Sequence[batching.Schedule],
        weights: Sequence[float],
    ) -> tuple[Sums, Partial]:
        """Returns the weighted sums as arrays, and a partial with all but the update filled in."""
        sums = self._sums(variant, broadcast, schedules, weights)
        ids = [one.client_id for one in schedules]
        if _is_finite(sums):
            return sums, Partial(
                total_weight=sum(weights),
                moved=sums.moved,
                metric_sums=[value.astype(np.float64) for value in sums.metrics],
                num_examples=sum(len(one.order) for one in schedules),
                blank_example=batching.map_examples(_one_blank_row, schedules[0].examples),
                finished=ids,
            )
        # Checking each client as it ends would cost every round a pass over the weights.
        sound = [
            (one, weight)
            for one, weight in zip(schedules, weights, strict=True)
            if len(ids) > 1 and _is_finite(self._sums(variant, broadcast, [one], [weight]))
        ]
        partial = Partial()
        if 0 < len(sound) < len(ids):
            sums, partial = self.train(variant, broadcast, *zip(*sound, strict=True))
        partial.non_finite = [client_id for client_id in ids if client_id not in partial.finished]
        return sums, partial

    def _sums(
        self,
        variant: Variant,
        broadcast: Broadcast,
        schedules: Sequence[batching.Schedule],
        weights: Sequence[float],
    ) -> Sums:
        examples = schedules[0].examples
        key = variant, batching.example_layout(examples)
        with KERAS_LOCK:
            if key not in self._functions:
                steps = ClientSteps(self._pure(examples), self.setup, variant)
                self._functions[key] = BlockFunction(steps)
        sums = self._functions[key](broadcast, schedules, weights)
        return Sums(*map(_arrays, sums))

    def _pure(self, examples: Examples) -> PureModel:
        with KERAS_LOCK:
            if self._pure_model is None:
                example = batching.map_examples(lambda array: array[:1], examples)
                self._pure_model = pure = PureModel(self._model, example)
                specs = [tf.TensorSpec(metric.shape, metric.dtype) for metric in pure.side.metrics]
                self._metric_results = tf.function(pure.metric_results).get_concrete_function(specs)
                fast_layers.accelerate(self._model)
            return self._pure_model

    def _metrics(self, total: Partial) -> dict[str, float]:
        if not total.metric_sums or not total.num_examples:
            return {"num_examples": total.num_examples}
        loss, *sums = total.metric_sums
        variables = self._pure(total.blank_example).side.metrics
        values = [tf.constant(s.astype(v.dtype)) for s, v in zip(sums, variables, strict=True)]
        results = self._metric_results(values)
        scalars = {name: float(value) for name, value in results.items() if value.shape.rank == 0}
        scalars.pop("loss", None)  # Keras's own tracker is fed by `fit` alone.
        return {
            "loss": float(loss) / total.num_examples,
            **scalars,
            "num_examples": total.num_examples,
        }


class _NotFiniteError(Exception):
    """Ends an algorithm's work on a client whose training went to NaN or infinity."""


class _LocalClient:
    """The `LocalClient` that algorithms are given."""

    def __init__(self, worker: Worker, work: RoundWork, schedule: batching.Schedule) -> None:
        self._worker, self._work, self._schedule = worker, work, schedule
        self.id = schedule.client_id
        self.learning_rate = work.learning_rate
        self._records: dict[bool, Partial] = {}  # The first run of each kind, by `moves_weights`.

    def train(
        self,
        *,
        gradient_rule: GradientRule | None = None,
        extras: Any = (),
        fixed_optimizer_state: Any = None,
        track_gradients: bool = False,
    ) -> Training:
        broadcast = self._worker.broadcast(self._work)._replace(extras=_tensors(extras))
        if fixed_optimizer_state is not None:
            broadcast = broadcast._replace(optimizer_state=_tensors(fixed_optimizer_state))
        variant = Variant(gradient_rule, fixed_optimizer_state is not None, track_gradients)
        sums = self._run(variant, broadcast)
        count = len(self._schedule.order)
        return Training(
            delta=sums.delta,
            num_steps=len(self._schedule.batch_sizes),
            num_examples=count,
            mean_gradient=[total / count for total in sums.gradients] if track_gradients else None,
            mean_gradient_norms=sums.gradient_norms[0] / count if track_gradients else None,
        )

    def gradient(self) -> Arrays:
        variant = Variant(tracks_gradients=True, moves_weights=False)
        sums = self._run(variant, self._worker.broadcast(self._work))
        return [total / len(self._schedule.order) for total in sums.gradients]

    def contribute(self, client_input: Any) -> Partial:
        """Runs the round's `client_fn`, and weights what it sends."""
        assert self._work.client_fn is not None
        try:
            sent = self._work.client_fn(self, client_input)
        except _NotFiniteError:
            return Partial(non_finite=[self.id])
        partial = self._records.get(True) or self._records.get(False) or Partial(finished=[self.id])
        partial.total_weight = weight = self._schedule.weight(self._work.weighting)
        with np.errstate(over="ignore"):
            for name, arrays in sent.weighted.items():
                partial.weighted_sums[name] = [array * weight for array in arrays]
        if not all_finite(itertools.chain(*partial.weighted_sums.values())):
            return Partial(non_finite=[self.id])
        partial.moved = {position: change * weight for position, change in partial.moved.items()}
        partial.sums = dict(sent.summed)
        partial.kept = {} if sent.kept is None else {self.id: sent.kept}
        return partial

    def _run(self, variant: Variant, broadcast: Broadcast) -> Sums:
        sums, partial = self._worker.train(variant, broadcast, [self._schedule], [1.0])
        if partial.non_finite:
            raise _NotFiniteError
        self._records.setdefault(variant.moves_weights, partial)
        return sums


def _is_finite(sums: Sums) -> bool:
    """Judges the update and the loss. A user's metric may be NaN for reasons of its own."""
    return all_finite(tf.nest.flatten(sums._replace(metrics=sums.metrics[:1])))


def _one_blank_row(array: np.ndarray) -> np.ndarray:
    return np.zeros_like(array[:1])


def _tensors(nest: Any) -> Any:
    return tf.nest.map_structure(tf.convert_to_tensor, nest)


def _arrays(tensors: Any) -> Any:
    """Returns read-only views of a list or dict of tensors. `.numpy()` would copy."""
    if isinstance(tensors, dict):
        return dict(zip(tensors, _arrays(tensors.values()), strict=True))
    return [np.asarray(tensor._numpy()) for tensor in tensors]
