"""This machine's cores, processor and GPUs, and the environment of child processes."""

import contextlib
import dataclasses
import itertools
import os
import platform
import subprocess
from pathlib import Path

_VECTORS = {"avx512f": "AVX-512", "avx2": "AVX2"}
_LIST_GPUS = ("nvidia-smi", "--query-gpu=index,uuid,memory.total,name", "--format=csv,noheader")
_LIST_GPUS_SECS = 10  # It takes seconds to wake idle cards, and hangs on a broken driver.
_USUAL_GPU_MIB = 16 << 10
_CUDA_CONTEXT_MIB = 1 << 10  # What a process holds on a card beyond the limit of its allocator.
_MEMORY_FRACTIONS = ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")


@dataclasses.dataclass(frozen=True)
class Gpu:
    id: str  # As CUDA_VISIBLE_DEVICES takes it.
    name: str
    memory_mib: int = _USUAL_GPU_MIB  # Where the driver does not say.


def usable_cores() -> int:
    """Counts the cores that this process may use, under its affinity and container quota."""
    import joblib

    return joblib.cpu_count()


def share_of_cores(sharers: int) -> int:
    return max(1, usable_cores() // sharers)


def child_environment() -> dict[str, str]:
    """Returns variables with which a child process imports this very fedtrain, installed or not."""
    paths = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths))}


def processor_name() -> str:
    """Adds the widest vectors, since clouds give several generations one name."""
    facts = {}
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in itertools.takewhile(str.strip, lines):
            name, _, value = line.partition(":")
            facts[name.strip()] = value.strip()
    name = facts.get("model name") or platform.processor() or platform.machine()
    widest = [kind for flag, kind in _VECTORS.items() if flag in facts.get("flags", "").split()]
    return f"{name} with {widest[0]}" if widest else name


def nvidia_gpus() -> list[Gpu]:
    """Returns the GPUs that this process may use, without taking one or loading a framework."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    cards = {} if visible in ("", "-1") else _cards_by_index()
    if visible is None or not cards:
        return list(cards.values())
    gpus = []
    for word in dict.fromkeys(map(str.strip, visible.split(","))):
        named = [
            card
            for index, card in cards.items()
            if word == index or (word.startswith("GPU-") and card.id.startswith(word))
        ]
        if word.startswith("MIG-"):  # A slice of a card, which the list leaves out.
            named = [Gpu(word, f"{next(iter(cards.values())).name} (MIG)")]
        if len(named) != 1:
            break  # CUDA also stops at the first that it does not know.
        gpus.append(dataclasses.replace(named[0], id=word))
    return gpus


def share_of_gpu(sharers: int, gpu: Gpu | None = None) -> dict[str, str]:
    """Returns the variables that hold JAX to its share of a card, by default the first visible.

    There are none if the user has set a share, under either name: JAX refuses to have both.
    """
    if sharers < 2 or any(map(os.environ.get, _MEMORY_FRACTIONS)):
        return {}
    gpu = gpu or next(iter(nvidia_gpus()), None)
    context = _CUDA_CONTEXT_MIB / (gpu.memory_mib if gpu else _USUAL_GPU_MIB)
    share = 0.95 / sharers
    # On a crowded card the contexts would leave nothing, and a small model may still fit.
    return {_MEMORY_FRACTIONS[0]: f"{max(share - context, share / 4):.3g}"}


def _cards_by_index() -> dict[str, Gpu]:
    """Their ids are UUIDs, since CUDA may number cards in another order than nvidia-smi."""
    try:
        listing = subprocess.check_output(
            _LIST_GPUS, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, timeout=_LIST_GPUS_SECS
        )
    except (OSError, subprocess.SubprocessError):
        return {}
    cards = {}
    for line in listing.decode(errors="replace").splitlines():
        with contextlib.suppress(ValueError):  # It prints warnings among the rows.
            index, uuid, memory, name = map(str.strip, line.split(",", 3))
            mib = memory.removesuffix(" MiB")
            cards[str(int(index))] = Gpu(uuid, name, int(mib) if mib.isdigit() else _USUAL_GPU_MIB)
    return cards
