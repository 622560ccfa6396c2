"""Federated averaging (McMahan et al., 2017, arXiv 1602.05629), the base of every algorithm."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from fedtrain.algorithms.contract import (
    Aggregate,
    ClientUpdate,
    Participant,
    Weight,
    only_trains,
    traceable,
)
from fedtrain.core.state import Arrays


class FedAvg:
    """Clients train from the server's weights, and the server follows their mean change.

    To write an algorithm, override what differs. Keep whatever changes in the states that these
    methods return, never on `self`, and change no array in place. A state is None or a nest of
    dicts, lists, tuples, NumPy arrays and numbers.

    The class attributes declare what the algorithm needs. A run that lacks it is refused.

    Example:
      >>> class HalfSteps(fedtrain.FedAvg):
      ...     def server_update(self, state, aggregate):
      ...         return state, [change / 2 for change in aggregate.delta]
      >>> fedtrain.train(algorithm=HalfSteps, model="linear", total_rounds=2).round_num
      2
    """

    needs_uniform_weights: ClassVar[bool] = False  # Every client must count the same.
    needs_plain_sgd: ClassVar[bool] = False  # As the client optimizer.
    needs_population_size: ClassVar[bool] = False  # It reads `aggregate.population_size`.
    sends_extras: ClassVar[bool] = False  # They would bypass a robust or private aggregator.
    needs_whole_model: ClassVar[bool] = False  # It makes no sense with --personal_layers.
    sends_state: ClassVar[bool] = True  # If not, `client_update` gets None as its `state`.
    takes_local_steps: ClassVar[bool] = True
    # By server optimizer, where that optimizer's own default would not suit the updates.
    default_server_rates: ClassVar[Mapping[str, float]] = {}

    def initialize(self, weights: Arrays) -> Any:
        """Returns the algorithm's state, which is saved and is sent to each client."""
        return None

    @traceable
    def initial_client_state(self, weights: Arrays) -> Any:
        """Returns the `client_state` of a client that has not returned one yet."""
        return None

    @only_trains
    @traceable
    def client_update(
        self, client: Participant, state: Any, client_state: Any
    ) -> ClientUpdate | None:
        """Does one client's work, on any thread or machine. None means that it does not report."""
        return ClientUpdate(client.train().delta)

    @traceable
    def server_update(self, state: Any, aggregate: Aggregate) -> tuple[Any, Arrays]:
        """Returns the next state, and the delta whose negative is the server's gradient."""
        return state, aggregate.delta

    def personal_names(self, weights: Sequence[Weight], matched: set[str]) -> set[str]:
        """Returns the weights that stay with each client, given what --personal_layers matched."""
        return matched

    def personal_weights(self, weights: Arrays, state: Any, client_state: Any) -> Arrays:
        """Returns what a client is scored with, given the weights that it would receive."""
        return weights
