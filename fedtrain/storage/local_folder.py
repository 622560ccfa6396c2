"""A run folder on a file system, where a rename is the step that cannot be half done."""

import concurrent.futures
import contextlib
import errno
import os
import re
import secrets
import shutil
import stat
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from fedtrain.storage.folder import Content, Entry, MoreFiles, RunFolder

_UNFINISHED = ".fedtrain-new-"
_DISCARDED = ".fedtrain-old-"
_STRIDE_BYTES = 8 * 2**20


class LocalFolder(RunFolder):
    is_local = True

    def __init__(self, root: str, absolute: str | None = None) -> None:
        # Joined, not normalised: `..` after a symbolic link is not the folder that it seems.
        super().__init__(root, absolute or str(Path(root).absolute()))
        self._discarded: set[str] | None = None  # Known once the folder has been listed.

    def names(self, name: str = "") -> Sequence[str]:
        try:
            return os.listdir(self.path(name))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def list(self, name: str = "") -> dict[str, Entry]:
        entries = {item: self.entry(os.path.join(name, item)) for item in self.names(name)}
        return {item: entry for item, entry in entries.items() if entry}

    def entry(self, name: str) -> Entry | None:
        try:
            status = os.lstat(self.path(name))
        except (FileNotFoundError, NotADirectoryError):
            return None
        if stat.S_ISREG(status.st_mode):
            return Entry("file", status.st_size)
        if stat.S_ISDIR(status.st_mode):
            return Entry("folder")
        return Entry("symbolic link" if stat.S_ISLNK(status.st_mode) else "special file")

    def read(self, name: str, limit: int | None = None) -> bytes:
        with open(self.path(name), "rb") as file:
            return file.read(limit)

    def modified_at(self, name: str) -> float:
        return os.stat(self.path(name)).st_mtime

    def read_exactly(self, name: str, size: int) -> Content:
        return self.read_range(name, 0, size)

    def read_range(self, name: str, start: int, size: int) -> Content:
        content = np.empty(size, np.uint8).data  # NumPy asks for huge pages, which fill faster.
        descriptor = os.open(self.path(name), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        with open(descriptor, "rb") as file:
            file.seek(start)
            if file.readinto(content) != size:
                raise OSError(errno.EIO, "The file changed while it was read", self.path(name))
        return content

    def write(self, name: str, content: Content) -> None:
        with self._replacing(name) as temporary:
            write_durably(temporary, content)

    def create(self, name: str, content: bytes) -> None:
        write_durably(self.path(name), content)

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self.path(name))

    def commit(
        self,
        name: str,
        files: Mapping[str, Sequence[Content]],
        seal: tuple[str, Callable[[], bytes]],
        guard: Callable[[], None],
        more: MoreFiles | None = None,
    ) -> None:
        guard()
        if self.entry(name):
            raise FileExistsError(errno.EEXIST, "A checkpoint is never replaced", self.path(name))
        with self._replacing(name) as temporary, concurrent.futures.ThreadPoolExecutor(1) as pool:
            # Digests are worked out while the disk is busy.
            sealed = pool.submit(seal[1]).result if more is None else seal[1]
            os.mkdir(temporary)
            for file, parts in files.items():
                write_durably(os.path.join(temporary, file), *parts)
            for file, content in more or ():
                if isinstance(content, str):
                    self._share(content, os.path.join(temporary, file))
                else:
                    write_durably(os.path.join(temporary, file), *content)
            write_durably(os.path.join(temporary, seal[0]), sealed())
            force_to_disk(temporary)
            guard()
        force_to_disk(self.path())

    def _share(self, name: str, path: str) -> None:
        try:
            os.link(self.path(name), path)
        except OSError:  # No hard links here, too many, or the file is another user's.
            shutil.copyfile(self.path(name), path)
            force_to_disk(path)

    def discard(self, name: str, seal_name: str) -> None:
        new_name = _DISCARDED + secrets.token_hex(8)
        os.rename(self.path(name), self.path(new_name))
        if self._discarded is not None:
            self._discarded.add(new_name)

    def move(self, name: str, new_name: str) -> None:
        make_folders(os.path.dirname(self.path(new_name)))
        os.rename(self.path(name), self.path(new_name))

    def clear_leftovers(self, *, unfinished_writes: bool) -> None:
        if unfinished_writes or self._discarded is None:
            prefixes = f"{_DISCARDED}|{_UNFINISHED}" if unfinished_writes else _DISCARDED
            ours = re.compile(f"({prefixes})[0-9a-f]{{16}}".replace(".", r"\."))
            self._discarded = set(filter(ours.fullmatch, os.listdir(self.path())))
        failure = None
        for name in sorted(self._discarded):
            try:
                with contextlib.suppress(FileNotFoundError):
                    _delete(self.path(name))
                self._discarded.remove(name)
            except OSError as error:  # One busy folder must not make the others pile up.
                failure = error
        if failure:
            raise failure

    @contextlib.contextmanager
    def _replacing(self, name: str) -> Iterator[str]:
        """Yields a temporary path, which gets the real name if the block succeeds."""
        target = self.path(name)
        make_folders(os.path.dirname(target))
        temporary = self.path(_UNFINISHED + secrets.token_hex(8))
        try:
            yield temporary
            os.rename(temporary, target)
        except BaseException:
            with contextlib.suppress(OSError):
                _delete(temporary)
            raise


def make_folders(path: str) -> list[str]:
    """Durably makes a folder and its parents. Returns those that were missing, deepest first."""
    missing = []
    path = os.path.abspath(path)
    while not os.path.lexists(path):
        missing.append(path)
        path = os.path.dirname(path)
    for folder in reversed(missing):
        os.makedirs(folder, exist_ok=True)
        force_to_disk(os.path.dirname(folder))
    return missing


def write_durably(path: str, *parts: Content) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    try:
        written = 0
        for part in parts:
            rest = memoryview(part)
            while rest:
                count = os.write(descriptor, rest[:_STRIDE_BYTES])
                rest, written = rest[count:], written + count
                if count == _STRIDE_BYTES and hasattr(os, "posix_fadvise"):
                    # Sets the disk to work now, and frees the cache of what it has taken.
                    os.posix_fadvise(descriptor, 0, written, os.POSIX_FADV_DONTNEED)
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def force_to_disk(path: str | Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some mounts cannot sync a folder, or anything at all.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise
    finally:
        os.close(descriptor)


def _delete(path: str) -> None:
    if stat.S_ISDIR(os.lstat(path).st_mode):
        shutil.rmtree(path)
    else:
        os.unlink(path)
