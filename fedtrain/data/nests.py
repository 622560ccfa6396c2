"""Nests of arrays as flat columns, whose names say where each belongs: `y['price']`, `x[0]`."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

Path = Sequence[str | int]

_STEP = r"""\[(\d+|'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")\]"""
_MOST_ARRAYS = 16  # A longer list, with nothing to compare it with, is one of examples.


def leaves(nest: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yields each leaf with its path. A list is a leaf, since it may hold examples."""
    if isinstance(nest, Mapping):
        for key, value in nest.items():
            yield from leaves(value, (*path, str(key)))
    elif isinstance(nest, tuple) and all(map(_is_array_or_nest, nest)):
        for place, value in enumerate(nest):
            yield from leaves(value, (*path, place))
    else:
        yield path, nest


def columns_of(root: str, nest: Any) -> dict[str, Any]:
    return {root + "".join(f"[{key!r}]" for key in path): leaf for path, leaf in leaves(nest)}


def path_in(root: str, column: str) -> Path:
    """Undoes `columns_of`. The path is empty for a column that is not inside `root`."""
    if not re.fullmatch(f"{root}(?:{_STEP})+", column):
        return ()
    return [int(key) if key.isdecimal() else _unquoted(key) for key in re.findall(_STEP, column)]


def _unquoted(text: str) -> str:
    """Undoes `repr`. In some releases of Python, `ast.literal_eval` is not safe in threads."""
    return text[1:-1].encode("latin-1", "backslashreplace").decode("unicode_escape")


def inside(root: str, columns: Iterable[str]) -> list[str]:
    return [column for column in columns if path_in(root, column)]


def nest_of(paths: Sequence[Path], values: Sequence[Any]) -> Any:
    """Returns dicts and tuples with each value at its path."""
    if not paths[0]:
        return values[0]
    items = {}
    for key in dict.fromkeys(path[0] for path in paths):
        places = [place for place, path in enumerate(paths) if path[0] == key]
        items[key] = nest_of([paths[p][1:] for p in places], [values[p] for p in places])
    return tuple(items[key] for key in sorted(items)) if isinstance(paths[0][0], int) else items


def at(nest: Any, path: Path) -> Any:
    for key in path:
        nest = nest[key]
    return nest


def told_from_rows(parts: Sequence[Any]) -> list[Any]:
    """Of `(x, y, ...)`, makes each sequence of several inputs or targets a tuple.

    A sequence of examples, which may be arrays too, becomes a list.
    """
    others = [leaf for part in parts if not _holds_arrays(part) for _, leaf in leaves(part)]
    count = next(filter(None, map(_length, others)), None)

    def settled(part: Any) -> Any:
        if not _holds_arrays(part):
            return part
        lengths = {_length(leaf) for _, leaf in leaves(tuple(part))}
        if count is None:
            is_nest = len(part) <= _MOST_ARRAYS and len(lengths) == 1
        else:
            is_nest = len(part) != count or (lengths == {count} and isinstance(part, tuple))
        return tuple(part) if is_nest else list(part)

    return list(map(settled, parts))


def _length(value: Any) -> int | None:
    shape = getattr(value, "shape", [len(value)] if isinstance(value, list | tuple) else ())
    return next(iter(shape), None)


def _is_array_or_nest(value: Any) -> bool:
    if isinstance(value, tuple):
        return bool(value) and all(map(_is_array_or_nest, value))
    return isinstance(value, Mapping) or hasattr(value, "shape")


def _holds_arrays(value: Any) -> bool:
    return isinstance(value, tuple | list) and _is_array_or_nest(tuple(value))
