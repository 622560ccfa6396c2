"""Asynchronous rounds: FedBuff (Nguyen et al., 2022, arXiv 2106.06639).

A turn's length does not depend on its training. So a round first plays the clock forward until the
buffer is full, and then trains all who began meanwhile together, since they had the same weights.
"""

import dataclasses
import math
import statistics
from collections.abc import Iterable
from typing import Any

import numpy as np

from fedtrain.algorithms.round import FederatedProcess
from fedtrain.algorithms.sampling import drops_out
from fedtrain.algorithms.turns import with_parts
from fedtrain.algorithms.work import ClientResults
from fedtrain.core.errors import UsageError
from fedtrain.core.state import ServerState

# A client's turn, as the state holds it until it is due: `client` (the id), `place` (in the
# population), `began` (the round), `due` (the time), `reason` (why it is no use, or None), and once
# it is trained, `loss`, `norm` and `sent`.
Turn = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class BufferedProcess(FederatedProcess):
    """The state's `algorithm_state` also has `in_flight`, the turns that have yet to end."""

    def _round(self, state: ServerState, given: Any) -> tuple[ServerState, dict[str, Any]]:
        state, began, ended = self._fill_buffer(state, given)
        places = sorted({turn["place"] for turn in began if not turn["reason"]})
        trained = self._run_clients(state, [given[place] for place in places], keeps_each=True)
        for turn in began:
            turn |= {} if turn["reason"] else _outcome(turn["client"], trained, state)
        state = with_parts(state, clients=state.algorithm_state["clients"] | trained.client_states)

        usable = [turn for turn in ended if not turn["reason"]]
        staleness = [state.round_num - turn["began"] for turn in usable]
        buffer = _buffer(usable, staleness, trained, state, self.method.aggregator.combiner)
        buffer.non_finite = [turn["client"] for turn in ended if turn["reason"] == "non_finite"]
        mean_staleness = {"staleness": statistics.fmean(staleness)} if usable else {}
        return self._conclude(
            state, buffer, trained, len(began), _attendance(ended) | mean_staleness
        )

    def _fill_buffer(
        self, state: ServerState, given: Any
    ) -> tuple[ServerState, list[Turn], list[Turn]]:
        """Returns the state at the server's next step, and the turns that began and that ended."""
        population, method = self.turns.population(given), self.method
        state = self.turns.with_clock(state, population)
        time, at_work = state.algorithm_state["time"], [*state.algorithm_state.get("in_flight", ())]
        began: list[Turn] = []
        ended: list[Turn] = []
        num_draws = num_reports = 0
        may_begin = True
        while num_reports < (method.clock.buffer_size or 0):
            wanted = method.round.clients_per_round - len(at_work)
            free = population.available(time, [turn["place"] for turn in at_work])
            if may_begin and wanted > 0 and len(free):
                state, places = self.turns.draw(state, population, free, wanted, num_draws)
                _check_count(method.sampler, len(places), wanted)
                for place in places:
                    client, rate = population.clients[place], method.round.client_dropout_rate
                    is_lost = drops_out(client.id, rate, state.seed, state.round_num, num_draws)
                    began.append({
                        "client": client.id,
                        "place": place,
                        "began": state.round_num,
                        "due": time + self.turns.secs(state, client),
                        "reason": "dropped" if is_lost else None,
                    })  # fmt: skip
                    at_work.append(began[-1])
                num_draws, wanted = num_draws + 1, wanted - len(places)
            first = min(at_work, key=lambda turn: (turn["due"], turn["client"]), default=None)
            busy = [turn["place"] for turn in at_work]
            opening = population.next_opening(time, busy) if wanted > 0 else math.inf
            if first is not None and first["due"] <= opening:
                at_work = [turn for turn in at_work if turn is not first]
                ended.append(first)
                time, num_reports = first["due"], num_reports + (first["reason"] != "dropped")
                # All reports of one moment come in before anyone begins again.
                may_begin = all(turn["due"] > time for turn in at_work)
            elif first is None and len(free):
                break  # The sampler wants none of them in this round.
            else:
                time, may_begin = opening, True
        return with_parts(state, time=time, in_flight=at_work), began, ended


def _check_count(sampler: Any, count: int, wanted: int) -> None:
    if count > wanted:
        raise UsageError(
            f"{type(sampler).__name__}.sample chose {count} clients, and with --buffer_size it may "
            f"choose no more than draw.size, here {wanted}."
        )


def _outcome(client_id: str, trained: ClientResults, state: ServerState) -> Turn:
    if client_id not in trained.each_delta:
        return {"reason": "empty" if client_id in trained.empty else "non_finite"}
    extras, changes = trained.each_others[client_id]
    sent = {"delta": trained.each_delta[client_id], "extras": dict(extras), "statistics": {}}
    if changes:  # Kept as values, since a stale change could take a variance below 0.
        before = _statistics(state, changes)
        sent["statistics"] = trained.device.run(
            _weighted_sum, [before, changes], np.ones(2, np.float32)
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
            device.run(_weighted_sum, [d], s[None]) for d, s in zip(deltas, scales, strict=True)
        )
        buffer.each_delta = {str(position): delta for position, delta in enumerate(scaled)}
    else:
        buffer.delta = device.run(_weighted_sum, deltas, scales)
    if extras[0]:
        buffer.extras = device.run(_weighted_sum, extras, ones)
    if values[0]:
        now = _statistics(state, values[0])
        buffer.statistics = device.run(_weighted_sum, [*values, now], np.append(ones, -ones.sum()))
    return buffer


def _statistics(state: ServerState, positions: Iterable[int]) -> dict[int, Any]:
    weights = [*state.model.non_trainable.values()]
    return {position: weights[position] for position in positions}


def _weighted_sum(nests: list[Any], factors: Any) -> Any:
    """Returns the sum of nests of arrays, each times its factor."""
    if isinstance(first := nests[0], dict):
        return {key: _weighted_sum([each[key] for each in nests], factors) for key in first}
    if isinstance(first, list):
        return [_weighted_sum([*same], factors) for same in zip(*nests, strict=True)]
    terms = [array.astype("float32") * factors[place] for place, array in enumerate(nests)]
    return sum(terms[1:], terms[0])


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
