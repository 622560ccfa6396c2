"""A file's bytes and text, whatever it was compressed or encoded with."""

import bz2
import codecs
import gzip
import logging
import lzma
import re
import zlib
from pathlib import Path
from typing import IO, Any

from fedtrain.core.errors import UsageError
from fedtrain.data import limits

_log = logging.getLogger(__name__)

DECOMPRESSION_ERRORS = (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile)
_OPENERS: list[tuple[re.Pattern[bytes], Any]] = [
    (re.compile(rb"\x1f\x8b"), gzip.open),
    (re.compile(rb"BZh\d(1AY&SY|\x17rE8P)"), bz2.open),
    (re.compile(rb"\xfd7zXZ|\]\x00\x00[\x00-\xff]{2}([\xff]{8}|[\x00-\xff]{5}\x00{3})"), lzma.open),
]
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_CHUNK_BYTES = 16 << 20


def open_unpacked(path: Path) -> IO[bytes]:
    """Opens a file, through its decompressor if its first bytes call for one."""
    with path.open("rb") as file:
        start = file.read(16)
    opener = next((opener for magic, opener in _OPENERS if magic.match(start)), open)
    return opener(path, "rb")


def read_bytes(path: Path, ceiling: int) -> bytes:
    """Returns a file's uncompressed content, unless it is over `ceiling` or suspiciously large."""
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
    if max(size, total) > limit:
        advice = (
            "Use Parquet, SQLite or HDF5." if limit == ceiling else "If it is sound, unpack it."
        )
        raise UsageError(f"{path} holds over {limits.in_units(limit)}, the limit for it. {advice}")
    return b"".join(chunks)


def read_text(path: Path) -> str:
    """Returns a file's text, with `\\n` for every kind of line end."""
    text = _decode(read_bytes(path, limits.MAX_TEXT_BYTES), path).rstrip("\0\x1a")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise UsageError(f"{path}, row {line}: this is not text. Save the file again, as UTF-8.")
    # Files that were joined keep their byte-order marks, and Python 2 wrote CR CR LF.
    return re.sub(r"\r\r?\n|\r", "\n", text).replace("\ufeff", "")


def damaged(path: Path | str, cause: object) -> UsageError:
    return UsageError(f"{path} is damaged or cut short ({cause}). Copy or download it again.")


def _decode(raw: bytes, path: Path) -> str:
    encoding = next((e for mark, e in _BYTE_ORDER_MARKS.items() if raw.startswith(mark)), None)
    start = raw[:2000]
    if encoding is None and start.count(0) > len(start) // 4:
        encoding = "utf-16-le" if start[1::2].count(0) > start[::2].count(0) else "utf-16-be"
    try:
        return raw.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        if encoding:
            raise damaged(path, f"it is not {encoding} throughout") from error
    encoding = _guess_encoding(raw)
    _log.warning("%s is not UTF-8, so it is read as %s.", path, encoding)
    if encoding != "cp1252":
        return raw.decode(encoding, "replace")
    # Byte by byte, because rows from Excel may have been added to a file that was UTF-8.
    escaped = raw.decode("utf-8", "surrogateescape")
    western = {0xDC00 + b: bytes([b]).decode("cp1252", "ignore") or chr(b) for b in range(128, 256)}
    return escaped.translate(western)


def _guess_encoding(raw: bytes) -> str:
    """Western text has its accents one or two at a time, and detectors often get it wrong."""
    sample = raw[: 1 << 20]
    runs = re.findall("[\udc80-\udcff]+", sample.decode("utf-8", "surrogateescape"))
    if 4 * sum(len(run) > 2 for run in runs) <= len(runs):
        return "cp1252"
    import charset_normalizer

    best = charset_normalizer.from_bytes(sample.rpartition(b"\n")[0] or sample).best()
    return best.encoding if best else "cp1252"
