"""manifest.json: a JSON object whose first member is a digest of all the bytes after it."""

import json
import re
from collections.abc import Sequence
from typing import Any

import xxhash

from fedtrain.checkpoint.errors import CorruptCheckpointError, IncompatibleCheckpointError
from fedtrain.core.errors import UsageError

NAME = "manifest.json"
FORMAT = 2  # The newest.
MAX_BYTES = 256 * 2**20

_HEAD = re.compile(rb'\{"digest": "([0-9a-f]{32})",')
_FORMAT = re.compile(rb'"format": ?([0-9]{1,9}),')


def digest(*parts: bytes | memoryview) -> str:
    state = xxhash.xxh3_128()
    for part in parts:
        state.update(part)
    return state.hexdigest()


def record_of(content: Sequence[bytes | memoryview]) -> dict[str, Any]:
    """Returns what a manifest says of a file, which is given in pieces."""
    return {"size": sum(map(len, content)), "xxh3_128": digest(*content)}


def seal(members: dict[str, Any]) -> bytes:
    """Returns the file's content, one member a line."""
    lines = (
        f'\n"{name}": {json.dumps(value, allow_nan=False)}'
        for name, value in {"format": 1, **members}.items()
    )
    body = (",".join(lines) + "\n}\n").encode()
    content = f'{{"digest": "{digest(body)}",'.encode() + body
    if len(content) > MAX_BYTES:
        raise UsageError(
            f"The state and the hooks' results hold over {MAX_BYTES >> 20} MiB outside arrays. "
            "Keep long lists of numbers in NumPy arrays."
        )
    return content


def unseal(content: bytes, path: str) -> dict[str, Any]:
    """Returns the members of a manifest that is intact and of a format that we know."""
    found = _FORMAT.search(content, 0, 200)
    version = int(found[1]) if found else FORMAT
    intact = _is_intact(content)
    if found and version > FORMAT:
        # A later release may seal differently, so only damage to the number itself is provable.
        before, after = content[: found.start()], content[found.end() :]
        repaired = (before + b'"format": %d,' % known + after for known in range(1, FORMAT + 1))
        if intact or not any(map(_is_intact, repaired)):
            raise IncompatibleCheckpointError(
                f"The checkpoint {path} has format {version}, and this release reads up to "
                f"format {FORMAT}. Upgrade fedtrain."
            )
    if not intact:
        raise CorruptCheckpointError(path, f"{NAME} does not match its own digest")
    try:
        members = json.loads(content)
        if members["format"] not in range(1, FORMAT + 1):
            raise ValueError("unknown format")
    except (ValueError, KeyError, RecursionError) as error:
        raise undecodable(path, error) from error
    return members


def undecodable(path: str, error: Exception) -> IncompatibleCheckpointError:
    return IncompatibleCheckpointError(
        f"The checkpoint {path} matches its digests but cannot be decoded "
        f"({type(error).__name__}: {str(error)[:200]}). Open it with the release of fedtrain and "
        "the libraries that wrote it, or move it out of the run folder."
    )


def _is_intact(content: bytes) -> bool:
    head = _HEAD.match(content)
    return head is not None and head[1].decode() == digest(memoryview(content)[head.end() :])
