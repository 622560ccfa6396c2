"""The server's state: everything that later rounds depend on."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

# One for each trainable weight: NumPy's on the server, and a backend's own inside compiled code.
Arrays = list[Any]


class ModelWeights(NamedTuple):
    """A model's weights, as in `ServerState.model`.

    Attributes:
      trainable: NumPy arrays by name, in the order of Keras's `trainable_weights`.
      non_trainable: The same for frozen weights and moving statistics.
    """

    trainable: dict[str, np.ndarray]
    non_trainable: dict[str, np.ndarray]

    def assign_weights_to(self, model: Any) -> None:
        """Copies these weights into `model`, a Keras model of the same architecture."""
        for variables, values in (
            (model.trainable_weights, self.trainable),
            (model.non_trainable_weights, self.non_trainable),
        ):
            for variable, value in zip(variables, values.values(), strict=True):
                variable.assign(value)


@dataclasses.dataclass(frozen=True)
class ServerState:
    """Everything that later rounds depend on. Its arrays must never be changed in place.

    Attributes:
      model: The server's `ModelWeights`.
      optimizer_state: The state of the server's optimizer, such as its momentum.
      algorithm_state: A dict with the algorithm's state under `server`, and the clients' states by
        id under `clients`. A sampler, a clock and an attack keep theirs here too.
      aggregator_state: Each aggregator's state by its name, such as an adaptive bound or the
        privacy spent.
      seed: The run's seed.
      round_num: The number of rounds that have finished.
      non_finite_rounds: How many rounds in a row, up to this one, gave NaN or infinity.

    Example:
      >>> state = fedtrain.train(model="linear", total_rounds=2)
      >>> state.round_num, state.model.trainable["head/kernel"].shape
      (2, (64, 10))
    """

    # Checkpoints know this class by its name and fields, so new state goes inside a field.

    model: ModelWeights
    optimizer_state: Any
    algorithm_state: Any = None
    aggregator_state: Any = None
    seed: int = 0
    round_num: int = 0
    non_finite_rounds: int = 0
