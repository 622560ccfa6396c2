"""The hook that scores the model on validation and test data."""

import dataclasses
import functools
import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fedtrain.algorithms.baselines import own_weights
from fedtrain.data.clients import ArrayClient, Client, FederatedData
from fedtrain.evaluation.evaluator import Evaluator
from fedtrain.evaluation.fine_tuning import FineTuning, has_pooled_test_set
from fedtrain.evaluation.tally import Scores
from fedtrain.hooks.client_table import ClientTable
from fedtrain.loop.hook_protocol import Scheduled

_SLOW_SECS = 5
_log = logging.getLogger(__name__)


@dataclasses.dataclass(eq=False)
class Evaluation(Scheduled):
    """Adds `validation/` and `eval/` columns to the row, and each client's scores to a table."""

    data: FederatedData
    make_evaluator: Callable[[], Evaluator]
    every: int
    last_round: int
    table: ClientTable
    clients_are_alone: bool = False
    fine_tuning: FineTuning | None = None
    name = "evaluation"
    is_repeatable = True
    _has_advised = False

    @property
    def results(self) -> dict[str, Any]:
        return {"csv": self.table.results}

    @results.setter
    def results(self, saved: dict[str, Any]) -> None:
        self.table.results = saved["csv"]

    @property
    def scores_each_client(self) -> bool:
        has_several = max(len(self.data.test), len(self.data.validation)) > 1
        return has_several or self.clients_are_alone or self.fine_tuning is not None

    @functools.cached_property
    def _evaluator(self) -> Evaluator:
        return self.make_evaluator()

    def __call__(self, state: Any, train_metrics: Any, round_num: int) -> dict[str, Any] | None:
        if not self.is_due(round_num) or "eval/evaluation_secs" in train_metrics:
            return None
        started = time.monotonic()
        scores = {
            split: self._score(state, clients)
            for split, clients in (("eval", self.data.test), ("validation", self.data.validation))
            if len(clients)
        }
        if self.fine_tuning:
            scores["before_finetune"], scores["after_finetune"] = self.fine_tuning.before_and_after(
                self._evaluator, state.model, round_num
            )
        self.table.add(
            row for split, found in scores.items() for row in _client_rows(round_num, split, found)
        )
        columns = {
            f"{split}/{name}": value
            for split, found in scores.items()
            for name, value in found.columns().items()
        }
        secs = time.monotonic() - started
        self._advise_if_slow(secs, train_metrics.get("train/training_secs", math.inf))
        return {**columns, "eval/evaluation_secs": secs}

    def close(self) -> None:
        if "_evaluator" in vars(self):
            self._evaluator.close()
        if self.fine_tuning:
            self.fine_tuning.close()

    def _advise_if_slow(self, secs: float, round_secs: float) -> None:
        if secs > max(_SLOW_SECS, 2 * self.every * round_secs) and not self._has_advised:
            self._has_advised = True
            _log.info(
                "An evaluation took %.0f s, and a round %.2g s. Raise --rounds_per_eval, or "
                "sample the clients with --num_eval_clients.",
                secs,
                round_secs,
            )

    def _score(self, state: Any, clients: Sequence[Client]) -> Scores:
        if not self.clients_are_alone:
            self._evaluator.hold(clients)
            return self._evaluator.evaluate(state.model, clients)
        if has_pooled_test_set(dataclasses.replace(self.data, test=clients)):
            x, y = clients[0].load()
            clients = [ArrayClient(client.id, x, y) for client in self.data.train]
        return self._evaluator.evaluate_groups((own_weights(state, c.id), [c]) for c in clients)


def _client_rows(round_num: int, split: str, scores: Scores) -> Iterator[dict[str, Any]]:
    if len(scores.client_ids) + scores.num_empty_clients < 2:
        return  # results.csv says it all.
    for place, client_id in enumerate(scores.client_ids):
        values = {name: float(column[place]) for name, column in scores.by_client.items()}
        yield {
            "round": round_num,
            "split": split,
            "client_id": client_id,
            "num_examples": scores.num_examples[place],
            **{name: None if math.isnan(value) else value for name, value in values.items()},
        }
