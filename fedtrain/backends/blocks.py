"""Splits a cohort into blocks, the units of work and of summation.

A block's clients are summed in order, and so are the blocks. Neither the number of workers nor
their speed has a say in the split, so they change no bit.
"""

import math
from collections.abc import Sequence

from fedtrain.data.clients import Client

MOST_CLIENTS = 16  # In one block, whose examples are all in memory at once.
_FEWEST_BLOCKS = 12  # Where the cohort has that many clients. It divides by 2, 3, 4 and 6.
# Starting a block takes about as long as ten million products of a weight and an example do. So
# dozens of clients that would make twelve blocks of less than this make four.
_FEWEST_PRODUCTS, _FEWEST_CHEAP_BLOCKS = 64_000_000, 4
_MOST_EXAMPLES = 512  # In a block of several clients. More would leave large machines idle.
_MANY_BLOCKS = 1000  # Past this many, blocks grow, since each sends a model's worth of bytes.


def blocks_by_examples(cohort: Sequence[Client], products: float = math.inf) -> list[list[Client]]:
    """Groups small clients and puts large ones first, so that workers finish together.

    `products` are those of the model's pass over one example, where that is known.
    """
    total, fewest = sum(client.num_examples for client in cohort), _FEWEST_BLOCKS
    if len(cohort) >= 2 * fewest and total * products < fewest * _FEWEST_PRODUCTS:
        fewest = _FEWEST_CHEAP_BLOCKS
    share = max(min(total / fewest, _MOST_EXAMPLES), total / _MANY_BLOCKS)
    blocks: list[list[Client]] = []
    examples = 0
    for client in _largest_first(cohort):
        examples += client.num_examples
        if not blocks or examples > share or len(blocks[-1]) == MOST_CLIENTS:
            blocks.append([])
            examples = client.num_examples
        blocks[-1].append(client)
    return blocks


def blocks_of_width(cohort: Sequence[Client], width: int) -> list[list[Client]]:
    """A traced block lasts as long as its longest client, so those of like size go together."""
    clients = _largest_first(cohort)
    return [clients[first : first + width] for first in range(0, len(clients), width)]


def _largest_first(cohort: Sequence[Client]) -> list[Client]:
    return sorted(cohort, key=lambda client: -client.num_examples)
