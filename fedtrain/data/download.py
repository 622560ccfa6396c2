"""Fetching one file, with a progress bar and a check of its hash."""

import hashlib
import http.client
import logging
import time
import urllib.error
import urllib.request
from pathlib import Path

from fedtrain.core.errors import FedtrainError

_log = logging.getLogger(__name__)

_ATTEMPTS = 3
_FIRST_PAUSE_SECS = 1.0
_TIMEOUT_SECS = 60
_CHUNK_BYTES = 1 << 20


def download(url: str, target: Path, digest: str | None) -> None:
    """Writes `url` to `target`. `digest` is such as `sha256:<hex>`, where one is known."""
    _log.info("Downloading %s", url)
    algorithm, _, expected = (digest or "sha256:").partition(":")
    for attempt in range(1, _ATTEMPTS + 1):
        try:
            found = _fetch(url, target, algorithm)
            break
        except (
            urllib.error.URLError,
            http.client.HTTPException,
            ConnectionError,
            TimeoutError,
        ) as e:
            is_final = isinstance(e, urllib.error.HTTPError) and e.code < 500 and e.code != 429
            if is_final or attempt == _ATTEMPTS:
                raise FedtrainError(
                    f"Cannot download {url}: {getattr(e, 'reason', e)}. Check the network, or pass "
                    "--data_mirror, or fetch the file elsewhere and give its path as --data."
                ) from e
            _log.warning("The download failed (%s). Trying again.", getattr(e, "reason", e))
            time.sleep(_FIRST_PAUSE_SECS * attempt)
    if expected and found != expected:
        raise FedtrainError(
            f"{url} has the {algorithm} hash {found}, not {expected}, so it was not kept. "
            "Try again, or pass another --data_mirror."
        )


def _fetch(url: str, target: Path, algorithm: str) -> str:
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
