"""What a backend provides. `catalog.start` returns one."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from fedtrain.backends.batching import Batch
from fedtrain.backends.trainer import ClientSetup, Trainer
from fedtrain.data.clients import Task


class Forward(NamedTuple):
    """A model's pass over a batch."""

    outputs: Any  # A nest, as the model gives it. `np.asarray` takes its arrays, and the last two.
    masks: Any  # For the scorer alone.
    losses: Any  # For each piece of the batch: the loss without the penalty, then each output's.
    penalty: Any  # Regularisers and `add_loss` terms.


class Scorer(Protocol):
    """Scores batches with the weights that its model's variables hold."""

    batch_size: int  # The largest that it takes.
    metric_names: list[str]
    empty_state: list[Any]  # Of the metrics.
    mixes_clients: bool  # Whether a batch may hold several clients' examples.
    draws_random_numbers: bool  # If not, threads may call `forward` at once.

    def hold(self, batch: Batch) -> Batch | None:
        """Returns the batch with its inputs on a GPU, to be scored again, if there is room."""

    def forward(self, batch: Batch) -> Forward: ...

    def score(
        self, state: list[Any], batch: Batch, forward: Forward, bounds: np.ndarray
    ) -> tuple[list[Any], np.ndarray]:
        """Returns the metrics' state after the last piece, and their values as [pieces, metrics].

        The first piece goes on from `state`, and the others start empty.
        """


class ScoringSetup(NamedTuple):
    model: Any  # A private copy, compiled with its loss and metrics.
    sample: Batch  # It gives the shapes.
    batch_size: int  # What suits a CPU.
    ignores_padding: bool  # Whether targets of 0 are padding.
    seed_generator: Any  # For layers that draw without a seed.


class Backend(Protocol):
    """A framework that has been started. A process has one at most, since Keras does."""

    name: str
    kernel_threads: int  # 0 where the framework was started by someone else, who did not say.
    variables: Mapping[str, str]  # Of the environment, which another machine needs to match this.
    gpus: Sequence[str]  # The names of those that it computes on.

    def describe(self) -> dict[str, str]:
        """Returns the versions, processor and kernel settings that the same bits depend on."""

    def describe_step(self, model: Any, batch_size: int) -> dict[str, str]:
        """Returns the choices made for this model's training step that can change its rounding."""

    def default_clients_per_block(self, model: Any, batch_size: int) -> int | None:
        """Returns None if it does not trace blocks."""

    def borrow(self, array: np.ndarray) -> Any:
        """Makes a tensor of an array that will never change, if possible without a copy."""

    def trainer(self, setup: ClientSetup) -> Trainer: ...

    def computing_with(self, model: Any) -> AbstractContextManager[Any]:
        """Surrounds the use of a private copy of a model for scoring or predicting."""

    def scorer(self, setup: ScoringSetup) -> Scorer: ...

    def save_saved_model(self, model: Any, path: Path, task: Task) -> None:
        """Writes a SavedModel whose `serve` function takes a batch of any size."""
