"""A run folder, on a disk or in a bucket."""

import abc
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from fedtrain.core.errors import UsageError

Content = bytes | memoryview

# Each name with the file's content in pieces, or with the name of a file that has that content.
MoreFiles = Iterable[tuple[str, Sequence[Content] | str]]

QUARANTINE = "quarantine"

# One slash is enough, because pathlib turns s3://bucket into s3:/bucket.
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):(/+)(.*)", re.DOTALL)


class Entry(NamedTuple):
    kind: Literal["file", "folder", "symbolic link", "special file"]
    size: int = 0


class RunFolder(abc.ABC):
    """Names are relative to the folder, with `/` between their parts. Failures are OSErrors."""

    is_local: bool

    def __init__(self, root: str, absolute: str | None = None) -> None:
        self._root, self._absolute = root, absolute or root

    def __str__(self) -> str:
        return self._root

    def location(self, name: str = "") -> str:
        """Returns an entry's path or URL as the user gave it, for messages."""
        return f"{self._root.rstrip('/')}/{name}" if name else self._root

    def path(self, name: str = "") -> str:
        """Returns an entry's absolute path or URL, which holds if the working directory changes."""
        return f"{self._absolute.rstrip('/')}/{name}" if name else self._absolute

    def names(self, name: str = "") -> Sequence[str]:
        """Returns the names in a folder at one moment. `list` may miss those of a busy one."""
        return [*self.list(name)]

    @abc.abstractmethod
    def entry(self, name: str) -> Entry | None:
        """Returns what has this name, if anything. A link is not followed."""

    @abc.abstractmethod
    def list(self, name: str = "") -> dict[str, Entry]:
        """Returns what a folder holds just now: nothing, if there is no such folder."""

    @abc.abstractmethod
    def read(self, name: str, limit: int | None = None) -> bytes:
        """Returns a file's content, or its first `limit` bytes."""

    @abc.abstractmethod
    def modified_at(self, name: str) -> float:
        """Returns when a file was last written, as `time.time` would give it."""

    @abc.abstractmethod
    def read_exactly(self, name: str, size: int) -> Content:
        """Reads a plain file that `list` showed with this size."""

    @abc.abstractmethod
    def read_range(self, name: str, start: int, size: int) -> Content:
        """Reads some bytes, one at least, of a plain file that `list` showed to have them."""

    @abc.abstractmethod
    def write(self, name: str, content: Content) -> None:
        """Makes or replaces a file, all at once."""

    @abc.abstractmethod
    def create(self, name: str, content: bytes) -> None:
        """Makes a file. Of several jobs that try, all but one get FileExistsError."""

    @abc.abstractmethod
    def remove(self, name: str) -> None:
        """Removes a file, if it is there."""

    @abc.abstractmethod
    def commit(
        self,
        name: str,
        files: Mapping[str, Sequence[Content]],
        seal: tuple[str, Callable[[], bytes]],
        guard: Callable[[], None],
        more: MoreFiles | None = None,
    ) -> None:
        """Durably makes a new folder, which has its `seal` file only if it has all of `files`.

        `guard` is called first, and again just before the step that completes it. The seal is
        made only after `more` has run out.
        """

    @abc.abstractmethod
    def discard(self, name: str, seal_name: str) -> None:
        """Deletes a folder that `commit` made, so that a part of it never passes for the whole."""

    @abc.abstractmethod
    def move(self, name: str, new_name: str) -> None:
        """Moves a file, a link or a folder."""

    @abc.abstractmethod
    def clear_leftovers(self, *, unfinished_writes: bool) -> None:
        """Finishes earlier deletions and, if asked, deletes what interrupted writes left."""

    def set_aside(self, name: str) -> str:
        """Moves an entry into the quarantine folder, and returns where it now is."""
        taken, new_name, count = self.list(QUARANTINE), name, 1
        while new_name in taken:
            count += 1
            new_name = f"{name}.{count}"
        self.move(name, f"{QUARANTINE}/{new_name}")
        return self.location(f"{QUARANTINE}/{new_name}")


Location = str | os.PathLike[str] | RunFolder


def open_folder(location: Location, *names: str) -> RunFolder:
    """Returns the folder at a path or URL, or the one at `names` below it. Creates nothing."""
    if isinstance(location, RunFolder) and not names:
        return location
    text = str(location) if isinstance(location, RunFolder) else os.fspath(location)
    url = _URL.fullmatch(text)
    scheme = url[1].lower() if url else "file"
    if scheme == "file":
        from fedtrain.storage.local_folder import LocalFolder

        if not text:
            raise UsageError("The folder's path is empty. Use . for the current folder.")
        root = os.path.join("/" + url[3] if url else os.path.expanduser(text), *names)
        if isinstance(location, RunFolder):
            return LocalFolder(root, os.path.join(location.path(), *names))
        return LocalFolder(root)

    from fedtrain.storage.bucket_folder import BucketFolder

    parts = "/".join((url[3] if url else "", *names)).split("/")
    return BucketFolder(scheme, "/".join(part for part in parts if part))


def split_location(location: Location) -> tuple[RunFolder, str]:
    """Returns the folder that holds a path or URL, and its name there."""
    folder = open_folder(location)
    text = str(folder)
    if folder.is_local:
        is_relative_name = os.path.basename(text.rstrip("/")) in (".", "..")
        parent, name = os.path.split(
            os.path.abspath(text) if is_relative_name else text.rstrip("/")
        )
        return open_folder(parent or "."), name
    parent, _, name = text.rpartition("/")
    return open_folder(parent), name
