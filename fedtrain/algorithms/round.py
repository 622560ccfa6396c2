"""A round, as every method runs it: sample, run the clients, aggregate, apply."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Iterable
from typing import Any

import numpy as np

from fedtrain.algorithms.aggregators.base import Updates
from fedtrain.algorithms.columns import apart_from
from fedtrain.algorithms.method import Method
from fedtrain.algorithms.sampling import Cohort
from fedtrain.algorithms.server import ServerStep
from fedtrain.algorithms.work import ClientResults, ClientWork, Engine
from fedtrain.core import nest, user_code
from fedtrain.core.arrays import all_finite
from fedtrain.core.device import HOST, on_host
from fedtrain.core.errors import FedtrainError, UsageError
from fedtrain.core.nest import arrays_in
from fedtrain.core.randomness import derive_seed
from fedtrain.core.state import Arrays, ServerState

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class FederatedProcess:
    """`initialize` and `next` over a `ServerState`. It holds nothing that a round changes.

    The state's `algorithm_state` is `{"server": the algorithm's, "clients": {id: a client's}}`.
    """

    engine: Engine
    method: Method
    seed: int
    population_size: int | None = None
    # An algorithm from a file that a flag names fails in a few lines; one from Python, as it is.
    blames_algorithm: bool = False
    # For a caller that takes a GPU's arrays in the state, and so saves a copy in each round.
    leaves_state_on_device: bool = False

    def __post_init__(self) -> None:
        self.method.check_before_training(self.population_size)

    @functools.cached_property
    def _server(self) -> ServerStep:
        return ServerStep(self.method, self.population_size)

    def on_device(self) -> "FederatedProcess":
        """Returns this process with `leaves_state_on_device`, and checks nothing again."""
        return nest.rebuild(self, {**vars(self), "leaves_state_on_device": True})

    def initialize(self) -> ServerState:
        model = self.engine.initial_weights()
        if not all_finite(arrays_in(model)):
            raise UsageError("The model starts with NaN or infinite weights. Check where from.")
        for link in self.method.aggregator.links:
            link.check_model(model)
        weights = list(model.trainable.values())
        with self._blaming():
            algorithm_state = self.method.algorithm.initialize(weights)
        return ServerState(
            model=model,
            optimizer_state=self.method.server_optimizer.initialize(weights),
            algorithm_state={"server": algorithm_state, "clients": {}},
            aggregator_state={},  # Filled as links run, so that a resumed run may change them.
            seed=self.seed,
        )

    def next(self, state: ServerState, cohort: Iterable[Any]) -> tuple[ServerState, dict[str, Any]]:
        """Runs one round on clients, `(x, y)` pairs or batched data sets."""
        state, clients = self._sample(state, cohort)
        # An overflow is found by looking at the outcome, and reported as such.
        with self._blaming(), np.errstate(over="ignore", invalid="ignore", divide="ignore"):
            results = self._run_clients(state, clients)
            delta, aggregator_state, aggregator_metrics = self._aggregate(state, clients, results)
            new, is_finite, update_norm = (
                self._server.apply(state, delta, results) if delta else (state, True, None)
            )
        streak = self._non_finite_streak(state, results, is_finite)
        new = dataclasses.replace(new, aggregator_state=aggregator_state, non_finite_rounds=streak)
        costs = self._metrics(state, clients, results, is_finite, update_norm)
        of_model = apart_from(aggregator_metrics, results.metrics.items())
        new = new if self.leaves_state_on_device or results.device is HOST else on_host(new)
        return new, {**of_model, **aggregator_metrics, **costs}

    def close(self) -> None:
        """Ends the engine's threads or actors. Threads also end with the interpreter."""
        self.engine.close()

    def _sample(self, state: ServerState, cohort: Iterable[Any]) -> tuple[ServerState, Cohort]:
        """Opens the next round, and finds out which of its clients report."""
        links = self.method.aggregator.states(state.aggregator_state, state.round_num)
        state = dataclasses.replace(state, round_num=state.round_num + 1, aggregator_state=links)
        dropout_rate = self.method.round.client_dropout_rate
        return state, Cohort.of(cohort, dropout_rate, state.seed, state.round_num)

    def _run_clients(self, state: ServerState, cohort: Cohort) -> ClientResults:
        work = ClientWork(
            weights=state.model,
            round_num=state.round_num,
            learning_rate=self.method.client.rate(state.round_num),
            weighting=self.method.weighting,
            seed=state.seed,
            algorithm=self.method.algorithm,
            algorithm_state=state.algorithm_state["server"],
            aggregator=self.method.aggregator,
            aggregator_state=state.aggregator_state,
        )
        saved = state.algorithm_state["clients"]
        states = {client.id: saved[client.id] for client in cohort.present if client.id in saved}
        results = self.engine.run_clients(work, cohort.present, states)
        if results.client_states and not cohort.has_ids:
            raise UsageError(
                "This algorithm keeps a state for each client, so it must know who is who. "
                "Give the clients as fedtrain.ArrayClient(id, x, y)."
            )
        return results

    def _aggregate(
        self, state: ServerState, cohort: Cohort, results: ClientResults
    ) -> tuple[Arrays | None, Any, Any]:
        """Returns the update if any client finished, and the aggregator's state and metrics."""
        aggregator = self.method.aggregator
        updates = Updates(
            num_finished=len(results.finished),
            num_sampled=len(cohort.sampled),
            weighted_sum=results.delta,
            total_weight=results.total_weight,
            each=list(results.each_delta.values()),
            counts=results.counts,
            population_size=self.population_size,
            seed=derive_seed(state.seed, state.round_num, purpose="aggregators"),
            device=results.device,
        )
        delta = aggregator.combine(state.aggregator_state, updates) if results.finished else None
        return delta, *aggregator.advance(state.aggregator_state, updates)

    def _non_finite_streak(self, state: ServerState, results: ClientResults, finite: bool) -> int:
        if finite and results.finished:
            return 0
        if finite and not results.non_finite:  # Nobody trained, which says nothing either way.
            return state.non_finite_rounds
        culprit = "every client's training" if finite else "the server's update"
        return count_non_finite_round(state, self.method.round.max_non_finite_rounds, culprit)

    def _metrics(
        self,
        state: ServerState,
        cohort: Cohort,
        results: ClientResults,
        is_finite: bool,
        update_norm: float | None,
    ) -> dict[str, Any]:
        model = state.model
        statistics = [
            w for i, w in enumerate(model.non_trainable.values()) if i in results.statistics
        ]
        sent = _bytes((model, state.algorithm_state["server"]))
        returned = self.method.aggregator.encoded_bytes(list(model.trainable.values()))
        returned += _bytes((results.extras, statistics))
        return {
            **cohort.attendance(results),
            "num_non_finite": len(results.non_finite),
            "update_non_finite": int(not is_finite),
            "bytes_down": len(cohort.sampled) * sent,
            "bytes_up": len(results.finished) * returned,
            "client_learning_rate": self.method.client.rate(state.round_num),
            "server_learning_rate": self.method.server.rate(state.round_num),
            **({} if update_norm is None else {"update_norm": update_norm}),
        }

    def _blaming(self) -> contextlib.AbstractContextManager[None]:
        if self.blames_algorithm:
            return user_code.blaming(self.method.algorithm_flag)
        return contextlib.nullcontext()


def count_non_finite_round(state: ServerState, limit: int, culprit: str) -> int:
    """Returns the length of the streak with the state's round added, or stops the run."""
    count = state.non_finite_rounds + 1
    if count >= limit:
        raise FedtrainError(
            f"Stopped in round {state.round_num}: {culprit} gave NaN or infinity, which makes "
            f"{count} such rounds in a row. None of those values reached the model.\n"
            "Lower --client_learning_rate or --server_learning_rate, set --client_clip_norm, "
            "or look for NaN in the data. The weights may have grown huge by now, so start a new "
            "run under another --exp_name."
        )
    _log.warning("Round %d: %s gave NaN or infinity, and is left out.", state.round_num, culprit)
    return count


def _bytes(nest: Any) -> int:
    return sum(array.nbytes for array in arrays_in(nest))
