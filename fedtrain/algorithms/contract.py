"""What an algorithm is given, and what it returns. `fedavg.FedAvg` has its methods."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Protocol, TypeVar

from fedtrain.core.state import Arrays

# (gradients, weights, server_weights, extras) -> gradients. It is compiled into the step, once for
# each distinct callable, so whatever varies must come in through `extras`.
GradientRule = Callable[[Arrays, Arrays, Arrays, Any], Arrays]
# (model, weights, x, y, extras) -> a value for each example. It is compiled likewise.
Loss = Callable[["StepModel", Arrays, Any, Any, Any], Any]
_Method = TypeVar("_Method", bound=Callable[..., Any])


class StepModel(Protocol):
    """The model as a `Loss` sees it. All calls in one step draw the same dropout."""

    ops: Any  # `keras.ops`, for a file that must load without Keras.

    def __call__(self, weights: Arrays, x: Any, layer: str | None = None) -> Any:
        """Returns the outputs in training mode, or those of the layer with that name."""

    def features(self, weights: Arrays, x: Any) -> Any:
        """Returns what goes into the last layer that has trainable weights."""

    def loss(self, weights: Arrays, x: Any, y: Any) -> Any:
        """Returns the compiled loss of each example."""

    def gradients(self, weights: Arrays, x: Any, y: Any) -> Arrays:
        """Returns the gradients that a plain step on this batch would take, as constants."""


@dataclasses.dataclass(frozen=True, eq=False)
class Training:
    """The outcome of a client's local epochs."""

    start: Arrays
    delta: Arrays  # Trained minus starting weights.
    num_steps: int
    num_examples: int  # Over all epochs.
    mean_gradient: Arrays | None = None  # Of the steps' gradients, weighted by batch size.
    mean_gradient_norms: Any = None  # Likewise, of each tensor's norm: float32 [tensors].

    @functools.cached_property
    def weights(self) -> Arrays:
        return [weight + change for weight, change in zip(self.start, self.delta, strict=True)]


class Participant(Protocol):
    """One client in one round. Weights are lists in the order of `weight_names`."""

    seed: int  # The run's.
    round_num: int
    learning_rate: float
    weights: Arrays  # The trainable ones as received, with its own in place of personal ones.
    weight_names: list[str]
    personal_names: frozenset[str]  # Of the weights that stay with it.
    num_examples: int  # Of its training data.

    @property
    def id(self) -> str:
        """A traced method cannot ask for this."""

    @property
    def label_counts(self) -> Any:
        """How many of its training labels are of each class."""

    def train(
        self,
        *,
        weights: Arrays | None = None,
        epochs: int | None = None,
        learning_rate: Any = None,
        trainable: Iterable[str] | None = None,
        loss: Loss | None = None,
        gradient_rule: GradientRule | None = None,
        extras: Any = (),
        fixed_optimizer_state: Any = None,
        track_gradients: bool = False,
        personal: bool = False,
    ) -> Training:
        """Runs local epochs. What is not given is as the run's flags have it.

        Each step takes the batch's gradient of the loss, applies `gradient_rule`, clips by global
        norm if that is set, and steps the client optimizer.

        Args:
          weights: Where it starts.
          epochs: Passes over the examples.
          learning_rate: The client optimizer's.
          trainable: The names of the weights that may move.
          loss: Stands in for the compiled loss. The layers' penalties are still added.
          gradient_rule: Corrects each step's gradients.
          extras: A nest of arrays for `loss` and `gradient_rule`.
          fixed_optimizer_state: Every step uses this state, and none updates it.
          track_gradients: Whether to fill in `mean_gradient` and `mean_gradient_norms`.
          personal: Whether this trains the model of `FedAvg.personal_weights`, which has moving
            statistics of its own.
        """

    def gradient(self, weights: Arrays | None = None) -> Arrays:
        """Returns the mean gradient over the batches that `train` would take."""

    def evaluate(self, weights: Arrays | None = None, *, personal: bool = False) -> dict[str, Any]:
        """Returns `loss` and the model's metrics on all of its training data, without dropout."""

    def rng(self, purpose: str, *narrower: str) -> Any:
        """Returns a NumPy generator for this client, round and purpose, traced or not.

        With one purpose it draws what `derive_rng(seed, round_num, id, purpose)` would.
        """


@dataclasses.dataclass(frozen=True)
class ClientUpdate:
    """What one client reports.

    Attributes:
      delta: The way the weights should move, one array each. It passes through the aggregators,
        except that the client applies the changes of personal weights itself.
      extras: Lists of arrays by name, which are simply averaged.
      state: Unless it is None, it is saved, and is this client's next `client_state`.
      metrics: Numbers by name. Their means, by the clients' weights, are columns of the round.
      training: The result of `client.train` whose loss, metrics and moving statistics count for
        the round. By default it is the first that is not `personal`.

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
    metrics: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    training: Training | None = None


class Weight(NamedTuple):
    """One of a model's weights, trainable or not, for choosing those that stay with clients."""

    name: str
    is_trainable: bool
    layer: str  # The path of the layer that holds it.
    layer_classes: tuple[str, ...]  # The names of that layer's class and of its bases.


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
    clients do. Without it they get NumPy arrays. So does a `Stage`'s `transform`. On a loss for
    `client.train`, it says that each value depends on its own example alone, so that short batches
    may be padded.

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
