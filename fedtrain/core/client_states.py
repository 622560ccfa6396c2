"""A mapping by client id whose values may lie on a disk."""

import abc
import copy
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any


class Stored(abc.ABC):
    """A value that is not in memory."""

    __slots__ = ()

    @abc.abstractmethod
    def load(self) -> Any:
        """Returns a new copy."""


class Cell:
    """One value of one client. All mappings that have it share the cell, so storing frees it."""

    __slots__ = ("__weakref__", "held")

    def __init__(self, held: Any) -> None:
        self.held = held  # The value, or its `Stored`.

    def value(self) -> Any:
        held = self.held  # Another thread may be storing it.
        return held.load() if isinstance(held, Stored) else held


class ClientStates(Mapping[str, Any]):
    """Never changes. `states | changed` gives a new one, at a cost that follows what changed."""

    def __init__(self, values: Any = ()) -> None:
        self._older = {client_id: Cell(value) for client_id, value in dict(values).items()}
        self._newer: dict[str, Cell] = {}
        self._length = len(self._older)
        self.has_text_ids = all(type(client_id) is str for client_id in self._older)
        self._convert: Callable[[Any], Any] | None = None
        # Those that nobody has yet undertaken to store.
        self.recent = {i: c for i, c in self._older.items() if not isinstance(c.held, Stored)}

    def __getitem__(self, client_id: str) -> Any:
        value = (self._newer.get(client_id) or self._older[client_id]).value()
        return self._convert(value) if self._convert else value

    def __contains__(self, client_id: object) -> bool:
        return client_id in self._newer or client_id in self._older

    def __iter__(self) -> Iterator[str]:
        return itertools.chain(self._older, (i for i in self._newer if i not in self._older))

    def __reversed__(self) -> Iterator[str]:
        return reversed([*self])

    def __len__(self) -> int:
        return self._length

    def __or__(self, changed: Mapping[str, Any]) -> "ClientStates":
        cells = {client_id: Cell(value) for client_id, value in changed.items()}
        new = copy.copy(self)
        new._length += sum(client_id not in self for client_id in cells)
        new.has_text_ids &= all(type(client_id) is str for client_id in cells)
        new._newer, new.recent = self._newer | cells, self.recent | cells
        if len(new._newer) ** 2 > 2 * len(cells) * len(self._older):  # The least copying overall.
            new._older, new._newer = new.cells(), {}
        return new

    def __ror__(self, other: Mapping[str, Any]) -> dict[str, Any]:
        return {**other, **self}

    def __copy__(self) -> "ClientStates":
        new = object.__new__(ClientStates)
        vars(new).update(vars(self))
        return new

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())

    def __repr__(self) -> str:
        return f"<the states of {len(self):,} clients, by id>"

    def copy(self) -> dict[str, Any]:
        """Reads them all into a dict."""
        return dict(self)

    def cells(self) -> dict[str, Cell]:
        return self._older | self._newer

    def converting(self, convert: Callable[[Any], Any]) -> "ClientStates":
        """Returns the same states, each passed through `convert` when it is read."""
        new = copy.copy(self)
        vars(new).update(_convert=convert)
        return new
