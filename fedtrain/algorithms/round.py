"""A round, as every algorithm runs it: broadcast, client work, aggregation, server update."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from fedtrain.algorithms import guards
from fedtrain.algorithms.aggregators.base import Reports, Updates
from fedtrain.algorithms.aggregators.chain import Chain
from fedtrain.algorithms.client_task import DELTA, EXTRA, ClientTask, arrays_in, conform, layout_of
from fedtrain.algorithms.fedavg import Aggregate, FedAvg
from fedtrain.algorithms.flars import GRADIENT_NORMS
from fedtrain.algorithms.settings import TrainingSettings
from fedtrain.algorithms.work import Engine, RoundResult, RoundWork, StatelessOptimizer
from fedtrain.core import user_code
from fedtrain.core.arrays import all_finite
from fedtrain.core.errors import FedtrainError, UsageError
from fedtrain.core.randomness import derive_seed
from fedtrain.core.state import ModelWeights, ServerState
from fedtrain.data.clients import Client
from fedtrain.data.conversion import as_client
from fedtrain.optimizers.flars import FLARS

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class FederatedProcess:
    """`initialize` and `next` over a `ServerState`. It holds nothing that a round changes.

    The state's `algorithm_state` is `{"server": the algorithm's, "clients": {id: a client's}}`.
    """

    engine: Engine
    algorithm: FedAvg
    chain: Chain
    server_optimizer: StatelessOptimizer
    client_rate: Callable[[int], float]
    server_rate: Callable[[int], float]
    settings: TrainingSettings
    seed: int

    def initialize(self) -> ServerState:
        model = self.engine.initial_weights()
        if not all_finite(arrays_in(model)):
            raise UsageError("The model starts with NaN or infinite weights. Check where from.")
        if self.chain.is_private:
            guards.refuse_moving_statistics(model)
        weights = list(model.trainable.values())
        with self._blaming_user_code():
            algorithm_state = self.algorithm.initialize(weights)
        return ServerState(
            model=model,
            optimizer_state=self.server_optimizer.initialize(weights),
            algorithm_state={"server": algorithm_state, "clients": {}},
            aggregator_state={},  # Filled as links run, so that a resumed run may change them.
            seed=self.seed,
        )

    def next(self, state: ServerState, cohort: Iterable[Any]) -> tuple[ServerState, dict[str, Any]]:
        """Runs one round on clients, `(x, y)` pairs or batched data sets."""
        given = list(cohort)
        sampled = [as_client(client, f"#{place}") for place, client in enumerate(given)]
        guards.refuse_repeats(sampled)
        state = dataclasses.replace(
            state,
            round_num=state.round_num + 1,
            aggregator_state=self.chain.states(state.aggregator_state, state.round_num),
        )
        dropout_rate = self.settings.client_dropout_rate
        present = [client for client in sampled if not drops_out(dropout_rate, state, client)]

        with self._blaming_user_code():
            result = self._run_clients(state, present)
            if any(made is not client for made, client in zip(sampled, given, strict=True)):
                guards.refuse_client_states(result)
            seed = derive_seed(state.seed, state.round_num, purpose="aggregators")
            reports = Reports(result.sums, len(result.finished), len(sampled), seed)
            # An overflow is found by looking at the outcome, and reported as such.
            with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
                new, finite = (
                    self._update(state, result, reports) if result.finished else (state, True)
                )

        aggregator_state, aggregator_metrics = self.chain.advance(state.aggregator_state, reports)
        new = dataclasses.replace(
            new,
            aggregator_state=aggregator_state,
            non_finite_rounds=self._count_non_finite_rounds(state, result, finite),
        )
        return new, {
            **result.metrics,
            **aggregator_metrics,
            "num_finished": len(result.finished),
            "num_dropped": len(sampled) - len(present),
            "num_empty": len(result.empty),
            "num_non_finite": len(result.non_finite),
            "update_non_finite": int(not finite),
            "bytes_down": len(sampled) * _bytes((state.model, state.algorithm_state["server"])),
            "bytes_up": len(result.finished) * self._bytes_of_an_update(state.model, result),
            "client_learning_rate": self.client_rate(state.round_num),
            "server_learning_rate": self.server_rate(state.round_num),
            "sampled_clients": [client.id for client in sampled],
            "finished_clients": result.finished,
        }

    def close(self) -> None:
        """Ends the engine's threads. They also end with the interpreter."""
        self.engine.close()

    def _run_clients(self, state: ServerState, clients: Sequence[Client]) -> RoundResult:
        task = ClientTask(
            self.algorithm,
            state.algorithm_state["server"],
            self.chain,
            state.aggregator_state,
            layout_of(list(state.model.trainable.values())),
            state.seed,
            state.round_num,
        )
        is_plain = type(self.algorithm).client_update is FedAvg.client_update
        work = RoundWork(
            weights=state.model,
            round_num=state.round_num,
            learning_rate=self.client_rate(state.round_num),
            weighting=self.settings.weighting,
            client_fn=None if is_plain and self.chain.is_plain_mean else task,
        )
        saved = state.algorithm_state["clients"]
        inputs = {client.id: saved[client.id] for client in clients if client.id in saved}
        return self.engine.run_round(work, clients, inputs)

    def _update(
        self, state: ServerState, result: RoundResult, reports: Reports
    ) -> tuple[ServerState, bool]:
        """Returns the updated state, or `state` if that is not finite; and whether all was."""
        aggregate = self._aggregate(state, result, reports)
        layout = layout_of(aggregate.weights)
        algorithm_state, delta = self.algorithm.server_update(
            state.algorithm_state["server"], aggregate
        )
        delta = conform(delta, layout, f"{type(self.algorithm).__name__}.server_update")
        step = (
            state.optimizer_state,
            aggregate.weights,
            [-change for change in delta],
            self.server_rate(state.round_num),
        )
        had_gradient = True
        if isinstance(self.server_optimizer, FLARS):
            had_gradient = all_finite(delta)  # Without one, FLARS still takes its momentum step.
            norms = aggregate.extras[GRADIENT_NORMS][0]
            optimizer_state, weights = self.server_optimizer.next(*step, norms)
        else:
            optimizer_state, weights = self.server_optimizer.next(*step)

        model = ModelWeights(
            dict(
                zip(state.model.trainable, conform(weights, layout, "The optimizer"), strict=True)
            ),
            # Moving statistics get no noise, so a private run must not take them.
            state.model.non_trainable if self.chain.is_private else result.non_trainable,
        )
        if not all_finite(arrays_in((model, optimizer_state, algorithm_state))):
            return state, False
        clients = state.algorithm_state["clients"]
        if changed := {
            key: kept.state for key, kept in result.kept.items() if kept.state is not None
        }:
            clients = clients | changed
        new = dataclasses.replace(
            state,
            model=model,
            optimizer_state=optimizer_state,
            algorithm_state={"server": algorithm_state, "clients": clients},
        )
        return new, had_gradient

    def _aggregate(self, state: ServerState, result: RoundResult, reports: Reports) -> Aggregate:
        updates = Updates(
            weighted_sum=result.weighted_sums.get(DELTA, []),
            total_weight=result.total_weight,
            each=[kept.delta for kept in result.kept.values() if kept.delta is not None],
        )
        return Aggregate(
            delta=self.chain.combine(state.aggregator_state, updates, reports),
            extras={
                name.removeprefix(EXTRA): [total / result.total_weight for total in totals]
                for name, totals in result.weighted_sums.items()
                if name != DELTA
            },
            weights=list(state.model.trainable.values()),
            seed=state.seed,
            round_num=state.round_num,
            client_learning_rate=self.client_rate(state.round_num),
            num_finished=len(result.finished),
        )

    def _count_non_finite_rounds(
        self, state: ServerState, result: RoundResult, finite: bool
    ) -> int:
        if finite and result.finished:
            return 0
        if finite and not result.non_finite:  # Nobody trained, which says nothing either way.
            return state.non_finite_rounds
        culprit = "every client's training" if finite else "the server's update"
        return count_non_finite_round(state, self.settings.max_non_finite_rounds, culprit)

    def _bytes_of_an_update(self, model: ModelWeights, result: RoundResult) -> int:
        extras = [totals for name, totals in result.weighted_sums.items() if name != DELTA]
        statistics = [
            new
            for name, new in result.non_trainable.items()
            if new is not model.non_trainable[name]
        ]
        return self.chain.encoded_bytes(list(model.trainable.values())) + _bytes(
            (extras, statistics)
        )

    def _blaming_user_code(self) -> contextlib.AbstractContextManager[None]:
        """An algorithm that a flag names fails in a few lines; one from Python, as it is."""
        if ":" in self.settings.algorithm:
            return user_code.blaming(f"--algorithm={self.settings.algorithm}")
        return contextlib.nullcontext()


def drops_out(rate: float, state: ServerState, client: Client) -> bool:
    """Whether the client fails to report in the state's round."""
    return rate > 0 and (
        derive_seed(state.seed, state.round_num, client.id, "client dropout") < rate * 2**63
    )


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
