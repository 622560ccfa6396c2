"""Trains a block of clients as one traced program: the algorithm's update, then the stages."""

import collections
import dataclasses
import functools
import logging
import pickle
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fedtrain.algorithms.work import ClientResults, ClientWork
from fedtrain.backends.batching import ClientBatches
from fedtrain.backends.blocks import blocks_of_width
from fedtrain.backends.client import (
    Contribution,
    LocalClient,
    TrainingTotals,
    TrainOptions,
    client_rng,
)
from fedtrain.backends.jax import convolution, local_training
from fedtrain.backends.jax.draws import Draws, replaying_rng
from fedtrain.backends.jax.local_training import BatchSizes, ClientData
from fedtrain.backends.jax.model import JaxModel, sum_where
from fedtrain.backends.jax.programs import (
    Programs,
    explaining_traces,
    in_order,
    round_up,
    signature_of,
)
from fedtrain.backends.steps import LocalSteps, ServerMessage
from fedtrain.backends.trainer import ClientSetup, Trainer, results_of
from fedtrain.core.errors import UsageError
from fedtrain.core.state import ModelWeights
from fedtrain.data.clients import Client, Examples, take_rows
from fedtrain.models.building import KERAS_LOCK, build_model, weights_of

_log = logging.getLogger(__name__)


class _Shared(NamedTuple):
    """The arguments of a block's program that are the same for every client of a round."""

    message: ServerMessage
    round_num: Any
    algorithm_state: Any
    aggregator_state: Any


class _PerClient(NamedTuple):
    """Its other arguments, with a first axis for the clients."""

    data: ClientData
    weight: Any  # 0 for a place that no client fills.
    state: Any
    random_numbers: Sequence[Any] = ()


class JaxTrainer(Trainer):
    def __init__(self, setup: ClientSetup) -> None:
        self._keras_model = build_model(setup.model_fn, setup.seed)
        super().__init__(setup, self.initial_weights())
        convolution.accelerate(self._keras_model)
        self._width = setup.clients_per_block or 1
        self._model: JaxModel | None = None
        self._programs = Programs()
        self._draws: dict[Hashable, Draws] = {}
        self._round: tuple[ClientWork, _Shared, Hashable] | None = None
        self._has_given_notice = False
        # Its own cache lets every program, and both traces of each, share one trace of the model.
        self._run_pass = jax.jit(self._trace_pass, static_argnums=(0, 1))

    def initial_weights(self) -> ModelWeights:
        return weights_of(self._keras_model)

    def announce(self, work: ClientWork) -> None:
        if not work.is_traceable and not self._has_given_notice:
            self._has_given_notice = True
            _log.info(
                "%s.client_update is not marked with @fedtrain.traceable, so its clients run one "
                "at a time, whatever --clients_per_block is.",
                type(work.algorithm).__name__,
            )

    def split(self, cohort: Sequence[Client]) -> list[list[Client]]:
        return super().split(cohort) if self._width == 1 else blocks_of_width(cohort, self._width)

    def run_pass(
        self,
        work: ClientWork,
        batches: ClientBatches,
        options: TrainOptions,
        extras: Any,
        optimizer_state: Any,
    ) -> TrainingTotals:
        sizes = self._batch_sizes(batches)
        message = _message(self._of_round(work)[0].message, extras, optimizer_state)
        data = _first(ClientData.of([batches], sizes, 1))
        function = functools.partial(self._run_pass, options, sizes)
        return self._programs.run((options, sizes), function, message, data)

    def run_clients(
        self, work: ClientWork, clients: Sequence[ClientBatches], states: Mapping[str, Any]
    ) -> Iterator[ClientResults]:
        if not work.is_traceable:
            yield from super().run_clients(work, clients, states)
            return
        # A model that cannot be padded needs a program for each size of the last batch.
        groups = collections.defaultdict(list)
        for batches in clients:
            groups[batches.layout, self._batch_sizes(batches)].append(batches)
        advice = "Use operators in place of NumPy's functions and of `if`, or remove the mark."
        with explaining_traces(f"{type(work.algorithm).__name__}.client_update", advice):
            for (_, sizes), group in groups.items():
                for first in range(0, len(group), self._width):
                    yield from self._run_together(
                        work, sizes, group[first : first + self._width], states
                    )

    def metrics(self, results: ClientResults) -> dict[str, Any]:
        model = self._model_for(results.blank_example)
        loss, *sums = results.metric_sums
        values = [s.astype(v.dtype) for s, v in zip(sums, model.state.metrics, strict=True)]
        own = self._programs.run("metrics", lambda v: in_order(model.metric_results(v)), values)
        return {"loss": float(loss) / results.num_examples, **{k: float(v) for k, v in own.items()}}

    def _run_together(
        self,
        work: ClientWork,
        sizes: BatchSizes,
        clients: list[ClientBatches],
        states: Mapping[str, Any],
    ) -> Iterator[ClientResults]:
        count = min(round_up(len(clients)), self._width)
        spare = count - len(clients)
        own_states = [states.get(one.client_id, work.initial_client_state) for one in clients]
        each = _PerClient(
            ClientData.of(clients, sizes, count),
            np.array([one.weight(work.weighting) for one in clients] + [0] * spare, np.float32),
            _stack(own_states, spare),
        )
        shared, code = self._of_round(work)
        draws = self._draws_of(work, sizes, each)
        rngs = (functools.partial(client_rng, work, one.client_id) for one in clients)
        each = each._replace(random_numbers=_stack([*map(draws.for_client, rngs)], spare))
        trace = functools.partial(self._trace_block, work, sizes)
        sums = self._programs.run((code, sizes), trace, shared, each)

        places = [place for place in range(len(clients)) if sums.is_finite[place]]
        failed = [one.client_id for one, ok in zip(clients, sums.is_finite, strict=False) if not ok]
        yield ClientResults(non_finite=failed)
        if places:
            # Copies, since a view of one client's state would keep the whole block's in memory.
            kept = [jax.tree.map(lambda a, i=i: np.array(a[i]), sums.own) for i in places]
            kept = [own._replace(state=in_order(own.state, dict)) for own in kept]
            yield results_of(work, [clients[place] for place in places], sums, kept)

    def _trace_block(
        self, work: ClientWork, sizes: BatchSizes, shared: _Shared, each: _PerClient
    ) -> Contribution:
        """Returns the sums over the clients that count, and the last two fields for each."""

        def contribute(one: _PerClient) -> Contribution:
            return self._trace_client(work, sizes, replaying_rng(one.random_numbers), shared, one)

        if len(each.weight) == 1:  # On a CPU, vmap makes even a single client slower.
            sent = jax.tree.map(lambda a: jnp.asarray(a)[None], contribute(_first(each)))
        else:
            sent = jax.vmap(contribute)(each)
        counts = sent.is_finite & (each.weight > 0)
        summed = ("delta", "extras", "statistics", "counts", "metric_sums")
        total = functools.partial(sum_where, counts)
        return sent._replace(**{name: jax.tree.map(total, getattr(sent, name)) for name in summed})

    def _trace_client(
        self,
        work: ClientWork,
        sizes: BatchSizes,
        make_rng: Callable[..., Any],
        shared: _Shared,
        one: _PerClient,
    ) -> Contribution:
        message, data = shared.message, one.data
        traced = dataclasses.replace(
            work,
            round_num=shared.round_num,
            learning_rate=message.learning_rate,
            algorithm_state=shared.algorithm_state,
            aggregator_state=shared.aggregator_state,
        )

        def run_pass(options: TrainOptions, extras: Any, optimizer_state: Any) -> TrainingTotals:
            return self._run_pass(options, sizes, _message(message, extras, optimizer_state), data)

        client = LocalClient(traced, None, run_pass, make_rng, data.num_steps, data.num_examples)
        sent = client.contribute(one.state, one.weight)
        if sent.own.state is not None and work.initial_client_state is None:
            raise UsageError(
                f"{type(work.algorithm).__name__}.client_update is marked traceable and returns a "
                "client's state, and None cannot be stacked with other clients' states. Give the "
                "class a method initial_client_state(self, weights), or remove the mark."
            )
        return sent._replace(own=sent.own._replace(state=in_order(sent.own.state)))

    def _trace_pass(
        self, options: TrainOptions, sizes: BatchSizes, message: ServerMessage, data: ClientData
    ) -> TrainingTotals:
        assert self._model is not None
        steps = LocalSteps(self._model, self.setup, options)
        return local_training.run_pass(steps, sizes, message, data)

    def _draws_of(self, work: ClientWork, sizes: BatchSizes, each: _PerClient) -> Draws:
        shared, code = self._of_round(work)
        key = code, sizes, signature_of((shared, each))
        if key not in self._draws:
            with KERAS_LOCK:
                draws = Draws()
                trace = functools.partial(self._trace_client, work, sizes, draws.recording_rng)
                jax.eval_shape(trace, shared, _first(each))
                self._draws[key] = draws
        return self._draws[key]

    def _of_round(self, work: ClientWork) -> tuple[_Shared, Hashable]:
        """Returns what a round's blocks share, on the device, and a key for its traced code."""
        with KERAS_LOCK:
            if self._round is None or self._round[0] is not work:
                message = ServerMessage.of(work, self.initial_optimizer_state)
                message = message._replace(learning_rate=np.float32(work.learning_rate))
                states = (
                    (work.algorithm_state, work.aggregator_state) if work.is_traceable else ((), ())
                )
                shared = _Shared(message, np.int32(work.round_num), *in_order(states))
                code = _identity(work.algorithm), work.aggregator, work.seed
                self._round = work, jax.device_put(shared), code
            return self._round[1:]

    def _batch_sizes(self, batches: ClientBatches) -> BatchSizes:
        model = self._model_for(batches.examples)
        if model.pads_layers and model.pads_objectives:
            return BatchSizes.padded(batches, self.setup.local.batch_size)
        return BatchSizes.exact(batches)

    def _model_for(self, examples: Examples) -> JaxModel:
        if self._model is None:
            with KERAS_LOCK:
                self._model = self._model or JaxModel(
                    self._keras_model, take_rows(examples, slice(1))
                )
        return self._model


def _message(message: ServerMessage, extras: Any, optimizer_state: Any) -> ServerMessage:
    if optimizer_state is not None:
        message = message._replace(optimizer_state=optimizer_state)
    return message._replace(extras=in_order(extras))


def _stack(nests: list[Any], spare: int) -> Any:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *in_order(nests + nests[-1:] * spare))


def _first(nest: Any) -> Any:
    return jax.tree.map(lambda array: array[0], nest)


def _identity(algorithm: Any) -> tuple[Any, ...]:
    """A trace holds an algorithm's arguments, and Ray sends a new copy of it for each round."""
    try:
        return type(algorithm), pickle.dumps(vars(algorithm))
    except (pickle.PicklingError, AttributeError, TypeError):  # It holds a local function, say.
        return type(algorithm), id(algorithm), repr(vars(algorithm))
