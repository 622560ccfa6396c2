"""Telling apart why a data file cannot be read, since schedulers retry on 1 and give up on 2."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from fedtrain.core.errors import FedtrainError, StorageError, UsageError
from fedtrain.core.retries import is_storage_failure

_Result = TypeVar("_Result")
_CHUNK_BYTES = 1 << 20
_MOST_CHUNKS_PROBED = 1024


class DamagedFileError(UsageError):
    """The storage delivered the file, and its bytes make no sense."""


class DataChangedError(FedtrainError):
    """A file is no longer the one that the job began with."""


def damaged(path: Path | str, cause: object) -> DamagedFileError:
    return DamagedFileError(f"{path} is damaged or cut short ({cause}). Copy or download it again.")


def changed(path: Path | str, how: str = "has changed") -> DataChangedError:
    return DataChangedError(
        f"{path} {how} since this job first read it, so the job stops before it uses the change. "
        "If the content is as it was, or once you have put it back, run the same command again. "
        "Other data needs a new --exp_name, perhaps with --init_from."
    )


def storage_failed(path: object, cause: object) -> StorageError:
    return StorageError(
        f"Cannot read {path}: {cause}. The fault is in the disk or the mount, and may pass. "
        "Run the same command again."
    )


def unreadable(path: object, error: OSError) -> FedtrainError:
    """Returns our error for one of the operating system's."""
    if isinstance(error, FedtrainError):
        return error
    path, cause = error.filename or path, error.strerror or error
    if is_storage_failure(error):
        return storage_failed(path, cause)
    return UsageError(f"Cannot read {path}: {cause}. Check the path, and that you may read it.")


def confirming_damage(path: Path, read: Callable[[], _Result]) -> _Result:
    """Calls `read`, and believes that the file is damaged only if a second call says so too.

    SQLite, HDF5, NumPy and zipfile each report some failures of the disk as bad content.
    """
    try:
        return read()
    except DamagedFileError:
        probe(path)
    return read()


def probe(path: Path) -> None:
    """Raises an error if the operating system cannot deliver the file's bytes."""
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, max(_CHUNK_BYTES, size // _MOST_CHUNKS_PROBED)):
                file.seek(offset)
                file.read(_CHUNK_BYTES)
    except OSError as error:
        raise unreadable(path, error) from error
