"""Unpacking archives into the cache, within size limits."""

import contextlib
import logging
import tarfile
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from fedtrain.core.errors import UsageError
from fedtrain.core.retries import is_storage_failure
from fedtrain.data import cache, layout, limits
from fedtrain.data.failures import changed, confirming_damage, damaged, unreadable
from fedtrain.data.fingerprints import digest_file
from fedtrain.data.readers.files import DECOMPRESSION_ERRORS, open_unpacked

_log = logging.getLogger(__name__)

_CHUNK_BYTES = 1 << 20


def needs_unpacking(path: Path) -> bool:
    """Whether this is an archive, or a compressed file that must be read out of order."""
    is_compressed = path.suffix.lower() in layout.COMPRESSIONS
    is_seekable_format = layout.kind_of(path) in layout.SEEKABLE_KINDS
    return path.is_file() and (_is_archive(path) or (is_compressed and is_seekable_format))


def unpacked(path: Path, cache_dir: Path) -> Path:
    """Returns the folder in the cache that holds an archive's content.

    Many archives wrap everything in a single folder. That folder is then the one returned.
    """
    digest = digest_file(path)

    def write(scratch: Path) -> None:
        unpack(path, scratch)
        if digest_file(path) != digest:  # Later jobs would get other content under this digest.
            raise changed(path)

    folder = cache_dir / "unpacked" / f"{path.name}-{digest[:16]}"
    cache.fill(folder, write)
    while len(entries := layout.entries_of(folder)) == 1 and entries[0].is_dir():
        folder /= entries[0].name
    return folder


def unpack(path: Path, folder: Path) -> None:
    """Writes an archive's regular files, or a compressed file's content, into `folder`."""
    _log.info("Unpacking %s", path)
    confirming_damage(path, lambda: _unpack(path, folder))


def _unpack(path: Path, folder: Path) -> None:
    limit = limits.expansion_limit(path.stat().st_size, limits.MAX_UNPACKED_BYTES)
    too_large = UsageError(
        f"{path} unpacks to over {limits.in_units(limit)} or {limits.MAX_ARCHIVE_MEMBERS:,} files, "
        "the limits for it. If it is sound, unpack it yourself and give that path."
    )
    written = 0
    for count, (name, size, stream) in enumerate(_members(path), 1):
        if written + size > limit or count > limits.MAX_ARCHIVE_MEMBERS:
            raise too_large
        with _create(folder, name, path) as target:
            for chunk in _chunks(stream, path):
                written += target.write(chunk)
                if written > limit:
                    raise too_large


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Keeps the archive's faults apart from the cache's, which the same loop may meet."""
    try:
        yield
    except (tarfile.TarError, zipfile.BadZipFile, RuntimeError, *DECOMPRESSION_ERRORS) as error:
        raise damaged(path, error) from error
    except OSError as error:
        if is_storage_failure(error):
            raise unreadable(path, error) from error
        raise damaged(path, error) from error  # Bad data gets this class from bz2, or from a seek.


def _chunks(stream: IO[bytes], path: Path) -> Iterator[bytes]:
    with _reading(path):
        while chunk := stream.read(_CHUNK_BYTES):
            yield chunk


def _is_archive(path: Path) -> bool:
    return layout.suffix_of(path) in (".zip", ".tar", ".tgz")


def _members(path: Path) -> Iterator[tuple[str, int, IO[bytes]]]:
    """Yields the name, the stated size and the content of each file in an archive."""
    with _reading(path):
        if path.suffix.lower() == ".zip":
            with zipfile.ZipFile(path) as archive:
                for info in archive.infolist():
                    if not info.filename.endswith(("/", "\\")):
                        with archive.open(info) as stream:
                            yield info.filename, info.file_size, stream
        elif _is_archive(path):
            with tarfile.open(path) as tar:
                for member in tar:
                    if member.issym():
                        _log.warning("%s: left out the link %s.", path, member.name)
                    elif content := tar.extractfile(member):
                        yield member.name, member.size, content
        else:
            with open_unpacked(path) as stream:
                yield path.stem, 0, stream


def _create(folder: Path, name: str, archive: Path) -> IO[bytes]:
    relative = PurePosixPath(name.replace("\\", "/"))
    if relative.is_absolute() or ".." in relative.parts:
        raise UsageError(
            f"{archive} holds {name!r}, which is outside its own folder. "
            "Pack it again with relative paths."
        )
    target = folder / relative
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        return target.open("wb")
    except (FileExistsError, NotADirectoryError, IsADirectoryError) as error:
        raise UsageError(
            f"{archive} has a file and a folder of one name, at {name!r}. Pack it again with one."
        ) from error
