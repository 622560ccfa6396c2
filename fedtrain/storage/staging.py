"""Temporary folders that outlive no job for long, and files that are replaced all or not at all."""

import contextlib
import errno
import json
import os
import re
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import xxhash

from fedtrain.core.errors import StorageError
from fedtrain.storage.folder import RunFolder
from fedtrain.storage.local_folder import make_folders, write_durably
from fedtrain.storage.lock import process_table

_SCRATCH = re.compile(r"\.fedtrain-tmp-([0-9a-f]{8})-([0-9]+)-\w{8}")
_JOURNAL = "journal.json"
_ABANDONED_AFTER_SECS = 24 * 3600  # For another machine's, whose processes we cannot see.
_NO_ROOM = [os.strerror(number) for number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]

# By name: the bytes, a file of them, or None to delete.
Contents = Mapping[str, bytes | Path | None]


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yields an empty folder inside the system's temporary one."""
    parent = tempfile.gettempdir()
    try:
        clear_abandoned(parent)
        with _scratch_in(parent) as scratch:
            yield scratch
    except StorageError:
        raise
    except Exception as error:  # HDF5 and TensorFlow have classes of their own for a full disk.
        if cause := next((text for text in _NO_ROOM if text in str(error)), None):
            raise StorageError(
                f"Could not write in the temporary folder {parent}: {cause}. Free some space "
                "there or set TMPDIR to another folder, then run the same command again."
            ) from error
        raise


def clear_abandoned(parent: str) -> None:
    """Takes back what killed commands left half replaced here, and deletes their scratch."""
    with contextlib.suppress(OSError):
        for found in filter(None, map(_SCRATCH.fullmatch, os.listdir(parent))):
            path = Path(parent, found[0])
            status = path.lstat()
            has_died = found[1] == _system() and not os.path.exists(f"/proc/{found[2]}")
            is_old = time.time() - status.st_mtime > _ABANDONED_AFTER_SECS
            if status.st_uid == os.getuid() and not path.is_symlink() and (has_died or is_old):
                _undo_and_delete(path)


def replace_together(folder: RunFolder, contents: Contents) -> None:
    """Replaces files that the caller has claimed. The last is the one that readers look for.

    It is taken away first and put back last, so that even a kill never leaves a mix that loads.
    """
    try:
        (_on_a_disk if folder.is_local else _in_a_bucket)(folder, contents)
    except OSError as error:
        raise StorageError(
            f"Could not write {folder.location([*contents][-1])}: {error.strerror or error}. Free "
            "some space or restore access, then run the same command again."
        ) from error


def _on_a_disk(folder: RunFolder, contents: Contents) -> None:
    make_folders(folder.path())
    with _scratch_in(folder.path()) as scratch:
        inodes = {}
        for number, (name, content) in enumerate(contents.items()):
            new = scratch / f"new-{number}"
            if content is not None:
                write_durably(str(new), _bytes(content))
            inodes[name] = None if content is None else new.stat().st_ino
        write_durably(str(scratch / _JOURNAL), json.dumps(inodes).encode())
        targets = [Path(folder.path(name)) for name in contents]
        for number, target in reversed([*enumerate(targets)]):
            with contextlib.suppress(FileNotFoundError):
                os.rename(target, scratch / f"old-{number}")
        for number, (target, inode) in enumerate(zip(targets, inodes.values(), strict=True)):
            if inode is not None:
                make_folders(str(target.parent))
                os.rename(scratch / f"new-{number}", target)
        os.unlink(scratch / _JOURNAL)


def _in_a_bucket(folder: RunFolder, contents: Contents) -> None:
    """Uploads everything first, since what follows is only copying on the server."""
    staged = {
        n: f".fedtrain-new-{secrets.token_hex(8)}" for n in contents if contents[n] is not None
    }
    try:
        for name, temporary in staged.items():
            folder.write(temporary, _bytes(contents[name] or b""))
        for name in reversed([*contents]):
            folder.remove(name)
        for name, temporary in staged.items():
            folder.move(temporary, name)
    except BaseException:
        with contextlib.suppress(OSError):
            for temporary in staged.values():
                folder.remove(temporary)
        raise


def _bytes(content: bytes | Path) -> bytes:
    return content if isinstance(content, bytes) else content.read_bytes()


@contextlib.contextmanager
def _scratch_in(parent: str) -> Iterator[Path]:
    scratch = Path(tempfile.mkdtemp(prefix=f".fedtrain-tmp-{_system()}-{os.getpid()}-", dir=parent))
    try:
        yield scratch
    finally:
        _undo_and_delete(scratch)


def _undo_and_delete(scratch: Path) -> None:
    """A journal is there only while files are being moved. It has the inode of each new one."""
    try:
        inodes = json.loads((scratch / _JOURNAL).read_bytes())
    except (FileNotFoundError, ValueError):
        inodes = {}
    for name, inode in reversed(inodes.items()):
        with contextlib.suppress(FileNotFoundError):
            if (scratch.parent / name).lstat().st_ino == inode:
                os.unlink(scratch.parent / name)
    for number, name in enumerate(inodes):
        old, target = scratch / f"old-{number}", scratch.parent / name
        if os.path.lexists(old) and not os.path.lexists(target):
            os.rename(old, target)
    with contextlib.suppress(OSError):
        for name in inodes:
            _remove_empty_folders(scratch.parent, name)
    shutil.rmtree(scratch, ignore_errors=True)


def _remove_empty_folders(top: Path, name: str) -> None:
    for folder in [*Path(name).parents][:-1]:
        if (top / folder).is_dir() and not os.listdir(top / folder):
            os.rmdir(top / folder)


def _system() -> str:
    """Returns a tag for this machine's processes. Without /proc it is random, and matches none."""
    return xxhash.xxh32_hexdigest((process_table() or secrets.token_hex(8)).encode())
