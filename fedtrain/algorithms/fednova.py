"""FedNova (Wang et al., 2020, arXiv 2007.07481)."""

import dataclasses
from typing import Any

import numpy as np

from fedtrain.algorithms.contract import Aggregate, ClientUpdate, Participant, traceable
from fedtrain.algorithms.fedavg import FedAvg
from fedtrain.algorithms.fedprox import pull_to_server
from fedtrain.core.arrays import library_of, scalar
from fedtrain.core.errors import UsageError
from fedtrain.core.settings import setting
from fedtrain.core.state import Arrays
from fedtrain.optimizers.rules import SGD


@dataclasses.dataclass(frozen=True)
class FedNova(FedAvg):
    """Divides each update by a, the sum of its gradients' coefficients, and steps by the mean a.

    So a client that takes more steps does not pull harder.
    """

    name = "fednova"
    sends_extras = True

    client_optimizer: Any
    proximal_strength: float = setting(
        0.0,
        "For fednova: the strength of a proximal term, as in fedprox.",
        minimum=0,
        finite=True,
        added_later=True,
    )

    def __post_init__(self) -> None:
        sgd = self.client_optimizer
        if type(sgd) is not SGD or sgd.momentum == 1 or (sgd.momentum and self.proximal_strength):
            raise UsageError(
                "--algorithm=fednova knows the length of a client's path only for "
                "--client_optimizer=sgd, with a momentum below 1 or --fednova_proximal_strength "
                "but not both. Change those flags."
            )

    @traceable
    def client_update(self, client: Participant, state: Any, client_state: Any) -> ClientUpdate:
        mu, beta = np.float32(self.proximal_strength), self.client_optimizer.momentum
        training = client.train(gradient_rule=pull_to_server, extras=mu) if mu else client.train()
        a = steps = training.num_steps
        if beta:
            lag = beta**2 if self.client_optimizer.nesterov else beta
            a = (steps - lag * _geometric_sum(1 - beta, steps)) / (1 - beta)
        elif mu:
            a = _geometric_sum(client.learning_rate * float(mu), steps)
        changes = zip(client.weight_names, training.delta, strict=True)
        delta = [d if name in client.personal_names else d / a for name, d in changes]
        return ClientUpdate(delta, {"a": [np.float32(1) * a]})

    @traceable
    def server_update(self, state: Any, aggregate: Aggregate) -> tuple[Any, Arrays]:
        (mean_a,) = aggregate.extras["a"]
        return state, [change * mean_a for change in aggregate.delta]


def _geometric_sum(shrink: Any, count: Any) -> Any:
    """Returns the sum of (1 - shrink)^k for k below `count`, exactly even for a tiny `shrink`."""
    library = library_of(shrink + count)
    small = -library.expm1(count * library.log1p(-library.minimum(shrink, 0.5)))
    gone = library.where(shrink < 0.5, small, 1 - (1 - shrink) ** count)
    return scalar(library.where(shrink == 0, count, gone / (shrink + (shrink == 0))))
