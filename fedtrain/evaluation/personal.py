"""Pairs clients with the models that they are scored with, where each has its own."""

import dataclasses
import itertools
from collections.abc import Sequence

from fedtrain.algorithms import personal
from fedtrain.algorithms.fedavg import FedAvg
from fedtrain.core.state import ServerState
from fedtrain.data.clients import Client, Examples, FederatedData
from fedtrain.evaluation.evaluator import Groups
from fedtrain.evaluation.fine_tuning import has_pooled_test_set


def with_own_models(algorithm: FedAvg, state: ServerState, clients: Sequence[Client]) -> Groups:
    """Clients that have not trained all have one model, so they go together."""
    for has_own, group in itertools.groupby(clients, lambda c: personal.has_trained(state, c.id)):
        for alike in ([client] for client in group) if has_own else [[*group]]:
            yield personal.model_of(algorithm, state, alike[0].id), alike


def one_for_each(data: FederatedData, clients: Sequence[Client]) -> Sequence[Client]:
    """If the examples belong to no client, every training client is given all of them."""
    if not has_pooled_test_set(dataclasses.replace(data, test=clients)):
        return clients
    examples, size = clients[0].load(), clients[0].num_examples
    return [_Borrower(client.id, size, examples) for client in data.train]


@dataclasses.dataclass(frozen=True, eq=False)
class _Borrower:
    id: str
    num_examples: int
    examples: Examples

    def load(self, rng: object = None) -> Examples:
        return self.examples
