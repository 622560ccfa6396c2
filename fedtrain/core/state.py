"""The server's state: everything that later rounds depend on."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

# One for each trainable weight: NumPy's on the server, and a backend's own inside compiled code.
Arrays = list[Any]


class ModelWeights(NamedTuple):
    """A model's weights by name, in the order of Keras's `trainable_weights` and its sibling."""

    trainable: dict[str, np.ndarray]
    non_trainable: dict[str, np.ndarray]

    def assign_weights_to(self, model: Any) -> None:
        """Copies these weights into a Keras model of the same architecture."""
        for variables, values in (
            (model.trainable_weights, self.trainable),
            (model.non_trainable_weights, self.non_trainable),
        ):
            for variable, value in zip(variables, values.values(), strict=True):
                variable.assign(value)


@dataclasses.dataclass(frozen=True)
class ServerState:
    """What a process's `initialize` and `next` return. Its arrays are never changed in place.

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
    non_finite_rounds: int = 0  # In a row, up to this one.
