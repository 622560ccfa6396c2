"""What the rest of fedtrain knows about data: clients, and the task that they pose."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Protocol

import numpy as np

Features = Any  # An array with a row for each example, or a dict or tuple of them.
Examples = tuple[Any, ...]  # As Keras takes them: `(x, y)` or `(x, y, sample_weight)`.


class Client(Protocol):
    """One client's examples. Its id and size are known without reading them."""

    @property
    def id(self) -> str: ...

    @property
    def num_examples(self) -> int: ...

    def load(self, rng: np.random.Generator | None = None) -> Examples:
        """Returns model-ready `Examples` in stored order; any thread may call it.

        Training passes `rng`, which is for augmentation. Evaluation does not.
        """


@dataclasses.dataclass(frozen=True, eq=False)
class ArrayClient:
    """A client whose examples are in memory. They reach the model as they are.

    Attributes:
      id: Its name, from which its shuffling and dropout are derived.
      x: The inputs: an array with a row for each example, or a dict or tuple of such arrays.
      y: The labels, in any of the same forms.
      sample_weight: How much each example counts in the loss, as in Keras's `fit`.

    Example:
      >>> x, y = np.zeros((8, 4), "float32"), np.zeros(8, "int32")
      >>> fedtrain.ArrayClient("north", x, y).num_examples
      8
    """

    id: str
    x: Features
    y: Any
    sample_weight: Any = dataclasses.field(default=None, kw_only=True)

    @property
    def num_examples(self) -> int:
        """The number of rows in `y`."""
        return count_rows(self.y)

    def load(self, rng: np.random.Generator | None = None) -> Examples:
        """Returns `(x, y)`, or `(x, y, sample_weight)`. Only clients that augment use `rng`."""
        weights = () if self.sample_weight is None else (self.sample_weight,)
        return self.x, self.y, *weights


@dataclasses.dataclass(frozen=True, eq=False)
class BatchedClient(ArrayClient):
    """A client that its owner has shuffled, repeated and batched. It is trained as it is."""

    batch_sizes: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Task:
    """What a model must look like to fit the data.

    | kind | y of one example | num_outputs |
    |---|---|---|
    | classification | int32 class, or one-hot with a `target_shape` | classes |
    | regression | float32 [num_outputs] | targets |
    | multilabel | float32 [num_outputs] of 0 and 1 | tags |
    | next_token | int32 [length], with 0 for padding, as in x | vocabulary size |
    | reconstruction | float32, flat | values in one input |
    | compiled | as the compiled model takes it: nothing is guessed | values in one target |

    For a dict or tuple of arrays, the shapes are such a nest of tuples, and the dtypes of text.
    """

    kind: Literal[
        "classification", "regression", "multilabel", "next_token", "reconstruction", "compiled"
    ]
    input_shape: Any  # Of one example, as are the other shapes.
    input_dtype: Any
    num_outputs: int
    class_names: tuple[str, ...] = ()
    target_shape: Any = None  # Only the kind "compiled" needs these two.
    target_dtype: Any = None
    weight_shape: Any = None  # These two are None without sample weights.
    weight_dtype: Any = None
    has_unit_targets: bool = True  # For reconstruction: whether they all lie in [0, 1].
    # For inputs that are ids: by column, the rows that its Embedding needs.
    vocabulary_sizes: Mapping[str, int] = dataclasses.field(default_factory=dict, hash=False)
    # Whether the float inputs are known not to be ids, as after standardising.
    has_fractions: bool = dataclasses.field(default=False, compare=False)

    @classmethod
    def compiled(cls, x: Any, y: Any, sample_weight: Any = None) -> "Task":
        """Returns the task of examples like these, of which there may be none."""

        def described(arrays: Any) -> tuple[Any, Any]:
            return (
                map_examples(lambda array: array.shape[1:], arrays),
                map_examples(
                    lambda a: "string" if a.dtype.kind in "OSUT" else a.dtype.name, arrays
                ),
            )

        size = sum(math.prod(array.shape[1:]) for array in arrays_of(y))
        return cls("compiled", *described(x), size, (), *described(y), *described(sample_weight))

    def classes_in(self, y: np.ndarray) -> np.ndarray:
        """Returns a classification's labels as class numbers."""
        return y.argmax(axis=-1) if self.target_shape else y.reshape(-1)

    @property
    def num_inputs(self) -> int:
        """The values in one example's inputs."""
        sizes = map_shapes(lambda shape, _: math.prod(shape), self.input_shape, self.input_dtype)
        return sum(arrays_of(sizes))


@dataclasses.dataclass(frozen=True)
class FederatedData:
    """A data set split among clients, which `federated_data` returns.

    Attributes:
      train: The training clients. Each has `id`, `num_examples` and `load()`, as an `ArrayClient`
        does. The sequence may make its clients on demand.
      validation: The validation clients, which may be none.
      test: The test clients, which may be none.
      task: What a model must look like to fit the data: its `kind`, `input_shape`, `num_outputs`,
        `class_names` and, for columns of ids, `vocabulary_sizes`.
      assets: The fitted encoders: vocabularies, label names and scalers.
      fingerprint: A digest of the data's content, which does not depend on its path.
    """

    train: Sequence[Client]
    validation: Sequence[Client]
    test: Sequence[Client]
    task: Task
    assets: Mapping[str, Any]
    fingerprint: str


def map_examples(function: Callable[..., Any], *examples: Any) -> Any:
    """Applies `function` array by array to inputs, labels or `(x, y)` pairs of one structure."""
    first = examples[0]
    if isinstance(first, dict):
        return {key: map_examples(function, *(each[key] for each in examples)) for key in first}
    if isinstance(first, tuple | list):
        return tuple(map_examples(function, *parts) for parts in zip(*examples, strict=True))
    return None if first is None else function(*examples)


def map_shapes(function: Callable[[tuple[int, ...], str], Any], shapes: Any, dtypes: Any) -> Any:
    """Applies `function` to each shape and dtype of a task's inputs, targets or weights."""
    return map_examples(lambda dtype, shape: function(tuple(shape), dtype), dtypes, shapes)


def arrays_of(examples: Any) -> list[Any]:
    arrays: list[Any] = []
    map_examples(arrays.append, examples)
    return arrays


def layout_of(examples: Any) -> str:
    """Names the structure, dtypes and shapes of one example."""
    return repr(map_examples(lambda array: (array.dtype.char, array.shape[1:]), examples))


def take_rows(examples: Any, rows: Any) -> Any:
    return map_examples(lambda array: array[rows], examples)


def join_rows(*examples: Any) -> Any:
    """Puts examples end to end. A single set comes back uncopied."""
    return map_examples(lambda *a: a[0] if len(a) == 1 else np.concatenate(a), *examples)


def first_array(examples: Any) -> Any:
    while isinstance(examples, dict | tuple | list):
        examples = next(iter(examples.values() if isinstance(examples, dict) else examples))
    return examples


def count_rows(examples: Any) -> int:
    return len(first_array(examples))
