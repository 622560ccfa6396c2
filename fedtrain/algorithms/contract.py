"""What an algorithm is given, and what it returns. `fedavg.FedAvg` has its methods."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeVar

from fedtrain.core.state import Arrays

# (gradients, weights, server_weights, extras) -> gradients. It is compiled into the step, once for
# each distinct callable, so whatever varies must come in through `extras`.
GradientRule = Callable[[Arrays, Arrays, Arrays, Any], Arrays]
_Method = TypeVar("_Method", bound=Callable[..., Any])


@dataclasses.dataclass(frozen=True)
class Training:
    """The outcome of a client's local epochs."""

    delta: Arrays  # Trained minus received weights.
    num_steps: int
    num_examples: int  # Over all epochs.
    mean_gradient: Arrays | None = None  # Of the steps' gradients, weighted by batch size.
    mean_gradient_norms: Any = None  # Likewise, of each tensor's norm: float32 [tensors].


class Participant(Protocol):
    """One client in one round, holding the server's weights.

    The round's training metrics and moving statistics are those of its first `train` call, or of
    `gradient` where `train` is never called.
    """

    seed: int  # The run's.
    round_num: int
    learning_rate: float

    @property
    def id(self) -> str:
        """A traced method cannot ask for this."""

    def train(
        self,
        *,
        gradient_rule: GradientRule | None = None,
        extras: Any = (),
        fixed_optimizer_state: Any = None,
        track_gradients: bool = False,
    ) -> Training:
        """Runs the local epochs from the server's weights.

        Each step takes the batch gradient, applies `gradient_rule`, clips by global norm if that
        is set, and steps the client optimizer.

        Args:
          gradient_rule: Corrects each step's gradients.
          extras: A nest of arrays for `gradient_rule`, of the same structure in every call.
          fixed_optimizer_state: Every step uses this state, and none updates it.
          track_gradients: Whether to fill in `mean_gradient` and `mean_gradient_norms`.
        """

    def gradient(self) -> Arrays:
        """Returns the mean gradient over all of the client's examples at the server's weights."""

    def rng(self, purpose: str, *narrower: str) -> Any:
        """Returns a NumPy generator for this client, round and purpose, traced or not.

        With one purpose it draws what `derive_rng(seed, round_num, id, purpose)` would.
        """


@dataclasses.dataclass(frozen=True)
class ClientUpdate:
    """What one client reports.

    Attributes:
      delta: The way the weights should move, one array each. It passes through the aggregators.
      extras: Lists of arrays by name, which are simply averaged.
      state: Unless it is None, it is saved, and is this client's next `client_state`.

    Example:
      >>> class CountingVisits(fedtrain.FedAvg):
      ...     def client_update(self, client, state, visits):
      ...         return fedtrain.ClientUpdate(client.train().delta, state=(visits or 0) + 1)
      >>> state = fedtrain.train(algorithm=CountingVisits, model="linear", total_rounds=2)
      >>> state.algorithm_state["clients"]["0"]
      2
    """

    delta: Arrays
    extras: Mapping[str, Arrays] = dataclasses.field(default_factory=dict)
    state: Any = None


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
    population_size: int | None = None  # The number of all clients, where it is known.


def traceable(client_update: _Method) -> _Method:
    """Marks a `client_update` that the JAX backend may trace, to train a block as one program.

    Its arrays, rate, round and counts are then stand-ins without values. So it must use operators
    and not NumPy's functions, and must not branch on them. It draws from `client.rng`, since it
    has no `client.id`. If it keeps a client's state, the algorithm has `initial_client_state`.

    An override does not inherit the mark. Without it, clients run one at a time on NumPy arrays.
    `server_update` and `initial_client_state` take the mark too, and then run on the GPU if the
    clients do. Without it they get NumPy arrays.

    Args:
      client_update: The method, of a subclass of `FedAvg`.

    Example:
      >>> class Noisy(fedtrain.FedAvg):
      ...     @fedtrain.traceable
      ...     def client_update(self, client, state, client_state):
      ...         rng = client.rng("noise")
      ...         delta = [d + rng.normal(0, 0.01, d.shape) for d in client.train().delta]
      ...         return fedtrain.ClientUpdate(delta)
      >>> fedtrain.train(algorithm=Noisy, model="linear", total_rounds=2).round_num
      2
    """
    return _marked(client_update, "traceable")


def only_trains(client_update: _Method) -> _Method:
    """Declares that the method returns `client.train().delta` alone, so need not be called."""
    return _marked(client_update, "only_trains")


def has_mark(method: Callable[..., Any], mark: Callable[..., Any]) -> bool:
    """Whether the method was itself decorated with `traceable` or `only_trains`."""
    function = getattr(method, "__func__", method)
    return getattr(function, f"fedtrain_{mark.__name__}", None) == _identity(function)


def _marked(function: _Method, mark: str) -> _Method:
    setattr(function, f"fedtrain_{mark}", _identity(function))
    return function


def _identity(function: Any) -> Any:
    """`functools.wraps` copies a function's attributes onto other code, but never its own code."""
    code = getattr(function, "__code__", None)
    return (code.co_qualname, code.co_firstlineno) if code else "not a function"
