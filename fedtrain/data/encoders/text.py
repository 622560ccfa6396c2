"""Text as token ids or word counts, and tags as rows of 0 and 1.

These follow Reddi et al., "Adaptive Federated Optimization" (2021). With V entries in the
vocabulary, id 0 is padding and ids 1 to V are the entries. V + 1 stands for anything unknown,
V + 2 marks the beginning of a text and V + 3 its end.
"""

import collections
import dataclasses
import functools
import logging
import re
from collections.abc import Iterable, Sequence

import numpy as np

from fedtrain.core.errors import UsageError
from fedtrain.data.names import fold, plain_text
from fedtrain.data.records import Records, as_text
from fedtrain.data.settings import DataSettings

_log = logging.getLogger(__name__)

USUAL_NAMES = ("text", "snippets", "tokens", "windows")
_SHAKESPEARE_ALPHABET = (
    "dhlptx@DHLPTX $(,048cgkoswCGKOSW[_#'/37;?bfjnrvzBFJNRVZ\"&*.26:\naeimquyAEIMQUY]!%)-159\r"
)
_MOST_LABELLED_WORDS = 256
WORD = re.compile(r"\w+(?:'\w+)*|[^\w\s]")


@dataclasses.dataclass(frozen=True)
class _Text:
    columns: list[str]
    vocabulary: list[str]

    @functools.cached_property
    def _ids(self) -> dict[str, int]:
        return {entry: index for index, entry in enumerate(self.vocabulary, 1)}

    def __getstate__(self) -> dict[str, object]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def _words(self, records: Records) -> list[list[str]]:
        return _words(records, self.columns)


@dataclasses.dataclass(frozen=True)
class Tokens(_Text):
    """Rows of `length + 1` ids: the input is all but the last, the target all but the first."""

    length: int
    dtype = "int32"

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.length,)

    @property
    def names(self) -> list[str]:
        return ["<pad>", *self.vocabulary, "<unknown>", "<begin>", "<end>"]

    def encode(self, records: Records) -> np.ndarray:
        rows = self.rows_in(records)
        ids = np.zeros((rows.sum(), self.length + 1), np.int32)
        flat = ids.reshape(-1)
        starts = (np.cumsum(rows) - rows) * (self.length + 1)
        unknown = len(self.vocabulary) + 1
        begin, end = ([unknown + 1], [unknown + 2]) if self._is_framed(records) else ([], [])
        for start, count, tokens in zip(starts, rows, self._split(records), strict=True):
            line = [*begin, *(self._ids.get(token, unknown) for token in tokens), *end]
            line = line[: count * (self.length + 1)]
            flat[start : start + len(line)] = line
        return ids

    def rows_in(self, records: Records) -> np.ndarray:
        """Returns how many rows each record makes."""
        return np.ones(len(records), np.intp)

    def _split(self, records: Records) -> Sequence[Sequence[str]]:
        raise NotImplementedError

    def _is_framed(self, records: Records) -> bool:
        """Whether texts get begin and end tokens. LEAF's windows of running text do not."""
        return _column(records, self.columns[0]) != "windows"


@dataclasses.dataclass(frozen=True)
class Characters(Tokens):
    """Text as character ids. A long text continues over as many rows as it needs."""

    @classmethod
    def fit(cls, train: Records, column: str, settings: DataSettings) -> "Characters":
        counts = collections.Counter("".join(_texts(train, column)))
        covered = sum(counts[character] for character in _SHAKESPEARE_ALPHABET)
        if covered >= 0.999 * counts.total():
            vocabulary = list(_SHAKESPEARE_ALPHABET)
        else:
            vocabulary = _commonest(counts, settings.vocabulary_size)
        return cls([column], vocabulary, settings.sequence_length or 80)

    def rows_in(self, records: Records) -> np.ndarray:
        lengths = np.array([len(text) for text in self._split(records)], np.intp)
        frame = 2 if self._is_framed(records) else 0
        return (lengths + frame + self.length) // (self.length + 1)

    def _split(self, records: Records) -> Sequence[str]:
        return _texts(records, self.columns[0])


@dataclasses.dataclass(frozen=True)
class Words(Tokens):
    """Text as word ids. Each text makes one row, and words that do not fit are dropped."""

    @classmethod
    def fit(
        cls, train: Records, column: str, settings: DataSettings, known: Sequence[str]
    ) -> "Words":
        texts, length = _words(train, [column]), settings.sequence_length or 20
        if not known:
            advice = "Raise --sequence_length, or put each sentence on its own line."
            _warn_of_cut_words(texts, length, advice)
        return cls([column], _vocabulary(texts, known, settings.vocabulary_size), length)

    def _split(self, records: Records) -> Sequence[Sequence[str]]:
        return self._words(records)


@dataclasses.dataclass(frozen=True)
class LabelledWords(_Text):
    """A text with a label of its own, as one row of word ids. It has no begin or end token."""

    length: int
    dtype = "int32"

    @classmethod
    def fit(
        cls, train: Records, column: str, settings: DataSettings, known: Sequence[str]
    ) -> "LabelledWords":
        texts = _words(train, [column])
        vocabulary = _vocabulary(texts, known, settings.vocabulary_size)
        length = settings.sequence_length or min(max(1, *map(len, texts)), _MOST_LABELLED_WORDS)
        _warn_of_cut_words(texts, length, "Raise --sequence_length.")
        return cls([column], vocabulary, length)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.length,)

    @property
    def vocabulary_sizes(self) -> dict[str, int]:
        return {self.columns[0]: len(self.vocabulary) + 2}

    def encode(self, records: Records) -> np.ndarray:
        ids, unknown = np.zeros((len(records), self.length), np.int32), len(self.vocabulary) + 1
        for row, words in zip(ids, self._words(records), strict=True):
            row[: len(words)] = [self._ids.get(word, unknown) for word in words[: self.length]]
        return ids


@dataclasses.dataclass(frozen=True)
class BagOfWords(_Text):
    """Counts of the known words, scaled to sum to 1."""

    dtype = "float32"

    @classmethod
    def fit(
        cls, train: Records, column: str, settings: DataSettings, known: Sequence[str]
    ) -> "BagOfWords":
        columns = [column, "title"] if column == "tokens" and "title" in train.columns else [column]
        kind = BagOfAllWords if settings.count_unknown_words else cls
        return kind(columns, _vocabulary(_words(train, columns), known, settings.vocabulary_size))

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.vocabulary),)

    def encode(self, records: Records) -> np.ndarray:
        counts = _count(self._words(records), self._ids)
        return counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)


@dataclasses.dataclass(frozen=True)
class BagOfAllWords(BagOfWords):
    """Counts of the known words, divided by the number of all words."""

    def encode(self, records: Records) -> np.ndarray:
        texts = self._words(records)
        lengths = np.array([max(len(text), 1) for text in texts], np.float32)
        return _count(texts, self._ids) / lengths[:, None]


@dataclasses.dataclass(frozen=True)
class Tags:
    """A label column of tags joined by `|`. Rare tags are ignored."""

    column: str
    names: list[str]
    kind = "multilabel"

    @classmethod
    def fit(cls, train: Records, column: str, size: int, known: Sequence[str]) -> "Tags":
        return cls(column, _vocabulary(_tags(train, column), known, size))

    @property
    def columns(self) -> dict[str, list[str]]:
        return {self.column: []}

    @property
    def num_outputs(self) -> int:
        return len(self.names)

    def encode(self, records: Records) -> np.ndarray:
        ids = {name: index for index, name in enumerate(self.names, 1)}
        tags = _tags(records, records.require(self.column, "--label_column"))
        return np.minimum(_count(tags, ids), 1)


def _warn_of_cut_words(texts: Sequence[list[str]], length: int, advice: str) -> None:
    cut = sum(max(len(text) - length, 0) for text in texts) / max(sum(map(len, texts)), 1)
    if cut > 0.1:
        _log.warning(
            "Only the first %d words of each text are used, which leaves out %.0f%% of the "
            "words. %s",
            *(length, 100 * cut, advice),
        )


def _column(records: Records, name: str) -> str:
    return records.find(name, *USUAL_NAMES) or records.require(name, "the model")


def _texts(records: Records, name: str) -> list[str]:
    column = _column(records, name)
    values = records.columns[column]
    if values.ndim != 1 or (values.dtype != object and len(values)):
        raise UsageError(f"{records.name}: {column!r} must hold one text for each example.")
    if records.kind == "table" or column == "text":  # Published sets keep their exact text.
        return [plain_text(as_text(value)) for value in values]
    return [as_text(value) for value in values]


def _words(records: Records, columns: Sequence[str]) -> list[list[str]]:
    for other in columns[1:]:
        records.require(other, "the model")
    texts = map(" ".join, zip(*(_texts(records, column) for column in columns), strict=True))
    # A column of this name is already split into words.
    if _column(records, columns[0]) == "tokens":
        return [text.split() for text in texts]
    return [WORD.findall(text.casefold()) for text in texts]


def _tags(records: Records, column: str) -> list[list[str]]:
    return [[tag for tag in map(fold, text.split("|")) if tag] for text in _texts(records, column)]


def _vocabulary(texts: Iterable[list[str]], known: Sequence[str], size: int) -> list[str]:
    found = list(known[:size]) or _commonest(collections.Counter(w for t in texts for w in t), size)
    if not found:
        raise UsageError("The training examples hold no words or tags. Check --data.")
    return found


def _commonest(counts: collections.Counter[str], size: int) -> list[str]:
    return sorted(counts, key=lambda entry: (-counts[entry], entry))[:size]


def _count(texts: Sequence[list[str]], ids: dict[str, int]) -> np.ndarray:
    counts = np.zeros((len(texts), len(ids)), np.float32)
    for row, text in zip(counts, texts, strict=True):
        np.add.at(row, np.array([ids[word] - 1 for word in text if word in ids], np.intp), 1)
    return counts
