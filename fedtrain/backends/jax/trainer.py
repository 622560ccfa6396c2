"""Runs blocks of clients as traced programs, each on one of JAX's devices."""

import collections
import dataclasses
import functools
import logging
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from fedtrain.algorithms.contract import has_mark, traceable
from fedtrain.algorithms.results import ClientResults
from fedtrain.algorithms.work import ClientWork, client_rng
from fedtrain.backends.batching import ClientBatches
from fedtrain.backends.blocks import blocks_of_width
from fedtrain.backends.contribution import Contribution
from fedtrain.backends.jax import examples, kernels, local_training, memory, widths
from fedtrain.backends.jax.block import (
    Block,
    CannotPadError,
    Needs,
    PerClient,
    changed,
    first_of,
)
from fedtrain.backends.jax.gathering import Gatherer
from fedtrain.backends.jax.gpu import Gpu
from fedtrain.backends.jax.local_training import BatchSizes, Schedule
from fedtrain.backends.jax.model import JaxModel
from fedtrain.backends.jax.programs import explaining_traces, in_order, signature_of
from fedtrain.backends.jax.runner import Runner
from fedtrain.backends.passes import Start, TrainingTotals, TrainOptions
from fedtrain.backends.steps import LocalSteps, ServerMessage
from fedtrain.backends.trainer import ClientSetup, LoadedBlock, Trainer
from fedtrain.core.arrays import library_of
from fedtrain.core.device import HOST, Device, on_host
from fedtrain.core.identity import identity_of
from fedtrain.core.state import ModelWeights
from fedtrain.data.clients import Client, Examples, count_rows, take_rows
from fedtrain.models.building import KERAS_LOCK, build_model, weights_of

_log = logging.getLogger(__name__)


class _Group(NamedTuple):
    """Clients of one block that can share a program, with their arrays on its device."""

    runner: Runner
    clients: Sequence[ClientBatches]
    sizes: BatchSizes
    examples: Examples
    each: PerClient
    held: Any  # The `HeldExamples` that they come from, if `clients` have only stand-ins.


class JaxTrainer(Trainer):
    def __init__(self, setup: ClientSetup, on_gpu: bool) -> None:
        self._keras_model = model = build_model(setup.model_fn, setup.seed, jax.device_put)
        super().__init__(setup, self.initial_weights())
        kernels.accelerate(model, on_gpu)
        self._on_gpu = on_gpu
        self._runners = [
            Runner(device, on_gpu, self.initial_optimizer_state) for device in jax.local_devices()
        ]
        self._programs = self._runners[0].programs
        self._server_device = Gpu(self._programs) if on_gpu else HOST
        self._gatherer = Gatherer(self._runners[0], self._server_device, on_gpu)
        self.num_gpus = len(self._runners) if on_gpu else 0
        self._width = setup.clients_per_block or (
            widths.default_width(model, setup.local.batch_size) if on_gpu else 1
        )
        self._model: JaxModel | None = None
        self._held: examples.HeldExamples | None = None
        self._needs: dict[Hashable, Needs] = {}
        self._unpadded: set[Hashable] = set()  # Algorithms whose loss must not see padded rows.
        self._has_given_notice = False
        # Its own cache lets every program, and both traces of each, share one trace of the model.
        self._run_pass = jax.jit(self._trace_pass, static_argnums=(0, 1))

    def initial_weights(self) -> ModelWeights:
        return weights_of(self._keras_model, shares_frozen=True)

    def device_for(self, work: ClientWork) -> Device:
        return self._server_device if work.is_traceable else HOST

    def hold(self, population: Sequence[Client]) -> None:
        self._held = examples.HeldExamples(population) if self._on_gpu else None

    def announce(self, work: ClientWork) -> None:
        if not work.is_traceable and not self._has_given_notice:
            self._has_given_notice = True
            _log.info(
                "%s is not marked with @fedtrain.traceable, so its clients run one at a time, "
                "whatever --clients_per_block is.",
                work.untraceable[0],
            )

    def split(self, cohort: Sequence[Client]) -> list[list[Client]]:
        return super().split(cohort) if self._width == 1 else blocks_of_width(cohort, self._width)

    @memory.explained()
    def load_block(self, work: ClientWork, block: Sequence[Client], place: int = 0) -> LoadedBlock:
        if not work.is_traceable:
            return super().load_block(work, block)
        runner = self._runners[place % len(self._runners)]
        is_held = self._held and not work.poisoners and self._held.is_on(runner.programs)
        held, sources = self._held if is_held else None, {client.id: client for client in block}
        if held:
            block = [held.stand_in(client, work.weighting == "tokens") for client in block]
        loaded = super().load_block(work, block)
        groups = self._groups(work, runner, held, loaded.usable)
        return loaded._replace(sources=sources, prepared=groups)

    @memory.explained()
    def run_pass(
        self, work: ClientWork, batches: ClientBatches, options: TrainOptions, start: Start
    ) -> TrainingTotals:
        runner, sizes = self._runners[0], self._batch_sizes(batches, options.may_pad)
        message = changed(runner.of_round(work)[0].message, start)
        data = examples.from_host(runner.programs, [batches], 1, self._on_gpu)
        schedule = first_of(Schedule.of([batches], sizes, 1))
        function = functools.partial(self._run_pass, options, sizes)
        with runner.turn:
            return on_host(runner.programs.run((options, sizes), function, message, data, schedule))

    def run_clients(
        self, work: ClientWork, block: LoadedBlock, states: Mapping[str, Any]
    ) -> Iterator[ClientResults]:
        if not work.is_traceable:
            yield from super().run_clients(work, block, states)
            return
        try:
            yield from self._run_groups(work, block, states)
        except CannotPadError:  # The first group meets it, before it has given any result.
            self._unpadded.add(identity_of(work.algorithm))
            groups = self._groups(
                work, block.prepared[0].runner, block.prepared[0].held, block.usable
            )
            yield from self._run_groups(work, block._replace(prepared=groups), states)

    def metric_values(self, examples: Examples, sums: Sequence[Any]) -> dict[str, float]:
        model = self.model_for(examples)
        values = [s.astype(v.dtype) for s, v in zip(sums, model.state.metrics, strict=True)]
        own = self._programs.run("metrics", lambda v: in_order(model.metric_results(v)), values)
        return {name: float(value) for name, value in own.items()}

    def model_for(self, examples: Examples) -> JaxModel:
        if self._model is None:
            with KERAS_LOCK:
                self._model = self._model or JaxModel(
                    self._keras_model, take_rows(examples, slice(1))
                )
        return self._model

    def _groups(
        self,
        work: ClientWork,
        runner: Runner,
        held: examples.HeldExamples | None,
        usable: Sequence[ClientBatches],
    ) -> list[_Group]:
        """Where batches cannot be padded, each size of the last one needs its own program."""
        may_pad = not self._unpadded or identity_of(work.algorithm) not in self._unpadded
        alike, sizes_of = collections.defaultdict(list), {}
        for batches in usable:
            kind = "" if held else batches.layout, *batches.sizes
            if kind not in sizes_of:
                sizes_of[kind] = self._batch_sizes(batches, may_pad)
            alike[kind[0], sizes_of[kind]].append(batches)
        return [
            self._group(work, runner, held, sizes, clients[first : first + self._width])
            for (_, sizes), clients in alike.items()
            for first in range(0, len(clients), self._width)
        ]

    def _group(
        self,
        work: ClientWork,
        runner: Runner,
        held: examples.HeldExamples | None,
        sizes: BatchSizes,
        clients: Sequence[ClientBatches],
    ) -> _Group:
        count = widths.places_for(len(clients), self._width)
        weights, num_examples = np.zeros(count, np.float32), np.zeros(count, np.int32)
        weights[: len(clients)] = [batches.weight(work.weighting) for batches in clients]
        num_examples[: len(clients)] = [count_rows(batches.examples) for batches in clients]
        each = PerClient(Schedule.of(clients, sizes, count), weights, num_examples)
        if held:
            data = held.of_block(runner.programs, clients)
        else:
            data = examples.from_host(runner.programs, clients, count, self._on_gpu)
        return _Group(runner, clients, sizes, data, each, held)

    def _run_groups(
        self, work: ClientWork, block: LoadedBlock, states: Mapping[str, Any]
    ) -> Iterator[ClientResults]:
        advice = "Use operators in place of NumPy's functions and of `if`, or remove the mark."
        with explaining_traces(f"{type(work.algorithm).__name__}.client_update", advice):
            for group in block.prepared:
                with memory.explained(), group.runner.turn:
                    sums = self._run_group(work, group, block.sources, states)
                    if sums is None:
                        results = ClientResults(silent=[one.client_id for one in group.clients])
                    else:
                        results = self._gatherer.results(work, group.runner, group.clients, sums)
                yield results

    def _run_group(
        self,
        work: ClientWork,
        group: _Group,
        sources: Mapping[str, Client],
        states: Mapping[str, Any],
    ) -> Contribution | None:
        runner, clients, sizes, data, each, _ = group
        shared, code = runner.of_round(work)
        first = functools.cache(functools.partial(self._initial_client_state, work, code))
        own = [self.completed(work, clients[0], states.get(clients[0].client_id, {}), first)]
        if jax.tree.leaves(own):
            own += [
                self.completed(work, c, states.get(c.client_id, {}), first) for c in clients[1:]
            ]
            stacked = self._server_device.run(_stacked, _filled(own, len(each.weight)))
            each = each._replace(state=runner.put(in_order(stacked)))
        else:
            each = each._replace(state=in_order(own[0]))

        block = Block(
            work, self.model_for(clients[0].examples), sizes, self._run_pass, self._on_gpu
        )
        key = code, sizes, signature_of((shared, data, each))
        with KERAS_LOCK:
            if key not in self._needs:
                self._needs[key] = block.needs(shared, data, each)
        each, other_sizes = self._with_needs(
            work, group._replace(each=each), sources, self._needs[key]
        )
        block = dataclasses.replace(block, other_sizes=other_sizes)
        return runner.programs.run((code, sizes, *other_sizes.items()), block, shared, data, each)

    def _with_needs(
        self, work: ClientWork, group: _Group, sources: Mapping[str, Client], needs: Needs
    ) -> tuple[PerClient, dict[int, BatchSizes]]:
        clients, each, count = group.clients, group.each, len(group.each.weight)
        if needs.draws:
            rngs = (functools.partial(client_rng, work, one.client_id) for one in clients)
            drawn = [*map(needs.draws.for_client, rngs)]
            each = each._replace(random_numbers=_stacked(_filled(drawn, count)))
        if needs.label_counts:
            real = (sources[c.client_id].load() if group.held else c.examples for c in clients)
            each = each._replace(
                label_counts=np.stack(_filled([*map(self.label_counts, real)], count))
            )
        schedules, sizes = {}, {}
        for epochs in sorted(needs.epochs):
            steps = [self.for_epochs(work, one, sources[one.client_id], epochs) for one in clients]
            sizes[epochs] = _for_all(
                [self._batch_sizes(one, group.sizes.are_padded) for one in steps]
            )
            schedules[epochs] = Schedule.of(steps, sizes[epochs], count)
        return each._replace(other_schedules=schedules), sizes

    def _initial_client_state(self, work: ClientWork, code: Hashable) -> Any:
        make = work.algorithm.initial_client_state
        if not self._on_gpu or not has_mark(make, traceable):
            return work.initial_client_state
        weights = self._runners[0].of_round(work)[0].message.trainable
        return self._programs.run((code, "first state"), lambda w: in_order(make(w)), weights)

    def _trace_pass(
        self,
        options: TrainOptions,
        sizes: BatchSizes,
        message: ServerMessage,
        data: Examples,
        schedule: Schedule,
    ) -> TrainingTotals:
        assert self._model is not None
        steps = LocalSteps(self._model, self.setup, options)
        return local_training.run_pass(steps, sizes, message, data, schedule)

    def _batch_sizes(self, batches: ClientBatches, may_pad: bool) -> BatchSizes:
        model = self.model_for(batches.examples)
        if may_pad and model.pads_layers and model.pads_objectives:
            return BatchSizes.padded(batches, self.setup.local.batch_size)
        return BatchSizes.exact(batches)


def _for_all(each: Sequence[BatchSizes]) -> BatchSizes:
    """Returns sizes that have code for all of these clients' batches."""
    first = max(sizes.first for sizes in each)
    if each[0].are_padded:
        return BatchSizes(first, are_padded=True)
    later = {size for sizes in each for size in sizes.later}
    return BatchSizes(first, tuple(sorted(later | {sizes.first for sizes in each} - {first})))


def _filled(values: list[Any], count: int) -> list[Any]:
    """Places that no client fills repeat the last."""
    return values + values[-1:] * (count - len(values))


def _stacked(nests: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: library_of(leaves[0]).stack(leaves), *in_order(nests))
