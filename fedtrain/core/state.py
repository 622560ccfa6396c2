"""The server's state: everything that later rounds depend on."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

Arrays = list[np.ndarray]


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
    """What `initialize` and `next` return. Its arrays are never changed in place."""

    model: ModelWeights
    optimizer_state: Any
    algorithm_state: Any = None
    aggregator_state: Any = None
    seed: int = 0
    round_num: int = 0
    non_finite_rounds: int = 0  # In a row, up to this one.
