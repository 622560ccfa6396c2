"""A round, as every method runs it: sample, run the clients, aggregate, apply."""

import copy
import dataclasses
import functools
import logging
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fedtrain.algorithms import personal, traffic
from fedtrain.algorithms.aggregators.base import Updates
from fedtrain.algorithms.attacks import forging
from fedtrain.algorithms.attacks.attackers import Attackers
from fedtrain.algorithms.columns import apart_from
from fedtrain.algorithms.kept import kept_by, with_parts
from fedtrain.algorithms.method import Method
from fedtrain.algorithms.results import ClientResults
from fedtrain.algorithms.sampling import Cohort
from fedtrain.algorithms.server import ServerStep
from fedtrain.algorithms.turns import Turns
from fedtrain.algorithms.work import ClientWork, Engine
from fedtrain.core import frozen, nest, user_code
from fedtrain.core.arrays import aligned, all_finite
from fedtrain.core.device import on_host
from fedtrain.core.errors import FedtrainError, UsageError
from fedtrain.core.nest import arrays_in
from fedtrain.core.randomness import derive_seed
from fedtrain.core.state import ServerState
from fedtrain.data.clients import Client
from fedtrain.data.profiles import Profiles

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class FederatedProcess:
    """`initialize` and `next` over a `ServerState`. It holds nothing that a round changes.

    The state's `algorithm_state` is `{"server": the algorithm's, "clients": {id: a client's}}`. It
    may also have the other slots of `kept`, what `turns` keeps, and an attack's state.
    """

    engine: Engine
    method: Method
    seed: int
    population_size: int | None = None
    draws_cohorts: bool = False
    profiles: Profiles | None = None
    attackers: Attackers | None = None
    # A program that gets the first state from `initialize` may fill its arrays in place.
    copies_initial_weights: bool = False
    # For a caller that takes a GPU's arrays in the state, and so saves a copy in each round.
    leaves_state_on_device: bool = False

    def __post_init__(self) -> None:
        self.method.check_profiles(self.profiles)
        self.method.check_before_training(self.population_size)
        self._split  # noqa: B018 (A pattern that matches nothing is refused before any writing.)

    @functools.cached_property
    def _split(self) -> personal.Split:
        with user_code.blaming_a_file(self.method.algorithm_flag):
            return personal.Split.choose(
                self.method.algorithm, self.method.personal_layers, self.engine
            )

    @functools.cached_property
    def _server(self) -> ServerStep:
        return ServerStep(self.method, self.population_size)

    @functools.cached_property
    def turns(self) -> Turns:
        def train(state: ServerState, clients: Sequence[Client]) -> ClientResults:
            return self._run_clients(state, clients)[1]

        return Turns(self.engine, self.method, self.profiles, self.population_size, train)

    def on_device(self) -> "FederatedProcess":
        """Returns this process with `leaves_state_on_device`, and checks nothing again."""
        return nest.rebuild(self, {**vars(self), "leaves_state_on_device": True})

    def initialize(self) -> ServerState:
        model = self.engine.initial_weights()
        model = copy.deepcopy(model) if self.copies_initial_weights else model
        if not all_finite(arrays_in(model)):
            raise UsageError("The model starts with NaN or infinite weights. Check where from.")
        for link in self.method.aggregator.links:
            link.check_model(self._split.sent(model))
        weights = list(model.trainable.values())
        with user_code.blaming_a_file(self.method.algorithm_flag):
            algorithm_state = self.method.algorithm.initialize(weights)
        state = ServerState(
            model=model,
            optimizer_state=self.method.server_optimizer.initialize(weights),
            algorithm_state={"server": algorithm_state, "clients": {}},
            aggregator_state={},  # Filled as links run, so that a resumed run may change them.
            seed=self.seed,
        )
        return self._split.recorded_in(state)

    def next(self, state: ServerState, cohort: Iterable[Any]) -> tuple[ServerState, dict[str, Any]]:
        """Runs one round on clients, `(x, y)` pairs or batched data sets.

        A process that `draws_cohorts` takes all clients instead, the same list in every round.
        """
        links = self.method.aggregator.states(state.aggregator_state, state.round_num)
        # A checkpoint's frozen weights give way to the copy that the models have.
        model = state.model._replace(non_trainable=frozen.all_shared(state.model.non_trainable))
        state = dataclasses.replace(
            state, model=model, round_num=state.round_num + 1, aggregator_state=links
        )
        state = self._split.recorded_in(state)
        # An overflow is found by looking at the outcome, and reported as such.
        with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
            new, metrics = self._round(state, cohort)
        # The next round's clients can then start from these very arrays.
        trainable = {name: aligned(weight) for name, weight in new.model.trainable.items()}
        new = dataclasses.replace(new, model=new.model._replace(trainable=trainable))
        is_fetched = self.engine.uses_gpu and not self.leaves_state_on_device
        return on_host(new) if is_fetched else new, metrics

    def close(self) -> None:
        """Ends the engine's threads or actors. Threads also end with the interpreter."""
        self.engine.close()

    def _round(self, state: ServerState, given: Any) -> tuple[ServerState, dict[str, Any]]:
        state, cohort = self._sample(state, given)
        state, results = self._run_clients(state, cohort.present)
        if (results.client_states or self.attackers) and not cohort.has_ids:
            reason = "has attackers" if self.attackers else "keeps a state for each client"
            raise UsageError(
                f"This method {reason}, so it must know who is who. "
                "Give the clients as fedtrain.ArrayClient(id, x, y)."
            )
        attendance = cohort.attendance(results)
        return self._conclude(state, results, results, cohort.sampled, attendance)

    def _sample(self, state: ServerState, given: Any) -> tuple[ServerState, Cohort]:
        """Finds out who takes part, and which of them report."""
        if "in_flight" in state.algorithm_state:  # The run was asynchronous before this job.
            parts = {key: v for key, v in state.algorithm_state.items() if key != "in_flight"}
            state = dataclasses.replace(state, algorithm_state=parts)
        if self.draws_cohorts:
            return self.turns.cohort(state, given)
        dropout_rate = self.method.round.client_dropout_rate
        return state, Cohort.of(given, dropout_rate, state.seed, state.round_num)

    def _run_clients(
        self, state: ServerState, clients: Sequence[Client], keeps_each: bool = False
    ) -> tuple[ServerState, ClientResults]:
        """Of the state, only an attack's own part changes here."""
        method, attackers = self.method, self.attackers
        sent_state = state.algorithm_state["server"] if method.algorithm.sends_state else None
        work = ClientWork(
            weights=state.model,
            round_num=state.round_num,
            learning_rate=method.client.rate(state.round_num),
            weighting=method.weighting,
            seed=state.seed,
            algorithm=method.algorithm,
            algorithm_state=sent_state,
            aggregator=method.aggregator,
            aggregator_state=method.aggregator.for_clients(state.aggregator_state),
            keeps_each=keeps_each,
            split=self._split,
            poisoners=attackers if attackers and attackers.overrides("poison") else None,
        )
        states = kept_by(state, (client.id for client in clients))
        with user_code.blaming_a_file(method.algorithm_flag):
            if not (attackers and attackers.overrides("forge")):
                return state, self.engine.run_clients(work, clients, states)
            whole = self.engine.run_clients(forging.without_stages(work), clients, states).on_host()
        # A resumed run may have changed its attack, which must not get another's state.
        name, rate = type(attackers.attack).__name__, method.server.rate(state.round_num)
        own = state.algorithm_state.get("attack", {}).get(name)
        own, deltas = forging.forge(attackers, own, whole, state.round_num, rate)
        state = state if own is None else with_parts(state, attack={name: own})
        return state, forging.through_stages(work, whole, deltas, states)

    def _conclude(
        self,
        state: ServerState,
        reported: ClientResults,
        trained: ClientResults,
        sampled: Sequence[Client],
        attendance: dict[str, Any],
    ) -> tuple[ServerState, dict[str, Any]]:
        """Aggregates and applies what was reported, and returns the round's metrics too.

        `reported` and `trained` differ only in an asynchronous round.
        """
        method, links, num_sampled = self.method, state.aggregator_state, len(sampled)
        moving = traffic.moving_among(state, self.engine, sampled)
        new, is_finite, norm = state, True, None
        combiner, updates = method.aggregator.combiner, self._updates(state, reported, num_sampled)
        if reported.finished or combiner.steps_without_clients:
            if not reported.finished:
                zeros = [np.zeros(w.shape, w.dtype) for w in updates.model_weights]
                updates = dataclasses.replace(updates, weighted_sum=zeros)
            delta, links = method.aggregator.combine(links, updates)
            count = combiner.public_count(updates)
            reported.delta.clear()  # It is as large as the model, and has served.
            with user_code.blaming_a_file(method.algorithm_flag):
                new, is_finite, norm = self._server.apply(state, delta, reported, count)
        links, ours = method.aggregator.advance(links, self._updates(state, trained, num_sampled))
        streak = self._non_finite_streak(state, reported, is_finite)
        returned = traffic.bytes_of_update(state, method.aggregator)
        returned += traffic.bytes_beside_update(state, reported)
        ours = {
            **ours,
            **attendance,
            **self._attackers_among(attendance),
            "num_non_finite": len(reported.non_finite),
            "update_non_finite": int(not is_finite),
            "bytes_down": num_sampled * traffic.bytes_down(state, method.algorithm, moving),
            "bytes_up": len(reported.finished) * returned,
            "client_learning_rate": method.client.rate(state.round_num),
            "server_learning_rate": method.server.rate(state.round_num),
            **({} if norm is None else {"update_norm": norm}),
            **({"simulated_time": state.algorithm_state["time"]} if self.profiles else {}),
        }
        new = dataclasses.replace(new, aggregator_state=links, non_finite_rounds=streak)
        return new, {**apart_from(ours, trained.metrics.items()), **ours}

    def _attackers_among(self, attendance: dict[str, Any]) -> dict[str, Any]:
        if not self.attackers:
            return {}
        marks = [client_id in self.attackers for client_id in attendance["sampled_clients"]]
        finished = [client_id in self.attackers for client_id in attendance["finished_clients"]]
        return {"num_attackers": sum(finished), "client_is_attacker": marks}

    def _updates(self, state: ServerState, results: ClientResults, num_sampled: int) -> Updates:
        return Updates(
            num_finished=len(results.finished),
            num_sampled=num_sampled,
            weighted_sum=results.delta,
            total_weight=results.total_weight,
            each=list(results.each_delta.values()),
            counts=results.counts,
            population_size=self.population_size,
            seed=derive_seed(state.seed, state.round_num, purpose="aggregators"),
            device=results.device,
            ids=results.finished,
            each_weight=[results.weights.get(client_id, 1.0) for client_id in results.finished],
            round_num=state.round_num,
            model_weights=self._split.shared_of(state.model),
        )

    def _non_finite_streak(self, state: ServerState, results: ClientResults, finite: bool) -> int:
        if finite and results.finished:
            return 0
        if finite and not results.non_finite:  # Nobody trained, which says nothing either way.
            return state.non_finite_rounds
        culprit = "every client's training" if finite else "the server's update"
        return count_non_finite_round(state, self.method.round.max_non_finite_rounds, culprit)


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
