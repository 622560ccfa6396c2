"""One client's part of a round: the algorithm's update, taken through the aggregators."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from fedtrain.algorithms.aggregators.base import Mean
from fedtrain.algorithms.aggregators.chain import Chain, States
from fedtrain.algorithms.checks import refuse_extras
from fedtrain.algorithms.fedavg import ClientUpdate, FedAvg, Participant
from fedtrain.algorithms.work import Contribution, LocalClient
from fedtrain.core.arrays import all_finite
from fedtrain.core.errors import UsageError
from fedtrain.core.nest import children
from fedtrain.core.randomness import derive_seed
from fedtrain.core.state import Arrays

DELTA = "delta"  # The engine's name for the update.
EXTRA = "extra/"
Layout = list[tuple[tuple[int, ...], np.dtype]]


@dataclasses.dataclass(frozen=True)
class Kept:
    """What the server needs of one client as it is, not summed."""

    delta: Arrays | None
    state: Any


@dataclasses.dataclass(frozen=True)
class ClientTask:
    """A round's `client_fn`. It is picklable, so that it can run on another machine."""

    algorithm: FedAvg
    algorithm_state: Any
    chain: Chain
    chain_states: States
    layout: Layout
    seed: int
    round_num: int

    def __call__(self, client: LocalClient, client_state: Any) -> Contribution:
        participant = Participant(
            client.id,
            self.seed,
            self.round_num,
            client.learning_rate,
            client.train,
            client.gradient,
        )
        update = self.algorithm.client_update(participant, self.algorithm_state, client_state)
        self._check(update)
        delta = conform(update.delta, self.layout, f"{type(self.algorithm).__name__}.client_update")

        # The engine leaves out a client whose weighted arrays are not finite. What it will not
        # see, or an aggregator might disguise, is handed over as such.
        unseen = [*([] if self.chain.is_plain_mean else delta), *arrays_in(update.state)]
        if not all_finite(unseen):
            return Contribution({DELTA: unseen})

        seed = derive_seed(self.seed, self.round_num, client.id, "aggregators")
        delta, counts = self.chain.prepare(self.chain_states, delta, seed)
        weighted = {EXTRA + name: arrays for name, arrays in update.extras.items()}
        if self.chain.combiner.needs_each_update:
            return Contribution(weighted, counts, Kept(delta, update.state))
        kept = None if update.state is None else Kept(None, update.state)
        return Contribution({DELTA: delta, **weighted}, counts, kept)

    def _check(self, update: ClientUpdate) -> None:
        name = type(self.algorithm).__name__
        if not isinstance(update, ClientUpdate):
            raise UsageError(
                f"{name}.client_update returned a {type(update).__name__}. "
                "Return fedtrain.ClientUpdate(delta)."
            )
        for key, arrays in update.extras.items():
            if not isinstance(arrays, list) or not all(hasattr(a, "dtype") for a in arrays):
                raise UsageError(f"{name} must send its extra {key!r} as a list of NumPy arrays.")
        if update.extras and not isinstance(self.chain.combiner, Mean):
            raise refuse_extras(name, f"the {self.chain.combiner.name} aggregator")


def layout_of(weights: Arrays) -> Layout:
    return [(weight.shape, weight.dtype) for weight in weights]


def conform(arrays: Arrays, layout: Layout, source: str) -> Arrays:
    """Returns the arrays in the weights' dtypes. NumPy would broadcast a wrong shape silently."""
    found, expected = [np.shape(array) for array in arrays], [shape for shape, _ in layout]
    if found != expected:
        raise UsageError(
            f"{source} gave arrays of shapes {found}. It must give one for each trainable "
            f"weight: {expected}."
        )
    with np.errstate(over="ignore"):
        return [np.asarray(array, dtype) for array, (_, dtype) in zip(arrays, layout, strict=True)]


def arrays_in(nest: Any) -> Iterator[np.ndarray]:
    """Yields the numbers in a state as arrays."""
    if (items := children(nest)) is not None:
        for item in items.values():
            yield from arrays_in(item)
    elif nest is not None and (array := np.asarray(nest)).dtype.kind not in "OSU":
        yield array
