"""`--engine=tff`: TensorFlow Federated's own algorithms, over our state and our clients."""

import dataclasses
import importlib
import logging
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fedtrain.algorithms.columns import apart_from
from fedtrain.algorithms.method import Method
from fedtrain.algorithms.results import ClientResults
from fedtrain.algorithms.round import count_non_finite_round
from fedtrain.algorithms.sampling import Cohort
from fedtrain.backends import catalog as backends
from fedtrain.backends.batching import ClientBatches
from fedtrain.compat.tff import support
from fedtrain.compat.tff.algorithms import build_learning_process, refuse_what_tff_lacks
from fedtrain.core.errors import UsageError
from fedtrain.core.state import ModelWeights, ServerState
from fedtrain.data.clients import Client
from fedtrain.models import building

_log = logging.getLogger(__name__)

_SLOTS = ("step", "accumulator", "preconditioner")  # The rest of a state is hyperparameters.


def build_tff_process(
    method: Method,
    model_fn: Callable[[], Any],
    clients: Sequence[Client],
    *,
    seed: int,
    workers: int | None = None,
) -> "TffProcess":
    """Returns a process like `FederatedProcess`. `clients` give the shape of a batch."""
    refuse_what_tff_lacks(method)
    tff = start_tff()
    from fedtrain.compat.tff.model import tff_model_fn

    if workers:
        tff.backends.native.set_sync_local_cpp_execution_context(
            max_concurrent_computation_calls=workers
        )
    model = building.build_model(model_fn, seed)
    weights = building.weights_of(model)
    if any("/moving_" in name for name in weights.non_trainable):
        _log.warning("TFF never updates batch normalization's moving statistics.")
    sample = next((client for client in clients if client.num_examples), None)
    if sample is None:
        raise UsageError("No client has any examples.")
    examples = ClientBatches.of(sample, method.local_training, seed, round_num=0).examples
    learning_process = build_learning_process(tff, method, tff_model_fn(model, *examples))
    return TffProcess(learning_process, method, seed, weights)


def start_tff() -> Any:
    """Imports TFF quietly, with its workers tied to this process."""
    support.require_tff()
    backends.start("tensorflow")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tff = importlib.import_module("tensorflow_federated")
    support.tie_workers()
    return tff


@dataclasses.dataclass
class TffProcess:
    """A `LearningProcess` over a `ServerState`, which holds only what rounds change.

    TFF keeps hyperparameters in its state too. Here they come from the settings in each round, so
    that schedules work and a resumed run may change them.
    """

    learning_process: Any
    method: Method
    seed: int
    initial_weights: ModelWeights

    def __post_init__(self) -> None:
        self._algorithm, self._aggregator = map(
            self.method.flags().get, ("algorithm", "aggregator")
        )
        self._fresh = self.learning_process.initialize()

    def initialize(self) -> ServerState:
        state = ServerState(self.initial_weights, None, seed=self.seed)
        return self._take_from(self._fresh, state)

    def next(self, state: ServerState, cohort: Iterable[Any]) -> tuple[ServerState, dict[str, Any]]:
        from fedtrain.compat.tff.model import dataset_of

        state = dataclasses.replace(state, round_num=state.round_num + 1)
        dropout_rate = self.method.round.client_dropout_rate
        clients = Cohort.of(cohort, dropout_rate, state.seed, state.round_num)
        usable = [client for client in clients.present if client.num_examples]
        sides = self.method.client, self.method.server
        rates = {side.name: side.rate(state.round_num) for side in sides}
        metrics: dict[str, Any] = {}
        if usable:
            local = self.method.local_training
            batches = [ClientBatches.of(c, local, self.seed, state.round_num) for c in usable]
            output = self.learning_process.next(
                self._tff_state(state, rates), [*map(dataset_of, batches)]
            )
            state, metrics = self._finish(state, output)
        empty = [client.id for client in clients.present if not client.num_examples]
        return state, {
            **metrics,
            **clients.attendance(ClientResults([client.id for client in usable], empty)),
            **{f"{side}_learning_rate": rate for side, rate in rates.items()},
        }

    def _finish(self, state: ServerState, output: Any) -> tuple[ServerState, dict[str, Any]]:
        parts = dict(output.metrics)
        of_model, others = _leaves(parts.pop("client_work")), dict(_leaves(parts))
        metrics = {**apart_from(others, of_model), **others}
        new = self._take_from(output.state, state)
        trainable = output.state.global_model_weights.trainable
        if metrics["update_non_finite"] or not all(np.isfinite(w).all() for w in trainable):
            limit = self.method.round.max_non_finite_rounds
            count = count_non_finite_round(state, limit, "TFF's round")
            return dataclasses.replace(state, non_finite_rounds=count), {"update_non_finite": 1}
        model = state.model._replace(trainable=_renamed(trainable, state.model.trainable))
        return dataclasses.replace(new, model=model, non_finite_rounds=0), metrics

    def _take_from(self, tff_state: Any, state: ServerState) -> ServerState:
        import tree  # TFF depends on it.

        is_mime = self._algorithm == "mime_lite"
        return dataclasses.replace(
            state,
            optimizer_state=_slots(tff_state.finalizer),
            algorithm_state=_slots(tff_state.client_work[0]) if is_mime else None,
            aggregator_state={self._aggregator: tree.flatten(tff_state.aggregator)},
        )

    def _tff_state(self, state: ServerState, rates: Mapping[str, float]) -> Any:
        import tree

        fresh = self._fresh
        client_work = fresh.client_work
        if self._algorithm == "mime_lite":
            optimizer = _optimizer_state(client_work[0], state.algorithm_state, rates["client"])
            client_work = (optimizer, client_work[1])
        elif self._algorithm == "fedavg":
            client_work = _optimizer_state(client_work, {}, rates["client"])
        saved = state.aggregator_state.get(self._aggregator, tree.flatten(fresh.aggregator))
        return fresh._replace(
            global_model_weights=type(fresh.global_model_weights)(
                *(list(part.values()) for part in state.model)
            ),
            client_work=client_work,
            aggregator=tree.unflatten_as(fresh.aggregator, saved),
            finalizer=_optimizer_state(fresh.finalizer, state.optimizer_state, rates["server"]),
        )


def _renamed(arrays: Sequence[np.ndarray], names: Iterable[str]) -> dict[str, np.ndarray]:
    return {name: np.asarray(array) for name, array in zip(names, arrays, strict=True)}


def _slots(optimizer_state: Mapping[str, Any]) -> dict[str, Any]:
    return {name: optimizer_state[name] for name in _SLOTS if name in optimizer_state}


def _optimizer_state(fresh: Mapping[str, Any], slots: Mapping[str, Any], rate: float) -> Any:
    values = {**slots, "learning_rate": np.float32(rate)}
    return OrderedDict((name, values.get(name, value)) for name, value in fresh.items())


def _leaves(metrics: Mapping[str, Any]) -> Iterable[tuple[str, Any]]:
    """Yields TFF's nested measurements under their last names, which are our columns' too."""
    for name, value in metrics.items():
        if isinstance(value, Mapping):
            yield from _leaves(value)
        elif isinstance(value, np.generic | int | float):
            yield name, np.asarray(value).item()
