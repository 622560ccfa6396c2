"""FedPer (Arivazhagan et al., 2019, arXiv 1912.00818)."""

from collections.abc import Sequence

from fedtrain.algorithms.contract import Weight
from fedtrain.algorithms.fedavg import FedAvg


class FedPer(FedAvg):
    """FedAvg on the body. The head, by default the last layer, stays with each client."""

    def personal_names(self, weights: Sequence[Weight], matched: set[str]) -> set[str]:
        last = [weight.layer for weight in weights if weight.is_trainable][-1]
        return matched or {weight.name for weight in weights if weight.layer == last}
