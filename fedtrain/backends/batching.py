"""Decides which of a client's examples go into which step. No TensorFlow here."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fedtrain.algorithms.work import ClientSetup
from fedtrain.core.randomness import derive_rng, derive_seed
from fedtrain.data.clients import BatchedClient, Client, Examples


@dataclasses.dataclass(frozen=True)
class Schedule:
    """A client's examples, and its steps over them."""

    client_id: str
    examples: Examples
    order: np.ndarray  # The rows, as the steps take them.
    batch_sizes: Sequence[int]
    dropout_seed: int

    def weight(self, weighting: str) -> float:
        if weighting == "tokens":
            return float(np.count_nonzero(self.examples[1][self.order]))
        return float(len(self.order) if weighting == "examples" else min(1, len(self.order)))


class Feed(NamedTuple):
    """The schedules of several clients, end to end, as the compiled function takes them."""

    examples: Any
    order: Any
    step_starts: Any  # Into `order`, with one more entry for the end.
    client_starts: Any  # Into `step_starts`, likewise.
    num_xla_steps: Any  # Each client's leading steps whose sizes XLA takes.
    dropout_seeds: Any
    weights: Any


def schedule(client: Client, setup: ClientSetup, round_num: int) -> Schedule:
    """Shuffles for each epoch, caps, then batches, so that a batch may span two epochs."""
    rng = derive_rng(setup.seed, round_num, client.id, "shuffle")
    dropout_seed = derive_seed(setup.seed, round_num, client.id, "dropout")
    if isinstance(client, BatchedClient):
        order = np.arange(client.num_examples)
        sizes = [size for size in client.batch_sizes if size]
    else:
        epochs = [rng.permutation(client.num_examples) for _ in range(setup.epochs)]
        order = np.concatenate(epochs)[: setup.max_elements]
        size = client.num_examples if setup.batch_size == -1 else setup.batch_size
        whole, rest = divmod(len(order), size)
        sizes = [size] * whole + [rest] * bool(rest)
    return Schedule(client.id, client.load(rng), order, sizes, dropout_seed)


def join(schedules: Sequence[Schedule], weights: Sequence[float], xla_sizes: range) -> Feed:
    """Lays schedules whose examples have one shape end to end."""
    first_rows = _starts([len(one.examples[1]) for one in schedules])
    in_xla = [[*itertools.takewhile(xla_sizes.__contains__, one.batch_sizes)] for one in schedules]
    return Feed(
        examples=map_examples(_concatenate, *(one.examples for one in schedules)),
        order=np.concatenate(
            [one.order + first for one, first in zip(schedules, first_rows, strict=False)],
            dtype=np.int32,
        ),
        step_starts=_starts([size for one in schedules for size in one.batch_sizes]),
        client_starts=_starts([len(one.batch_sizes) for one in schedules]),
        num_xla_steps=np.array([*map(len, in_xla)], np.int32),
        dropout_seeds=np.array([divmod(one.dropout_seed >> 3, 2**30) for one in schedules]),
        weights=np.array(weights, np.float32),
    )


def map_examples(function: Callable[..., Any], *nests: Any) -> Any:
    """Maps over the arrays of `(x, y)` pairs, whose parts may be dicts or tuples."""
    first = nests[0]
    if isinstance(first, dict):
        return {key: map_examples(function, *(nest[key] for nest in nests)) for key in first}
    if isinstance(first, tuple | list):
        return tuple(map_examples(function, *parts) for parts in zip(*nests, strict=True))
    return function(*nests)


def example_layout(examples: Examples) -> str:
    """Names the structure, dtypes and shapes of one example."""
    return repr(map_examples(lambda array: (array.dtype.char, array.shape[1:]), examples))


def _concatenate(*arrays: np.ndarray) -> np.ndarray:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def _starts(sizes: Sequence[int]) -> np.ndarray:
    return np.cumsum([0, *sizes], dtype=np.int32)
