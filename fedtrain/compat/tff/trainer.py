"""The 2019 loop's engine in the TFF environment, where the local engine's Keras 3 is missing.

It trains a TFF model, or a Keras 2 model as one, client after client in this process. Unlike TFF's
own FedAvg it can report gradients and their norms, which FLARS needs.
"""

import dataclasses
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from fedtrain.algorithms.work import (
    ClientSetup,
    Contribution,
    RoundResult,
    RoundWork,
    StatelessOptimizer,
    Training,
)
from fedtrain.backends import batching
from fedtrain.compat.tff import model as tff_model
from fedtrain.core.arrays import all_finite
from fedtrain.core.state import ModelWeights
from fedtrain.data.clients import Client
from fedtrain.engine.partial import Partial
from fedtrain.models.building import weights_of


class ModelEngine:
    """An `Engine` for FedAvg and FLARS."""

    def __init__(self, model: Any, optimizer: StatelessOptimizer, seed: int) -> None:
        self._setup = ClientSetup(lambda: model, seed=seed)
        self._optimizer = optimizer
        self._keras_model = model if isinstance(model, tf.keras.Model) else None
        self._model: Any = None if self._keras_model else model  # Keras's waits for a batch.
        self._initial_weights = weights_of(
            self._keras_model
            or types.SimpleNamespace(
                name="",
                trainable_weights=model.trainable_variables,
                non_trainable_weights=model.non_trainable_variables,
            )
        )
        self._optimizer_state = optimizer.initialize([*self._initial_weights.trainable.values()])
        self._step = tf.function(self._trace_step, reduce_retracing=True)

    def initial_weights(self) -> ModelWeights:
        return self._initial_weights

    def run_round(
        self, work: RoundWork, cohort: Sequence[Client], inputs: Mapping[str, Any] | None = None
    ) -> RoundResult:
        total = Partial()
        for client in cohort:
            total.add(
                self._run(work, client) if client.num_examples else Partial(empty=[client.id])
            )
        non_trainable = {
            name: (old + total.moved[place] / total.total_weight).astype(old.dtype)
            if place in total.moved
            else old
            for place, (name, old) in enumerate(work.weights.non_trainable.items())
        }
        return RoundResult(
            weighted_sums=total.weighted_sums,
            total_weight=total.total_weight,
            sums=total.sums,
            kept={},
            non_trainable=non_trainable,
            metrics=self._metrics(total) if total.finished else {"num_examples": 0},
            finished=total.finished,
            empty=total.empty,
            non_finite=total.non_finite,
        )

    def close(self) -> None:
        """It holds no threads."""

    def _run(self, work: RoundWork, client: Client) -> Partial:
        schedule = batching.schedule(client, self._setup, work.round_num)
        training = self._train(work, schedule)
        contribution = Contribution({"delta": training.delta})
        if work.client_fn:
            contribution = work.client_fn(_Trained(client.id, work.learning_rate, training), None)
        weight = schedule.weight(work.weighting)
        received = work.weights.non_trainable.values()
        moved = {
            place: (new.numpy() - old) * weight
            for place, (old, new) in enumerate(zip(received, self._variables[1], strict=True))
            if not np.array_equal(old, new)
        }
        if not all_finite(tf.nest.flatten((dict(contribution.weighted), moved))):
            return Partial(non_finite=[client.id])
        return Partial(
            weighted_sums={
                name: [array * np.float32(weight) for array in arrays]
                for name, arrays in contribution.weighted.items()
            },
            total_weight=weight,
            sums=dict(contribution.summed),
            moved=moved,
            metric_sums=[np.asarray(value) for value in tf.nest.flatten(self._unfinalized())],
            num_examples=training.num_examples,
            finished=[client.id],
        )

    @property
    def _variables(self) -> tuple[list[Any], list[Any]]:
        return list(self._model.trainable_variables), list(self._model.non_trainable_variables)

    def _train(self, work: RoundWork, schedule: batching.Schedule) -> Training:
        if self._model is None:
            self._model = tff_model.tff_model_fn(self._keras_model, *schedule.examples)()
        received = tuple(list(part.values()) for part in work.weights)
        tf.nest.map_structure(lambda old, new: old.assign(new), self._variables, received)
        self._model.reset_metrics()

        state = tf.nest.map_structure(tf.constant, self._optimizer_state)
        sums = [*map(tf.zeros_like, received[0]), tf.zeros(len(received[0]))]
        for batch in self._batches(schedule):
            state, sums = self._step(state, sums, batch)
        count = len(schedule.order)
        *mean_gradient, mean_norms = (total.numpy() / np.float32(count) for total in sums)
        delta = [
            new.numpy() - old for old, new in zip(received[0], self._variables[0], strict=True)
        ]
        return Training(delta, len(schedule.batch_sizes), count, mean_gradient, mean_norms)

    def _batches(self, schedule: batching.Schedule) -> Iterator[Any]:
        spec = self._model.input_spec
        for start, end, seed in zip(*tff_model.steps_of(schedule), strict=True):
            rows = schedule.order[start:end]
            arrays = [array[rows] for array in tf.nest.flatten(schedule.examples)]
            arrays += [seed] if self._keras_model else []
            leaves = zip(arrays, tf.nest.flatten(spec), strict=True)
            yield tf.nest.pack_sequence_as(spec, [tf.constant(a, s.dtype) for a, s in leaves])

    def _trace_step(self, state: Any, sums: list[Any], batch: Any) -> tuple[Any, list[Any]]:
        variables = self._variables[0]
        with tf.GradientTape() as tape:
            output = self._model.forward_pass(batch, training=True)
        gradients = tape.gradient(output.loss, variables, unconnected_gradients="zero")
        gradients = [tf.convert_to_tensor(gradient) for gradient in gradients]
        weights = [variable.read_value() for variable in variables]
        state, weights = self._optimizer.next(state, weights, gradients, None)
        for variable, weight in zip(variables, weights, strict=True):
            variable.assign(weight)
        norms = tf.stack([tf.cast(tf.norm(gradient), tf.float32) for gradient in gradients])
        return state, [
            total + tf.cast(output.num_examples, term.dtype) * term
            for total, term in zip(sums, [*gradients, norms], strict=True)
        ]

    def _unfinalized(self) -> Any:
        return self._model.report_local_unfinalized_metrics()

    def _metrics(self, total: Partial) -> dict[str, Any]:
        sums = tf.nest.pack_sequence_as(self._unfinalized(), [*map(tf.constant, total.metric_sums)])
        # TFF's finalizers make variables, which a tf.function may do inside TFF's graphs alone.
        results = {
            name: getattr(finalize, "python_function", finalize)(sums[name])
            for name, finalize in self._model.metric_finalizers().items()
        }
        plain = tf.nest.map_structure(lambda value: np.asarray(value).tolist(), results)
        return {**plain, "num_examples": total.num_examples}


@dataclasses.dataclass(frozen=True)
class _Trained:
    """A `LocalClient` whose training is done."""

    id: str
    learning_rate: float
    training: Training

    def train(self, **_options: Any) -> Training:
        return self.training

    def gradient(self) -> Any:
        raise TypeError("The 2019 loop's algorithms take no full gradient.")
