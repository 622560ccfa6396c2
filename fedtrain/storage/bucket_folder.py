"""A run folder in an object store, where each object appears whole and there is no rename."""

import concurrent.futures
import contextlib
import errno
import importlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from fedtrain.core import retries
from fedtrain.core.errors import UsageError
from fedtrain.core.retries import retry
from fedtrain.storage.folder import Content, Entry, MoreFiles, RunFolder

# The scheme's package, its file system class, and our extra that installs it.
_STORES = {
    "s3": ("s3fs", "S3FileSystem", "s3"),
    "gs": ("gcsfs.core", "GCSFileSystem", "gcs"),
    "gcs": ("gcsfs.core", "GCSFileSystem", "gcs"),
}
_PART_BYTES = 16 * 2**20
_COPIES_AT_ONCE = 8


class BucketFolder(RunFolder):
    is_local = False

    def __init__(self, scheme: str, key: str) -> None:
        super().__init__(f"{scheme}://{key}")
        if scheme not in _STORES:
            raise UsageError(
                f"{self} cannot be used: a run lives on a disk, or at an s3:// or gs:// address."
            )
        if not key:
            raise UsageError(f"{self} names no bucket. Write {scheme}://BUCKET/FOLDER.")
        package, class_name, extra = _STORES[scheme]
        try:
            store = getattr(importlib.import_module(package), class_name)
        except ImportError:
            raise UsageError(
                f"{self} needs the {extra} extra ({package.partition('.')[0]}). "
                f'In the fedtrain folder, run: pip install ".[{extra}]"'
            ) from None
        # A cached listing would hide what another job, or a crash, has done.
        options: dict[str, Any] = {"use_listings_cache": False}
        if extra == "gcs" and os.environ.get("STORAGE_EMULATOR_HOST"):
            options["token"] = "anon"  # An emulator wants no credentials, so look for none.
        self._key = key
        with _as_os_error():
            self._store = store(**options)

    def list(self, name: str = "") -> dict[str, Entry]:
        prefix = self._path(name) + "/"
        try:
            with _as_os_error():
                found = self._store.ls(self._path(name), detail=True, refresh=True)
        except FileNotFoundError:
            return {}
        entries = {}
        for item in found:
            # Consoles and copying tools leave an empty object named after the folder itself.
            if item["name"].startswith(prefix) and (
                child := item["name"][len(prefix) :].strip("/")
            ):
                if item["type"] == "directory" or item["name"].endswith("/"):
                    entries[child] = Entry("folder")
                else:
                    entries.setdefault(child, Entry("file", int(item["size"])))
        return entries

    def entry(self, name: str) -> Entry | None:
        try:
            with _as_os_error():
                item = self._store.info(self._path(name))
        except FileNotFoundError:
            return None
        is_folder = item["type"] == "directory" or item["name"].endswith("/")
        return Entry("folder") if is_folder else Entry("file", int(item["size"]))

    def read(self, name: str, limit: int | None = None) -> bytes:
        with _as_os_error():
            return self._store.cat_file(self._path(name), end=limit)

    def modified_at(self, name: str) -> float:
        with _as_os_error():
            return self._store.modified(self._path(name)).timestamp()

    def read_exactly(self, name: str, size: int) -> Content:
        content = self.read(name)
        if len(content) != size:
            raise OSError(errno.EIO, "The object changed while it was read", self.location(name))
        return content

    def read_range(self, name: str, start: int, size: int) -> Content:
        with _as_os_error():
            content = self._store.cat_file(self._path(name), start=start, end=start + size)
        if len(content) != size:
            raise OSError(errno.EIO, "The object changed while it was read", self.location(name))
        return content

    def write(self, name: str, content: Content) -> None:
        self._write(name, [content])

    def _write(self, name: str, pieces: Sequence[Content]) -> None:
        with _as_os_error():
            if sum(map(len, pieces)) <= _PART_BYTES:
                self._store.pipe_file(self._path(name), b"".join(pieces))
                return
            # In parts, so that the library never holds a second copy of a large state.
            file = self._store.open(self._path(name), "wb", block_size=_PART_BYTES)
            try:
                for piece in pieces:
                    for start in range(0, len(piece), _PART_BYTES):
                        file.write(piece[start : start + _PART_BYTES])
            except BaseException:
                with contextlib.suppress(Exception):
                    file.discard()
                file.closed = True  # Closing would publish the parts sent so far.
                raise
            file.close()

    def create(self, name: str, content: bytes) -> None:
        def attempt() -> None:
            with _as_os_error():
                self._store.pipe_file(self._path(name), content, mode="create")

        try:
            # 409 means that another conditional write was under way, and may yet fail.
            retry(attempt, retries.RETRY_DELAYS_SECS, lambda e: _http_status(e) == 409, str)
        except OSError as error:
            if _http_status(error) == 412:
                raise FileExistsError(errno.EEXIST, str(error), self.location(name)) from error
            raise

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError), _as_os_error():
            self._store.rm_file(self._path(name))

    def commit(
        self,
        name: str,
        files: Mapping[str, Sequence[Content]],
        seal: tuple[str, Callable[[], bytes]],
        guard: Callable[[], None],
        more: MoreFiles | None = None,
    ) -> None:
        guard()
        if seal[0] in self.list(name):
            raise FileExistsError(
                errno.EEXIST, "A checkpoint is never replaced", self.location(name)
            )
        for file, parts in files.items():
            self._write(f"{name}/{file}", parts)
        with concurrent.futures.ThreadPoolExecutor(_COPIES_AT_ONCE) as pool:
            copies = []
            for file, content in more or ():
                if isinstance(content, str):
                    copies.append(pool.submit(self._share, content, f"{name}/{file}"))
                else:
                    self._write(f"{name}/{file}", content)
            for copy in copies:
                copy.result()
        sealed = seal[1]()
        guard()
        self.write(f"{name}/{seal[0]}", sealed)

    def _share(self, name: str, new_name: str) -> None:
        try:
            with _as_os_error():
                self._store.cp_file(self._path(name), self._path(new_name))
        except OSError:  # Not every server copies.
            self.write(new_name, self.read(name))

    def discard(self, name: str, seal_name: str) -> None:
        for file in sorted(self.list(name), key=lambda file: file != seal_name):
            self.remove(f"{name}/{file}")
        self._remove_marker(name)

    def move(self, name: str, new_name: str) -> None:
        with _as_os_error():
            paths = [path for path in self._store.find(self._path(name)) if path[-1] != "/"]
            for path in paths:
                self._store.cp_file(path, self._path(new_name) + path[len(self._path(name)) :])
            for path in paths:
                self._store.rm_file(path)
        if paths != [self._path(name)]:
            self._remove_marker(name)

    def _remove_marker(self, name: str) -> None:
        """Consoles and FUSE mounts make an empty object, `name/`, that keeps a folder listed."""
        bucket, _, key = f"{self._path(name)}/".partition("/")
        with contextlib.suppress(FileNotFoundError), _as_os_error():
            if hasattr(self._store, "call_s3"):  # The libraries' own calls strip the slash.
                self._store.call_s3("delete_object", Bucket=bucket, Key=key)
            else:
                self._store.call("DELETE", "b/{}/o/{}", bucket, key)

    def clear_leftovers(self, *, unfinished_writes: bool) -> None:
        """There are no temporary names here: what a crash leaves is a checkpoint with no seal."""

    def _path(self, name: str) -> str:
        return f"{self._key}/{name}" if name else self._key


def _http_status(error: BaseException | None) -> int | None:
    """Finds the server's answer among the errors that the store's library has wrapped."""
    while error is not None:
        response = getattr(error, "response", None)
        if isinstance(response, dict):
            return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        if isinstance(status := getattr(error, "code", None), int):
            return status
        error = error.__cause__ or error.__context__
    return None


@contextlib.contextmanager
def _as_os_error() -> Iterator[None]:
    """The stores' libraries have their own classes for missing credentials, timeouts and so on."""
    try:
        yield
    except OSError:
        raise
    except Exception as error:
        raise OSError(f"{type(error).__name__}: {error}") from error
