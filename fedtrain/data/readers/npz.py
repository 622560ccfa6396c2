"""NumPy's .npz: `x`, `y` and perhaps `client`, or `x_train`, `x_test` and so on.

Pickled arrays are refused, because loading them could run code.
"""

import re
import threading
import zipfile
from pathlib import Path

import numpy as np

from fedtrain.core.errors import UsageError
from fedtrain.data import layout, limits
from fedtrain.data.failures import confirming_damage, damaged
from fedtrain.data.readers.files import DECOMPRESSION_ERRORS
from fedtrain.data.records import array_records
from fedtrain.data.stores import Source

# NumPy reads an array's header with `ast.literal_eval`. In early releases of Python 3.11 and 3.12,
# that can raise a SystemError if two threads are in it at once.
_LOADING_LOCK = threading.Lock()


def read(path: Path) -> Source:
    with _LOADING_LOCK:
        arrays = confirming_damage(path, lambda: _load(path))
    roles = {key: layout.role_of(key) for key in arrays}
    if not any(roles.values()):
        return Source(array_records(str(path), arrays))
    by_role: dict[str, dict[str, np.ndarray]] = {}
    for key, array in arrays.items():
        role = roles[key] or "train"
        words = [word for word in re.split(r"[-_ ]", key) if not layout.role_of(word)]
        by_role.setdefault(role, {})["_".join(words) or key] = array
    parts = {role: array_records(f"{path} ({role})", found) for role, found in by_role.items()}
    if "train" not in parts:
        return Source(next(iter(parts.values())))
    return Source(parts["train"], parts.get("test"), parts.get("validation"))


def _load(path: Path) -> dict[str, np.ndarray]:
    try:
        if path.suffix.lower() == ".npy":
            with path.open("rb") as file:  # A failed read of a memory map would kill the process.
                return {"x": np.lib.format.read_array(file, allow_pickle=False)}
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        limit = limits.expansion_limit(path.stat().st_size, limits.MAX_MEMORY_BYTES)
        if size > limit:
            raise UsageError(
                f"{path} unpacks to {limits.in_units(size)}; the limit for it is "
                f"{limits.in_units(limit)}. Save it with `np.savez`, or as HDF5 if it is large."
            )
        with np.load(path, allow_pickle=False) as saved:
            return {key: saved[key] for key in saved.files}
    except UsageError:
        raise
    except (zipfile.BadZipFile, ValueError, MemoryError, *DECOMPRESSION_ERRORS) as error:
        if "Object arrays" in str(error) or "Python objects" in str(error):
            raise UsageError(
                f"{path} holds Python objects, and loading those could run code. Save text with "
                "`.astype(str)`, and pad arrays to one shape."
            ) from error
        raise damaged(path, error) from error
