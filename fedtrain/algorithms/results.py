"""What clients add up to, as an engine gives it back."""

import dataclasses
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fedtrain.core.arrays import is_numpy, library_of, read_only
from fedtrain.core.device import HOST, Device, on_host
from fedtrain.core.state import Arrays, ModelWeights
from fedtrain.data.clients import Client


@dataclasses.dataclass
class ClientResults:
    """What some clients add up to: one client, a block of them, or the whole cohort."""

    finished: list[str] = dataclasses.field(default_factory=list)
    empty: list[str] = dataclasses.field(default_factory=list)
    non_finite: list[str] = dataclasses.field(default_factory=list)
    silent: list[str] = dataclasses.field(default_factory=list)  # Their method returned None.

    # Sums over the clients that finished, each times its weight.
    total_weight: float = 0.0
    delta: Arrays = dataclasses.field(default_factory=list)
    extras: dict[str, Arrays] = dataclasses.field(default_factory=dict)
    # The changes of moving statistics, by their position among the non-trainable weights.
    statistics: dict[int, Any] = dataclasses.field(default_factory=dict)

    # Plain sums. `metric_sums` has the loss times the examples, then the metrics' variables.
    counts: dict[str, float] = dataclasses.field(default_factory=dict)
    metric_sums: Arrays = dataclasses.field(default_factory=list)
    num_examples: int = 0

    # By client id. `each_delta` stands in place of `delta` where the combiner needs it.
    each_delta: dict[str, Arrays] = dataclasses.field(default_factory=dict)
    each_others: dict[str, Any] = dataclasses.field(default_factory=dict)  # As in `Unsummed`.
    client_states: dict[str, Any] = dataclasses.field(default_factory=dict)  # Each a `Kept`.
    weights: dict[str, float] = dataclasses.field(default_factory=dict)  # In the mean.
    own_metrics: dict[str, dict[str, float]] = dataclasses.field(default_factory=dict)
    # Likewise, of those that finished, where the backend could tell.
    losses: dict[str, float] = dataclasses.field(default_factory=dict)
    update_norms: dict[str, float] = dataclasses.field(default_factory=dict)

    # One example of zeros, with which a process that has seen no data can build the metrics.
    blank_example: Any = None
    # `loss`, the model's metrics and `num_examples`. Only the whole cohort's results have them.
    metrics: dict[str, Any] = dataclasses.field(default_factory=dict)

    # Where the weighted sums are added up, and where they, the deltas and the states may lie.
    device: Device = HOST

    def add(self, other: "ClientResults", may_borrow: bool = False) -> None:
        """Adds `other` in place. Its arrays are only read, and unless `may_borrow` not kept."""
        self.add_outcomes(other)
        self.total_weight += other.total_weight
        if may_borrow and not self.delta:
            self.delta = [*map(read_only, other.delta)]
        else:
            _add_arrays(self.delta, other.delta, self.device)
        for name, arrays in other.extras.items():
            _add_arrays(self.extras.setdefault(name, []), arrays, self.device)
        if other.statistics:
            totals = [self.statistics[position] for position in other.statistics if self.statistics]
            _add_arrays(totals, [*other.statistics.values()], self.device)
            self.statistics = dict(zip(other.statistics, totals, strict=True))
        for name, count in other.counts.items():
            self.counts[name] = self.counts.get(name, 0.0) + float(count)
        _add_arrays(self.metric_sums, other.metric_sums, HOST)
        self.num_examples += other.num_examples
        self.each_delta.update(other.each_delta)
        self.each_others.update(other.each_others)
        self.client_states.update(other.client_states)
        self.weights.update(other.weights)
        self.own_metrics.update(other.own_metrics)
        self.blank_example = self.blank_example or other.blank_example

    def on_host(self) -> "ClientResults":
        return self if self.device is HOST else dataclasses.replace(on_host(self), device=HOST)

    def add_outcomes(self, other: "ClientResults") -> None:
        """Adds what became of the other's clients, and none of its sums."""
        self.finished += other.finished
        self.empty += other.empty
        self.non_finite += other.non_finite
        self.silent += other.silent
        self.losses.update(other.losses)
        self.update_norms.update(other.update_norms)

    def outcomes(self, sampled: Sequence[Client], late: Iterable[str] = ()) -> dict[str, list[Any]]:
        """Returns a round's metrics by client. They are lists, since a dict would make columns."""
        ids = [client.id for client in sampled]
        reasons = {
            **dict.fromkeys(self.finished),
            **dict.fromkeys(late, "late"),
            **dict.fromkeys(self.empty, "empty"),
            **dict.fromkeys(self.non_finite, "non_finite"),
        }
        return {
            "sampled_clients": ids,
            "finished_clients": self.finished,
            "client_losses": [*map(self.losses.get, ids)],
            "client_update_norms": [*map(self.update_norms.get, ids)],
            "client_reasons": [reasons.get(client_id, "dropped") for client_id in ids],
        }

    def sort(self, cohort: Sequence[Client]) -> None:
        """Puts the clients back in the cohort's order, which blocks do not keep."""
        place = {client.id: position for position, client in enumerate(cohort)}.__getitem__
        for ids in (self.finished, self.empty, self.non_finite):
            ids.sort(key=place)
        self.each_delta, self.client_states = (
            {client_id: by_client[client_id] for client_id in sorted(by_client, key=place)}
            for by_client in (self.each_delta, self.client_states)
        )

    def means_of_own_metrics(self) -> dict[str, float]:
        """Each of the method's metrics is averaged over the clients that gave it."""
        sums: dict[str, np.ndarray] = {}
        for client_id in self.finished if self.own_metrics else ():
            for name, value in self.own_metrics.get(client_id, {}).items():
                sums[name] = sums.get(name, 0) + np.array([value, 1]) * self.weights[client_id]
        return {name: float(total / weight) for name, (total, weight) in sums.items()}

    def non_trainable(self, sent: ModelWeights) -> dict[str, np.ndarray]:
        """Returns the moving statistics averaged, and the frozen weights as they were sent."""
        weights = dict(enumerate(sent.non_trainable.values()))
        weights |= moved_statistics(weights, self.statistics, self.total_weight)
        return dict(zip(sent.non_trainable, weights.values(), strict=True))


def moved_statistics(sent: dict[int, Any], sums: dict[int, Any], weight: Any) -> dict[int, Any]:
    """Returns moving statistics after their mean change. Counts stay whole numbers."""
    moved = {}
    for position, total in sums.items():
        old = sent[position]
        new = old + total / (np.float32(weight) if is_numpy(weight) else weight)
        library, is_count = library_of(new), np.issubdtype(old.dtype, np.integer)
        moved[position] = library.asarray(library.rint(new) if is_count else new, old.dtype)
    return moved


def _add_arrays(totals: Arrays, arrays: Arrays, device: Device) -> None:
    if not totals:  # NumPy adds in place, so it needs a copy.
        totals.extend(map(np.array, arrays) if device is HOST else arrays)
    elif arrays:
        # An overflow shows as a non-finite aggregate, which the server rejects.
        with np.errstate(over="ignore", invalid="ignore"):
            totals[:] = device.run(_added, totals, arrays)


def _added(totals: Arrays, arrays: Arrays) -> Arrays:
    def add(total: Any, array: Any) -> Any:
        is_borrowed = isinstance(total, np.ndarray) and not total.flags.writeable
        return operator.iadd(np.array(total) if is_borrowed else total, array)

    return [add(total, array) for total, array in zip(totals, arrays, strict=True)]
