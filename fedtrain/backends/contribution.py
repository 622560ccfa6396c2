"""One client's part of a round: the algorithm's update, the stages, then the weighting."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fedtrain.algorithms import kept
from fedtrain.algorithms.aggregators.base import Sender
from fedtrain.algorithms.checks import check_update, conform, refuse_extras
from fedtrain.algorithms.contract import ClientUpdate
from fedtrain.algorithms.norms import checked_norm
from fedtrain.algorithms.results import ClientResults
from fedtrain.algorithms.work import ClientWork
from fedtrain.backends.batching import ClientBatches
from fedtrain.backends.client import LocalClient
from fedtrain.backends.passes import ClientRuntime, Pass, TrainingTotals
from fedtrain.core.arrays import all_finite, writable_copy
from fedtrain.core.nest import arrays_in
from fedtrain.core.state import Arrays

_NO_PASS = Pass(TrainingTotals([], [], [], {}, []), 0, 0)


class Unsummed(NamedTuple):
    """What is kept apart for each client. None stands for what it does not have."""

    loss_sum: Any  # Over its examples.
    update_norm: Any
    num_examples: Any  # Those of its loss and metrics.
    metrics: Mapping[str, Any] = {}  # The method's own.
    delta: Arrays | None = None  # Where the combiner needs each.
    state: kept.Kept | None = None
    others: Any = None  # Its extras and its statistics' changes, where the work `keeps_each`.


class Contribution(NamedTuple):
    """What one client adds to the `ClientResults` of those names, if it `is_finite`."""

    delta: Arrays
    extras: dict[str, Arrays]
    statistics: dict[int, Any]
    counts: dict[str, Any]
    metric_sums: Arrays
    own: Any = None  # An `Unsummed`. Sums over several clients have none.
    is_finite: Any = True


def contribute(work: ClientWork, runtime: ClientRuntime, state: kept.Kept) -> Contribution | None:
    """`state` has every slot that the work uses. None means that the client does not report."""
    client, weight = LocalClient(work, runtime, state), runtime.weight
    if (update := _checked_update(work, client, state.get(kept.ALGORITHM))) is None:
        return None
    reported = client.reported_pass(update.training) or _NO_PASS
    personal = _personal_after(work, client, state, update.delta, reported.totals.statistics)
    delta = work.split.shared(work.weights.trainable, update.delta)
    names = [*work.weights.non_trainable]
    statistics = {i: a for i, a in reported.totals.statistics.items() if names[i] not in personal}

    # Judged here, since a stage such as zeroing would hide an infinite update.
    is_untouched = work.is_summed and work.aggregator.is_plain_mean
    norm, is_finite = (None, True) if is_untouched else checked_norm(delta)
    sender = Sender(lambda: client.id, weight, work.round_num, client.rng)
    delta, counts, stages = work.aggregator.prepare(
        sender, work.aggregator_state, delta, state.get(kept.STAGES, {})
    )
    own = {kept.PERSONAL: personal, kept.STATISTICS: client.own_statistics, kept.STAGES: stages}
    own = {slot: value for slot, value in own.items() if value}
    own |= {} if update.state is None else {kept.ALGORITHM: update.state}

    with np.errstate(over="ignore", invalid="ignore"):
        weighted = [array * weight for array in delta] if work.is_summed else []
        extras = {name: [a * weight for a in arrays] for name, arrays in update.extras.items()}
        weighted_statistics = {place: array * weight for place, array in statistics.items()}
    if norm is None:
        norm, is_finite = checked_norm(weighted, weight)
    elif work.aggregator.stages or work.is_summed:
        is_finite &= all_finite(weighted if work.is_summed else delta)
    sums = reported.totals.metric_sums
    return Contribution(
        delta=weighted,
        extras=extras,
        statistics=weighted_statistics,
        counts=counts,
        metric_sums=sums,
        own=Unsummed(
            loss_sum=sums[0] if sums else None,
            update_norm=norm,
            num_examples=reported.num_examples,
            metrics=dict(update.metrics),
            delta=None if work.is_summed else delta,
            state=own or None,
            others=(dict(update.extras), statistics) if work.keeps_each else None,
        ),
        is_finite=client.is_finite
        & is_finite
        & all_finite(itertools.chain(arrays_in(own), *extras.values())),
    )


def results_of(
    work: ClientWork,
    finished: Sequence[ClientBatches],
    sums: Contribution,
    each: Sequence[Unsummed],
) -> ClientResults:
    """`sums` is over the clients that finished, and `each` has an entry for every one of them."""
    weights = {batches.client_id: batches.weight(work.weighting) for batches in finished}
    results = ClientResults(
        finished=[*weights],
        weights=weights,
        total_weight=sum(weights.values()),
        delta=sums.delta,
        extras=sums.extras,
        statistics=sums.statistics,
        counts=sums.counts,
        metric_sums=[np.asarray(total, np.float64) for total in sums.metric_sums],
        num_examples=sum(int(own.num_examples) for own in each),
        blank_example=finished[0].blank_example,
    )
    for batches, own in zip(finished, each, strict=True):
        if own.loss_sum is not None:
            results.losses[batches.client_id] = float(own.loss_sum) / int(own.num_examples)
        if own.update_norm is not None:
            results.update_norms[batches.client_id] = float(own.update_norm)
        if own.metrics:
            results.own_metrics[batches.client_id] = {k: float(v) for k, v in own.metrics.items()}
        if own.delta is not None:
            results.each_delta[batches.client_id] = own.delta
        if own.others is not None:
            results.each_others[batches.client_id] = own.others
        if own.state is not None:
            results.client_states[batches.client_id] = own.state
    return results


def _checked_update(work: ClientWork, client: LocalClient, state: Any) -> ClientUpdate | None:
    name, combiner = type(work.algorithm).__name__, work.aggregator.combiner
    update = work.algorithm.client_update(client, work.algorithm_state, writable_copy(state))
    if update is None:
        return None
    check_update(update, name)
    if update.extras and combiner.is_defence:
        raise refuse_extras(name, f"the {combiner.name} aggregator")
    delta = conform(update.delta, [*work.weights.trainable.values()], f"{name}.client_update")
    return ClientUpdate(delta, update.extras, update.state, update.metrics, update.training)


def _personal_after(
    work: ClientWork, client: LocalClient, state: kept.Kept, delta: Arrays, changes: dict[int, Any]
) -> dict[str, Any]:
    if not (before := state.get(kept.PERSONAL)):
        return {}
    pairs = zip(work.weights.trainable, delta, strict=True)
    with np.errstate(over="ignore", invalid="ignore"):
        trained = {name: before[name] + change for name, change in pairs if name in before}
    return client.moved(before, changes) | trained
