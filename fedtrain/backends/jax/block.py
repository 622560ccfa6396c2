"""A block of clients as one traced function: each one's contribution, then the sums."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fedtrain.algorithms import kept, labels
from fedtrain.algorithms.aggregators.base import RNG_PURPOSE
from fedtrain.algorithms.work import ClientWork
from fedtrain.backends.contribution import Contribution, contribute
from fedtrain.backends.jax.draws import Draws, replaying_rng
from fedtrain.backends.jax.gpu import Generator
from fedtrain.backends.jax.local_training import BatchSizes, Schedule
from fedtrain.backends.jax.model import JaxModel, sum_where
from fedtrain.backends.jax.programs import in_order
from fedtrain.backends.passes import Pass, Start, TrainingTotals, TrainOptions
from fedtrain.backends.steps import ServerMessage
from fedtrain.core.errors import UsageError
from fedtrain.core.state import ModelWeights
from fedtrain.data.clients import Examples

_SUMMED = ("delta", "extras", "statistics", "counts", "metric_sums")


class Shared(NamedTuple):
    """The arguments of a block's program that are the same for every client of a round."""

    message: ServerMessage
    round_num: Any
    algorithm_state: Any
    aggregator_state: Any


class PerClient(NamedTuple):
    """Its other arguments, with a first axis for the clients. The last three are `Needs`."""

    schedule: Schedule
    weight: Any  # 0 for a place that no client fills.
    num_examples: Any
    state: Any = None
    random_numbers: Sequence[Any] = ()
    other_schedules: Mapping[int, Schedule] = {}  # By their epochs.
    label_counts: Any = None


@dataclasses.dataclass
class Needs:
    """What a method asks for that the host must make. A first trace finds that out."""

    draws: Draws = dataclasses.field(default_factory=Draws)
    epochs: set[int] = dataclasses.field(default_factory=set)
    label_counts: bool = False


class CannotPadError(Exception):
    """The method turns out to have a loss that must not see padded rows."""


@dataclasses.dataclass(frozen=True, eq=False)
class Block:
    work: ClientWork
    model: JaxModel
    sizes: BatchSizes
    run_pass: Callable[..., TrainingTotals]  # As `local_training`'s, with options for steps.
    on_gpu: bool
    other_sizes: Mapping[int, BatchSizes] = dataclasses.field(default_factory=dict)
    __name__ = "block"  # In JAX's profiles, logs and cache.

    def __call__(self, shared: Shared, examples: Examples, each: PerClient) -> Contribution | None:
        """Returns the sums over the clients that count, and the last two fields for each."""
        client = functools.partial(self._client, None, shared, examples)
        if len(each.weight) == 1:  # On a CPU, vmap makes even a single client slower.
            sent = jax.tree.map(lambda a: jnp.asarray(a)[None], client(first_of(each)))
        else:
            sent = jax.vmap(client)(each)
        if sent is None:
            return None
        total = functools.partial(sum_where, sent.is_finite & (each.weight > 0))
        return sent._replace(**{name: jax.tree.map(total, getattr(sent, name)) for name in _SUMMED})

    def needs(self, shared: Shared, examples: Examples, each: PerClient) -> Needs:
        needs = Needs()
        trace = functools.partial(self._client, needs)
        jax.eval_shape(trace, shared, examples, jax.eval_shape(first_of, each))
        return needs

    def _client(
        self, needs: Needs | None, shared: Shared, examples: Examples, one: PerClient
    ) -> Contribution | None:
        parts = zip(self.work.weights, shared.message[:2], strict=True)
        traced = dataclasses.replace(
            self.work,
            weights=ModelWeights(
                *(dict(zip(names, arrays, strict=True)) for names, arrays in parts)
            ),
            round_num=shared.round_num,
            learning_rate=shared.message.learning_rate,
            algorithm_state=shared.algorithm_state,
            aggregator_state=shared.aggregator_state,
        )
        runtime = _TracedRuntime(self, shared.message, examples, one, needs)
        if (sent := contribute(traced, runtime, one.state or {})) is None:
            return None
        _check_first_states(traced, one.state or {}, sent.own.state or {})
        own = sent.own._replace(state=in_order(sent.own.state), metrics=in_order(sent.own.metrics))
        return sent._replace(own=own)


class _TracedRuntime:
    """A `ClientRuntime`. Given `needs`, it notes them, and hands out stand-ins."""

    client_id = None

    def __init__(
        self,
        block: Block,
        message: ServerMessage,
        examples: Examples,
        one: PerClient,
        needs: Needs | None,
    ) -> None:
        self.num_examples, self.weight = one.num_examples, one.weight
        self._block, self._message, self._examples = block, message, examples
        self._one, self._needs = one, needs
        self._numpys_rng = needs.draws.recording_rng if needs else replaying_rng(one.random_numbers)

    def run_pass(self, options: TrainOptions, start: Start, epochs: int | None) -> Pass:
        sizes, schedule = self._block.sizes, self._one.schedule
        if sizes.are_padded and not options.may_pad:
            raise CannotPadError
        if epochs is not None and self._needs:
            self._needs.epochs.add(int(epochs))
        elif epochs is not None:
            sizes, schedule = self._block.other_sizes[epochs], self._one.other_schedules[epochs]
        message = changed(self._message, start)
        totals = self._block.run_pass(options, sizes, message, self._examples, schedule)
        return Pass(totals, schedule.num_steps, schedule.num_examples)

    def metrics(self, metric_sums: Sequence[Any]) -> dict[str, Any]:
        return self._block.model.metric_results([*metric_sums])

    def label_counts(self) -> Any:
        if not self._needs:
            return self._one.label_counts
        self._needs.label_counts = True
        return jnp.zeros(labels.num_classes_of(self._block.model.outputs) or 0, jnp.int32)

    def rng(self, purpose: str, *narrower: str) -> Any:
        if self._block.on_gpu and purpose == RNG_PURPOSE and narrower:
            return Generator(self._one.schedule.dropout_key, "/".join(narrower))
        return self._numpys_rng(purpose, *narrower)


def changed(message: ServerMessage, start: Start) -> ServerMessage:
    """Adds what an algorithm gave to `client.train`."""
    return message.changed(start._replace(extras=in_order(start.extras)))


def first_of(nest: Any) -> Any:
    return jax.tree.map(lambda array: array[0], nest)


def _check_first_states(work: ClientWork, before: kept.Kept, after: kept.Kept) -> None:
    """The states of clients that have trained are stacked with the first states of others."""
    stages = before.get(kept.STAGES, {}), after.get(kept.STAGES, {})
    pairs = {f"{name}.transform": (stages[0].get(name), new) for name, new in stages[1].items()}
    if kept.ALGORITHM in after:
        source = f"{type(work.algorithm).__name__}.client_update"
        pairs[source] = before.get(kept.ALGORITHM), after[kept.ALGORITHM]
    for source, (old, new) in pairs.items():
        if old is None:
            raise UsageError(
                f"{source} is marked traceable and returns a client's state, and None cannot be "
                "stacked with other clients' states. Give the class a method "
                "initial_client_state(self, weights), or remove the mark."
            )
        found, expected = (in_order(jax.tree.map(jnp.shape, in_order(s)), dict) for s in (new, old))
        if found != expected:
            raise UsageError(
                f"{source} is marked traceable, so a client's state must keep the structure and "
                f"shapes of initial_client_state, {expected!s:.200}. It gave {found!s:.200}."
            )
