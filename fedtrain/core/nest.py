"""Nests: containers of any depth, with arrays, tensors, numbers and text as their leaves."""

import collections
import copy
import dataclasses
import enum
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fedtrain.core.client_states import ClientStates

_IMMUTABLE = frozenset({type(None), bool, int, float, complex, str, bytes})


def is_atom(value: Any) -> bool:
    """Whether this is one of Python's own numbers or texts, or None."""
    return type(value) in _IMMUTABLE


def record_fields(value: Any) -> list[str] | None:
    """Returns the fields of a named tuple, dataclass or attrs instance; None for anything else."""
    kind = type(value)
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        return list(kind._fields)
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    if hasattr(kind, "__attrs_attrs__"):
        return [attribute.name for attribute in kind.__attrs_attrs__]
    return None


def children(value: Any) -> dict[Any, Any] | None:
    """Returns a container's items by key, field or position; None for a leaf."""
    if type(value) in _IMMUTABLE or isinstance(value, np.ndarray):
        return None
    if isinstance(value, Mapping):
        return dict(value)
    if (fields := record_fields(value)) is not None:
        return {name: getattr(value, name) for name in fields}
    if isinstance(value, list | tuple | collections.deque):
        return dict(enumerate(value))
    return None


def rebuild(like: Any, items: dict[Any, Any]) -> Any:
    """Returns a container of the same class as `like` that holds `items`."""
    kind = type(like)
    if isinstance(like, dict):
        mapping = copy.copy(like)  # Keeps a defaultdict's factory.
        mapping.clear()
        mapping.update(items)
        return mapping
    if isinstance(like, Mapping):
        return kind(items)
    if (fields := record_fields(like)) is not None:
        return new_record(kind, {name: items[name] for name in fields})
    if isinstance(like, collections.deque):
        return kind(items.values(), like.maxlen)
    return kind(items.values())


def new_record(kind: Any, fields: dict[str, Any]) -> Any:
    """Makes a record without its constructor, whose converters have had their turn already."""
    if issubclass(kind, tuple):
        return tuple.__new__(kind, fields.values())
    record = object.__new__(kind)
    for name, value in fields.items():
        object.__setattr__(record, name, value)
    return record


def is_tensor(value: Any) -> bool:
    """Whether this is a framework's array: TensorFlow's, Keras's or JAX's."""
    return (
        not isinstance(value, np.ndarray | np.generic)
        and hasattr(value, "dtype")
        and hasattr(value, "shape")
        and (hasattr(value, "numpy") or hasattr(value, "__dlpack__"))
    )


def to_array(value: Any) -> np.ndarray:
    """Returns a leaf as a host array."""
    if hasattr(value, "numpy"):
        value = value.numpy()
        if isinstance(value, bytes):  # NumPy's own bytes type would drop trailing zeros.
            return np.array(value, object)
    return np.asarray(value)


def arrays_in(value: Any) -> Iterator[Any]:
    """Yields the leaves that are numbers, as arrays. A framework's arrays stay what they are."""
    if (items := children(value)) is not None:
        for item in items.values():
            yield from arrays_in(item)
    elif hasattr(value, "__array_namespace__") and not isinstance(value, np.ndarray | np.generic):
        yield value
    elif value is not None and (array := np.asarray(value)).dtype.kind not in "OSU":
        yield array


def private_copy(value: Any) -> Any:
    """Returns a copy that later changes to `value` cannot reach."""
    kind = type(value)
    if kind in _IMMUTABLE or isinstance(value, np.number):
        return value
    if kind is list:
        return [item if type(item) in _IMMUTABLE else private_copy(item) for item in value]
    if kind is np.ndarray and not value.flags.writeable:
        return value
    if kind is ClientStates:  # What has been stored cannot change.
        return value | {i: private_copy(value[i]) for i in value.recent} if value.recent else value
    if (items := children(value)) is None:
        return copy.deepcopy(value)
    items = {key: private_copy(item) for key, item in items.items()}
    return items if kind is dict else rebuild(value, items)


def layout(value: Any, path: str = "") -> dict[str, str]:
    """Describes each leaf by its path, as in {"model/kernel": "float32[3, 4]"}."""
    if (items := children(value)) is not None:
        leaves: dict[str, str] = {}
        for key, item in items.items():
            leaves.update(layout(item, f"{path}/{key}" if path else str(key)))
        return leaves
    if is_tensor(value) or isinstance(value, np.ndarray | np.number | np.bool_):
        array = to_array(value)
        dtype = "text" if array.dtype.kind in "OSUT" else array.dtype.name
        return {path: f"{dtype}{list(array.shape)}"}
    if isinstance(value, enum.Enum):
        return layout(value.value, path)
    return {path: "number" if type(value) in (int, float) else type(value).__name__}


def layout_differences(saved: Mapping[str, str], wanted: Mapping[str, str]) -> list[str]:
    """Says, leaf by leaf, how two layouts differ."""
    differences = []
    for path in {**wanted, **saved}:
        there, here = saved.get(path, "absent"), wanted.get(path, "absent")
        if there != here and not _scalar_of_another_kind(there, here):
            differences.append(f"{path or 'the state'}: {there} in the checkpoint, {here} here")
    return differences


def _scalar_of_another_kind(one: str, other: str) -> bool:
    """Python's numbers and text have no dtype, so they stand for any scalar of their sort."""
    python_kind, array = sorted((one, other), key=lambda text: text.endswith("[]"))
    if not array.endswith("[]"):
        return False
    return python_kind in (("str", "bytes") if array == "text[]" else ("number", "bool"))


def restore(value: Any, template: Any, *, convert_leaves: bool = True) -> Any:
    """Gives a loaded nest the template's classes, wherever the two have the same structure.

    A leaf becomes a tensor where the template has one. With `convert_leaves` it also becomes an
    array, a number or text to match; without, it stays what it was when saved, as exact replay
    needs. Use `layout_differences` to check that the two agree.
    """
    if isinstance(value, ClientStates):
        return value
    items, wanted = children(value), children(template)
    if items is None or wanted is None:
        both_leaves = items is None and wanted is None
        return _restore_leaf(value, template, convert_leaves) if both_leaves else value
    sample = next(iter(wanted.values()), None)  # Stands for items that were added on the way.
    restored = {
        key: restore(item, wanted.get(key, sample), convert_leaves=convert_leaves and key in wanted)
        for key, item in items.items()
    }
    if record_fields(template) is not None:
        fits = items.keys() == wanted.keys()
    elif isinstance(template, Mapping):
        fits = isinstance(value, Mapping) or items.keys() == wanted.keys()
    else:
        fits = convert_leaves and list(items) == list(range(len(items)))
    return rebuild(template if fits else value, restored)


def _restore_leaf(value: Any, template: Any, convert: bool) -> Any:
    if isinstance(template, enum.Enum):
        return type(template)(value)
    if not isinstance(value, np.ndarray | np.generic | int | float | complex | str | bytes):
        return value
    if is_tensor(template) and (convert or isinstance(value, np.ndarray)):
        return _to_tensor(value, template)
    if not convert:
        return value
    if isinstance(template, np.ndarray | np.generic):
        has_dtype = isinstance(value, np.ndarray | np.generic | str | bytes)
        array = np.asarray(value, None if has_dtype else template.dtype)
        return array if isinstance(template, np.ndarray) else array[()]
    if type(template) in _IMMUTABLE and template is not None and np.ndim(value) == 0:
        value = value.item() if isinstance(value, np.ndarray | np.generic) else value
        if isinstance(template, str) and isinstance(value, bytes):
            return value.decode()
        if isinstance(template, bytes) and isinstance(value, str):
            return value.encode()
    return value


def _to_tensor(value: Any, template: Any) -> Any:
    """Uses the framework that made the template, which is therefore imported already."""
    package = type(template).__module__.partition(".")[0]
    dtype = None if isinstance(value, np.ndarray | np.generic) else template.dtype
    if package == "tensorflow":
        tf = sys.modules["tensorflow"]
        if isinstance(template, tf.Variable):
            return tf.Variable(value, dtype=dtype, trainable=template.trainable)
        return tf.convert_to_tensor(value, dtype)
    if package == "keras":
        return sys.modules["keras"].Variable(
            np.asarray(value), dtype=template.dtype, trainable=template.trainable
        )
    if package in ("jax", "jaxlib"):
        return sys.modules["jax"].numpy.asarray(value, dtype)
    return value
