"""Fingerprints of the data's content, by which a resumed run knows it even after a move.

Checkpoints hold these values, so a change to how they are computed stops old runs from resuming.
"""

import functools
import io
import os
from collections.abc import Iterable
from pathlib import Path
from typing import IO

import numpy as np
import xxhash

from fedtrain.data.records import Records, as_text, factorize
from fedtrain.data.stores import Part, Store

_BLOCK_BYTES = 1 << 20
_MOST_BLOCKS = 1024
MOST_BYTES_DIGESTED = _MOST_BLOCKS * _BLOCK_BYTES


def fingerprint(parts: Iterable[Part | None]) -> str:
    """Returns one digest for the training, validation and test parts together."""
    digests = [
        "" if part is None else part.digest() if isinstance(part, Store) else digest_records(part)
        for part in parts
    ]
    return xxhash.xxh3_128_hexdigest(",".join(digests).encode())


def digest_records(records: Records) -> str:
    """Digests the cells as read, so line ends, encodings and delimiters make no difference."""
    digest = xxhash.xxh3_128()
    columns = {**records.columns, "": records.clients}
    for name, values in columns.items():
        if values is None:
            continue
        if records.images is not None and name == "file":
            values = np.array([image.digest for image in records.images], object)
        if records.images is not None and name == "mask":
            values = np.array([image.mask.digest for image in records.images], object)
        digest.update(repr((name, values.shape)).encode(errors="replace"))
        if values.dtype == object:
            distinct, codes = factorize(values.ravel())
            digest.update("\0".join(map(as_text, distinct)).encode(errors="replace"))
            values = codes.astype(np.int64)
        digest.update(values.dtype.str.encode())
        digest.update(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def digest_file(path: str | Path) -> str:
    """Digests a file of up to 1 GiB whole. Of a larger one, it samples 1 GiB evenly."""
    status = os.stat(path)
    version = status.st_ino, status.st_mtime_ns, status.st_ctime_ns
    return _digest_file(os.fspath(path), status.st_size, *version)


def digest_content(content: bytes) -> str:
    """Returns what `digest_file` does for a file of this content."""
    return _digest(io.BytesIO(content), len(content))


@functools.lru_cache(maxsize=4)  # A file is often opened twice in a row.
def _digest_file(path: str, size: int, *version: int) -> str:
    """`version` is only there to miss the cache once the file has changed."""
    with open(path, "rb") as file:
        return _digest(file, size)


def _digest(file: IO[bytes], size: int) -> str:
    digest = xxhash.xxh3_128(str(size).encode())
    blocks = -(-size // _BLOCK_BYTES)
    for block in np.linspace(0, blocks - 1, min(blocks, _MOST_BLOCKS)).round():
        file.seek(int(block) * _BLOCK_BYTES)
        digest.update(file.read(_BLOCK_BYTES))
    return digest.hexdigest()
