"""A block's clients as the few arrays that its compiled function takes."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from fedtrain.algorithms.aggregators.base import Sizes
from fedtrain.backends.batching import ClientBatches
from fedtrain.backends.tensorflow import internals
from fedtrain.data.clients import count_rows, join_rows, map_examples


class EachClient(NamedTuple):
    first_step: Any  # Into the block's `step_starts`.
    num_steps: Any
    num_xla_steps: Any  # The leading steps, whose sizes XLA takes.
    dropout_key: Any
    weight: Any
    bounds: Any  # On its update, in the order of `Sizes`.


class BlockData(NamedTuple):
    """The examples and steps of several clients, end to end."""

    examples: Any
    order: Any
    step_starts: Any  # Into `order`, with one more entry for the end.
    clients: EachClient

    @classmethod
    def of(
        cls,
        clients: Sequence[ClientBatches],
        weights: Sequence[float],
        bounds: Sizes,
        xla_sizes: range,
    ) -> "BlockData":
        first_rows = _starts([count_rows(one.examples) for one in clients])
        in_xla = [[*itertools.takewhile(xla_sizes.__contains__, one.sizes)] for one in clients]
        orders = [one.order + first for one, first in zip(clients, first_rows, strict=False)]
        num_steps = [len(one.sizes) for one in clients]
        return cls(
            examples=join_rows(*(one.examples for one in clients)),
            order=np.concatenate(orders, dtype=np.int32),
            step_starts=_starts([size for one in clients for size in one.sizes]),
            clients=EachClient(
                first_step=_starts(num_steps[:-1]),
                num_steps=np.array(num_steps, np.int32),
                num_xla_steps=np.array([*map(len, in_xla)], np.int32),
                dropout_key=np.array([one.dropout_key for one in clients]),
                weight=np.array(weights, np.float32),
                bounds=np.array([bounds] * len(clients), np.float64),
            ),
        )

    def as_tensors(self) -> "BlockData":
        examples, order, step_starts, clients = map_examples(internals.borrow, self)
        return BlockData(examples, order, step_starts, EachClient(*clients))

    def specs(self) -> "BlockData":
        """Returns what fits these tensors, and those of any other block with such examples."""
        return tf.nest.map_structure(lambda t: tf.TensorSpec([None, *t.shape[1:]], t.dtype), self)


def _starts(sizes: Sequence[int]) -> np.ndarray:
    return np.cumsum([0, *sizes], dtype=np.int32)
