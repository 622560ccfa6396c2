"""A pass over one client's batches: how it is asked for, and what it adds up to."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from fedtrain.algorithms.contract import has_mark, traceable
from fedtrain.core.arrays import all_finite
from fedtrain.core.identity import Function
from fedtrain.core.state import Arrays

EVERY_EXAMPLE = 0  # As `epochs`: each example once, whatever --max_elements_per_client is.


@dataclasses.dataclass(frozen=True)
class TrainOptions:
    """The choices about a pass that each need their own compiled code."""

    gradient_rule: Function | None = None
    fixes_optimizer_state: bool = False
    tracks_gradients: bool = False
    moves_weights: bool = True
    loss: Function | None = None
    frozen: frozenset[int] = frozenset()  # Positions among the trainable weights.
    only_scores: bool = False  # Then the model is not in training mode.

    @property
    def may_pad(self) -> bool:
        """A user's loss may compare a batch's rows with each other, unless it says otherwise."""
        return self.loss is None or has_mark(self.loss.function, traceable)


class Start(NamedTuple):
    """Where a pass begins otherwise than the server's message has it. Weights go by position."""

    trainable: Mapping[int, Any] = {}
    non_trainable: Mapping[int, Any] = {}
    received: Mapping[int, Any] | None = None  # For a gradient rule, if it begins elsewhere.
    learning_rate: Any = None
    optimizer_state: Any = None
    extras: Any = ()


class TrainingTotals(NamedTuple):
    delta: Arrays
    gradients: Arrays  # Each step's times its batch size, and likewise their norms.
    gradient_norms: Arrays
    statistics: dict[int, Any]  # As in `ClientResults`, and so is the next.
    metric_sums: Arrays

    @property
    def is_finite(self) -> Any:
        """Judges the update and the loss. A user's metric may be NaN for reasons of its own."""
        changes = (*self.delta, *self.gradients, *self.gradient_norms, *self.statistics.values())
        return all_finite([*changes, *self.metric_sums[:1]])


class Pass(NamedTuple):
    totals: TrainingTotals
    num_steps: Any
    num_examples: Any


class ClientRuntime(Protocol):
    """What a backend does for one client, on NumPy arrays or inside a traced program."""

    @property
    def client_id(self) -> str | None: ...  # None under a trace.

    @property
    def num_examples(self) -> Any: ...

    @property
    def weight(self) -> Any: ...  # In the mean.

    def run_pass(self, options: TrainOptions, start: Start, epochs: int | None) -> Pass: ...

    def metrics(self, metric_sums: Sequence[Any]) -> dict[str, Any]:
        """Returns the model's metrics, given their variables."""

    def label_counts(self) -> Any: ...

    def rng(self, purpose: str, *narrower: str) -> Any: ...
