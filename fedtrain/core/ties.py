"""Ties: places in a nest that hold one object, or arrays that lie in the same memory.

A change in place shows at all of them, so a copy that has lost its ties goes on differently.
"""

import collections
from collections.abc import Iterator
from typing import Any

import numpy as np

from fedtrain.core import nest
from fedtrain.core.client_states import ClientStates

# A place is the positions that lead to it from the top, such as "1/0".
Ties = dict[str, Any]

_MUTABLE = (list, dict, set, collections.deque, np.ndarray, np.random.Generator)


def find(value: Any) -> Ties:
    """Returns `same`, the earlier place of each repeat, and `views`, groups that share memory."""
    first: dict[int, str] = {}
    same, arrays = {}, {}
    stack = [("", value)]
    while stack:
        place, item = stack.pop()
        if _can_change(item) and first.setdefault(id(item), place) != place:
            same[place] = first[id(item)]
        elif type(item) is np.ndarray and item.size and not item.dtype.hasobject:
            arrays[place] = item
        elif (items := _children(item)) is not None:
            stack += reversed(
                [(f"{place}/{n}", x) for n, x in enumerate(items.values()) if not nest.is_atom(x)]
            )
    views = list(_overlapping(arrays))
    return {"same": same, "views": views} if same or views else {}


def apply(value: Any, ties: Ties) -> Any:
    """Returns an equal nest that has these ties."""
    if not ties:
        return value
    layouts: dict[str, Any] = {}
    for size, members in ties["views"]:
        memory = np.zeros(size, np.uint8)
        layouts |= {place: (memory, offset, strides) for place, offset, strides in members}
    built: dict[str, Any] = {}

    def tie(item: Any, place: str) -> Any:
        if place in ties["same"]:
            return built[ties["same"][place]]
        if place in layouts:
            view = np.ndarray(item.shape, item.dtype, *layouts[place])
            view[...] = item
            item = view
        elif (items := _children(item)) is not None:
            pairs = enumerate(items.items())
            item = nest.rebuild(item, {key: tie(x, f"{place}/{n}") for n, (key, x) in pairs})
        built[place] = item
        return item

    return tie(value, "")


def like(original: Any, copy: Any) -> Any:
    """Returns `copy` with the ties of the nest that it was made from."""
    return apply(copy, find(original))


def _children(item: Any) -> dict[Any, Any] | None:
    return None if isinstance(item, ClientStates) else nest.children(item)


def _can_change(item: Any) -> bool:
    if isinstance(item, np.ndarray):
        return item.flags.writeable
    is_record = not isinstance(item, tuple) and nest.record_fields(item) is not None
    return isinstance(item, _MUTABLE) or is_record or hasattr(item, "assign")


def _overlapping(arrays: dict[str, np.ndarray]) -> Iterator[Any]:
    """Yields each group's size in bytes, and its arrays' places, offsets and strides."""
    groups: list[list[Any]] = []
    for start, end, place in sorted((*_bounds(array), place) for place, array in arrays.items()):
        if not groups or start >= groups[-1][1]:
            groups.append([start, end])
        groups[-1][1] = max(end, groups[-1][1])
        groups[-1].append(place)
    for start, end, *places in groups:
        if len(places) > 1 and any(arrays[place].flags.writeable for place in places):
            members = [[p, arrays[p].ctypes.data - start, list(arrays[p].strides)] for p in places]
            yield [end - start, members]


def _bounds(array: np.ndarray) -> tuple[int, int]:
    reaches = [(size - 1) * step for size, step in zip(array.shape, array.strides, strict=True)]
    address = array.ctypes.data
    start = address + sum(reach for reach in reaches if reach < 0)
    return start, address + sum(reach for reach in reaches if reach > 0) + array.itemsize
