"""A block of clients as one traced function: the algorithm's update, the stages, then the sums."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fedtrain.algorithms.work import STAGES, ClientWork
from fedtrain.backends.client import Contribution, LocalClient, TrainingTotals, TrainOptions
from fedtrain.backends.jax.draws import Draws, replaying_rng
from fedtrain.backends.jax.gpu import Generator
from fedtrain.backends.jax.local_training import BatchSizes, Schedule
from fedtrain.backends.jax.model import sum_where
from fedtrain.backends.jax.programs import in_order
from fedtrain.backends.steps import ServerMessage
from fedtrain.core.errors import UsageError
from fedtrain.data.clients import Examples

SUMMED = ("delta", "extras", "statistics", "counts", "metric_sums")


class Shared(NamedTuple):
    """The arguments of a block's program that are the same for every client of a round."""

    message: ServerMessage
    round_num: Any
    algorithm_state: Any
    aggregator_state: Any


class PerClient(NamedTuple):
    """Its other arguments, with a first axis for the clients."""

    schedule: Schedule
    weight: Any  # 0 for a place that no client fills.
    state: Any = None
    random_numbers: Sequence[Any] = ()


@dataclasses.dataclass(frozen=True)
class Block:
    work: ClientWork
    sizes: BatchSizes
    run_pass: Callable[..., TrainingTotals]  # As `local_training`'s, with options for steps.
    on_gpu: bool
    __name__ = "block"  # In JAX's profiles, logs and cache.

    def __call__(self, shared: Shared, examples: Examples, each: PerClient) -> Contribution:
        """Returns the sums over the clients that count, and the last two fields for each."""

        def contribute(one: PerClient) -> Contribution:
            return self._client(replaying_rng(one.random_numbers), shared, examples, one)

        if len(each.weight) == 1:  # On a CPU, vmap makes even a single client slower.
            sent = jax.tree.map(lambda a: jnp.asarray(a)[None], contribute(first_of(each)))
        else:
            sent = jax.vmap(contribute)(each)
        total = functools.partial(sum_where, sent.is_finite & (each.weight > 0))
        return sent._replace(**{name: jax.tree.map(total, getattr(sent, name)) for name in SUMMED})

    def draws(self, shared: Shared, examples: Examples, each: PerClient) -> Draws:
        draws = Draws()
        trace = functools.partial(self._client, draws.recording_rng)
        jax.eval_shape(trace, shared, examples, jax.eval_shape(first_of, each))
        return draws

    def _client(
        self, numpys_rng: Callable[..., Any], shared: Shared, examples: Examples, one: PerClient
    ) -> Contribution:
        schedule = one.schedule
        traced = dataclasses.replace(
            self.work,
            round_num=shared.round_num,
            learning_rate=shared.message.learning_rate,
            algorithm_state=shared.algorithm_state,
            aggregator_state=shared.aggregator_state,
        )

        def run_pass(options: TrainOptions, extras: Any, optimizer_state: Any) -> TrainingTotals:
            message = with_arguments(shared.message, extras, optimizer_state)
            return self.run_pass(options, self.sizes, message, examples, schedule)

        def make_rng(purpose: str, *narrower: str) -> Any:
            if self.on_gpu and purpose == STAGES and narrower:
                return Generator(schedule.dropout_key, "/".join(narrower))
            return numpys_rng(purpose, *narrower)

        counts = schedule.num_steps, schedule.num_examples
        sent = LocalClient(traced, None, run_pass, make_rng, *counts).contribute(
            one.state, one.weight
        )
        if sent.own.state is not None and one.state is None:
            raise UsageError(
                f"{type(traced.algorithm).__name__}.client_update is marked traceable and returns "
                "a client's state, and None cannot be stacked with other clients' states. Give the "
                "class a method initial_client_state(self, weights), or remove the mark."
            )
        return sent._replace(own=sent.own._replace(state=in_order(sent.own.state)))


def with_arguments(message: ServerMessage, extras: Any, optimizer_state: Any) -> ServerMessage:
    """Adds what an algorithm gave to `client.train`."""
    if optimizer_state is not None:
        message = message._replace(optimizer_state=optimizer_state)
    return message._replace(extras=in_order(extras))


def first_of(nest: Any) -> Any:
    return jax.tree.map(lambda array: array[0], nest)
