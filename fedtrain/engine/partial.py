"""The running sums of some of a round's clients. No TensorFlow here."""

import dataclasses
from typing import Any

import numpy as np

from fedtrain.core.state import Arrays


@dataclasses.dataclass
class Partial:
    """What a block of clients adds up to. Adding the blocks in order gives the round."""

    weighted_sums: dict[str, Arrays] = dataclasses.field(default_factory=dict)
    total_weight: float = 0.0
    sums: dict[str, float] = dataclasses.field(default_factory=dict)
    kept: dict[str, Any] = dataclasses.field(default_factory=dict)
    # Weighted changes of the non-trainable weights that training moves, by their position.
    moved: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)
    # The loss times the examples, then the variables of the model's metrics.
    metric_sums: Arrays = dataclasses.field(default_factory=list)
    num_examples: int = 0
    # One example of zeros, with which a process that has seen no data can build the metrics.
    blank_example: Any = None
    finished: list[str] = dataclasses.field(default_factory=list)
    empty: list[str] = dataclasses.field(default_factory=list)
    non_finite: list[str] = dataclasses.field(default_factory=list)

    def add(self, other: "Partial") -> None:
        """Adds `other` in place. Its arrays are only read."""
        for name, arrays in other.weighted_sums.items():
            _add_arrays(self.weighted_sums.setdefault(name, []), arrays)
        for name, value in other.sums.items():
            self.sums[name] = self.sums.get(name, 0.0) + value
        for position, change in other.moved.items():
            self.moved[position] = self.moved.get(position, 0) + change
        _add_arrays(self.metric_sums, other.metric_sums)
        self.total_weight += other.total_weight
        self.num_examples += other.num_examples
        self.blank_example = self.blank_example or other.blank_example
        self.kept.update(other.kept)
        self.finished += other.finished
        self.empty += other.empty
        self.non_finite += other.non_finite


def _add_arrays(totals: Arrays, arrays: Arrays) -> None:
    if not totals:
        totals.extend(np.array(array) for array in arrays)
    elif arrays:
        # An overflow shows as a non-finite aggregate, which the server rejects.
        with np.errstate(over="ignore", invalid="ignore"):
            for total, array in zip(totals, arrays, strict=True):
                total += array
