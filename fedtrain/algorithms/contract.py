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
    """The model as a loss of your own sees it.

    Each method takes the trainable `weights` to use and a batch's inputs `x`, and some its labels
    `y`. All calls in one step run in training mode, and draw the same dropout.

    Attributes:
      ops: `keras.ops`, so that your file need not import Keras.
    """

    ops: Any

    def __call__(self, weights: Arrays, x: Any, layer: str | None = None) -> Any:
        """Returns the model's outputs, or those of the layer that `layer` names."""

    def features(self, weights: Arrays, x: Any) -> Any:
        """Returns the input of the last layer that has trainable weights."""

    def loss(self, weights: Arrays, x: Any, y: Any) -> Any:
        """Returns each example's compiled loss. A model that overrides `compute_loss` has none."""

    def gradients(self, weights: Arrays, x: Any, y: Any) -> Arrays:
        """Returns the batch's mean gradient. No gradient flows back through the result."""


@dataclasses.dataclass(frozen=True, eq=False)
class Training:
    """The outcome of a client's local epochs, which `client.train` returns.

    Attributes:
      start: The weights that training started from.
      delta: The trained weights minus `start`.
      num_steps: The number of optimizer steps.
      num_examples: The number of examples processed, over all epochs.
      mean_gradient: With `track_gradients`, the mean of the steps' gradients, weighted by batch
        size.
      mean_gradient_norms: The same mean of each tensor's gradient norm, as one float32 array.
    """

    start: Arrays
    delta: Arrays
    num_steps: int
    num_examples: int
    mean_gradient: Arrays | None = None
    mean_gradient_norms: Any = None

    @functools.cached_property
    def weights(self) -> Arrays:
        """The trained weights."""
        return [weight + change for weight, change in zip(self.start, self.delta, strict=True)]


class Participant(Protocol):
    """One client in one round: the `client` that `client_update` is given.

    Attributes:
      seed: The run's seed.
      round_num: The round, from 1.
      learning_rate: The client optimizer's rate in this round.
      weights: The trainable weights as received, with the client's own in place of personal ones.
      weight_names: The names of those weights, in the same order.
      personal_names: The names of the weights that stay with the client.
      num_examples: The number of its training examples.
    """

    seed: int
    round_num: int
    learning_rate: float
    weights: Arrays
    weight_names: list[str]
    personal_names: frozenset[str]
    num_examples: int

    @property
    def id(self) -> str:
        """The client's id. A method that is being traced cannot read it."""

    @property
    def label_counts(self) -> Any:
        """For each of the model's classes, how many of the client's training labels are of it."""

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
        """Runs local epochs, and returns a `Training`. The arguments combine freely.

        Each step takes the batch's gradient, applies `gradient_rule`, clips if `--client_clip_norm`
        is set, and steps the client optimizer. That optimizer starts afresh in each call, and calls
        with the same number of epochs take the same batches.

        Args:
          weights: The weights to start from. By default, `client.weights`.
          epochs: Passes over the examples. By default, `--client_epochs_per_round`.
          learning_rate: By default, `client.learning_rate`.
          trainable: The names of the weights that may move. Moving statistics still do.
          loss: A function `loss(model, weights, x, y, extras)` that returns a value for each
            example, in place of the compiled loss. `model` is a `StepModel`.
          gradient_rule: A function `rule(gradients, weights, server_weights, extras)` that returns
            the gradients to step with.
          extras: A nest of arrays and numbers for those two functions.
          fixed_optimizer_state: An optimizer state that every step uses, and none updates.
          track_gradients: Whether the result has `mean_gradient` and `mean_gradient_norms`.
          personal: Whether this call trains the model of `FedAvg.personal_weights`, which keeps
            moving statistics of its own.
        """

    def gradient(self, weights: Arrays | None = None) -> Arrays:
        """Returns the mean gradient at `weights`, over the batches that `train` would take."""

    def evaluate(self, weights: Arrays | None = None, *, personal: bool = False) -> dict[str, Any]:
        """Scores `weights` on all of the client's training data, without dropout.

        Returns a dict with `loss` and the model's metrics. `personal` is as for `train`.
        """

    def rng(self, purpose: str, *narrower: str) -> Any:
        """Returns a NumPy generator for this client, round and `purpose`. It also works in a trace.

        It draws what `derive_rng(seed, round_num, id, purpose)` would. Each further text in
        `narrower` gives another, independent generator.
        """


@dataclasses.dataclass(frozen=True)
class ClientUpdate:
    """What one client reports: the result of `client_update`.

    Attributes:
      delta: How each trainable weight should move. It goes through the aggregator, except that the
        client adds the parts for personal weights to its own copies.
      extras: Lists of arrays by name. They are averaged with the clients' weights in the mean.
      state: This client's next `client_state`, which is saved. None keeps the last one.
      metrics: Numbers by name. Their weighted means become `train/` columns of results.csv.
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
    """What `server_update` is given at the end of a round.

    Attributes:
      delta: The clients' updates, combined by the aggregator.
      extras: The means of the clients' `extras`, by name.
      weights: The trainable weights that the round began with.
      seed: The run's seed.
      round_num: The round, from 1.
      client_learning_rate: The client optimizer's rate in this round.
      num_finished: The number of clients whose updates were used.
      population_size: The number of all clients, or None where that is not known.
    """

    delta: Arrays
    extras: Mapping[str, Arrays]
    weights: Arrays
    seed: int
    round_num: int
    client_learning_rate: float
    num_finished: int
    population_size: int | None = None


def traceable(client_update: _Method) -> _Method:
    """A decorator that lets the JAX backend trace a method, to train many clients as one program.

    In a traced `client_update`, the arrays, the rate, the round and the counts are placeholders
    without values. So use operators and the arrays' own methods in place of NumPy's functions, and
    write no `if` on those values. There is no `client.id`, but `client.rng` still gives each client
    its own numbers. To keep a state for each client, define `initial_client_state` with the same
    shapes. Without the mark, clients run one at a time on NumPy arrays.

    A `Stage`'s `transform` takes the mark too. So do `server_update` and `initial_client_state`,
    which then run on the GPU if the clients do. On a loss for `client.train`, the mark says that
    each value depends on its own example alone and that the model is given whole batches. Short
    batches can then be padded, so that clients of uneven sizes share one program.

    Args:
      client_update: The method or loss to mark. An override does not inherit the mark.

    Returns:
      The same function.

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
    """Tells a function from its wrappers, onto which `functools.wraps` also copies the mark."""
    code = getattr(function, "__code__", None)
    return (code.co_qualname, code.co_firstlineno) if code else "not a function"
