"""The `ClientRuntime` on NumPy arrays, for clients that run one at a time."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fedtrain.algorithms.work import ClientWork, client_rng
from fedtrain.backends.batching import ClientBatches
from fedtrain.backends.passes import Pass, Start, TrainOptions
from fedtrain.data.clients import Client

if TYPE_CHECKING:
    from fedtrain.backends.trainer import Trainer


@dataclasses.dataclass(frozen=True)
class HostRuntime:
    trainer: "Trainer"
    work: ClientWork
    batches: ClientBatches
    source: Client

    @property
    def client_id(self) -> str:
        return self.source.id

    @property
    def num_examples(self) -> int:
        return self.source.num_examples

    @property
    def weight(self) -> float:
        return self.batches.weight(self.work.weighting)

    def run_pass(self, options: TrainOptions, start: Start, epochs: int | None) -> Pass:
        self.trainer.note(options)
        batches = self.trainer.for_epochs(self.work, self.batches, self.source, epochs)
        totals = self.trainer.run_pass(self.work, batches, options, start)
        return Pass(totals, len(batches.sizes), len(batches.order))

    def metrics(self, metric_sums: Sequence[Any]) -> dict[str, Any]:
        return self.trainer.metric_values(self.batches.examples, metric_sums)

    def label_counts(self) -> np.ndarray:
        return self.trainer.label_counts(self.batches.examples)

    def rng(self, purpose: str, *narrower: str) -> Any:
        return client_rng(self.work, self.client_id, purpose, *narrower)
