"""Pieces of error messages."""

import difflib
from collections.abc import Iterable, Sequence


def did_you_mean(name: str, known: Iterable[str], prefix: str = "") -> str:
    """Returns " Did you mean X?" for the known name nearest to `name`, or "" if none is near."""
    by_folded = {candidate.casefold(): candidate for candidate in known}
    nearest = difflib.get_close_matches(name.casefold(), by_folded, n=1)
    return f" Did you mean {prefix}{by_folded[nearest[0]]}?" if nearest else ""


def as_list(lines: Sequence[str], limit: int = 8) -> str:
    """Formats lines for the middle of an error message."""
    shown = [*lines[:limit], f"and {len(lines) - limit} more"] if len(lines) > limit else lines
    return "".join(f"\n  {line}" for line in shown)
