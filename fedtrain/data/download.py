"""Fetching one file, with a progress bar and a check of its hash."""

import hashlib
import http.client
import logging
import urllib.error
import urllib.request
from pathlib import Path

from fedtrain.core.errors import FedtrainError
from fedtrain.core.retries import retry

_log = logging.getLogger(__name__)

_RETRY_DELAYS_SECS = (1.0, 2.0)
_NETWORK_ERRORS = (urllib.error.URLError, http.client.HTTPException, ConnectionError, TimeoutError)
_TIMEOUT_SECS = 60
_CHUNK_BYTES = 1 << 20


def download(url: str, target: Path, digest: str | None) -> None:
    """Writes `url` to `target`. `digest` is the expected hash, as `sha256:<hex>`, if known."""
    _log.info("Downloading %s", url)
    algorithm, _, expected = (digest or "sha256:").partition(":")
    try:
        found = retry(
            lambda: _fetch(url, target, algorithm),
            _RETRY_DELAYS_SECS,
            may_pass=_may_pass,
            describe=lambda error: f"The download failed ({_reason(error)})",
        )
    except _NETWORK_ERRORS as error:
        raise FedtrainError(
            f"Cannot download {url}: {_reason(error)}. Check the network, or pass "
            "--data_mirror, or fetch the file elsewhere and give its path as --data."
        ) from error
    if expected and found != expected:
        raise FedtrainError(
            f"{url} has the {algorithm} hash {found}, not {expected}, so it was not kept. "
            "Try again, or pass another --data_mirror."
        )


def _may_pass(error: Exception) -> bool:
    """A busy or failing server may recover, but asking again will not bring a missing file."""
    if isinstance(error, urllib.error.HTTPError):
        return error.code >= 500 or error.code == http.HTTPStatus.TOO_MANY_REQUESTS
    return isinstance(error, _NETWORK_ERRORS)


def _reason(error: Exception) -> object:
    return getattr(error, "reason", error)


def _fetch(url: str, target: Path, algorithm: str) -> str:
    """Makes one attempt at the download, and returns the hash of what it wrote."""
    from tqdm import tqdm

    digest = hashlib.new(algorithm, usedforsecurity=False)
    with urllib.request.urlopen(url, timeout=_TIMEOUT_SECS) as response, target.open("wb") as file:
        size = int(response.headers.get("Content-Length") or 0)
        with tqdm(
            total=size or None, desc=target.name, unit="B", unit_scale=True, disable=None
        ) as bar:
            while chunk := response.read(_CHUNK_BYTES):
                digest.update(chunk)
                bar.update(file.write(chunk))
        if file.tell() < size:
            raise ConnectionError(f"it ended after {file.tell():,} of {size:,} bytes")
    return digest.hexdigest()
