"""Attackers that know the honest updates, and all send the same.

IPM: Xie et al., 2019, arXiv 1903.03936. ALIE: Baruch et al., 2019, arXiv 1902.06156.
"""

import dataclasses

import numpy as np

from fedtrain.algorithms.attacks.base import Attack, Knowledge
from fedtrain.core.settings import setting
from fedtrain.core.state import Arrays


@dataclasses.dataclass(frozen=True)
class InnerProductManipulation(Attack):
    name = "ipm"

    epsilon: float = setting(
        2.0,
        "For ipm: attackers send the honest clients' mean times minus this.",
        minimum=0,
        finite=True,
        added_later=True,
    )

    def forge(self, state: None, knowledge: Knowledge) -> tuple[None, list[Arrays]]:
        forged = [-self.epsilon * np.mean(same, 0) for same in _by_tensor(knowledge)]
        return state, [forged] * len(knowledge.ids)


@dataclasses.dataclass(frozen=True)
class ALittleIsEnough(Attack):
    name = "alie"

    z: float = setting(
        1.5,
        "For alie: attackers send the honest clients' mean plus this many standard deviations.",
        finite=True,
        added_later=True,
    )

    def forge(self, state: None, knowledge: Knowledge) -> tuple[None, list[Arrays]]:
        forged = [np.mean(same, 0) + self.z * np.std(same, 0) for same in _by_tensor(knowledge)]
        return state, [forged] * len(knowledge.ids)


def _by_tensor(knowledge: Knowledge) -> list[tuple[np.ndarray, ...]]:
    """Groups the honest updates by tensor, or the attackers' own if no client is honest."""
    return list(zip(*(knowledge.honest or knowledge.own), strict=True))
