"""Hooks that record who the clients are, and who took part."""

from typing import Any

import numpy as np

from fedtrain.data.clients import FederatedData
from fedtrain.hooks.client_table import ClientTable

_MAX_CLIENTS_DESCRIBED = 100
_MAX_EXAMPLES_READ = 100_000


class Participation:
    """Lists each round's sampled clients, and what became of them."""

    name = "participation"

    def __init__(self, table: ClientTable) -> None:
        self._table = table

    @property
    def results(self) -> dict[str, Any]:
        return {"csv": self._table.results}

    @results.setter
    def results(self, saved: dict[str, Any]) -> None:
        self._table.results = saved["csv"]

    def __call__(self, state: Any, train_metrics: Any, round_num: int) -> None:
        lists = ("sampled_clients", "client_losses", "client_update_norms", "client_reasons")
        clients = zip(*(train_metrics.get(name, ()) for name in lists), strict=True)
        rows = [
            {
                "round": round_num,
                "client_id": client_id,
                "finished": int(reason is None),
                "loss": _shortened(loss),
                "update_norm": _shortened(norm),
                "reason": reason,
            }
            for client_id, loss, norm, reason in clients
        ]
        for row, mark in zip(rows, train_metrics.get("client_is_attacker", ()), strict=False):
            row["attacker"] = int(mark)
        self._table.add(rows)


def _shortened(value: float | None) -> float | None:
    """Rounds to six digits. Every checkpoint holds the table, which more digits would double."""
    return None if value is None else float(f"{value:.6g}")


class LabelMix:
    """Counts the training labels of clients spread over the population, once, for the report."""

    name = "label_mix"

    def __init__(self, data: FederatedData) -> None:
        self._data = data
        self.results: dict[str, Any] = {}

    def __call__(self, state: Any, train_metrics: Any, round_num: int) -> None:
        if self.results:
            return
        clients, task = self._data.train, self._data.task
        places = np.linspace(0, len(clients) - 1, min(len(clients), _MAX_CLIENTS_DESCRIBED))
        counts: dict[str, np.ndarray] = {}
        num_read = 0
        for place in places.round().astype(int).tolist():
            client = clients[place]
            if client.num_examples and (num_read < _MAX_EXAMPLES_READ or len(counts) < 2):
                labels = task.classes_in(client.load()[1])
                counts[client.id] = np.bincount(labels, minlength=task.num_outputs)
                num_read += len(labels)
        table = np.array(list(counts.values()), np.int32)
        table.flags.writeable = False
        self.results = {
            "client_ids": list(counts),
            "class_names": list(task.class_names or map(str, range(task.num_outputs))),
            "counts": table,
        }
