"""What training a block of clients takes on every backend. Each has a subclass of `Trainer`."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fedtrain.algorithms.settings import LocalTraining
from fedtrain.algorithms.work import ClientResults, ClientWork
from fedtrain.backends.batching import ClientBatches
from fedtrain.backends.blocks import blocks_by_examples
from fedtrain.backends.client import (
    Contribution,
    LocalClient,
    NotFiniteError,
    TrainingTotals,
    TrainOptions,
    Unsummed,
    client_rng,
)
from fedtrain.core.device import HOST, Device
from fedtrain.core.errors import UsageError
from fedtrain.core.state import ModelWeights
from fedtrain.data.clients import Client
from fedtrain.optimizers.rules import SGD, Optimizer


@dataclasses.dataclass(frozen=True)
class ClientSetup:
    """How clients train, for a whole run. It can be pickled, for workers on other machines."""

    model_fn: Callable[[], Any]  # Returns a Keras model compiled with its loss and metrics.
    local: LocalTraining = dataclasses.field(default_factory=LocalTraining)
    optimizer: Optimizer = dataclasses.field(default_factory=SGD)
    seed: int = 0
    clients_per_block: int | None = None  # For a backend that traces blocks.


class LoadedBlock(NamedTuple):
    usable: list[ClientBatches]
    empty: list[str]  # The ids of clients with nothing to train on.
    prepared: Any = None  # Whatever else the backend has made ready.


class Trainer(abc.ABC):
    """Keeps one model and its compiled code between rounds. Threads may share it."""

    num_gpus = 0  # That it deals blocks to, and keeps results on.

    def __init__(self, setup: ClientSetup, initial_weights: ModelWeights) -> None:
        if not initial_weights.trainable:
            raise UsageError(
                "The model has no trainable weights. If it is not built yet, start it with "
                "keras.Input(shape) or call it on one batch."
            )
        self.setup = setup
        self.initial_optimizer_state = setup.optimizer.initialize(
            list(initial_weights.trainable.values())
        )

    @abc.abstractmethod
    def initial_weights(self) -> ModelWeights:
        """Returns the weights of the model as built from the setup's seed."""

    @abc.abstractmethod
    def run_pass(
        self,
        work: ClientWork,
        batches: ClientBatches,
        options: TrainOptions,
        extras: Any,
        optimizer_state: Any,
    ) -> TrainingTotals:
        """Goes over one client's batches, and returns NumPy arrays. See `client.RunPass`."""

    @abc.abstractmethod
    def metrics(self, results: ClientResults) -> dict[str, Any]:
        """Returns the loss and the model's metrics, from the sums of clients that have trained."""

    def announce(self, work: ClientWork) -> None:  # noqa: B027
        """Tells the user of anything about a round's work that they would not expect."""

    def split(self, cohort: Sequence[Client]) -> list[list[Client]]:
        """Returns the cohort's blocks, which may depend on it and on recorded settings alone."""
        return blocks_by_examples(cohort)

    def device_for(self, work: ClientWork) -> Device:
        """Returns where the results of such work lie."""
        return HOST

    def hold(self, population: Sequence[Client]) -> None:  # noqa: B027
        """Promises that all cohorts come from these clients, who always load the same examples."""

    def load_block(self, work: ClientWork, block: Sequence[Client], place: int = 0) -> LoadedBlock:
        """Does what needs no weights, so that it can be done while other clients train.

        `place` is the block's among those of its round.
        """
        loaded = LoadedBlock([], [])
        for client in block:
            batches = client.num_examples and ClientBatches.of(
                client, self.setup.local, self.setup.seed, work.round_num
            )
            if batches and batches.weight(work.weighting):
                loaded.usable.append(batches)
            else:
                loaded.empty.append(client.id)
        return loaded

    def run_block(
        self, work: ClientWork, block: LoadedBlock, states: Mapping[str, Any]
    ) -> ClientResults:
        """Runs the clients, each with its state in `states` if it has one, and sums them."""
        results = ClientResults(empty=list(block.empty), device=self.device_for(work))
        for part in self.run_clients(work, block, states):
            results.add(part)
        return results

    def run_clients(
        self, work: ClientWork, block: LoadedBlock, states: Mapping[str, Any]
    ) -> Iterator[ClientResults]:
        """Yields the results of clients that have examples. A backend may know a faster way."""
        for batches in block.usable:
            client = LocalClient(
                work,
                batches.client_id,
                functools.partial(self.run_pass, work, batches),
                functools.partial(client_rng, work, batches.client_id),
                num_steps=len(batches.sizes),
                num_examples=len(batches.order),
            )
            state = states.get(batches.client_id, work.initial_client_state)
            try:
                sent = client.contribute(state, batches.weight(work.weighting))
            except NotFiniteError:
                sent = None
            if sent and sent.is_finite:
                yield results_of(work, [batches], sent, [sent.own])
            else:
                yield ClientResults(non_finite=[batches.client_id])

    def finish(self, cohort: Sequence[Client], results: ClientResults) -> ClientResults:
        """Completes the sum of all of a round's blocks."""
        results.sort(cohort)
        metrics = self.metrics(results) if results.metric_sums else {}
        results.metrics = {**metrics, "num_examples": results.num_examples}
        return results


def results_of(
    work: ClientWork,
    finished: Sequence[ClientBatches],
    sums: Contribution,
    each: Sequence[Unsummed],
) -> ClientResults:
    """`sums` is over the clients that finished, and `each` has an entry for every one of them."""
    results = ClientResults(
        finished=[batches.client_id for batches in finished],
        total_weight=sum(batches.weight(work.weighting) for batches in finished),
        delta=sums.delta,
        extras=sums.extras,
        statistics=sums.statistics,
        counts=sums.counts,
        metric_sums=[np.asarray(total, np.float64) for total in sums.metric_sums],
        num_examples=sum(len(batches.order) for batches in finished) if sums.metric_sums else 0,
        blank_example=finished[0].blank_example,
    )
    for batches, own in zip(finished, each, strict=True):
        if own.loss_sum is not None:
            results.losses[batches.client_id] = float(own.loss_sum) / len(batches.order)
        if own.update_norm is not None:
            results.update_norms[batches.client_id] = float(own.update_norm)
        if own.delta is not None:
            results.each_delta[batches.client_id] = own.delta
        if own.others is not None:
            results.each_others[batches.client_id] = own.others
        if own.state is not None:
            results.client_states[batches.client_id] = own.state
    return results
