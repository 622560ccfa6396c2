"""Which examples go into which batch, in training and in evaluation, on every backend."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from fedtrain.algorithms.settings import LocalTraining
from fedtrain.core.randomness import derive_rng, derive_seed
from fedtrain.data.clients import (
    BatchedClient,
    Client,
    Examples,
    Features,
    count_rows,
    join_rows,
    layout_of,
    map_examples,
    take_rows,
)

# Padding saves compiling code for another shape. For large examples it must not fill the memory.
MOST_PADDING_BYTES = 32 << 20


def rows_of_padding(examples: Any) -> int:
    """Returns how many rows like these may be spent on padding: a power of two, at least 1."""
    return 1 << (max(MOST_PADDING_BYTES // bytes_a_row(examples), 1).bit_length() - 1)


def bytes_a_row(examples: Any) -> int:
    sizes: list[int] = []
    map_examples(lambda a: sizes.append(a.dtype.itemsize * math.prod(a.shape[1:])), examples)
    return max(sum(sizes), 1)


def padded_rows(examples: Any, rows: int, wanted: int) -> int:
    """Returns `wanted`, or where the padding would be too large, a round number nearer `rows`."""
    return min(wanted, rows + -rows % rows_of_padding(examples))


@dataclasses.dataclass(frozen=True)
class ClientBatches:
    """A client's examples, and its training steps over them in one round."""

    client_id: str
    examples: Examples
    order: np.ndarray  # The rows, as the steps take them.
    sizes: Sequence[int]  # Of each step's batch.
    dropout_seed: int

    @classmethod
    def of(cls, client: Client, local: LocalTraining, seed: int, round_num: int) -> "ClientBatches":
        """Shuffles for each epoch, caps, then batches, so that a batch may span two epochs."""
        rng = derive_rng(seed, round_num, client.id, "shuffle")
        dropout_seed = derive_seed(seed, round_num, client.id, "dropout")
        if isinstance(client, BatchedClient):
            order = np.arange(client.num_examples)
            sizes = [size for size in client.batch_sizes if size]
        else:
            epochs = [rng.permutation(client.num_examples) for _ in range(local.epochs)]
            order = (np.concatenate(epochs) if epochs[1:] else epochs[0])[: local.max_elements]
            size = client.num_examples if local.batch_size == -1 else local.batch_size
            whole, rest = divmod(len(order), size)
            sizes = [size] * whole + [rest] * bool(rest)
        return cls(client.id, client.load(rng), order, sizes, dropout_seed)

    def weight(self, weighting: str) -> float:
        if weighting == "tokens":
            return float(np.count_nonzero(self.examples[1][self.order]))
        return float(len(self.order) if weighting == "examples" else min(1, len(self.order)))

    @property
    def dropout_key(self) -> tuple[int, int]:
        """The seed as the two numbers of a Keras seed generator, with room for it to count up."""
        return divmod(self.dropout_seed >> 3, 2**30)

    @property
    def layout(self) -> str:
        return layout_of(self.examples)

    @property
    def blank_example(self) -> Examples:
        # Unlike `zeros_like`, this takes no memory until it is read.
        return map_examples(lambda a: np.zeros((1, *a.shape[1:]), a.dtype), self.examples)


@dataclasses.dataclass(frozen=True)
class Batch:
    """For evaluation: pieces of one or more clients. Piece `i` is `bounds[i]:bounds[i + 1]`."""

    x: Features
    y: Any
    sample_weight: Any  # None if there are none.
    bounds: np.ndarray
    client_ids: list[str]
    continues_client: bool  # Whether the first piece goes on where the batch before ended.

    @property
    def num_rows(self) -> int:
        return int(self.bounds[-1])

    @property
    def targets(self) -> tuple[Any, ...]:
        """`(y,)` or `(y, sample_weight)`."""
        return (self.y,) if self.sample_weight is None else (self.y, self.sample_weight)

    @property
    def examples(self) -> Examples:
        return self.x, *self.targets


def pack(clients: Iterable[Client], size: int, *, mix_clients: bool = True) -> Iterator[Batch]:
    """Yields the clients' examples in order, in batches of one size, reading a client at a time."""
    pieces: list[tuple[str, int, Examples]] = []
    room, layout = size, ""
    for client in clients:
        if not client.num_examples:
            continue
        examples = client.load()
        before, layout = layout, layout_of(examples)
        if pieces and layout != before:
            yield _join(pieces)
            pieces, room = [], size
        start, end = 0, count_rows(examples)
        while start < end:
            rows = slice(start, min(end, start + room))
            pieces.append((client.id, start, take_rows(examples, rows)))
            room -= rows.stop - start
            start = rows.stop
            if not room or not mix_clients:
                yield _join(pieces)
                pieces, room = [], size
    if pieces:
        yield _join(pieces)


def _join(pieces: list[tuple[str, int, Examples]]) -> Batch:
    ids, starts, examples = zip(*pieces, strict=True)
    bounds = np.cumsum([0, *map(count_rows, examples)], dtype=np.int32)
    x, y, weights = with_weights(join_rows(*examples))
    return Batch(x, y, weights, bounds, list(ids), starts[0] > 0)


def with_weights(examples: Examples) -> tuple[Any, Any, Any]:
    """Returns `x, y, sample_weight`, of which the last may be None."""
    return examples[0], examples[1], examples[2] if len(examples) > 2 else None
