"""Pieces of error messages."""

import difflib
from collections.abc import Iterable, Sequence


def nearest(name: str, known: Iterable[str]) -> str | None:
    """Returns the known name that `name` is most likely a slip for, whatever the letter case."""
    by_folded = {candidate.casefold(): candidate for candidate in known}
    near = difflib.get_close_matches(name.casefold(), by_folded, n=1)
    return by_folded[near[0]] if near else None


def did_you_mean(name: str, known: Iterable[str], prefix: str = "") -> str:
    """Returns " Did you mean X?" for the known name nearest to `name`, or "" if none is near."""
    found = nearest(name, known)
    return "" if found is None else f" Did you mean {prefix}{found}?"


def as_list(lines: Sequence[str], limit: int = 8) -> str:
    """Formats lines for the middle of an error message."""
    shown = [*lines[:limit], f"and {len(lines) - limit} more"] if len(lines) > limit else lines
    return "".join(f"\n  {line}" for line in shown)
