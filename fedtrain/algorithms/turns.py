"""Whose turn it is, and how long a turn lasts on the simulated clock.

What this keeps lies in the state's `algorithm_state`, beside the algorithm's own: `sampler` and
`sampler_name`, with a clock `time`, and where bandwidth is limited `bytes_beside_update`.
"""

import dataclasses
import itertools
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fedtrain.algorithms import traffic
from fedtrain.algorithms.contract import has_mark, only_trains
from fedtrain.algorithms.fedsgd import FedSGD
from fedtrain.algorithms.kept import PERSONAL, kept_by, with_parts
from fedtrain.algorithms.method import Method
from fedtrain.algorithms.personal import Split
from fedtrain.algorithms.population import Places, Population
from fedtrain.algorithms.results import ClientResults
from fedtrain.algorithms.sampling import Cohort
from fedtrain.algorithms.work import ClientWork, Engine
from fedtrain.core import user_code
from fedtrain.core.errors import UsageError
from fedtrain.core.state import ServerState
from fedtrain.data.clients import BatchedClient, Client
from fedtrain.data.profiles import Profiles

_MOST_TRIALS = 20  # Clients that are tried, until one finishes.

_log = logging.getLogger(__name__)


@dataclasses.dataclass(eq=False)
class Turns:
    engine: Engine
    method: Method
    profiles: Profiles | None
    population_size: int | None
    train: Callable[[ServerState, Sequence[Client]], ClientResults]
    _known: Population | None = None
    _has_warned_of_deadline: bool = False

    def population(self, clients: Any) -> Population:
        known = self._known
        if known is None or known.clients is not clients or known.size != len(clients):
            known = Population(clients, self.method, self.profiles)
        if self.population_size not in (None, known.size):
            raise UsageError(
                f"num_clients is {self.population_size}, but this process draws its own cohorts, "
                f"and was given {known.size} clients. Give it all of them."
            )
        self._known = known
        return known

    def cohort(self, state: ServerState, clients: Any) -> tuple[ServerState, Cohort]:
        """Returns the state at the end of a round that waits for its clients, and who they are."""
        population, settings = self.population(clients), self.method.round
        state = self.with_clock(state, population)
        time = population.earliest_start(state.algorithm_state.get("time", 0.0))
        free = population.available(time)
        state, places = self.draw(state, population, free, settings.clients_per_round)
        sampled = [population.clients[place] for place in places]
        cohort = Cohort.of(sampled, settings.client_dropout_rate, state.seed, state.round_num)
        if not self.profiles:
            return state, cohort
        secs = {client.id: self.secs(state, client) for client in cohort.present}
        if deadline := self.method.clock.round_deadline_secs:
            late = frozenset(client_id for client_id in secs if secs[client_id] > deadline)
            present = [client for client in cohort.present if client.id not in late]
            cohort = dataclasses.replace(cohort, present=present, late=late)
            if late and not present:
                self._warn_of_deadline(state.round_num, deadline, min(secs.values()))
        time += min(max(secs.values(), default=0.0), deadline or math.inf)
        return with_parts(state, time=time), cohort

    def draw(
        self,
        state: ServerState,
        population: Population,
        places: Places,
        size: int,
        number: int = 0,
    ) -> tuple[ServerState, list[int]]:
        """Asks the sampler to choose among `places`. `number` counts the round's earlier draws."""

        def losses(clients: Sequence[Client]) -> np.ndarray:
            # FedSGD's clients go over their data and leave the weights where they are.
            work = ClientWork(state.model, state.round_num, 0.0, "uniform", algorithm=FedSGD())
            work = dataclasses.replace(work, split=Split.of(state))
            kept = kept_by(state, (client.id for client in clients))
            own = {i: {PERSONAL: each[PERSONAL]} for i, each in kept.items() if PERSONAL in each}
            found = self.engine.run_clients(work, clients, own).losses
            return np.array([found.get(client.id, math.nan) for client in clients])

        name, parts = type(self.method.sampler).__name__, state.algorithm_state
        # A resumed run may have changed its sampler, which must not get another's state.
        own = parts.get("sampler") if parts.get("sampler_name") == name else None
        key = state.seed, state.round_num, f"cohort {number}" if number else "cohort"
        with user_code.blaming_a_file(self.method.sampler_flag):
            own, chosen = population.draw(own, places, size, key, losses)
        return with_parts(state, sampler=own, sampler_name=name), chosen

    def with_clock(self, state: ServerState, population: Population) -> ServerState:
        """Starts the clock. What clients send beside their update is known only from a trial."""
        if not self.profiles:
            return state
        state = with_parts(state, time=state.algorithm_state.get("time", 0.0))
        if "bytes_beside_update" in state.algorithm_state or not self.profiles.has_bandwidth:
            return state
        trial = ClientResults()
        # A user's algorithm may send extras without saying so.
        sends_only_its_update = has_mark(self.method.algorithm.client_update, only_trains)
        if state.model.non_trainable or not sends_only_its_update:
            clients = (client for client in population.clients if client.num_examples)
            trials = (self.train(state, [c]) for c in itertools.islice(clients, _MOST_TRIALS))
            trial = next((results for results in trials if results.finished), trial)
        return with_parts(state, bytes_beside_update=traffic.bytes_beside_update(state, trial))

    def secs(self, state: ServerState, client: Client) -> float:
        assert self.profiles is not None
        local, profile = self.method.local_training, self.profiles.of(client.id)
        examples = min(client.num_examples * local.epochs, local.max_elements or math.inf)
        if isinstance(client, BatchedClient):  # Its owner has repeated and capped it.
            examples = client.num_examples
        secs = examples * profile.secs_per_example
        if profile.bytes_per_sec < math.inf:
            bytes_up = traffic.bytes_of_update(state, self.method.aggregator)
            bytes_up += state.algorithm_state["bytes_beside_update"]
            moving = traffic.moving_among(state, self.engine, [client])
            bytes_down = traffic.bytes_down(state, self.method.algorithm, moving)
            secs += (bytes_down + bytes_up) / profile.bytes_per_sec
        return float(secs)

    def _warn_of_deadline(self, round_num: int, deadline: float, quickest: float) -> None:
        if not self._has_warned_of_deadline:
            _log.warning(
                "Round %d: every client misses --round_deadline_secs=%g, so the model stays as it "
                "is. The quickest needs %.4g seconds. train/num_late counts them in each round.",
                *(round_num, deadline, quickest),
            )
        self._has_warned_of_deadline = True
