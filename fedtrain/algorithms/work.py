"""What a round asks of an engine, and what the engine gives back."""

import dataclasses
import functools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from fedtrain.algorithms.aggregators.chain import Chain, States
from fedtrain.algorithms.contract import ClientUpdate, Participant, has_mark, only_trains, traceable
from fedtrain.algorithms.fedavg import FedAvg
from fedtrain.algorithms.norms import checked_norm
from fedtrain.core.arrays import all_finite, is_numpy, library_of
from fedtrain.core.device import HOST, Device, on_host
from fedtrain.core.errors import UsageError
from fedtrain.core.nest import arrays_in
from fedtrain.core.state import Arrays, ModelWeights
from fedtrain.data.clients import Client

STAGES = "aggregators"  # The purpose under which they draw from `client.rng`.


class ClientReport(NamedTuple):
    update: ClientUpdate  # With its delta as the aggregator's stages left it.
    counts: dict[str, Any]  # The stages', to be summed over clients.
    is_finite: Any
    update_norm: Any  # Before the stages. None under a plain mean, which leaves the delta alone.


@dataclasses.dataclass(frozen=True, eq=False)
class ClientWork:
    """What the server sends to every client of a round. It can be pickled.

    By default it is plain local training, whose weighted changes are summed.
    """

    weights: ModelWeights
    round_num: int
    learning_rate: float
    weighting: str = "examples"  # As --client_weighting.
    seed: int = 0
    algorithm: FedAvg = dataclasses.field(default_factory=FedAvg)
    algorithm_state: Any = None
    aggregator: Chain = dataclasses.field(default_factory=Chain)
    aggregator_state: States = dataclasses.field(default_factory=lambda: Chain().states({}, 0))
    keeps_each: bool = False  # Whether all that each client sends is wanted apart, to be held.

    @property
    def is_summed(self) -> bool:
        return not (self.keeps_each or self.aggregator.combiner.needs_each_update)

    @property
    def is_plain_mean(self) -> bool:
        """Whether a backend may sum the clients' changes by itself, without calling `run`."""
        is_plain = self.is_summed and self.aggregator.is_plain_mean
        return is_plain and has_mark(self.algorithm.client_update, only_trains)

    @property
    def is_traceable(self) -> bool:
        return has_mark(self.algorithm.client_update, traceable)

    @functools.cached_property
    def initial_client_state(self) -> Any:
        return self.algorithm.initial_client_state(on_host([*self.weights.trainable.values()]))

    def run(self, client: Participant, client_state: Any) -> ClientReport:
        """Does one client's part: the algorithm's update, then the aggregator's stages."""
        name = type(self.algorithm).__name__
        update = self.algorithm.client_update(client, self.algorithm_state, client_state)
        self._check(update, name)
        delta = conform(update.delta, [*self.weights.trainable.values()], f"{name}.client_update")
        # Judged here, since a stage such as zeroing would hide an infinite update.
        norm, is_finite = (
            (None, True)
            if self.is_summed and self.aggregator.is_plain_mean
            else checked_norm(delta)
        )
        is_finite &= all_finite(arrays_in(update.state))
        with np.errstate(over="ignore", invalid="ignore"):
            rng_for = functools.partial(client.rng, STAGES)
            delta, counts = self.aggregator.prepare(self.aggregator_state, delta, rng_for)
        prepared = ClientUpdate(delta, update.extras, update.state)
        return ClientReport(prepared, counts, is_finite, norm)

    def _check(self, update: ClientUpdate, name: str) -> None:
        if not isinstance(update, ClientUpdate):
            raise UsageError(
                f"{name}.client_update returned a {type(update).__name__}. "
                "Return fedtrain.ClientUpdate(delta)."
            )
        for key, arrays in update.extras.items():
            if not isinstance(arrays, list) or not all(hasattr(a, "dtype") for a in arrays):
                raise UsageError(f"{name} must send its extra {key!r} as a list of NumPy arrays.")
        if update.extras and self.aggregator.combiner.is_defence:
            raise refuse_extras(name, f"the {self.aggregator.combiner.name} aggregator")


def conform(arrays: Arrays, weights: Arrays, source: str) -> Arrays:
    """Returns the arrays in the weights' dtypes. NumPy would broadcast a wrong shape silently."""
    found, expected = [tuple(np.shape(array)) for array in arrays], [w.shape for w in weights]
    if found != expected:
        raise UsageError(
            f"{source} gave arrays of shapes {found}. It must give one for each trainable "
            f"weight: {expected}."
        )
    with np.errstate(over="ignore"):
        return [
            (library_of(array) if hasattr(array, "__array_namespace__") else np).asarray(
                array, weight.dtype
            )
            for array, weight in zip(arrays, weights, strict=True)
        ]


def refuse_extras(sender: str, defence: str) -> UsageError:
    return UsageError(
        f"With {sender}, clients send more than their update, and that would bypass {defence}. "
        "Drop one of the two."
    )


@dataclasses.dataclass
class ClientResults:
    """What some clients add up to: one client, a block of them, or the whole cohort."""

    finished: list[str] = dataclasses.field(default_factory=list)
    empty: list[str] = dataclasses.field(default_factory=list)
    non_finite: list[str] = dataclasses.field(default_factory=list)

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
    client_states: dict[str, Any] = dataclasses.field(default_factory=dict)
    # Likewise, of those that finished, where the backend could tell.
    losses: dict[str, float] = dataclasses.field(default_factory=dict)
    update_norms: dict[str, float] = dataclasses.field(default_factory=dict)

    # One example of zeros, with which a process that has seen no data can build the metrics.
    blank_example: Any = None
    # `loss`, the model's metrics and `num_examples`. Only the whole cohort's results have them.
    metrics: dict[str, Any] = dataclasses.field(default_factory=dict)

    # Where the weighted sums are added up, and where they, the deltas and the states may lie.
    device: Device = HOST

    def add(self, other: "ClientResults") -> None:
        """Adds `other` in place. Its arrays are only read."""
        self.add_outcomes(other)
        self.total_weight += other.total_weight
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
        self.blank_example = self.blank_example or other.blank_example

    def on_host(self) -> "ClientResults":
        return self if self.device is HOST else dataclasses.replace(on_host(self), device=HOST)

    def add_outcomes(self, other: "ClientResults") -> None:
        """Adds what became of the other's clients, and none of its sums."""
        self.finished += other.finished
        self.empty += other.empty
        self.non_finite += other.non_finite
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
    return [operator.iadd(total, array) for total, array in zip(totals, arrays, strict=True)]


class Engine(Protocol):
    """Runs clients. The results depend on the arguments alone, never on where they ran."""

    uses_gpu: bool  # Whether its results may lie on one.

    def initial_weights(self) -> ModelWeights:
        """Returns the weights of the model as built from the run's seed."""

    def run_clients(
        self, work: ClientWork, cohort: Sequence[Client], states: Mapping[str, Any] | None = None
    ) -> ClientResults:
        """Runs `work` on each client, with its state in `states` if it has one.

        Clients with no examples, or whose training is not finite, are left out and listed.
        """

    def close(self) -> None: ...
