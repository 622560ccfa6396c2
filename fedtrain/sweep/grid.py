"""A grid of settings, and the names of its cells."""

import csv
import dataclasses
import hashlib
import itertools
import math
import re
from collections.abc import Mapping, Sequence

from fedtrain.core.errors import UsageError

_MAX_CELLS = 100_000
_MAX_NAME_LENGTH = 200
_FORM = "Write it as --grid=flag=a,b,c or, for flags that go together, --grid=one+two=a+b,c+d."


@dataclasses.dataclass(frozen=True)
class Axis:
    """Flags that vary together, and their values at each step."""

    names: tuple[str, ...]
    steps: tuple[tuple[str, ...], ...]


def parse_axis(text: str) -> Axis:
    head, _, tail = text.partition("=")
    names = tuple(name.strip().lstrip("-") for name in head.split("+"))
    if not all(names) or not tail:
        raise UsageError(f"--grid={text} does not give a flag and its values.\n{_FORM}")
    steps = []
    for item in next(csv.reader([tail], skipinitialspace=True)):
        step = tuple(value.strip() for value in (item.split("+") if len(names) > 1 else [item]))
        if len(step) != len(names):
            raise UsageError(f"--grid={text}: {item!r} needs {len(names)} values.\n{_FORM}")
        steps.append(step)
    return Axis(names, tuple(steps))


def combinations(axes: Sequence[Axis]) -> list[dict[str, str]]:
    """Returns each cell's flags. The last axis varies fastest."""
    if (count := math.prod(len(axis.steps) for axis in axes)) > _MAX_CELLS:
        raise UsageError(f"The grid has {count:,} cells, and the limit is {_MAX_CELLS:,}.")
    names = [name for axis in axes for name in axis.names]
    return [
        dict(zip(names, itertools.chain(*steps), strict=True))
        for steps in itertools.product(*(axis.steps for axis in axes))
    ]


def cell_name(flags: Mapping[str, str]) -> str:
    """Returns a folder name like `algorithm=fedsgd,seed=1`, which depends on the flags alone."""
    name = ",".join(f"{flag}={_safe(text)}" for flag, text in flags.items())
    if len(name) > _MAX_NAME_LENGTH:
        return f"{name[:_MAX_NAME_LENGTH]}-{_digest(name)}"
    return name


def _safe(text: str) -> str:
    safe = re.sub(r"[^A-Za-z0-9_.+-]+", "_", text)
    return text if safe == text else f"{safe[-40:].strip('_.')}-{_digest(text)}"


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=3).hexdigest()
