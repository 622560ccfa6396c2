"""Dealing examples to clients.

iid and shards follow McMahan et al., "Communication-Efficient Learning of Deep Networks from
Decentralized Data" (2017). dirichlet draws each class's shares of the clients, as in Yurochkin et
al., "Bayesian Nonparametric Federated Learning of Neural Networks" (2019).
"""

import numpy as np

from fedtrain.core.errors import UsageError
from fedtrain.core.randomness import derive_rng
from fedtrain.data.names import natural_order
from fedtrain.data.records import factorize
from fedtrain.data.settings import DataSettings

Groups = dict[str, np.ndarray]  # The indices of each client's examples.


def group_by_client(clients: np.ndarray) -> Groups:
    """Returns the natural partition, with clients in the order of their names."""
    ids, codes = factorize(clients)
    groups = dict(zip(ids, _indices_by_owner(codes, len(ids)), strict=True))
    return {client_id: groups[client_id] for client_id in sorted(ids, key=natural_order)}


def deal(num_examples: int, labels: np.ndarray | None, settings: DataSettings, seed: int) -> Groups:
    """Returns an artificial partition in which every client has an example.

    `labels` holds one class or number for each example, where the data has such labels.
    """
    method = settings.partition or "iid"
    num_clients = settings.num_clients or min(num_examples, 100 if num_examples >= 10_000 else 10)
    needed = num_clients * (settings.shards_per_client if method == "shards" else 1)
    if needed > num_examples:
        raise UsageError(
            f"--partition={method} needs at least {needed:,} examples for {num_clients:,} clients, "
            f"and there are {num_examples:,}. Lower --num_clients."
        )
    rng = derive_rng(seed, purpose="partition")
    order = rng.permutation(num_examples)
    if method == "iid":
        groups = np.array_split(order, num_clients)
    elif labels is None or (method == "dirichlet" and labels.dtype.kind == "f"):
        raise UsageError(
            f"--partition={method} deals examples by their class, and this task has no classes. "
            "Use --partition=iid or natural."
        )
    elif method == "shards":
        shards = np.array_split(order[np.argsort(labels[order], kind="stable")], needed)
        hands = rng.permutation(needed).reshape(num_clients, -1)
        groups = [np.concatenate([shards[shard] for shard in hand]) for hand in hands]
    else:
        owners = _dirichlet_owners(labels[order], num_clients, settings.dirichlet_alpha, rng)
        groups = [order[group] for group in _indices_by_owner(owners, num_clients)]
    return {str(number): np.sort(group) for number, group in enumerate(groups)}


def _dirichlet_owners(
    labels: np.ndarray, num_clients: int, alpha: float, rng: np.random.Generator
) -> np.ndarray:
    owners = np.empty(len(labels), np.intp)
    for label in np.unique(labels):
        members = np.flatnonzero(labels == label)
        counts = rng.multinomial(len(members), rng.dirichlet(np.full(num_clients, alpha)))
        owners[members] = np.repeat(np.arange(num_clients), counts)
    # Drawing again until no client is empty might never end. Instead, each empty client gets one
    # example from the largest.
    sizes = np.bincount(owners, minlength=num_clients)
    for empty in np.flatnonzero(sizes == 0):
        largest = sizes.argmax()
        owners[np.argmax(owners == largest)] = empty
        sizes[largest] -= 1
    return owners


def _indices_by_owner(owners: np.ndarray, num_owners: int) -> list[np.ndarray]:
    ends = np.cumsum(np.bincount(owners, minlength=num_owners))
    return np.split(np.argsort(owners, kind="stable"), ends)[:-1]
