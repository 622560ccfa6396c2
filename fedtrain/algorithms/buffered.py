"""Asynchronous rounds: FedBuff (Nguyen et al., 2022, arXiv 2106.06639).

A turn's length does not depend on its training. So a round first plays the clock forward until the
buffer is full, and then trains all who began meanwhile together, since they had the same weights.
"""

import dataclasses
import statistics
from collections.abc import Iterable
from typing import Any

import numpy as np

from fedtrain.algorithms.kept import keeping, with_parts
from fedtrain.algorithms.population import Places, Population
from fedtrain.algorithms.results import ClientResults
from fedtrain.algorithms.round import FederatedProcess
from fedtrain.algorithms.sampling import check_distinct_ids, drops_out
from fedtrain.core.arrays import weighted_sum
from fedtrain.core.errors import UsageError
from fedtrain.core.state import ServerState

# A client's turn, as the state holds it until it is due: `client` (the id), `place` (in the
# population), `began` (the round), `due` (the time), `reason` (why it is no use, or None), and once
# it is trained, `loss`, `norm` and `sent`.
Turn = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class BufferedProcess(FederatedProcess):
    """The state's `algorithm_state` also has `in_flight`, the turns that have yet to end.

    Its `instant` has the places of clients whose turn at this moment took no time, as an empty
    client's may. They wait for the clock to move, or they would fill every buffer by themselves.
    """

    def _round(self, state: ServerState, given: Any) -> tuple[ServerState, dict[str, Any]]:
        state, began, ended = self._fill_buffer(state, given)
        places = sorted({turn["place"] for turn in began if not turn["reason"]})
        clients = [given[place] for place in places]
        check_distinct_ids(clients)
        state, trained = self._run_clients(state, clients, keeps_each=True)
        for turn in began:
            turn |= {} if turn["reason"] else _outcome(turn["client"], trained, state)
        state = keeping(state, trained.client_states)

        usable = [turn for turn in ended if not turn["reason"]]
        staleness = [state.round_num - turn["began"] for turn in usable]
        buffer = _buffer(usable, staleness, trained, state, self.method.aggregator.combiner)
        buffer.non_finite = [turn["client"] for turn in ended if turn["reason"] == "non_finite"]
        mean_staleness = {"staleness": statistics.fmean(staleness)} if usable else {}
        sampled = [given[turn["place"]] for turn in began]
        return self._conclude(state, buffer, trained, sampled, _attendance(ended) | mean_staleness)

    def _fill_buffer(
        self, state: ServerState, given: Any
    ) -> tuple[ServerState, list[Turn], list[Turn]]:
        """Returns the state at the server's next step, and the turns that began and that ended."""
        population, method = self.turns.population(given), self.method
        state = self.turns.with_clock(state, population)
        parts = state.algorithm_state
        time, at_work = parts["time"], [*parts.get("in_flight", ())]
        instant: list[int] = parts.get("instant", [])
        began: list[Turn] = []
        ended: list[Turn] = []
        num_draws = num_reports = 0
        while num_reports < (method.clock.buffer_size or 0):
            if not at_work:
                time, instant = population.earliest_start(time), []
            wanted = method.round.clients_per_round - len(at_work)
            # All reports of one moment come in before anyone begins again.
            if wanted > 0 and all(turn["due"] > time for turn in at_work):
                free = population.available(time, [*_places(at_work), *instant])
                if len(free):
                    state, new = self._begin(state, population, free, wanted, time, num_draws)
                    began, at_work, num_draws = began + new, at_work + new, num_draws + 1
                    instant = instant + _places(turn for turn in new if turn["due"] == time)
            if not at_work:
                break  # The sampler wants nobody in this round.
            first = min(at_work, key=lambda turn: (turn["due"], turn["client"]))
            event = first["due"]
            if event > time and len(at_work) < method.round.clients_per_round:
                event = min(event, population.next_opening(time, _places(at_work)))
            if event == first["due"]:
                at_work = [turn for turn in at_work if turn is not first]
                ended.append(first)
                num_reports += first["reason"] != "dropped"
            if event > time:
                time, instant = event, []
        return with_parts(state, time=time, in_flight=at_work, instant=instant), began, ended

    def _begin(
        self,
        state: ServerState,
        population: Population,
        free: Places,
        wanted: int,
        time: float,
        num_draws: int,
    ) -> tuple[ServerState, list[Turn]]:
        """Returns the state after one draw, and the turns of those that were drawn."""
        state, places = self.turns.draw(state, population, free, wanted, num_draws)
        _check_count(self.method.sampler, len(places), wanted)
        rate, turns = self.method.round.client_dropout_rate, []
        for place in places:
            client = population.clients[place]
            is_lost = drops_out(client.id, rate, state.seed, state.round_num, num_draws)
            turns.append({
                "client": client.id,
                "place": place,
                "began": state.round_num,
                "due": time + self.turns.secs(state, client),
                "reason": "dropped" if is_lost else None,
            })  # fmt: skip
        return state, turns


def _places(turns: Iterable[Turn]) -> list[int]:
    return [turn["place"] for turn in turns]


def _check_count(sampler: Any, count: int, wanted: int) -> None:
    if count > wanted:
        raise UsageError(
            f"{type(sampler).__name__}.sample chose {count} clients, and with --buffer_size it may "
            f"choose no more than draw.size, here {wanted}."
        )


def _outcome(client_id: str, trained: ClientResults, state: ServerState) -> Turn:
    if client_id in trained.silent:
        return {"reason": "dropped"}
    if client_id not in trained.each_delta:
        return {"reason": "empty" if client_id in trained.empty else "non_finite"}
    extras, changes = trained.each_others[client_id]
    sent = {"delta": trained.each_delta[client_id], "extras": dict(extras), "statistics": {}}
    if changes:  # Kept as values, since a stale change could take a variance below 0.
        before = _statistics(state, changes)
        sent["statistics"] = trained.device.run(
            weighted_sum, [before, changes], np.ones(2, np.float32)
        )
    loss, norm = trained.losses.get(client_id), trained.update_norms.get(client_id)
    return {"sent": sent, "loss": loss, "norm": norm}


def _buffer(
    turns: list[Turn],
    staleness: list[int],
    trained: ClientResults,
    state: ServerState,
    combiner: Any,
) -> ClientResults:
    """Returns the buffer as if its clients had been a round's cohort."""
    device, count = trained.device, len(turns)
    buffer = ClientResults([turn["client"] for turn in turns], total_weight=count, device=device)
    if not turns:
        return buffer
    deltas, extras, values = (
        [t["sent"][part] for t in turns] for part in ("delta", "extras", "statistics")
    )
    scales, ones = (1 + np.array(staleness, np.float32)) ** -0.5, np.ones(count, np.float32)
    if combiner.needs_each_update:
        scaled = (
            device.run(weighted_sum, [d], s[None]) for d, s in zip(deltas, scales, strict=True)
        )
        buffer.each_delta = {str(position): delta for position, delta in enumerate(scaled)}
    else:
        buffer.delta = device.run(weighted_sum, deltas, scales)
    if extras[0]:
        buffer.extras = device.run(weighted_sum, extras, ones)
    if values[0]:
        now = _statistics(state, values[0])
        buffer.statistics = device.run(weighted_sum, [*values, now], np.append(ones, -ones.sum()))
    return buffer


def _statistics(state: ServerState, positions: Iterable[int]) -> dict[int, Any]:
    weights = [*state.model.non_trainable.values()]
    return {position: weights[position] for position in positions}


def _attendance(ended: list[Turn]) -> dict[str, Any]:
    """As `Cohort.attendance`, for the turns that ended. One client may have had several."""
    reasons = [turn["reason"] for turn in ended]
    return {
        "num_finished": reasons.count(None),
        "num_dropped": reasons.count("dropped"),
        "num_empty": reasons.count("empty"),
        "sampled_clients": [turn["client"] for turn in ended],
        "finished_clients": [turn["client"] for turn in ended if not turn["reason"]],
        "client_losses": [turn.get("loss") for turn in ended],
        "client_update_norms": [turn.get("norm") for turn in ended],
        "client_reasons": reasons,
    }
