"""A round in which attackers forge their updates.

They must see the others' first. So clients send theirs whole, and the aggregator's stages run here.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from fedtrain.algorithms import kept
from fedtrain.algorithms.aggregators.base import Sender
from fedtrain.algorithms.aggregators.chain import Chain
from fedtrain.algorithms.attacks.attackers import Attackers
from fedtrain.algorithms.attacks.base import Knowledge
from fedtrain.algorithms.checks import conform, pair, refuse_extras
from fedtrain.algorithms.norms import checked_norm
from fedtrain.algorithms.results import ClientResults
from fedtrain.algorithms.work import ClientWork, client_rng
from fedtrain.core import user_code
from fedtrain.core.errors import UsageError
from fedtrain.core.randomness import derive_rng
from fedtrain.core.state import Arrays


def without_stages(work: ClientWork) -> ClientWork:
    plain = Chain()
    return dataclasses.replace(
        work, aggregator=plain, aggregator_state=plain.states({}, 0), keeps_each=True
    )


def forge(
    attackers: Attackers, state: Any, whole: ClientResults, round_num: int, server_rate: float
) -> tuple[Any, dict[str, Arrays]]:
    """Returns the attack's next state, and what every client that finished sends."""
    deltas = whole.each_delta
    if not (own := {client_id: d for client_id, d in deltas.items() if client_id in attackers}):
        return state, deltas
    knowledge = Knowledge(
        ids=[*own],
        own=[*own.values()],
        honest=[delta for client_id, delta in deltas.items() if client_id not in own],
        share=sum(map(whole.weights.__getitem__, own)) / whole.total_weight,
        server_learning_rate=server_rate,
        round_num=round_num,
        rng=derive_rng(attackers.seed, round_num, purpose="attack"),
    )
    source = f"{type(attackers.attack).__name__}.forge"
    with user_code.blaming_a_file(attackers.flag):
        returned = attackers.attack.forge(state, knowledge)
    state, forged = pair(returned, source, "(state, deltas)")
    if not isinstance(forged, list | tuple) or len(forged) != len(own):
        raise UsageError(f"{source} must give a list with an update for each of knowledge.ids.")
    pairs = zip(own.items(), forged, strict=True)
    return state, deltas | {name: conform(new, old, source) for (name, old), new in pairs}


def through_stages(
    work: ClientWork,
    whole: ClientResults,
    deltas: Mapping[str, Arrays],
    states: Mapping[str, kept.Kept],
) -> ClientResults:
    """Returns what an engine would for `work`, had its clients come to these updates."""
    combiner = work.aggregator.combiner
    if whole.extras and combiner.is_defence:
        raise refuse_extras(type(work.algorithm).__name__, f"the {combiner.name} aggregator")
    results = ClientResults(
        empty=whole.empty,
        non_finite=[*whole.non_finite],
        silent=whole.silent,
        metrics=whole.metrics,
    )
    for client_id, delta in deltas.items():
        results.add(_of_one(work, whole, client_id, delta, states.get(client_id, {})))
    return results


def _of_one(
    work: ClientWork, whole: ClientResults, client_id: str, delta: Arrays, before: kept.Kept
) -> ClientResults:
    norm, is_finite = checked_norm(delta)
    if not is_finite:
        return ClientResults(non_finite=[client_id])
    weight = whole.weights[client_id]
    rng = functools.partial(client_rng, work, client_id)
    delta, counts, stages = work.aggregator.prepare(
        Sender(lambda: client_id, weight, work.round_num, rng),
        work.aggregator_state,
        delta,
        work.stage_states(before),
    )
    if not checked_norm(delta)[1]:
        return ClientResults(non_finite=[client_id])
    extras, statistics = others = whole.each_others[client_id]
    own = whole.client_states.get(client_id, {}) | ({kept.STAGES: stages} if stages else {})
    return ClientResults(
        finished=[client_id],
        total_weight=weight,
        delta=[array * weight for array in delta] if work.is_summed else [],
        extras={name: [array * weight for array in arrays] for name, arrays in extras.items()},
        statistics={position: array * weight for position, array in statistics.items()},
        counts=counts,
        each_delta={} if work.is_summed else {client_id: delta},
        each_others={client_id: others} if work.keeps_each else {},
        client_states={client_id: own} if own else {},
        weights={client_id: weight},
        losses={client_id: whole.losses[client_id]} if client_id in whole.losses else {},
        update_norms={client_id: norm},
    )
