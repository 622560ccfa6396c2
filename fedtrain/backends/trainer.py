"""What training a block of clients takes on every backend. Each has a subclass of `Trainer`."""

import abc
import dataclasses
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fedtrain.algorithms import kept, labels
from fedtrain.algorithms.columns import apart_from, as_columns
from fedtrain.algorithms.contract import Weight
from fedtrain.algorithms.results import ClientResults
from fedtrain.algorithms.settings import LocalTraining
from fedtrain.algorithms.work import ClientWork
from fedtrain.backends.batching import ClientBatches
from fedtrain.backends.blocks import blocks_by_examples
from fedtrain.backends.client import NotFiniteError
from fedtrain.backends.contribution import contribute, results_of
from fedtrain.backends.host_runtime import HostRuntime
from fedtrain.backends.passes import EVERY_EXAMPLE, Start, TrainingTotals, TrainOptions
from fedtrain.core.device import HOST, Device
from fedtrain.core.errors import UsageError
from fedtrain.core.state import ModelWeights
from fedtrain.data.clients import ArrayClient, BatchedClient, Client, Examples
from fedtrain.models import weight_layers
from fedtrain.optimizers.rules import SGD, Optimizer

if TYPE_CHECKING:  # It imports Keras.
    from fedtrain.backends.pure_model import PureModel

_log = logging.getLogger(__name__)

_USUAL_PROGRAMS = 8  # More than this from one function of the user's is no longer a handful.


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
    sources: Mapping[str, Client]  # Every client, by id.
    prepared: Any = None  # Whatever else the backend has made ready.


class Trainer(abc.ABC):
    """Keeps one model and its compiled code between rounds. Threads may share it."""

    num_gpus = 0  # That it deals blocks to, and keeps results on.
    _keras_model: Any

    def __init__(self, setup: ClientSetup, initial_weights: ModelWeights) -> None:
        if not initial_weights.trainable:
            raise UsageError(
                "The model has no trainable weights. If it is not built yet, start it with "
                "keras.Input(shape) or call it on one batch."
            )
        self.setup = setup
        self.update_bytes = sum(weight.nbytes for weight in initial_weights.trainable.values())
        self._moving: Sequence[int] | None = None
        self._options_met: dict[str, set[TrainOptions]] = {}  # By the user's functions in them.
        self.initial_optimizer_state = setup.optimizer.initialize(
            list(initial_weights.trainable.values())
        )

    @abc.abstractmethod
    def initial_weights(self) -> ModelWeights:
        """Returns the weights of the model as built from the setup's seed."""

    @abc.abstractmethod
    def run_pass(
        self, work: ClientWork, batches: ClientBatches, options: TrainOptions, start: Start
    ) -> TrainingTotals:
        """Goes over one client's batches, and returns NumPy arrays."""

    def model_for(self, examples: Examples) -> "PureModel":
        """Returns the model, which the first call tries out on such examples."""
        raise NotImplementedError

    def metric_values(self, examples: Examples, sums: Sequence[Any]) -> dict[str, float]:
        """Returns the model's metrics, given their variables."""
        raise NotImplementedError

    def metrics(self, results: ClientResults) -> dict[str, Any]:
        """Returns the loss and the model's metrics, from the sums of clients that have trained."""
        loss, *sums = results.metric_sums
        own = self.metric_values(results.blank_example, sums)
        return {"loss": float(loss) / results.num_examples, **own}

    def moving_statistics(self, sample: Client) -> Sequence[int]:
        if self._moving is None:
            self._moving = self.model_for(sample.load()).moving
        return self._moving

    def describe_weights(self) -> list[Weight]:
        model, holders = self._keras_model, weight_layers.holders(self._keras_model)
        paths: dict[int, str] = {}
        described = []
        parts = (model.trainable_weights, model.non_trainable_weights), self.initial_weights()
        for variables, names, is_trainable in zip(*parts, (True, False), strict=True):
            for variable, name in zip(variables, names, strict=True):
                layer = holders[id(variable)]
                path = paths.setdefault(id(layer), name.rpartition("/")[0] or layer.name)
                classes = tuple(kind.__name__ for kind in type(layer).__mro__)
                described.append(Weight(name, is_trainable, path, classes))
        return described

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
        loaded = LoadedBlock([], [], {client.id: client for client in block})
        for client in block:
            batches = client.num_examples and ClientBatches.of(
                client, self.setup.local, self.setup.seed, work.round_num
            )
            if batches and work.poisoners and client.id in work.poisoners:
                num_classes = labels.num_classes_of(self.model_for(batches.examples).outputs)
                examples = work.poisoners.poison(
                    batches.examples, num_classes, client.id, work.round_num
                )
                batches = dataclasses.replace(batches, examples=examples)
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
            results.add(part, may_borrow=True)
        return results

    def run_clients(
        self, work: ClientWork, block: LoadedBlock, states: Mapping[str, Any]
    ) -> Iterator[ClientResults]:
        """Yields the results of clients that have examples. A backend may know a faster way."""
        for batches in block.usable:
            runtime = HostRuntime(self, work, batches, block.sources[batches.client_id])
            saved = states.get(batches.client_id, {})
            state = self.completed(work, batches, saved, lambda: work.initial_client_state)
            try:
                sent = contribute(work, runtime, state)
            except NotFiniteError:
                yield ClientResults(non_finite=[batches.client_id])
                continue
            if sent is None:
                yield ClientResults(silent=[batches.client_id])
            elif sent.is_finite:
                yield results_of(work, [batches], sent, [sent.own])
            else:
                yield ClientResults(non_finite=[batches.client_id])

    def finish(self, cohort: Sequence[Client], results: ClientResults) -> ClientResults:
        """Completes the sum of all of a round's blocks."""
        results.sort(cohort)
        metrics = self.metrics(results) if results.metric_sums else {}
        metrics["num_examples"] = results.num_examples
        own = as_columns(results.means_of_own_metrics().items())
        results.metrics = metrics | apart_from(metrics, own.items())
        return results

    def completed(
        self, work: ClientWork, batches: ClientBatches, saved: kept.Kept, first: Callable[[], Any]
    ) -> kept.Kept:
        """Fills in what a client has not kept yet. `first` makes the algorithm's first state."""
        state = {
            kept.ALGORITHM: saved[kept.ALGORITHM] if kept.ALGORITHM in saved else first(),
            kept.STAGES: work.stage_states(saved),
        }
        if work.split.gives_own_models:
            others, places = [*work.weights.non_trainable.items()], self.model_for(batches.examples)
            moving = dict(others[place] for place in places.moving)
            changing = (work.weights.trainable | moving).items()
            slots = {
                kept.PERSONAL: {name: w for name, w in changing if name in work.split.personal},
                kept.STATISTICS: moving if work.split.has_whole_models else {},
            }
            for slot, sent in slots.items():
                state[slot] = {name: saved.get(slot, {}).get(name, w) for name, w in sent.items()}
        return {slot: value for slot, value in state.items() if value is not None}

    def for_epochs(
        self, work: ClientWork, batches: ClientBatches, source: Client, epochs: int | None
    ) -> ClientBatches:
        """Returns the steps that --client_epochs_per_round would give, on the same examples."""
        if epochs is None:
            return batches
        if isinstance(source, BatchedClient):  # Its owner's batches are one epoch.
            times = epochs or 1
            order, sizes = np.tile(batches.order, times), [*batches.sizes] * times
            return dataclasses.replace(batches, order=order, sizes=sizes)
        cap = None if epochs == EVERY_EXAMPLE else self.setup.local.max_elements
        local = dataclasses.replace(self.setup.local, epochs=epochs or 1, max_elements=cap)
        rows = ArrayClient(source.id, None, np.empty((source.num_examples, 0)))
        steps = ClientBatches.of(rows, local, self.setup.seed, work.round_num)
        return dataclasses.replace(batches, order=steps.order, sizes=steps.sizes)

    def label_counts(self, examples: Examples) -> np.ndarray:
        num_classes = labels.num_classes_of(self.model_for(examples).outputs)
        classes = labels.classes_of(examples[1], num_classes, "client.label_counts")
        return np.bincount(classes.ravel(), minlength=num_classes or 0)

    def note(self, options: TrainOptions) -> None:
        """Warns of a function that is a new one for each client, since each is compiled."""
        if name := " and ".join(str(f) for f in (options.loss, options.gradient_rule) if f):
            met = self._options_met.setdefault(name, set())
            if len(met) <= _USUAL_PROGRAMS and options not in met:
                met.add(options)
                if len(met) > _USUAL_PROGRAMS:
                    _log.warning(
                        "%s is compiled again and again, which is slow. If it uses variables of "
                        "client_update, pass their values as client.train(extras=...) instead.",
                        name,
                    )
