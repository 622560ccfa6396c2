"""What an algorithm may ask of an engine. No TensorFlow here."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Protocol

from fedtrain.core.state import Arrays, ModelWeights
from fedtrain.data.clients import Client

Tensors = list[Any]

# (gradients, weights, server_weights, extras) -> gradients. It is traced into the compiled step,
# once for each distinct (by ==) callable, so whatever varies must come in through `extras`.
GradientRule = Callable[[Tensors, Tensors, Tensors, Any], Tensors]


class StatelessOptimizer(Protocol):
    """An update rule over an explicit state, for NumPy arrays and tensors alike."""

    def initialize(self, weights: Tensors) -> Any:
        """Returns a nest of NumPy arrays, given the weights as NumPy arrays."""

    def next(
        self, state: Any, weights: Tensors, gradients: Tensors, learning_rate: Any
    ) -> tuple[Any, Tensors]:
        """Returns the new state and weights. Changes none of its arguments."""


@dataclasses.dataclass(frozen=True)
class Training:
    """The outcome of one pass of local work."""

    delta: Arrays  # Trained minus received weights.
    num_steps: int
    num_examples: int  # Over all epochs.
    mean_gradient: Arrays | None = None  # Of the steps' gradients, weighted by batch size.
    mean_gradient_norms: Any = None  # Likewise, of each tensor's norm: float32 [tensors].


class LocalClient(Protocol):
    """One client in one round, holding the server's weights, as an algorithm sees it.

    The engine records the training metrics and moving statistics of the first `train` call, or
    of `gradient` where `train` is never called.
    """

    @property
    def id(self) -> str: ...

    @property
    def learning_rate(self) -> float:
        """The clients' rate in this round."""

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


@dataclasses.dataclass(frozen=True)
class ClientSetup:
    """How clients train, for a whole run. Picklable, so that remote workers can be given it."""

    model_fn: Callable[[], Any]  # Returns a Keras model compiled with its loss and metrics.
    optimizer: StatelessOptimizer | None = None  # None is plain SGD, which is fastest.
    epochs: int = 1
    batch_size: int = 20  # -1 is the whole client.
    max_elements: int | None = None
    clip_norm: float | None = None
    seed: int = 0


@dataclasses.dataclass(frozen=True)
class Contribution:
    """What one client sends back."""

    weighted: Mapping[str, Arrays]  # Multiplied by the client's weight, then summed.
    summed: Mapping[str, float] = dataclasses.field(default_factory=dict)
    kept: Any = None  # Comes back as it is, so it takes memory for each client.


@dataclasses.dataclass(frozen=True)
class RoundWork:
    """One round's orders, the same for every client. Picklable."""

    weights: ModelWeights
    round_num: int
    learning_rate: float
    weighting: Literal["examples", "tokens", "uniform"] = "examples"
    # Takes the client and its own input. None, which is fastest, stands for
    # `Contribution({"delta": client.train().delta})`.
    client_fn: Callable[[LocalClient, Any], Contribution] | None = None


@dataclasses.dataclass(frozen=True)
class RoundResult:
    """The contributions of the usable clients. With none, `total_weight` is 0."""

    weighted_sums: dict[str, Arrays]
    total_weight: float
    sums: dict[str, float]
    kept: dict[str, Any]  # By client id, in the cohort's order.
    non_trainable: dict[str, Any]  # Moving statistics averaged; all else as it was sent.
    metrics: dict[str, float]  # `loss`, the model's metrics and `num_examples`.
    finished: list[str]
    empty: list[str]
    non_finite: list[str]


class Engine(Protocol):
    """Runs clients. The result depends on the arguments alone, never on where they ran."""

    def initial_weights(self) -> ModelWeights:
        """Returns the weights of the model as built from the setup's seed."""

    def run_round(
        self, work: RoundWork, cohort: Sequence[Client], inputs: Mapping[str, Any] | None = None
    ) -> RoundResult:
        """Runs `work` on each client, with `inputs[client.id]` or else None as its input.

        Clients with no examples, or whose training is not finite, are left out and listed.
        """

    def close(self) -> None: ...
