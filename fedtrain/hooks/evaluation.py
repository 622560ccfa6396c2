"""The hook that scores the model on validation and test data."""

import dataclasses
import functools
import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fedtrain.algorithms import personal
from fedtrain.algorithms.attacks.attackers import Attackers
from fedtrain.algorithms.baselines import own_weights
from fedtrain.algorithms.fedavg import FedAvg
from fedtrain.data.clients import Client, FederatedData
from fedtrain.evaluation import backdoor
from fedtrain.evaluation.evaluator import Evaluator, Groups
from fedtrain.evaluation.fine_tuning import FineTuning, has_pooled_test_set
from fedtrain.evaluation.personal import one_for_each, with_own_models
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
    may_have_own_models: bool = False  # By the method.
    fine_tuning: FineTuning | None = None
    algorithm: FedAvg = dataclasses.field(default_factory=FedAvg)
    attackers: Attackers | None = None
    name = "evaluation"
    is_repeatable = True
    _has_advised = False

    def __post_init__(self) -> None:
        if self.may_have_own_models and has_pooled_test_set(self.data):
            _log.warning(
                "The test examples belong to no client, so each client's own model is scored on "
                "all of them. To score it on examples like its own, add --test_fraction=0.2."
            )

    @property
    def results(self) -> dict[str, Any]:
        return {"csv": self.table.results}

    @results.setter
    def results(self, saved: dict[str, Any]) -> None:
        self.table.results = saved["csv"]

    @property
    def scores_each_client(self) -> bool:
        has_several = max(len(self.data.test), len(self.data.validation)) > 1
        are_apart = self.clients_are_alone or self.may_have_own_models
        return has_several or are_apart or self.fine_tuning is not None

    @functools.cached_property
    def _evaluator(self) -> Evaluator:
        return self.make_evaluator()

    def __call__(self, state: Any, train_metrics: Any, round_num: int) -> dict[str, Any] | None:
        if not self.is_due(round_num) or "eval/evaluation_secs" in train_metrics:
            return None
        started = time.monotonic()
        splits = {"eval": self.data.test, "validation": self.data.validation}
        splits = {split: clients for split, clients in splits.items() if len(clients)}
        scores = {
            split: self._evaluator.evaluate_groups(self._groups(state, clients))
            for split, clients in splits.items()
        }
        if self.fine_tuning:
            scores["before_finetune"], scores["after_finetune"] = self.fine_tuning.before_and_after(
                self._evaluator, functools.partial(self._groups, state), round_num
            )
        self.table.add(
            row for split, found in scores.items() for row in _client_rows(round_num, split, found)
        )
        columns = {
            f"{split}/{name}": value
            for split, found in scores.items()
            for name, value in found.columns().items()
        }
        for split, clients in splits.items():
            columns |= {f"{split}/{k}": v for k, v in self._further(state, clients).items()}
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

    def _groups(self, state: Any, clients: Sequence[Client]) -> Groups:
        if not (self.clients_are_alone or personal.Split.of(state).gives_own_models):
            if clients is self.data.test or clients is self.data.validation:
                self._evaluator.hold(clients)
            return [(state.model, clients)]
        clients = one_for_each(self.data, clients)
        if self.clients_are_alone:
            return ((own_weights(state, client.id), [client]) for client in clients)
        return with_own_models(self.algorithm, state, clients)

    def _further(self, state: Any, clients: Sequence[Client]) -> dict[str, Any]:
        """Returns the columns that personal models and a backdoor add."""
        columns: dict[str, Any] = {}
        if (split := personal.Split.of(state)).gives_own_models:
            scored = one_for_each(self.data, clients)
            columns["num_personal_models"] = sum(personal.has_trained(state, c.id) for c in scored)
            if not split.personal:  # Else the server's model lacks a part.
                found = self._evaluator.evaluate(state.model, clients).columns()
                columns |= {f"global/{name}": value for name, value in found.items()}
        if self.attackers and self.attackers.overrides("trigger"):
            groups = self._groups(state, clients)
            rate = backdoor.success_rate(self.attackers, self._evaluator, groups)
            columns |= {} if math.isnan(rate) else {"backdoor_success_rate": rate}
        return columns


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
