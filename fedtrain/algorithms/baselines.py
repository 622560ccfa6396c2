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
from fedtrain.data.clients import Client, Examples, FederatedData, Task, join_rows, map_examples

_log = logging.getLogger(__name__)
CohortFn = Callable[[int], Sequence[Client]]


def build_baseline(
    name: str,
    rate: Callable[[int], float],
    engine: Engine,
    data: FederatedData,
    cohort_fn: CohortFn,
    *,
    seed: int,
    constant_weights: Callable[[Task], ModelWeights],
) -> tuple[Any, CohortFn]:
    """Returns the process and its `client_datasets_fn`, given the federated run's `cohort_fn`.

    `constant_weights` gives the weights of the majority baseline.
    """
    if name == "alone":
        _log.info("Each client trains a model of its own. The saved model is the largest client's.")
        return _Alone(engine, seed, rate), cohort_fn
    if name == "pooled":
        everything = [_PooledClient(data.train)]
        return _Pooled(engine, seed, rate), lambda round_num: everything
    return _Majority(lambda: constant_weights(data.task), seed), lambda round_num: []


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
class _Trained:
    engine: Engine
    seed: int
    rate: Callable[[int], float]

    def initialize(self) -> ServerState:
        return ServerState(self.engine.initial_weights(), optimizer_state=(), seed=self.seed)


class _Alone(_Trained):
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


class _Pooled(_Trained):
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
class _Majority:
    """The run's own model, with weights that ignore its input and give the labels' mean."""

    weights: Callable[[], ModelWeights]
    seed: int

    def initialize(self) -> ServerState:
        return ServerState(self.weights(), optimizer_state=(), seed=self.seed)

    def next(self, state: ServerState, cohort: Sequence[Client]) -> tuple[ServerState, Any]:
        return dataclasses.replace(state, round_num=state.round_num + 1), {}
