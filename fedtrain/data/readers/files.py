"""A file's bytes and text. fsspec decompresses a file, and chardet guesses its encoding."""

import gzip
import logging
import lzma
import re
import zlib
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO

import chardet

from fedtrain.core.errors import UsageError
from fedtrain.data import layout, limits
from fedtrain.data.failures import damaged

_log = logging.getLogger(__name__)

DECOMPRESSION_ERRORS = (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile)
# These serve only to tell the user what a misnamed file should be called.
_SUFFIX_BY_START = {b"\x1f\x8b": ".gz", b"BZh": ".bz2", b"\xfd7zXZ": ".xz", b"]\0\0": ".xz"}
# Given every encoding to choose from, chardet takes some Western tables for rarer ones.
_LIKELY_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1250", "cp1251", "cp1252", "cp932", "gb18030", "euc_jis_2004", "koi8-r", "cp866"),
)
_CHUNK_BYTES = 16 << 20


def open_unpacked(path: Path) -> AbstractContextManager[IO[bytes]]:
    """Opens a file, through a decompressor if its name ends in a suffix such as `.gz`."""
    # Here, so that the commands that read no data start quickly.
    import fsspec

    check_compression_suffix(path)
    # `fsspec.open` would take a path with `::` in it for a chain of URLs.
    return fsspec.core.OpenFile(
        fsspec.filesystem("file"), str(path.absolute()), compression="infer"
    )


def check_compression_suffix(path: Path) -> None:
    """Refuses a file whose name and content disagree about how it is compressed."""
    with path.open("rb") as file:
        start = file.read(8)
    right = next((s for magic, s in _SUFFIX_BY_START.items() if start.startswith(magic)), "")
    plain_name = layout.uncompressed(path).name
    given = path.name.removeprefix(plain_name)
    if not start or given.lower().replace(".lzma", ".xz") == right:  # One codec reads those two.
        return
    found = f"is compressed as a {right} file" if right else "is not compressed"
    claim = f"ends in {given}" if given else "does not say so"
    raise UsageError(f"{path} {found}, but its name {claim}. Rename it to {plain_name}{right}.")


def read_bytes(path: Path, ceiling: int) -> bytes:
    """Returns a file's uncompressed content.

    A file is refused if it holds over `ceiling` bytes, or expands far more than real data does.
    """
    size = path.stat().st_size
    limit = limits.expansion_limit(size, ceiling)
    chunks, total = [], 0
    try:
        with open_unpacked(path) as file:
            while size <= limit and total <= limit and (chunk := file.read(_CHUNK_BYTES)):
                chunks.append(chunk)
                total += len(chunk)
    except DECOMPRESSION_ERRORS as error:
        raise damaged(path, error) from error
    except OSError as error:
        if error.errno is not None:
            raise
        raise damaged(path, error) from error  # bz2 reports bad data as an OSError with no errno.
    if max(size, total) > limit:
        advice = (
            "Use Parquet, SQLite or HDF5." if limit == ceiling else "If it is sound, unpack it."
        )
        raise UsageError(f"{path} holds over {limits.in_units(limit)}, the limit for it. {advice}")
    return b"".join(chunks)


def read_text(path: Path, encoding: str | None, keeps_marks: bool = False) -> str:
    """Returns a file's text, with `\\n` for every kind of line end.

    `encoding` is the value of --encoding. Without one, the encoding is guessed. With
    `keeps_marks`, a U+FEFF after the start is part of the text.
    """
    # Some old programs pad a file with zeros, or end it with Ctrl-Z.
    text = _decode(read_bytes(path, limits.MAX_TEXT_BYTES), path, encoding).rstrip("\0\x1a")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise UsageError(
            f"{path}, row {line}: this is not text. Save the file again as UTF-8, or, if it is "
            "UTF-16, pass --encoding=utf-16-le or --encoding=utf-16-be."
        )
    if keeps_marks:
        return _with_plain_line_ends(text).removeprefix("\ufeff")
    # Where files were joined end to end, their byte-order marks turn up in the middle.
    return _with_plain_line_ends(text).replace("\ufeff", "")


def _with_plain_line_ends(text: str) -> str:
    return re.sub(r"\r\r?\n|\r", "\n", text)  # Python 2's csv module wrote CR CR LF on Windows.


def _decode(raw: bytes, path: Path, named: str | None) -> str:
    encoding = named or _guess_encoding(raw)
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(encoding, "replace")
        row = _with_plain_line_ends(before).count("\n") + 1
        source = "which --encoding names" if named else "which was the best guess"
        raise UsageError(
            f"{path}, row {row}: this is not valid {encoding}, {source}. Give the file's own "
            "encoding, as in --encoding=cp1252, or save it again as UTF-8. If the encoding is "
            "right, the file is damaged or cut short."
        ) from error
    if not named and not encoding.startswith("utf") and not text.isascii():
        _log.warning(
            "%s is not UTF-8, so it is read as %s, which is a guess. If letters come out wrong, "
            "name the right one with --encoding.",
            path,
            encoding,
        )
    return text


def _guess_encoding(raw: bytes) -> str:
    # All bytes count, because a table's first accent may be in its last row.
    found = chardet.detect(
        raw, max_bytes=len(raw) or 1, include_encodings=_LIKELY_ENCODINGS, compat_names=False
    )
    # chardet names none for text that it takes for binary: a header `BMI` starts like a bitmap.
    return found["encoding"] or "utf-8"
