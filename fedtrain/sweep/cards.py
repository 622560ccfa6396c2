"""Deals this machine's GPUs to a sweep's processes."""

import collections
from collections.abc import Sequence

from fedtrain.core.machine import Gpu, share_of_gpu

# One cell leaves a card idle while it starts, loads and saves. Many only take turns on it.
_MOST_CELLS_PER_CARD = 3
_MIB_PER_CELL = 4 << 10


def cells_that_fit(gpus: Sequence[Gpu]) -> int:
    smallest = min(gpu.memory_mib for gpu in gpus)
    return len(gpus) * max(1, min(_MOST_CELLS_PER_CARD, smallest // _MIB_PER_CELL))


def deal(gpus: Sequence[Gpu], processes: int) -> list[dict[str, str]]:
    """Returns the environment variables of each process. A lone one keeps every card."""
    if not gpus or processes == 1:
        return [{} for _ in range(processes)]
    sharers = _sharers(gpus, processes)
    return [
        {"CUDA_VISIBLE_DEVICES": gpu.id, **share_of_gpu(sharers[gpu], gpu)}
        for gpu in sharers.elements()
    ]


def describe(gpus: Sequence[Gpu], processes: int) -> str:
    sharers = _sharers(gpus, processes)
    kinds = collections.Counter(gpu.name for gpu in (gpus if processes == 1 else sharers))
    cards = " and ".join(f"{count} x {name}" for name, count in kinds.items())
    if processes == 1:
        return f"One cell at a time, on {cards}"
    return f"{processes} cells at once on {cards}, {how_shared(max(sharers.values()))}"


def how_shared(sharers: int) -> str:
    if sharers == 1:
        return "each with a card of its own"
    return f"up to {sharers} to a card, which share its memory"


def _sharers(gpus: Sequence[Gpu], processes: int) -> collections.Counter[Gpu]:
    return collections.Counter(gpus[place % len(gpus)] for place in range(processes))
