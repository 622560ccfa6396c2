"""Unpacking archives into the cache, within size limits.

A folder appears in the cache only once it is complete, so a killed job never leaves half of one.
"""

import contextlib
import logging
import os
import shutil
import tarfile
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO

import filelock

from fedtrain.core.errors import FedtrainError, UsageError
from fedtrain.data import layout, limits
from fedtrain.data.fingerprints import digest_file
from fedtrain.data.readers.files import DECOMPRESSION_ERRORS, damaged, open_unpacked

_log = logging.getLogger(__name__)

_CHUNK_BYTES = 1 << 20


def needs_unpacking(path: Path) -> bool:
    """Whether this is an archive, or a compressed file that must be read out of order."""
    is_compressed = path.suffix.lower() in layout.COMPRESSIONS
    is_seekable_format = layout.kind_of(path) in layout.SEEKABLE_KINDS
    return path.is_file() and (_is_archive(path) or (is_compressed and is_seekable_format))


def unpacked(path: Path, cache: Path) -> Path:
    """Returns the folder in the cache that holds an archive's content.

    Many archives wrap everything in a single folder. That folder is then the one returned.
    """
    folder = cache / "unpacked" / f"{path.name}-{digest_file(path)[:16]}"
    with building(folder) as scratch:
        if scratch:
            unpack(path, scratch)
    while len(entries := layout.entries_of(folder)) == 1 and entries[0].is_dir():
        folder /= entries[0].name
    return folder


@contextlib.contextmanager
def building(folder: Path) -> Iterator[Path | None]:
    """Yields a scratch folder that becomes `folder` on success, or None if that exists.

    Jobs that start together take turns, so the work is done once.
    """
    if folder.is_dir():
        yield None
        return
    scratch = folder.with_name(f".{folder.name}.partial")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder.with_name(f".{folder.name}.lock")):
            if folder.is_dir():
                yield None
                return
            shutil.rmtree(scratch, ignore_errors=True)  # A killed job may have left one.
            scratch.mkdir()
            try:
                yield scratch
                _flush(scratch)
                scratch.rename(folder)
            finally:
                shutil.rmtree(scratch, ignore_errors=True)
    except OSError as error:
        raise FedtrainError(
            f"Cannot fill the cache at {folder}: {error.strerror or error}. "
            "Free some space, or choose another --data_cache_dir."
        ) from error


def unpack(path: Path, folder: Path) -> None:
    """Writes an archive's regular files, or a compressed file's content, into `folder`."""
    _log.info("Unpacking %s", path)
    limit = limits.expansion_limit(path.stat().st_size, limits.MAX_UNPACKED_BYTES)
    too_large = UsageError(
        f"{path} unpacks to over {limits.in_units(limit)} or {limits.MAX_ARCHIVE_MEMBERS:,} files, "
        "the limits for it. If it is sound, unpack it yourself and give that path."
    )
    written = 0
    try:
        for count, (name, size, stream) in enumerate(_members(path), 1):
            if written + size > limit or count > limits.MAX_ARCHIVE_MEMBERS:
                raise too_large
            with _target(folder, name, path).open("wb") as target:
                while chunk := stream.read(_CHUNK_BYTES):
                    written += target.write(chunk)
                    if written > limit:
                        raise too_large
    except (tarfile.TarError, zipfile.BadZipFile, RuntimeError, *DECOMPRESSION_ERRORS) as error:
        raise damaged(path, error) from error
    except OSError as error:
        if error.errno is not None:
            raise
        raise damaged(path, error) from error  # bz2 reports bad data as an OSError with no errno.


def _is_archive(path: Path) -> bool:
    return layout.suffix_of(path) in (".zip", ".tar", ".tgz")


def _members(path: Path) -> Iterator[tuple[str, int, IO[bytes]]]:
    """Yields the name, the stated size and the content of each file in an archive."""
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


def _target(folder: Path, name: str, archive: Path) -> Path:
    relative = PurePosixPath(name.replace("\\", "/"))
    if relative.is_absolute() or ".." in relative.parts:
        raise UsageError(
            f"{archive} holds {name!r}, which is outside its own folder. "
            "Pack it again with relative paths."
        )
    target = folder / relative
    target.parent.mkdir(parents=True, exist_ok=True)
    return target


def _flush(folder: Path) -> None:
    """Forces the files to disk, or a power cut could leave a finished folder of empty files."""
    for file in folder.rglob("*"):
        descriptor = os.open(file, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
