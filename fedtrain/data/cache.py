"""The folder for downloads and unpacked archives, which may hold other people's files too.

A set's folder appears only once it is complete, so a killed job never leaves half of one. Nothing
is ever deleted but scratch folders that carry our mark.
"""

import contextlib
import errno
import fcntl
import os
import shutil
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from fedtrain.core.errors import FedtrainError, StorageError, UsageError
from fedtrain.storage.local_folder import force_to_disk

_MARK = "fedtrain-scratch"  # A file that holds the name of the machine at work there.
_ABANDONED_AFTER_SECS = 3600
_ADVICE = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT), "Free some space"),
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), "Check that you may write there"),
}


def fill(folder: Path, write: Callable[[Path], None]) -> None:
    """Makes `folder`, unless it exists, from what `write` puts in the folder that it is given."""
    if folder.is_dir():
        return
    _check_is_free(folder)
    with _writing_to(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with _turn_at(folder) as is_locked:
            if folder.is_dir():
                return
            _clear_scratch(folder, lambda scratch: _is_abandoned(scratch, is_locked))
            try:
                _build(folder, write)
            except (OSError, FedtrainError):
                if not folder.is_dir():  # Otherwise a job that no lock held back was faster.
                    raise
            _clear_scratch(folder, lambda scratch: True)


@contextlib.contextmanager
def _writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except FedtrainError:
        raise
    except OSError as error:
        advice = _ADVICE.get(error.errno or 0, "Check the mount and run the same command again")
        raise StorageError(
            f"Cannot fill the cache at {folder}: {error.strerror or error}. "
            f"{advice}, or choose another --data_cache_dir."
        ) from error


def _check_is_free(folder: Path) -> None:
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise UsageError(
            f"{nearest} is in the way of the cache, which needs a folder of that name. "
            "Move it, or choose another --data_cache_dir."
        )


@contextlib.contextmanager
def _turn_at(folder: Path) -> Iterator[bool]:
    """Yields whether it got a lock. That only saves work, so a file system may do without."""
    with contextlib.ExitStack() as stack:
        try:
            flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
            descriptor = os.open(folder.with_name(f".{folder.name}.lock"), flags, 0o666)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            is_locked = True
        except OSError:
            is_locked = False
        yield is_locked


def _build(folder: Path, write: Callable[[Path], None]) -> None:
    scratch = Path(tempfile.mkdtemp(prefix=_scratch_prefix(folder), dir=folder.parent))
    try:
        (scratch / _MARK).write_text(socket.gethostname())
        content = scratch / folder.name
        content.mkdir()
        write(content)
        # Otherwise a power cut could leave a finished folder of empty files.
        for path in (*content.rglob("*"), content):
            force_to_disk(path)
        (scratch / _MARK).stat()  # It is gone if another job has begun to clear this folder.
        content.rename(folder)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _scratch_prefix(folder: Path) -> str:
    return f".{folder.name}.partial-"


def _clear_scratch(folder: Path, is_unused: Callable[[Path], bool]) -> None:
    """Deletes what killed jobs have left."""
    for scratch in folder.parent.iterdir():
        if scratch.name.startswith(_scratch_prefix(folder)) and not scratch.is_symlink():
            with contextlib.suppress(OSError):
                if (scratch / _MARK).is_file() and is_unused(scratch):
                    (scratch / _MARK).unlink()
                    shutil.rmtree(scratch)


def _is_abandoned(scratch: Path, is_locked: bool) -> bool:
    """Some file systems lock within one machine only, so elsewhere just the age can tell."""
    if is_locked and (scratch / _MARK).read_text() == socket.gethostname():
        return True
    last_write = max(path.stat().st_mtime for path in scratch.rglob("*"))
    return time.time() - last_write > _ABANDONED_AFTER_SECS
