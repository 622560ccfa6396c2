"""One client's state as bytes: a length, the JSON of its node and its arrays' sizes, the arrays."""

import json
from typing import Any

import numpy as np

from fedtrain.checkpoint import array_file, codec
from fedtrain.core import nest
from fedtrain.core.errors import UsageError
from fedtrain.storage.folder import Content

_ARRAY = object()


def encode(value: Any) -> bytes:
    encoder = codec.Encoder()
    try:
        node = encoder.encode(value, "")
    except RecursionError:
        raise codec.containing_itself() from None
    except UsageError:
        codec.Encoder().encode(value, "a client's state")  # The same error, with a fuller path.
        raise
    sizes = {name: array.nbytes for name, array in encoder.arrays.items()}
    text = json.dumps([node, sizes], separators=(",", ":")).encode()
    arrays = map(array_file.bytes_of, encoder.arrays.values())
    return b"".join([len(text).to_bytes(8, "little"), text, *arrays])


def decode(content: Content, skeleton: Any = None) -> Any:
    start = 8 + int.from_bytes(content[:8], "little")
    node, sizes = json.loads(bytes(content[8:start]))
    arrays = codec.Arrays()
    for name, size in sizes.items():
        arrays[name] = np.frombuffer(content, np.uint8, size, start)
        start += size
    value = codec.decode(node, arrays)
    return value if skeleton is None else _filled(skeleton, value)


def skeleton(value: Any) -> Any:
    """Returns the value less its arrays, if it has classes that decoding would not give back."""
    return None if _is_plain(value) else _hollowed(value)


def _is_plain(value: Any) -> bool:
    if type(value) is dict:
        return all(map(_is_plain, value.items()))
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return _is_array(value) or nest.is_atom(value) or isinstance(value, np.generic)


def _is_array(value: Any) -> bool:
    return type(value) is np.ndarray and not value.dtype.hasobject


def _hollowed(value: Any) -> Any:
    if (items := nest.children(value)) is None:
        return _ARRAY if _is_array(value) else nest.private_copy(value)
    return nest.rebuild(value, {key: _hollowed(item) for key, item in items.items()})


def _filled(hollow: Any, decoded: Any) -> Any:
    if (items := nest.children(hollow)) is None:
        return decoded if hollow is _ARRAY else nest.private_copy(hollow)
    pairs = zip(items.items(), (nest.children(decoded) or {}).values(), strict=True)
    return nest.rebuild(hollow, {key: _filled(item, found) for (key, item), found in pairs})
