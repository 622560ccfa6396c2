"""Everything that turns records into examples, and its form in a checkpoint."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from fedtrain.core.errors import UsageError
from fedtrain.data.clients import Examples, Features, Task
from fedtrain.data.encoders.arrays import ArrayInputs
from fedtrain.data.encoders.finishing import Finishing
from fedtrain.data.encoders.labels import Labels
from fedtrain.data.encoders.table import TableInputs
from fedtrain.data.encoders.text import BagOfAllWords, BagOfWords, Characters, Tags, Tokens, Words
from fedtrain.data.records import Records

InputEncoder = ArrayInputs | TableInputs | Characters | Words | BagOfWords
LabelEncoder = Labels | Tags

# Checkpoints store these names and each class's fields, so renaming either breaks old runs.
_ENCODERS: dict[str, Any] = {
    "arrays": ArrayInputs,
    "table": TableInputs,
    "characters": Characters,
    "words": Words,
    "bag_of_words": BagOfWords,
    "bag_of_all_words": BagOfAllWords,
    "labels": Labels,
    "tags": Tags,
    "finishing": Finishing,
}
_MOST_BYTES_OF_DECODED_IMAGES = 2 << 30


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    inputs: InputEncoder
    labels: LabelEncoder | None  # None where the inputs are their own targets.
    finishing: Finishing
    client_column: str | None

    @classmethod
    def from_assets(cls, assets: Mapping[str, Any]) -> "Preprocessing":
        try:
            inputs, labels, finishing = (
                _restore(assets[key]) for key in ("inputs", "labels", "finishing")
            )
            return cls(inputs, labels, finishing, assets["client_column"])
        except (KeyError, TypeError) as error:
            raise UsageError(
                "The checkpoint does not say, in a form that this fedtrain knows, how its data "
                "was prepared. Use a run made by `fedtrain train`, or upgrade fedtrain."
            ) from error

    def to_assets(self) -> dict[str, Any]:
        """Returns the encoders as plain lists, dicts, text and numbers, for a checkpoint."""
        return {
            "inputs": _save(self.inputs),
            "labels": _save(self.labels),
            "finishing": _save(self.finishing),
            "client_column": self.client_column,
        }

    @property
    def task(self) -> Task:
        shape = self.finishing.input_shape(self.inputs.shape)
        if isinstance(self.inputs, Tokens):
            return Task("next_token", shape, "int32", len(self.inputs.names))
        if self.labels is None:
            return Task("reconstruction", shape, "float32", shape[0])
        dtype = "float32" if self.finishing.mode == "crop" else self.inputs.dtype
        kind: Any = self.labels.kind
        return Task(kind, shape, dtype, self.labels.num_outputs, tuple(self.labels.names))

    def encode(self, records: Records) -> tuple[Features, np.ndarray | None]:
        """Returns examples in their compact form, which `finishing` completes."""
        return self.inputs.encode(records), self.labels.encode(records) if self.labels else None

    def examples(self, records: Records, rng: np.random.Generator | None = None) -> Examples:
        return self.finishing.apply(*self.encode(records), rng)

    def rows_in(self, records: Records) -> np.ndarray:
        """Returns how many examples each record makes."""
        if isinstance(self.inputs, Tokens):
            return self.inputs.rows_in(records)
        return np.ones(len(records), np.intp)

    def is_bulky(self, records: Records) -> bool:
        """Whether the encoded records would be too large to keep in memory.

        If so, each client is encoded anew whenever it is loaded.
        """
        if records.kind == "images":
            return len(records) * math.prod(self.inputs.shape) > _MOST_BYTES_OF_DECODED_IMAGES
        return isinstance(self.inputs, BagOfWords)


def _save(encoder: Any) -> dict[str, Any] | None:
    if encoder is None:
        return None
    name = next(name for name, kind in _ENCODERS.items() if type(encoder) is kind)
    return {"encoder": name, **dataclasses.asdict(encoder)}


def _restore(saved: Mapping[str, Any] | None) -> Any:
    if saved is None:
        return None
    fields = dict(saved)
    return _ENCODERS[fields.pop("encoder")](**fields)
