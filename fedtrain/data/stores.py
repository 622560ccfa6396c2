"""What a reader returns: records in memory, or clients that are read on demand."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol, overload

import numpy as np

from fedtrain.core.errors import UsageError
from fedtrain.data import limits
from fedtrain.data.records import Records, concatenate, owned_by

_SAMPLE_BYTES = 64 << 20


class StoredClient(Protocol):
    """One client's records, read on demand from any thread.

    It must be small when pickled, because it may be sent to another process.
    """

    @property
    def id(self) -> str: ...

    @property
    def num_records(self) -> int: ...

    def read(self) -> Records: ...


@dataclasses.dataclass(frozen=True, eq=False)
class Store:
    """Clients that are read on demand."""

    name: str
    clients: Sequence[StoredClient]
    digest: Callable[[], str]  # Of the content.


Part = Records | Store


@dataclasses.dataclass(frozen=True)
class Source:
    """All that a file, folder or named set holds."""

    train: Part
    test: Part | None = None
    validation: Part | None = None
    # What a published set says about itself, which a sample of its clients might not show.
    num_classes: int | None = None
    words: Sequence[str] = ()  # Commonest first.
    tags: Sequence[str] = ()


@dataclasses.dataclass(frozen=True, eq=False)
class HeldRecords:
    """A stored client whose records happen to be in memory."""

    id: str
    records: Records

    @property
    def num_records(self) -> int:
        return len(self.records)

    def read(self) -> Records:
        return self.records


class Mapped(Sequence[Any]):
    """A sequence whose items are made when asked for, so that its length costs no memory."""

    def __init__(self, function: Any, items: Sequence[Any] | np.ndarray) -> None:
        self._function = function
        self._items = items

    def __len__(self) -> int:
        return len(self._items)

    @overload
    def __getitem__(self, index: int) -> Any: ...

    @overload
    def __getitem__(self, index: slice) -> "Mapped": ...

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return Mapped(self._function, self._items[index])
        return self._function(self._items[index])


def sample_of(store: Store, most_clients: int) -> Records:
    """Returns the records of up to `most_clients` clients, spread evenly over the store."""
    total = len(store.clients)
    # Stepping by about 0.618 of the range (the golden ratio) spreads the visits evenly, however
    # early the loop stops. A step coprime to the total visits no client twice.
    step = next(n for n in range(int(total * 0.618), 2 * total + 2) if math.gcd(n, total) == 1)
    found, size = {}, 0
    for index in (count * step % total for count in range(total)):
        records = store.clients[index].read()
        if len(records):
            found[index] = records
            size += _size_of(records)
        if len(found) >= most_clients or size >= _SAMPLE_BYTES:
            break
    return _joined(store, [found[index] for index in sorted(found)])


def read_whole(part: Part) -> Records:
    """Returns all of a part's records, with their clients."""
    if isinstance(part, Records):
        return part
    found, size = [], 0
    for client in part.clients:
        found.append(owned_by(client.read(), client.id))
        size += _size_of(found[-1])
        if size > limits.MAX_MEMORY_BYTES:
            raise UsageError(
                f"{part.name} takes over {limits.in_units(limits.MAX_MEMORY_BYTES)}, the limit for "
                "data that is held whole. Train with --partition=natural, or use a smaller file."
            )
    return _joined(part, found)


def _joined(store: Store, found: list[Records]) -> Records:
    if not any(map(len, found)):
        raise UsageError(f"{store.name} has no examples. Check that it is the right file.")
    return concatenate(found, store.name)


def _size_of(records: Records) -> int:
    """Estimates the bytes that the records take in memory."""
    bytes_a_text = 128
    return sum(
        values.size * (bytes_a_text if values.dtype == object else values.itemsize)
        for values in records.columns.values()
    )
