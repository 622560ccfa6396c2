"""IDX, the format of MNIST: files with names like `train-images-idx3-ubyte`, gzipped or not."""

import math
import struct
from pathlib import Path

import numpy as np

from fedtrain.core.errors import UsageError
from fedtrain.data import layout, limits
from fedtrain.data.failures import damaged
from fedtrain.data.names import listing
from fedtrain.data.readers.files import read_bytes
from fedtrain.data.records import Records, array_records
from fedtrain.data.stores import Source

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def read(path: Path) -> Source:
    """Reads a folder, or one file together with its images or labels."""
    pairs: dict[str, dict[str, Path]] = {}
    found = path.rglob("*") if path.is_dir() else path.parent.iterdir()
    # In this order, an unpacked copy replaces the .gz one.
    for file in sorted(found, reverse=True):
        match = layout.IDX_NAME.fullmatch(file.name)
        if match and file.is_file() and not file.name.startswith("."):
            pairs.setdefault(match[1], {})[match[2].lower()] = file
    if match := layout.IDX_NAME.fullmatch(path.name):
        pairs = {match[1]: pairs[match[1]]}
    if len(pairs) == 1:
        (only,) = pairs.values()
        return Source(_read_pair(only, str(path), needs_labels=path.is_dir()))
    by_role = {layout.role_of(prefix): pair for prefix, pair in pairs.items()}
    if len(by_role) < len(pairs) or None in by_role or "train" not in by_role:
        raise UsageError(
            f"{path} holds several sets of IDX files: {listing(sorted(pairs))}. "
            "Give the path of the training images of one."
        )
    parts = {role: _read_pair(pair, str(path), True) for role, pair in by_role.items()}
    return Source(parts["train"], parts.get("test"), parts.get("validation"))


def _read_pair(pair: dict[str, Path], name: str, needs_labels: bool) -> Records:
    if "images" not in pair or (needs_labels and "labels" not in pair):
        (file,) = pair.values()
        lacking = "images" if "labels" in pair else "labels"
        raise UsageError(f"{file} has no file of {lacking} beside it. Put it in the same folder.")
    x = _read_array(pair["images"])
    arrays = {"x": x[..., None] if x.ndim == 3 else x}
    if "labels" in pair:
        arrays["y"] = _read_array(pair["labels"])
    return array_records(name, arrays)


def _read_array(path: Path) -> np.ndarray:
    raw = read_bytes(path, limits.MAX_MEMORY_BYTES)
    if len(raw) < 4 or raw[:2] != b"\0\0" or raw[2] not in _DTYPES or len(raw) < 4 + 4 * raw[3]:
        raise damaged(path, "it does not start as an IDX file does")
    dtype, shape = np.dtype(_DTYPES[raw[2]]), struct.unpack_from(f">{raw[3]}I", raw, 4)
    offset = 4 + 4 * len(shape)
    expected = offset + math.prod(shape) * dtype.itemsize
    if len(raw) != expected:
        raise damaged(path, f"shape {shape} takes {expected:,} bytes, and it has {len(raw):,}")
    values = np.frombuffer(raw, dtype, offset=offset).reshape(shape)
    return values.astype(dtype.newbyteorder("="), copy=False)
