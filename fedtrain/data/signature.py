"""What a compiled model says of the data that it takes, in terms that need no Keras."""

import dataclasses
import math
from collections.abc import Callable
from typing import Literal

from fedtrain.data.clients import Task
from fedtrain.data.nests import Path

# What a loss takes as labels. A "distance" means the same on any scale, and an "amount", such as
# Poisson's, does not. Of a user's "own" nothing is known.
LossKind = Literal["sparse", "one_hot", "binary", "distance", "amount", "own"]


@dataclasses.dataclass(frozen=True)
class Input:
    name: str
    shape: tuple[int | None, ...]  # Of one example.
    takes_whole_numbers: bool


@dataclasses.dataclass(frozen=True)
class Output:
    name: str
    path: Path  # Its place in the nest of outputs.
    shape: tuple[int, ...] | None  # Of one example, if it is known.
    loss: LossKind
    ignored_class: int | None = None
    is_signed: bool = False  # A binary loss that also takes -1 for no, as the hinge does.
    is_first: bool = True  # Among all of the model's outputs.

    @property
    def size(self) -> int | None:
        return None if self.shape is None else math.prod(self.shape)

    @property
    def width(self) -> int:
        """The size of the last axis, or 0 if that is not known."""
        return 0 if self.shape is None else (1, *self.shape)[-1]


@dataclasses.dataclass(frozen=True)
class Signature:
    """That of a built-in or uncompiled model is empty, and its task is guessed."""

    inputs: tuple[Input, ...] = ()
    outputs: tuple[Output, ...] = ()  # Those that have a loss.
    has_named_inputs: bool = False
    has_embeddings: bool = False
    needs_inputs: bool = False  # It tells more once the inputs' shapes are known.

    @property
    def input_names(self) -> list[str]:
        return [each.name for each in self.inputs] if self.has_named_inputs else []

    @property
    def output_names(self) -> list[str]:
        return [each.name for each in self.outputs]


SignatureFn = Callable[[Task | None], Signature]  # Of the task, only the inputs count.
