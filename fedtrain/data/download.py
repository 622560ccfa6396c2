"""Fetching one file, with a progress bar, further attempts and a check of its hash."""

import contextlib
import hashlib
import http.client
import logging
import urllib.error
import urllib.request
from collections.abc import Iterator
from http import HTTPStatus
from pathlib import Path
from typing import Any

from tqdm import tqdm

from fedtrain.core.errors import StorageError, UsageError
from fedtrain.core.retries import retry

_log = logging.getLogger(__name__)

_RETRY_DELAYS_SECS = (1.0, 2.0)
_TIMEOUT_SECS = 60
_CHUNK_BYTES = 1 << 20
_PASSING_STATUSES = (
    HTTPStatus.REQUEST_TIMEOUT,
    HTTPStatus.TOO_MANY_REQUESTS,
    HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE,
)


def download(url: str, target: Path, digest: str | None, *, is_mirror: bool) -> None:
    """Writes `url` to `target`. `digest` is the expected hash, as `sha256:<hex>`, if known."""
    _log.info("Downloading %s", url)
    algorithm, _, expected = (digest or "sha256:").partition(":")
    transfer = _Transfer(url, target, algorithm, is_checked=bool(expected))
    try:
        retry(
            transfer.attempt,
            transfer.pauses(),
            may_pass=lambda error: isinstance(error, _SourceError) and error.may_pass,
            describe=lambda error: f"The download failed ({error})",
        )
    except _SourceError as error:
        is_mistake = is_mirror and error.is_wrong_address
        fix = "Correct --data_mirror" if is_mistake else "Check the network, or pass --data_mirror"
        raise (UsageError if is_mistake else StorageError)(
            f"Cannot download {url}: {error}. {fix}, or fetch the file elsewhere and give its "
            "path as --data."
        ) from error
    if expected and (found := transfer.hash.hexdigest()) != expected:
        raise StorageError(
            f"{url} has the {algorithm} hash {found}, not {expected}, so it was not kept. "
            "Try again, or pass another --data_mirror."
        )


class _SourceError(Exception):
    """A failure on the way here. Those of writing the file are `OSError`s, as are TLS's."""

    def __init__(self, error: Exception) -> None:
        reason = error.reason if isinstance(error, urllib.error.URLError) else error
        super().__init__(reason)
        if isinstance(error, urllib.error.HTTPError):
            self.is_wrong_address = error.code in (HTTPStatus.NOT_FOUND, HTTPStatus.GONE)
            self.may_pass = error.code >= 500 or error.code in _PASSING_STATUSES
        else:
            mistakes = FileNotFoundError | NotADirectoryError | http.client.InvalidURL
            # urllib gives text as the reason for an address that it cannot use.
            self.is_wrong_address = isinstance(reason, mistakes | str) or type(reason) is ValueError
            self.may_pass = not self.is_wrong_address


@contextlib.contextmanager
def _from_the_source() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise _SourceError(error) from error


class _Transfer:
    """Each attempt goes on from the byte that the last one reached, if the server allows."""

    def __init__(self, url: str, target: Path, algorithm: str, is_checked: bool) -> None:
        self._url, self._target, self._is_checked = url, target, is_checked
        self._empty_hash = hashlib.new(algorithm, usedforsecurity=False)
        self.hash = self._empty_hash.copy()
        self._reached = 0
        self._version: str | None = None
        self._has_resumed = False

    def pauses(self) -> Iterator[float]:
        """A large file may break off many times, so an attempt that got further does not count."""
        used = furthest = 0
        while used < len(_RETRY_DELAYS_SECS):
            yield _RETRY_DELAYS_SECS[used]
            used = 0 if self._has_resumed and self._reached > furthest else used + 1
            furthest = max(furthest, self._reached)

    def attempt(self) -> None:
        with _from_the_source():
            response = self._ask()
        with response, self._target.open("ab" if self._reached else "wb") as file:
            rest = int(response.headers.get("Content-Length") or 0)
            size = self._reached + rest if rest else None
            shown: Any = {"desc": self._target.name, "unit": "B", "unit_scale": True}
            with tqdm(total=size, initial=self._reached, disable=None, **shown) as bar:
                for chunk in _chunks(response):
                    self._reached += file.write(chunk)
                    self.hash.update(chunk)
                    bar.update(len(chunk))
        if size and self._reached < size:
            raise _SourceError(EOFError(f"it ended after {self._reached:,} of {size:,} bytes"))

    def _ask(self) -> Any:
        headers = {}
        # Without a hash or a version, pieces of two different files could be joined unnoticed.
        if self._reached and (self._version or self._is_checked):
            headers["Range"] = f"bytes={self._reached}-"
            headers.update({"If-Range": self._version} if self._version else {})
        try:
            request = urllib.request.Request(self._url, headers=headers)
            response = urllib.request.urlopen(request, timeout=_TIMEOUT_SECS)
        except urllib.error.HTTPError as error:
            if error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                self._start_over()
            raise
        self._has_resumed = response.status == HTTPStatus.PARTIAL_CONTENT
        if not self._has_resumed:
            self._start_over()
            tag = response.headers.get("ETag", "")
            self._version = tag if tag.startswith('"') else response.headers.get("Last-Modified")
        elif not response.headers.get("Content-Range", "").startswith(f"bytes {self._reached}-"):
            response.close()
            self._start_over()
            raise ConnectionError("the server sent another part of the file")
        return response

    def _start_over(self) -> None:
        self._reached, self.hash = 0, self._empty_hash.copy()


def _chunks(response: Any) -> Iterator[bytes]:
    with _from_the_source():
        # Unlike `read`, this hands over what came before a break.
        while chunk := response.read1(_CHUNK_BYTES):
            yield chunk
