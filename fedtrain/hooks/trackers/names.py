"""Names that a tracker accepts, for columns and settings that users may call anything."""

import hashlib
import re

_LONGEST = 200  # MLflow allows 250, with our prefix for a changed setting.


def path_like(name: str) -> str:
    """Returns a name that MLflow accepts, which must look like a tidy relative path."""
    parts = re.sub(r"[^\w./ -]", "_", name).split("/")
    allowed = "/".join(part for part in parts if part.strip(".")).lstrip(".")[:_LONGEST]
    return name if allowed == name != "" else f"{allowed}_{_digest(name)}"


def unreserved(name: str) -> str:
    """Weights & Biases keeps names such as `_step` for itself, and takes only valid text."""
    allowed = valid_text(name).lstrip("_")
    return name if allowed == name != "" else f"{allowed or 'unnamed'}_{_digest(name)}"


def valid_text(text: str) -> str:
    """Replaces what is not valid UTF-8, as can happen in a file's name."""
    return text.encode(errors="replace").decode()


def _digest(name: str) -> str:
    """Keeps apart names that differ only in what was replaced."""
    return hashlib.blake2b(name.encode(errors="surrogatepass"), digest_size=3).hexdigest()
