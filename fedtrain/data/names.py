"""Comparing names and categories as people do: case and stray spaces make no difference."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

from fedtrain.core.messages import nearest

_INVISIBLE = dict.fromkeys(map(ord, "\u00ad\u200b\u200e\u200f\u2060\ufeff"))
_PLAIN_PUNCTUATION = str.maketrans("\u2018\u2019\u201c\u201d\u2010\u2013\u2014\u2212", "''\"\"----")
KEY_REPLACEMENTS = {**_INVISIBLE, **_PLAIN_PUNCTUATION}  # What `fold` replaces, in two steps.
TEXT_REPLACEMENTS = {
    **KEY_REPLACEMENTS,
    **str.maketrans({"\u00a0": " ", "\u202f": " ", "\u2026": "..."}),
}


def tidy(text: str) -> str:
    """Returns the text with single spaces, no invisible characters and accents composed."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", text.translate(_INVISIBLE))
    return " ".join(text.split())


def plain_text(text: str) -> str:
    """Undoes a word processor's curly quotes, dashes and special spaces in running text."""
    if text.isascii():
        return text
    return unicodedata.normalize("NFC", text).translate(TEXT_REPLACEMENTS)


def fold(text: str) -> str:
    """Returns a key that all spellings of a category share."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).translate(_PLAIN_PUNCTUATION)
    return tidy(text).casefold()


def column_key(name: str) -> str:
    """Returns a key that `Heart Rate`, `heart-rate` and `HeartRate` share."""
    return re.sub(r"[ _-]", "", fold(name)) or name


def natural_order(text: str) -> tuple[list[tuple[float, str]], str]:
    """A sort key that puts -1 before 2, 2 before 10, and `site 2` before `Site 10`."""
    folded = fold(text)
    if re.fullmatch(r"-?\d+(\.\d+)?", folded):
        return [(-1, ""), (float(folded), "")], text
    parts = re.split(r"(\d+)", folded)
    return [(float(part), "") if i % 2 else (0, part) for i, part in enumerate(parts)], text


def without_numpy_types(text: str) -> str:
    """Returns the text of a Python value with `np.int64(1)` as `1`."""
    return re.sub(r"np\.\w+\((.*?)\)", r"\1", text)


def names_in(text: str | None) -> list[str]:
    """Returns the names in `a,b`, or in the text of a Python list."""
    text = without_numpy_types(text or "").strip()
    if re.fullmatch(r"[\[(]['\"].*['\"],?[])]", text):
        return [name for _, name in re.findall(r"(['\"])(.*?)\1", text)]
    return [name.strip() for name in text.split(",") if name.strip()]


def listing(items: Iterable[object], most: int = 8) -> str:
    """Returns the first few items for a message."""
    texts = [str(item) for item in items]
    shown = ", ".join(repr(_shorten(text)) for text in texts[:most])
    return shown if len(texts) <= most else f"{shown} and {len(texts) - most:,} more"


def suggestion(wanted: str, known: Sequence[str], otherwise: str | None = None) -> str:
    """Returns a sentence that offers the nearest known name, or one that contains `wanted`.

    If there is neither, it returns `otherwise`, which by default lists the known names.
    """
    by_key = {column_key(name): name for name in known}
    key = column_key(wanted)
    containing = (other for other in by_key if len(key) > 2 and key in other)
    if near := nearest(key, by_key) or next(containing, None):
        return f"Did you mean {by_key[near]!r}?"
    return f"There are: {listing(known, 20)}." if otherwise is None else otherwise


def _shorten(text: str) -> str:
    return text if len(text) <= 60 else text[:57] + "..."
