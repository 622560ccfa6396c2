"""What federated training is compared with: each client alone, all data pooled, no learning.

Each is a process like any other, so a baseline is an ordinary run. Clients train as they would in
the federated run; the algorithm, aggregator and server optimizer play no part.
"""

import dataclasses
import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fedtrain.algorithms.results import ClientResults
from fedtrain.algorithms.work import ClientWork, Engine
from fedtrain.core.device import on_host
from fedtrain.core.errors import FedtrainError, UsageError
from fedtrain.core.state import ModelWeights, ServerState
from fedtrain.data.clients import Client, Examples, FederatedData, join_rows, map_examples

_log = logging.getLogger(__name__)
CohortFn = Callable[[int], Sequence[Client]]
_SMALLEST_SHARE = 1e-7  # Keeps the logarithm finite for a class that nobody has.


def build_baseline(
    name: str,
    rate: Callable[[int], float],
    engine: Engine,
    data: FederatedData,
    cohort_fn: CohortFn,
    *,
    seed: int,
    constant_weights: Callable[[], ModelWeights] | None = None,
) -> tuple[Any, CohortFn]:
    """Returns the process and its `client_datasets_fn`, given the federated run's `cohort_fn`.

    `constant_weights` gives the majority baseline of a task whose labels only the model knows.
    """
    if name == "alone":
        _log.info("Each client trains a model of its own. The saved model is the largest client's.")
        return _Alone(engine, seed, rate), cohort_fn
    if name == "pooled":
        everything = [_PooledClient(data.train)]
        return _Pooled(engine, seed, rate), lambda round_num: everything
    return _Majority(engine, seed, data, constant_weights), lambda round_num: []


def train_locally(
    engine: Engine, weights: ModelWeights, client: Client, round_num: int, learning_rate: float
) -> tuple[ModelWeights, ClientResults]:
    """Returns one client's weights after its local epochs: as they were, if it cannot train."""
    weights = on_host(weights)
    work = ClientWork(weights, round_num, learning_rate, "uniform")
    result = engine.run_clients(work, [client]).on_host()
    if not result.finished:
        return weights, result
    changes = zip(weights.trainable.items(), result.delta, strict=True)
    trained = {name: np.asarray(old + delta, old.dtype) for (name, old), delta in changes}
    return ModelWeights(trained, result.non_trainable(weights)), result


def own_weights(state: ServerState, client_id: str) -> ModelWeights:
    """Returns a client's model in a run of `--baseline=alone`."""
    kept = state.algorithm_state or {"initial": state.model, "clients": {}}
    return kept["clients"].get(client_id, kept["initial"])


@dataclasses.dataclass(frozen=True)
class _Baseline:
    engine: Engine
    seed: int

    def initialize(self) -> ServerState:
        return ServerState(self.engine.initial_weights(), optimizer_state=(), seed=self.seed)


@dataclasses.dataclass(frozen=True)
class _Alone(_Baseline):
    rate: Callable[[int], float]

    def next(self, state: ServerState, cohort: Sequence[Client]) -> tuple[ServerState, Any]:
        round_num = state.round_num + 1
        kept = state.algorithm_state or {"initial": state.model, "clients": {}, "largest": 0}
        models, model, largest = dict(kept["clients"]), state.model, kept["largest"]
        results, everyone = [], ClientResults()
        for client in cohort:
            models[client.id], result = train_locally(
                self.engine, own_weights(state, client.id), client, round_num, self.rate(round_num)
            )
            results.append(result)
            everyone.add_outcomes(result)
            if client.num_examples >= largest:
                model, largest = models[client.id], client.num_examples
        kept = {**kept, "clients": models, "largest": largest}
        return dataclasses.replace(state, model=model, algorithm_state=kept, round_num=round_num), {
            **_mean_metrics([result.metrics for result in results if result.finished]),
            "num_non_finite": len(everyone.non_finite),
            **everyone.outcomes(cohort),
        }


def _mean_metrics(each: list[dict[str, float]]) -> dict[str, float]:
    if not each:
        return {}
    sizes = [metrics["num_examples"] for metrics in each]
    means = {name: float(np.average([m[name] for m in each], weights=sizes)) for name in each[0]}
    return {**means, "num_examples": sum(sizes)}


@dataclasses.dataclass(frozen=True)
class _PooledClient:
    members: Sequence[Client]
    id: str = "pooled"

    @property
    def num_examples(self) -> int:
        return sum(member.num_examples for member in self.members)

    def load(self, rng: np.random.Generator | None = None) -> Examples:
        each = [member.load(rng) for member in self.members if member.num_examples]
        if len({repr(map_examples(lambda a: a.shape[1:], examples)) for examples in each}) > 1:
            raise UsageError(
                "--baseline=pooled cannot join these clients' examples: their shapes differ, or "
                "only some have sample weights.\nPad them to one shape, and give weights to all."
            )
        return join_rows(*each)


@dataclasses.dataclass(frozen=True)
class _Pooled(_Baseline):
    rate: Callable[[int], float]

    def next(self, state: ServerState, cohort: Sequence[Client]) -> tuple[ServerState, Any]:
        round_num = state.round_num + 1
        model, result = train_locally(
            self.engine, state.model, cohort[0], round_num, self.rate(round_num)
        )
        if result.non_finite:
            raise FedtrainError(
                f"Training on the pooled data gave NaN or infinity in round {round_num}.\n"
                "Lower --client_learning_rate, or set --client_clip_norm."
            )
        return dataclasses.replace(state, model=model, round_num=round_num), result.metrics


@dataclasses.dataclass(frozen=True)
class _Majority(_Baseline):
    """The run's own model, with a last layer that ignores its input and gives the labels' mean."""

    data: FederatedData
    constant_weights: Callable[[], ModelWeights] | None

    def initialize(self) -> ServerState:
        state = super().initialize()
        if self.data.task.target_dtype:
            if self.constant_weights is None:
                raise TypeError("A compiled task's majority baseline needs constant_weights.")
            return dataclasses.replace(state, model=self.constant_weights())
        weights = dict(state.model.trainable)
        kernel, bias = ["", "", *weights][-2:]
        if not (kernel.endswith("kernel") and bias.endswith("bias")):
            raise UsageError(
                "--baseline=majority needs a model that ends in a Dense layer with a bias. "
                "The model makes no other difference to it, so use a built-in one."
            )
        weights[kernel] = np.zeros_like(weights[kernel])
        weights[bias] = self._constant_output(weights[bias].size).astype(weights[bias].dtype)
        return dataclasses.replace(state, model=state.model._replace(trainable=weights))

    def next(self, state: ServerState, cohort: Sequence[Client]) -> tuple[ServerState, Any]:
        return dataclasses.replace(state, round_num=state.round_num + 1), {}

    def _constant_output(self, width: int) -> np.ndarray:
        """Returns the bias that gives the training labels' mean after the usual activation."""
        kind = self.data.task.kind
        if kind == "reconstruction":
            raise UsageError("--baseline=majority needs labels, which an autoencoder has none of.")
        has_classes = kind in ("classification", "next_token") and width > 1
        total, count = np.zeros(width), 0
        for client in self.data.train:
            if client.num_examples:
                y = client.load()[1]
                y = y[y != 0] if kind == "next_token" else y
                total += np.bincount(y.ravel(), minlength=width) if has_classes else y.sum(axis=0)
                count += len(y)
        if kind == "regression":
            return total / count
        shares = np.clip(total / count, _SMALLEST_SHARE, 1 - _SMALLEST_SHARE)
        return np.log(shares if has_classes else shares / (1 - shares))
