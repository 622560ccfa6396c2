"""Everything that turns records into examples, and its form in a checkpoint."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from fedtrain.core.errors import UsageError
from fedtrain.data.clients import Examples, Features, Task, map_shapes
from fedtrain.data.encoders.arrays import ArrayInputs
from fedtrain.data.encoders.finishing import Finishing, ShapedReconstruction
from fedtrain.data.encoders.label_columns import LabelColumns
from fedtrain.data.encoders.labels import Labels
from fedtrain.data.encoders.masks import Masks
from fedtrain.data.encoders.named_columns import NamedColumns
from fedtrain.data.encoders.one_hot import Expanding
from fedtrain.data.encoders.table import TableInputs, TableWithIds
from fedtrain.data.encoders.targets import (
    AmountColumns,
    Amounts,
    ArrayTarget,
    OneHotClasses,
    Outputs,
)
from fedtrain.data.encoders.text import (
    BagOfAllWords,
    BagOfWords,
    Characters,
    LabelledWords,
    Tags,
    Tokens,
    Words,
)
from fedtrain.data.encoders.weights import ClassWeights, SampleWeights, WeightsByOutput
from fedtrain.data.records import Records

InputEncoder = ArrayInputs | TableInputs | Characters | Words | LabelledWords | BagOfWords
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
    "table_with_ids": TableWithIds,
    "labelled_words": LabelledWords,
    "label_columns": LabelColumns,
    "sample_weights": SampleWeights,
    "class_weights": ClassWeights,
    "weights_by_output": WeightsByOutput,
    "named_columns": NamedColumns,
    "amounts": Amounts,
    "amount_columns": AmountColumns,
    "one_hot_classes": OneHotClasses,
    "array_target": ArrayTarget,
    "masks": Masks,
    "outputs": Outputs,
    "shaped_reconstruction": ShapedReconstruction,
}
_MOST_BYTES_OF_DECODED_IMAGES = 2 << 30


@dataclasses.dataclass(frozen=True)
class Completion:
    """What turns the compact form of inputs and labels into examples."""

    of_inputs: Finishing | Expanding
    labels: LabelEncoder | None

    @property
    def distorts(self) -> bool:
        return self.of_inputs.distorts

    def apply(self, stored: Features, y: Any, rng: np.random.Generator | None = None) -> Examples:
        if isinstance(self.labels, Labels) and y is not None:
            y = self.labels.finish(y)
        return self.of_inputs.apply(stored, y, rng)


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    inputs: InputEncoder
    labels: LabelEncoder | None  # None where the inputs are their own targets.
    finishing: Finishing
    client_column: str | None
    weights: SampleWeights | ClassWeights | None = None
    has_unit_targets: bool = True  # As in `Task`.

    @classmethod
    def from_assets(cls, assets: Mapping[str, Any]) -> "Preprocessing":
        try:
            inputs, labels, finishing = (
                _restore(assets[key]) for key in ("inputs", "labels", "finishing")
            )
            weights = _restore(assets.get("weights"))
            is_unit = assets.get("has_unit_targets", True)
            return cls(inputs, labels, finishing, assets["client_column"], weights, is_unit)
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
            **({"weights": _save(self.weights)} if self.weights else {}),
            **({} if self.has_unit_targets else {"has_unit_targets": False}),
        }

    @property
    def task(self) -> Task:
        inputs, weights = self.inputs, self.weights
        described = Task.compiled((), (), weights.none() if weights else None)
        return dataclasses.replace(
            self._bare_task(),
            weight_shape=described.weight_shape,
            weight_dtype=described.weight_dtype,
            has_unit_targets=self.has_unit_targets,
            vocabulary_sizes=getattr(inputs, "vocabulary_sizes", {}),
            has_fractions=isinstance(inputs, TableInputs | BagOfWords),
        )

    def _bare_task(self) -> Task:
        shape = self.finishing.input_shape(self.inputs.shape)
        if isinstance(self.inputs, Tokens):
            return Task("next_token", shape, "int32", len(self.inputs.names))
        if isinstance(self.finishing, ShapedReconstruction):
            size = math.prod(shape)
            return Task("reconstruction", shape, "float32", size, (), shape, "float32")
        if self.labels is None:
            return Task("reconstruction", shape, "float32", shape[0])
        dtype = "float32" if self.finishing.mode == "crop" else self.inputs.dtype
        kind: Any = self.labels.kind
        task = Task(kind, shape, dtype, self.labels.num_outputs, tuple(self.labels.names))
        if not isinstance(self.labels, ArrayTarget | Outputs | OneHotClasses):
            return task
        like = Task.compiled((), self.labels.none())
        return dataclasses.replace(
            task, target_shape=like.target_shape, target_dtype=like.target_dtype
        )

    def no_examples(self) -> Examples:
        task = self.task
        x = map_shapes(
            lambda shape, dtype: np.zeros((0, *shape), dtype), task.input_shape, task.input_dtype
        )
        if task.kind == "next_token":
            y = np.zeros((0, *task.input_shape), np.int32)
        elif isinstance(self.labels, Labels):
            y = self.labels.none()
        else:
            y = np.zeros((0, *(task.target_shape or [task.num_outputs])), np.float32)
        return with_weights((x, y), self.weights.none() if self.weights else None)

    def for_scoring(self) -> "Preprocessing":
        """Returns the preprocessing of held-out examples, which get no class weights."""
        is_by_class = isinstance(self.weights, ClassWeights)
        return dataclasses.replace(self, weights=None) if is_by_class else self

    def encode_inputs(
        self, records: Records, for_scoring: bool = False
    ) -> tuple[Features, Completion]:
        """Returns the inputs in their compact form, and what completes them."""
        if isinstance(self.inputs, TableInputs) and self.inputs.is_bulky(len(records)):
            expanding = Expanding(self.inputs.one_hot, self.finishing, is_lazy=for_scoring)
            return self.inputs.compact(records), Completion(expanding, self.labels)
        return self.inputs.encode(records), Completion(self.finishing, self.labels)

    def encode_targets(self, records: Records) -> tuple[Any, Any]:
        """Returns the examples' labels and sample weights, where they have such."""
        y = self.labels.encode(records) if self.labels else None
        if isinstance(self.weights, ClassWeights) and y is not None:
            return y, self.weights.of(y)
        weights = self.weights.encode(records) if isinstance(self.weights, SampleWeights) else None
        if weights is None or isinstance(self.weights, WeightsByOutput):
            return y, weights
        is_guessed = not self.labels or self.labels.kind != "compiled"
        has_positions = math.prod(weights.shape[1:]) > 1
        if is_guessed and has_positions and (y is None or weights.shape != y.shape[: weights.ndim]):
            raise UsageError(
                f"{records.name}: the sample weights have shape {weights.shape}. Give one weight "
                "for each example, or for each position of its label."
            )
        return y, weights.repeat(self.rows_in(records), axis=0)

    def examples(self, records: Records, rng: np.random.Generator | None = None) -> Examples:
        x = self.inputs.encode(records)
        y, weights = self.encode_targets(records)
        return with_weights(Completion(self.finishing, self.labels).apply(x, y, rng), weights)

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


def with_weights(pair: Examples, weights: Any) -> Examples:
    return pair if weights is None else (*pair, weights)


def _save(encoder: Any) -> dict[str, Any] | None:
    if encoder is None:
        return None
    name = next(name for name, kind in _ENCODERS.items() if type(encoder) is kind)
    parts = {"parts": list(map(_save, encoder.parts))} if hasattr(encoder, "parts") else {}
    return {"encoder": name, **dataclasses.asdict(encoder), **parts}


def _restore(saved: Mapping[str, Any] | None) -> Any:
    if saved is None:
        return None
    fields = dict(saved)
    if "parts" in fields:
        fields["parts"] = list(map(_restore, fields["parts"]))
    return _ENCODERS[fields.pop("encoder")](**fields)
