"""This machine's cores and processor."""

import contextlib
import itertools
import platform

_VECTORS = {"avx512f": "AVX-512", "avx2": "AVX2"}


def usable_cores() -> int:
    """Counts the cores that this process may use, under its affinity and container quota."""
    import joblib

    return joblib.cpu_count()


def share_of_cores(sharers: int) -> int:
    return max(1, usable_cores() // sharers)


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
