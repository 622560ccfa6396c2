"""arrays.safetensors, laid out in memory.

The safetensors library would make a second copy of the state, and writes strided arrays wrongly.
Here the one copy that protects a save from the next round is also the file's content.
"""

import json
from typing import Any, NamedTuple

import numpy as np

ARRAYS = "arrays.safetensors"

_TYPE_NAMES = {
    "|b1": "BOOL",
    **{np.dtype(f"<i{size}").str: f"I{8 * size}" for size in (1, 2, 4, 8)},
    **{np.dtype(f"<u{size}").str: f"U{8 * size}" for size in (1, 2, 4, 8)},
    **{f"<f{size}": f"F{8 * size}" for size in (2, 4, 8)},
}
_ALIGNMENT = 64


class Tensor(NamedTuple):
    """An array as a file has it."""

    dtype: str
    shape: tuple[int, ...]
    data: bytes | memoryview


class Workspace:
    """Memory that one save hands to the next, since touching fresh pages costs more than a copy."""

    def __init__(self) -> None:
        self._memory = np.empty(0, np.uint8)

    def take(self, size: int) -> np.ndarray:
        if not size <= len(self._memory) <= 2 * size:
            del self._memory  # Never hold two at once.
            self._memory = np.empty(size + size // 16, np.uint8)  # Untouched pages cost nothing.
        return self._memory[:size]


def pack(arrays: dict[str, np.ndarray], workspace: Workspace) -> memoryview:
    """Copies the arrays into a file's content. Types that safetensors lacks go in as bytes."""
    # The format allows no gaps, so the widest types go first to keep every array aligned.
    names = sorted(arrays, key=lambda name: -arrays[name].dtype.alignment)
    entries, starts, end = {}, {}, 0
    for name in names:
        array = arrays[name]
        type_name = _TYPE_NAMES.get(array.dtype.str)
        starts[name], end = end, end + array.nbytes
        entries[name] = {
            "dtype": type_name or "U8",
            "shape": array.shape if type_name else [array.nbytes],
            "data_offsets": [starts[name], end],
        }
    header = _header(entries)

    content = workspace.take(len(header) + end)
    content[: len(header)] = np.frombuffer(header, np.uint8)
    for name, array in arrays.items():
        if array.nbytes:
            start = len(header) + starts[name]
            if array.dtype.names:  # Padding between fields is not copied.
                content[start : start + array.nbytes] = 0
            np.ndarray(array.shape, array.dtype, content, start)[...] = array
    return content.data


def join(tensors: dict[str, Tensor]) -> list[bytes | memoryview]:
    """Returns a file's content in pieces, and copies nothing."""
    names = sorted(tensors, key=lambda name: -int(tensors[name].dtype.lstrip("BFILOU") or 8))
    entries, end = {}, 0
    for name in names:
        dtype, shape, data = tensors[name]
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + len(data)]}
        end += len(data)
    return [_header(entries), *(tensors[name].data for name in names)]


def _header(entries: dict[str, Any]) -> bytes:
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % _ALIGNMENT)
    return len(text).to_bytes(8, "little") + text


def bytes_of(array: np.ndarray) -> bytes | memoryview:
    """Returns the array's data in C order, uncopied if it lies so."""
    if not array.nbytes:
        return b""
    if array.dtype.names:  # Padding between fields is not copied.
        padded = np.zeros(array.shape, array.dtype)
        padded[...] = array
        array = padded
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def tensor_of(array: np.ndarray) -> Tensor:
    type_name = _TYPE_NAMES.get(array.dtype.str)
    return Tensor(type_name or "U8", array.shape if type_name else (array.nbytes,), bytes_of(array))


def tensors_in(content: memoryview) -> dict[str, Tensor]:
    entries = json.loads(bytes(content[8 : 8 + int.from_bytes(content[:8], "little")]))
    return {
        name: Tensor(entries[name]["dtype"], tuple(entries[name]["shape"]), data.data)
        for name, data in unpack(content).items()
    }


def unpack(content: bytes | memoryview) -> dict[str, np.ndarray]:
    """Returns each array's bytes, as views of `content`."""
    header_end = 8 + int.from_bytes(content[:8], "little")
    entries = json.loads(bytes(content[8:header_end]))
    data = np.frombuffer(content, np.uint8)[header_end:]
    arrays, position = {}, 0
    for name, entry in entries.items():
        start, end = entry["data_offsets"]
        if not position == start <= end <= len(data):
            raise ValueError("the arrays overlap or leave gaps")
        arrays[name], position = data[start:end], end
    return arrays
