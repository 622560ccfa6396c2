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
    """Federated averaging, and the base class of every algorithm. Override what differs.

    Weights, gradients and deltas are lists of arrays, with one for each trainable tensor. A state
    is None, or any nest of dicts, lists, tuples, NumPy arrays and numbers. Keep whatever changes in
    the states that these methods return, never on `self`, and change no array in place.

    The class attributes declare what the algorithm needs. A run that cannot give it is refused.

    Attributes:
      needs_uniform_weights: Every client must count the same in the mean.
      needs_plain_sgd: The client optimizer must be SGD without momentum.
      needs_population_size: `server_update` reads `aggregate.population_size`.
      sends_extras: Clients send `extras`, which would bypass a robust or private aggregator.
      needs_whole_model: The algorithm makes no sense with `--personal_layers`.
      sends_state: If False, the algorithm's state stays on the server. Clients then get None, and
        `bytes_down` leaves it out.
      takes_local_steps: If False, clients only call `client.gradient()`, and the flags for local
        steps are refused.
      default_server_rates: The default of `--server_learning_rate` by the optimizer's name, where
        that optimizer's own default would not suit the updates.

    Example:
      >>> class HalfSteps(fedtrain.FedAvg):
      ...     def server_update(self, state, aggregate):
      ...         return state, [change / 2 for change in aggregate.delta]
      >>> fedtrain.train(algorithm=HalfSteps, model="linear", total_rounds=2).round_num
      2
    """

    needs_uniform_weights: ClassVar[bool] = False
    needs_plain_sgd: ClassVar[bool] = False
    needs_population_size: ClassVar[bool] = False
    sends_extras: ClassVar[bool] = False
    needs_whole_model: ClassVar[bool] = False
    sends_state: ClassVar[bool] = True
    takes_local_steps: ClassVar[bool] = True
    default_server_rates: ClassVar[Mapping[str, float]] = {}

    def initialize(self, weights: Arrays) -> Any:
        """Returns the algorithm's first state, given the initial `weights`. By default it is None.

        The state is saved in checkpoints, and is sent to each client.
        """
        return None

    @traceable
    def initial_client_state(self, weights: Arrays) -> Any:
        """Returns the state of a client that has not returned one yet. By default it is None.

        `weights` are the server's present weights.
        """
        return None

    @only_trains
    @traceable
    def client_update(
        self, client: Participant, state: Any, client_state: Any
    ) -> ClientUpdate | None:
        """Does one client's work. It may run on any thread or machine.

        Args:
          client: A `Participant`.
          state: The algorithm's state.
          client_state: The state that this client last returned, or else `initial_client_state`'s.

        Returns:
          A `ClientUpdate`, or None if the client does not report.
        """
        return ClientUpdate(client.train().delta)

    @traceable
    def server_update(self, state: Any, aggregate: Aggregate) -> tuple[Any, Arrays]:
        """Takes the algorithm's `state` and the round's `aggregate`, which is an `Aggregate`.

        Returns:
          The next state and a delta. The server's optimizer takes minus that delta as its gradient.
        """
        return state, aggregate.delta

    def personal_names(self, weights: Sequence[Weight], matched: set[str]) -> set[str]:
        """Returns the names of the weights that stay with each client. By default it is `matched`.

        Args:
          weights: All of the model's weights. Each has `name`, `is_trainable`, `layer` (the path of
            the layer that holds it) and `layer_classes` (the names of its class and bases).
          matched: The names that `--personal_layers` matches.
        """
        return matched

    def personal_weights(self, weights: Arrays, state: Any, client_state: Any) -> Arrays:
        """Returns the weights that a client is scored with. By default they are `weights`.

        Args:
          weights: The weights that this client would receive.
          state: The algorithm's state.
          client_state: This client's state.
        """
        return weights
