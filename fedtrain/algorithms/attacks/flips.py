"""The two simplest attacks: wrong labels, and an update in the wrong direction."""

import dataclasses
from typing import Any, cast

import numpy as np

from fedtrain.algorithms.attacks.base import Attack, Knowledge
from fedtrain.algorithms.labels import classes_of, labels_like
from fedtrain.core.settings import setting
from fedtrain.core.state import Arrays


class LabelFlip(Attack):
    """Of L classes, class y becomes L - 1 - y."""

    needs_classes = True

    def poison(
        self, x: Any, y: Any, num_classes: int | None, rng: np.random.Generator
    ) -> tuple[Any, Any]:
        classes = classes_of(y, num_classes, "--attack=label_flip")
        return x, labels_like(y, cast(int, num_classes) - 1 - classes)


@dataclasses.dataclass(frozen=True)
class SignFlip(Attack):
    name = "sign_flip"

    scale: float = setting(
        1.0,
        "For sign_flip: attackers send their update times minus this.",
        minimum=0,
        finite=True,
        added_later=True,
    )

    def forge(self, state: None, knowledge: Knowledge) -> tuple[None, list[Arrays]]:
        return state, [[-self.scale * change for change in delta] for delta in knowledge.own]
