"""FedBN (Li et al., 2021, arXiv 2102.07623)."""

import logging
from collections.abc import Sequence

from fedtrain.algorithms.contract import Weight
from fedtrain.algorithms.fedavg import FedAvg

_log = logging.getLogger(__name__)


class FedBN(FedAvg):
    """FedAvg, but batch normalization stays with each client, moving statistics included."""

    def personal_names(self, weights: Sequence[Weight], matched: set[str]) -> set[str]:
        names = {weight.name for weight in weights if "BatchNormalization" in weight.layer_classes}
        if not names:
            _log.warning("The model has no BatchNormalization, so --algorithm=fedbn is FedAvg.")
        return names | matched
