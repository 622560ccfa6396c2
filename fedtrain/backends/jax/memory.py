"""What a GPU's memory may be spent on, and what a user is told when it is full."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import jax

from fedtrain.core.errors import FedtrainError

_GIB = 2**30


class DeviceFullError(FedtrainError):
    def __init__(self, cause: str) -> None:
        super().__init__(
            f"The device's memory is full: {cause}. No finished round is lost.\n"
            "Train fewer clients at once, as with --clients_per_block=1 --allow_config_change, and "
            "then raise that number as far as it fits. If one client is too many, lower "
            "--client_batch_size, or use a smaller model or a card that no other job is using."
        )


def usage_of(device: Any) -> tuple[float, float]:
    """Returns the bytes that this process uses there, and those that it may."""
    usage = device.memory_stats() or {}
    return usage.get("bytes_in_use", 0), usage.get("bytes_limit", math.inf)


def has_room_to_keep(device: Any, num_bytes: int, share: float) -> bool:
    """Whether so much more would leave this process within that share of its limit.

    Only what is kept to save a copy may depend on this, and nothing that changes a bit.
    """
    in_use, limit = usage_of(device)
    return in_use + num_bytes <= share * limit


def check_room(compiled: Any, device: Any) -> None:
    """Spares the user the allocator's wait, and its pages of statistics."""
    if (limit := usage_of(device)[1]) < math.inf:
        needs = compiled.memory_analysis()
        total = needs.argument_size_in_bytes + needs.temp_size_in_bytes
        total += needs.output_size_in_bytes - needs.alias_size_in_bytes
        if total > limit:
            raise DeviceFullError(
                f"one step of the round needs {total / _GIB:.3g} GiB, and this process may use "
                f"{limit / _GIB:.3g}"
            )


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """A GPU works behind the host, so a failed allocation may show only when a result is read."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        cause = str(error).partition("RESOURCE_EXHAUSTED: ")[2].partition("\n")[0]
        raise DeviceFullError(f"XLA says {cause.rstrip('. ')!r}") from None
