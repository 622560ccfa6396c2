"""Turns a nest into JSON plus named arrays, and back. docs/checkpoint-format.md lists the nodes.

Decoding imports nothing that a checkpoint names and calls no constructor of the user's.
"""

import collections
import dataclasses
import datetime
import enum
import functools
import json
import math
import struct
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import xxhash

from fedtrain.checkpoint import frames
from fedtrain.core import nest
from fedtrain.core.arrays import LARGE_BYTES, aligned_copy, read_only
from fedtrain.core.client_states import ClientStates
from fedtrain.core.errors import UsageError
from fedtrain.core.state import ModelWeights, ServerState

_OWN_RECORDS = {"ModelWeights": ModelWeights, "ServerState": ServerState}
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
_MAX_FIELDS = 1000


class Encoder:
    """Encodes nests, and gathers their arrays, uncopied, under the names that the nodes give."""

    def __init__(self, by_client: dict[str, ClientStates] | None = None) -> None:
        """With `by_client`, the state's `ClientStates` are gathered there, unread."""
        self.arrays: dict[str, np.ndarray] = {}
        self.by_client = by_client

    def encode(self, value: Any, path: str) -> Any:
        kind = type(value)
        if value is None or kind is str or kind is bool:
            return value
        if kind is int:
            return value if value.bit_length() < 64 else {"int": hex(value)}
        if kind is float:
            return value if math.isfinite(value) else {"float": struct.pack(">d", value).hex()}
        if kind is list:
            return self._items(value, path)
        if isinstance(value, np.generic):
            return {"scalar": self._array(np.asarray(value), path)}
        if isinstance(value, np.ndarray) and not hasattr(value, "mask"):
            return self._array(np.asarray(value), path)
        if kind is ClientStates and (node := self._clients(value, path)):
            return node
        if isinstance(value, Mapping):
            pairs = [
                [self.encode(key, path), self.encode(item, f"{path}/{key}")]
                for key, item in value.items()
            ]
            return {"ordered_dict" if isinstance(value, collections.OrderedDict) else "dict": pairs}
        if (names := nest.record_fields(value)) is not None:
            fields = {name: self.encode(getattr(value, name), f"{path}/{name}") for name in names}
            tag = "named_tuple" if isinstance(value, tuple) else "record"
            return {tag: [kind.__name__, fields]}
        return self._rarer(value, path)

    def _clients(self, states: ClientStates, path: str) -> Any:
        if self.by_client is None or not path.startswith("state/") or path in self.by_client:
            return None
        if not states.has_text_ids:
            return None
        self.by_client[path] = states
        return {"by_client": path}

    def _rarer(self, value: Any, path: str) -> Any:
        if isinstance(value, enum.Enum):
            return self.encode(value.value, path)
        if isinstance(value, tuple):
            return {"tuple": self._items(value, path)}
        if isinstance(value, list):
            return self._items(value, path)
        if isinstance(value, collections.deque):
            return {"deque": [self._items(value, path), value.maxlen]}
        if isinstance(value, set | frozenset):
            tag = "set" if isinstance(value, set) else "frozenset"
            return {tag: self._items(sorted(value, key=repr), path)}
        if isinstance(value, bytes):
            return {"bytes": self._array(np.frombuffer(value, np.uint8), path)}
        if isinstance(value, complex):
            return {"complex": self._items((value.real, value.imag), path)}
        if isinstance(value, datetime.date):
            return {"datetime" if hasattr(value, "hour") else "date": value.isoformat()}
        if isinstance(value, np.random.Generator):
            return {"generator": self.encode(value.bit_generator.state, path)}
        pandas = sys.modules.get("pandas")
        if pandas and isinstance(value, pandas.DataFrame | pandas.Series):
            return {"frame": self.encode(frames.to_nest(value), path)}
        if nest.is_tensor(value):
            return self._array(nest.to_array(value), path)
        raise _unsupported(path, f"a {type(value).__name__}")

    def _items(self, values: Any, path: str) -> list[Any]:
        return [self.encode(item, f"{path}/{index}") for index, item in enumerate(values)]

    def _array(self, array: np.ndarray, path: str) -> Any:
        dtype, shape = array.dtype, list(array.shape)
        if dtype.kind in "OT":
            tag = "objects" if dtype.kind == "O" else "strings"
            return {tag: [shape, self._items(array.ravel().tolist(), path)]}
        if dtype.names is not None:
            described = np.lib.format.dtype_to_descr(dtype)
            if dtype.hasobject or np.lib.format.descr_to_dtype(described) != dtype:
                raise _unsupported(path, f"an array of {dtype}")
            spec = self.encode(described, path)
        else:
            spec = dtype.name if dtype.type.__module__ == "ml_dtypes" else dtype.str
        name = path.encode(errors="replace").decode()
        while name in self.arrays:
            name = f"{name}#{len(self.arrays)}"
        self.arrays[name] = array
        # Sums and products round differently in the other order, so it is part of the state.
        order = "F" if array.flags.f_contiguous and not array.flags.c_contiguous else "C"
        return {"array": [name, spec, shape, order]}


class _Fingerprinter(Encoder):
    def _clients(self, states: ClientStates, path: str) -> Any:
        """Encodes only the recent states, since those that are on the disk cannot change."""
        return [id(states), self.encode({i: states[i] for i in states.recent}, path)]


def address_of(array: np.ndarray) -> tuple[Any, ...]:
    """Arrays that exist at one time and have the same address are equal."""
    return array.ctypes.data, array.dtype, array.shape, array.strides


class Fingerprint(NamedTuple):
    digest: int
    num_bytes: int


def fingerprint(value: Any, reads_clients: bool = True) -> Fingerprint:
    """Returns what tells a nest from any other, without copying its arrays.

    Without `reads_clients`, a `ClientStates` is known by its identity.
    """
    encoder = Encoder() if reads_clients else _Fingerprinter()
    try:
        text = json.dumps(encoder.encode(value, "state")).encode()
    except RecursionError:
        raise containing_itself() from None
    digest = xxhash.xxh3_64(text)
    for array in encoder.arrays.values():
        if array.nbytes:
            digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    num_bytes = len(text) + sum(array.nbytes for array in encoder.arrays.values())
    return Fingerprint(digest.intdigest(), num_bytes)


def are_equal(one: Any, other: Any) -> bool:
    """Whether two nests would be saved alike. An array that both have is not read."""
    left, right = _Fingerprinter(), _Fingerprinter()
    try:
        if json.dumps(left.encode(one, "state")) != json.dumps(right.encode(other, "state")):
            return False
    except RecursionError:
        raise containing_itself() from None
    pairs = zip(left.arrays.values(), right.arrays.values(), strict=True)
    return all(address_of(a) == address_of(b) or fingerprint(a) == fingerprint(b) for a, b in pairs)


def containing_itself() -> UsageError:
    return UsageError("Cannot save a state or a hook's results that contain themselves.")


def _unsupported(path: str, what: str) -> UsageError:
    return UsageError(
        f"Cannot save {path}, which is {what}. A checkpoint holds arrays, tensors, numbers, text "
        "and DataFrames, inside dicts, lists, tuples, dataclasses and attrs classes."
    )


class Arrays(dict[str, np.ndarray]):
    """The bytes of each array by name, and what else nodes refer to."""

    def __init__(self, skips: bool = False) -> None:
        super().__init__()
        self.skips = skips  # Whether what is absent was left unread, and decodes as None.
        self.num_skipped = 0
        self.by_client: dict[str, ClientStates] = {}
        self.aliases: dict[str, str] = {}
        self._decoded: dict[str, np.ndarray] = {}

    def array(self, name: str, spec: Any, shape: list[int], order: Any) -> np.ndarray | None:
        dtype = _dtype(spec)
        if self.skips and name not in self:
            self.num_skipped += 1
            return None
        if name in self.aliases:
            return read_only(self._decoded[self.aliases[name]])
        self._decoded[name] = _array(self.pop(name), dtype, shape, order)
        return self._decoded[name]


def decode(node: Any, arrays: Arrays) -> Any:
    """Builds the nest that `node` describes, using up `arrays`."""
    if isinstance(node, list):
        return [decode(item, arrays) for item in node]
    if not isinstance(node, dict):
        return node
    ((tag, body),) = node.items()
    if tag in ("record", "named_tuple"):
        name, fields = body
        kind = _record_class(name, tuple(fields), tag == "named_tuple")
        return nest.new_record(kind, {key: decode(item, arrays) for key, item in fields.items()})
    num_skipped = arrays.num_skipped
    body = decode(body, arrays)
    if tag == "array":
        return arrays.array(*body)
    if tag == "by_client":
        return arrays.by_client.get(body) if arrays.skips else arrays.by_client[body]
    if arrays.num_skipped > num_skipped and tag in ("bytes", "scalar", "generator", "frame"):
        return None
    if tag not in _BUILDERS:
        raise ValueError(f"unknown node {tag[:40]!r}")
    return _BUILDERS[tag](body)


def _dtype(spec: Any) -> np.dtype:
    if isinstance(spec, str) and spec[0] not in "<>|":
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, spec))
    return np.lib.format.descr_to_dtype(spec)


def _array(data: np.ndarray, dtype: np.dtype, shape: list[int], order: Any) -> np.ndarray:
    if dtype.hasobject or dtype.kind == "T" or not all(type(n) is int and n >= 0 for n in shape):
        raise ValueError("an array has an impossible type or shape")
    if math.prod(shape[:65]) * dtype.itemsize != data.nbytes or (any(shape) and not dtype.itemsize):
        raise ValueError("an array's shape does not match its size")
    array = np.ndarray(shape, dtype, data)
    return (
        aligned_copy(array) if order == "C" and array.nbytes >= LARGE_BYTES else array.copy(order)
    )


def _objects(shape: list[int], values: list[Any]) -> np.ndarray:
    return np.fromiter(values, object, len(values)).reshape(shape)


def _generator(state: dict[str, Any]) -> np.random.Generator:
    if state["bit_generator"] not in _BIT_GENERATORS:
        raise ValueError("unknown kind of random generator")
    bits = getattr(np.random, state["bit_generator"])()
    bits.state = state
    return np.random.Generator(bits)


@functools.lru_cache(maxsize=256)
def _record_class(name: str, fields: tuple[str, ...], is_tuple: bool) -> Any:
    """Returns our own class of that name and those fields, or else makes a plain look-alike."""
    own: Any = _OWN_RECORDS.get(name)
    if own and fields == own.__match_args__ and is_tuple == issubclass(own, tuple):
        return own
    if len(fields) > _MAX_FIELDS or any(field.startswith("__") for field in fields):
        raise ValueError("a record has impossible fields")
    if is_tuple:
        return collections.namedtuple(name, fields, rename=True)
    return dataclasses.make_dataclass(name, fields)


_BUILDERS: dict[str, Any] = {
    "int": lambda text: int(text, 16),
    "float": lambda text: struct.unpack(">d", bytes.fromhex(text))[0],
    "complex": lambda parts: complex(*parts),
    "bytes": lambda array: array.tobytes(),
    "scalar": lambda array: array[()],
    "objects": lambda body: _objects(*body),
    "strings": lambda body: _objects(*body).astype("T"),
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "deque": lambda body: collections.deque(*body),
    "dict": dict,
    "ordered_dict": collections.OrderedDict,
    "date": datetime.date.fromisoformat,
    "datetime": datetime.datetime.fromisoformat,
    "generator": _generator,
    "frame": frames.from_nest,
}
