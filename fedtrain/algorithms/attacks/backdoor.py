"""A backdoor with model replacement (Bagdasaryan et al., 2020, arXiv 1807.00459)."""

import dataclasses
import math
from typing import Any, cast

import numpy as np

from fedtrain.algorithms.attacks.base import Attack, Knowledge
from fedtrain.algorithms.labels import classes_of, labels_like
from fedtrain.core.errors import UsageError
from fedtrain.core.settings import setting
from fedtrain.core.state import Arrays

_SIDE = 3


@dataclasses.dataclass(frozen=True)
class Backdoor(Attack):
    """The trigger fills an image's first 3 by 3 pixels, or a row's first 3 values."""

    name = "backdoor"
    needs_classes = True

    target: int = setting(
        0, "For backdoor: the class, from 0, that the trigger gives.", minimum=0, added_later=True
    )
    fraction: float = setting(
        0.3,
        "For backdoor: the share of an attacker's examples that get the trigger.",
        minimum=0,
        maximum=1,
        added_later=True,
    )
    trigger_value: float = setting(
        1.0,
        "For backdoor: the value of the trigger's inputs, after preprocessing.",
        finite=True,
        added_later=True,
    )
    scale: float | None = setting(
        None,
        "For backdoor: what attackers multiply their update by. Default: what makes the mean "
        "land on their model.",
        minimum=0,
        finite=True,
        added_later=True,
    )

    def poison(
        self, x: Any, y: Any, num_classes: int | None, rng: np.random.Generator
    ) -> tuple[Any, Any]:
        classes = classes_of(y, num_classes, "--attack=backdoor")
        if self.target >= cast(int, num_classes):
            raise UsageError(
                f"--backdoor_target={self.target} is no class. They count from 0, and there are "
                f"{num_classes}."
            )
        rows = rng.permutation(len(classes))[: math.ceil(round(self.fraction * len(classes), 9))]
        poisoned, classes = _as_one_array(x).copy(), classes.copy()
        poisoned[rows], classes[rows] = self.trigger(x[rows])
        return poisoned, labels_like(y, classes)

    def forge(self, state: None, knowledge: Knowledge) -> tuple[None, list[Arrays]]:
        influence = knowledge.server_learning_rate * knowledge.share
        scale = 1 / (influence or 1) if self.scale is None else self.scale
        return state, [[scale * change for change in delta] for delta in knowledge.own]

    def trigger(self, x: Any) -> tuple[Any, int]:
        marked = _as_one_array(x).copy()
        marked[(slice(None), *[slice(_SIDE)] * min(x.ndim - 1, 2))] = self.trigger_value
        return marked, self.target


def _as_one_array(x: Any) -> np.ndarray:
    if not isinstance(x, np.ndarray) or x.dtype.kind not in "iuf":
        raise UsageError(
            "--attack=backdoor marks one array of numbers, and these inputs are something else. "
            "Write a fedtrain.Attack with a trigger of your own."
        )
    return x
