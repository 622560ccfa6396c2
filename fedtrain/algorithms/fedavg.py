"""Federated averaging (McMahan et al., 2017, arXiv 1602.05629), the base of every algorithm."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from fedtrain.algorithms.work import Training
from fedtrain.core.state import Arrays


@dataclasses.dataclass(frozen=True)
class Participant:
    """One client in one round. `engine.work.LocalClient` describes `train` and `gradient`."""

    id: str
    seed: int  # The run's, for `derive_rng`.
    round_num: int
    learning_rate: float
    train: Callable[..., Training]
    gradient: Callable[[], Arrays]


@dataclasses.dataclass(frozen=True)
class ClientUpdate:
    """What one client reports."""

    delta: Arrays  # The way the weights should move. It passes through the aggregators.
    extras: Mapping[str, Arrays] = dataclasses.field(default_factory=dict)  # Simply averaged.
    state: Any = None  # Unless None, it is saved, and replaces this client's state.


@dataclasses.dataclass(frozen=True)
class Aggregate:
    """What the server knows at the end of a round in which some client finished."""

    delta: Arrays
    extras: Mapping[str, Arrays]
    weights: Arrays  # The trainable weights that the round began with.
    seed: int
    round_num: int
    client_learning_rate: float
    num_finished: int


class FedAvg:
    """Clients train from the server's weights, and the server follows their mean change.

    To write an algorithm, override what differs. Keep whatever changes in the states that these
    methods return, never on `self`, and change no array in place. A state is None or a nest of
    dicts, lists, tuples, NumPy arrays and numbers.
    """

    def initialize(self, weights: Arrays) -> Any:
        """Returns the algorithm's state, which is saved and is sent to each client."""
        return None

    def client_update(self, client: Participant, state: Any, client_state: Any) -> ClientUpdate:
        """Does one client's work, on any thread or machine. `client_state` starts as None."""
        return ClientUpdate(client.train().delta)

    def server_update(self, state: Any, aggregate: Aggregate) -> tuple[Any, Arrays]:
        """Returns the next state, and the delta whose negative is the server's gradient."""
        return state, aggregate.delta
