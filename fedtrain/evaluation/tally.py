"""Adds batches up into each client's scores and the pooled ones."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedtrain.algorithms.columns import apart_from
from fedtrain.backends.batching import Batch
from fedtrain.backends.protocol import Forward, Scorer
from fedtrain.data.clients import Task, first_array
from fedtrain.data.inference import takes_logits
from fedtrain.evaluation import metrics
from fedtrain.models import keras_internals

_MAX_CLASSES_FOR_AUC = 200  # It needs every example's probabilities in memory.


@dataclasses.dataclass(frozen=True)
class Scores:
    """The outcome of one evaluation. NaN marks a metric that is undefined."""

    pooled: dict[str, float]  # Over all examples.
    client_ids: list[str]  # Of the clients that had something to score.
    num_examples: np.ndarray
    by_client: dict[str, np.ndarray]
    num_empty_clients: int

    def columns(self) -> dict[str, float]:
        """Returns the pooled metrics and, with several clients, how they spread."""
        columns = {name: value for name, value in self.pooled.items() if not math.isnan(value)}
        if "loss" in self.pooled:  # A loss of NaN is news, not a blank.
            columns = {"loss": self.pooled["loss"], **columns}
        columns["num_examples"] = int(self.num_examples.sum())
        if len(self.client_ids) + self.num_empty_clients > 1:
            columns["num_clients"] = len(self.client_ids)
            columns["num_empty_clients"] = self.num_empty_clients
            for name, values in self.by_client.items():
                columns.update(metrics.spread_over_clients(name, values))
        return columns


@dataclasses.dataclass
class _Sums:
    examples: int = 0
    weight: int = 0  # Examples, or for a language model, tokens other than padding.
    losses: Any = 0.0  # The model's, then each output's.
    penalty: float = 0.0
    metrics: Any = ()

    def add(self, examples: int, weight: int, losses: np.ndarray, penalty: float) -> None:
        self.examples += examples
        self.weight += weight
        self.losses = self.losses + (losses if weight else 0.0)
        self.penalty += penalty * weight


class Tally:
    """Takes one evaluation's batches in order."""

    def __init__(self, task: Task, model: Any) -> None:
        self.num_clients = 0
        self.has_users_perplexity = False  # Ours is worked out again here, more exactly.
        self._task, self._model, loss = task, model, model.loss
        self._loss_is_sum = getattr(loss, "reduction", None) == "sum"
        self._from_logits = takes_logits(loss)
        self._keeps_outputs = task.num_outputs <= _MAX_CLASSES_FOR_AUC
        self._metric_names: list[str] = []
        self._pooled = _Sums()
        self._clients: list[tuple[str, _Sums]] = []
        self._pooled_state: list[Any] | None = None
        self._client_state: list[Any] = []
        self._labels: list[np.ndarray] = []
        self._outputs: list[np.ndarray] = []

    def add(self, scorer: Scorer, batch: Batch, forward: Forward) -> None:
        start = self._client_state if batch.continues_client else scorer.empty_state
        self._client_state, results = scorer.score(start, batch, forward, batch.bounds)
        self._metric_names = scorer.metric_names

        sizes = weights = np.diff(batch.bounds)
        if self._task.kind == "next_token":
            weights = np.add.reduceat(np.count_nonzero(batch.y, axis=1), batch.bounds[:-1])
        losses = self._summed(np.asarray(forward.losses, np.float64), weights)
        penalty = float(forward.penalty)
        for piece, client_id in enumerate(batch.client_ids):
            if piece or not batch.continues_client:
                self._clients.append((client_id, _Sums()))
            client = self._clients[-1][1]
            client.metrics = results[piece]
            for sums in (client, self._pooled):
                sums.add(int(sizes[piece]), int(weights[piece]), losses[piece], penalty)

        if len(self._clients) == 1:
            self._pooled_state = self._client_state
        else:
            start = self._pooled_state or scorer.empty_state
            self._pooled_state, results = scorer.score(start, batch, forward, batch.bounds[[0, -1]])
        self._pooled.metrics = results[0]

        if self._task.kind == "classification":
            outputs = np.asarray(first_array(forward.outputs)).astype(np.float32)
            outputs = outputs.reshape(batch.num_rows, -1)
            self._labels.append(self._task.classes_in(batch.y).astype(np.intp))
            self._outputs.append(outputs if self._keeps_outputs else outputs.argmax(axis=1))

    def scores(self) -> Scores:
        if not self._pooled.weight:
            return Scores({}, [], np.zeros(0, np.int64), {}, self.num_clients)
        labels = outputs = np.zeros(0)
        if self._labels:
            labels, outputs = np.concatenate(self._labels), np.concatenate(self._outputs)
            if self._keeps_outputs:
                outputs = metrics.class_probabilities(outputs, self._from_logits)
        pooled = by_client = self._metrics([self._pooled], labels, outputs)
        ids, sums = zip(*(client for client in self._clients if client[1].weight), strict=True)
        if len(self._clients) > 1:
            by_client = self._metrics(sums, labels, outputs)
        return Scores(
            {name: float(values[0]) for name, values in pooled.items()},
            list(ids),
            np.array([each.examples for each in sums]),
            by_client,
            self.num_clients - len(ids),
        )

    def _summed(self, losses: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Turns each piece's losses into sums. One that Keras has summed already stays so."""
        outputs = keras_internals.output_losses(self._model)
        if not outputs and self._loss_is_sum:
            return losses
        sums = losses * weights[:, None]
        for place, output in enumerate(outputs, 1):
            if output.loss.reduction == "sum":
                sums[:, 0] -= output.weight * (sums[:, place] - losses[:, place])
                sums[:, place] = losses[:, place]
        return sums

    def _metrics(
        self, sums: Sequence[_Sums], labels: np.ndarray, outputs: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Returns each metric with a value for each of `sums`, whose examples follow in order."""
        loss, *output_losses = np.array([each.losses / each.weight for each in sums]).T
        penalty = np.array([each.penalty / each.weight for each in sums])
        own_metrics = np.array([each.metrics for each in sums]).T
        values = {"loss": loss + penalty, **dict(zip(self._metric_names, own_metrics, strict=True))}
        names = [output.tracker.name for output in keras_internals.output_losses(self._model)]
        values |= apart_from(values, zip(names, output_losses, strict=True))
        if self._task.kind == "next_token" and not self.has_users_perplexity:
            values["perplexity"] = np.exp(np.minimum(loss, 700))
        elif self._task.kind == "classification":
            sizes = [each.examples for each in sums]
            owners = np.repeat(np.arange(len(sums)), sizes)
            predicted = outputs.argmax(axis=1) if self._keeps_outputs else outputs
            values.setdefault("accuracy", np.bincount(owners, predicted == labels) / sizes)
            balanced = metrics.balanced_accuracy(labels, predicted, owners)
            values.setdefault("balanced_accuracy", balanced)
            if self._keeps_outputs:
                values.setdefault("auc", metrics.auc(labels, outputs, owners))
        return values
