"""The clients' side of FLARS. The server's is `fedtrain.optimizers.FLARS`."""

from typing import Any, cast

from fedtrain.algorithms.contract import ClientUpdate, Participant, traceable
from fedtrain.algorithms.fedavg import FedAvg
from fedtrain.core.state import Arrays
from fedtrain.optimizers.flars import GRADIENT_NORMS


class FlarsClients(FedAvg):
    """Clients train as usual, but send the means of their steps' gradients and gradient norms."""

    sends_extras = needs_whole_model = True

    @traceable
    def client_update(self, client: Participant, state: Any, client_state: Any) -> ClientUpdate:
        training = client.train(track_gradients=True)
        return ClientUpdate(
            [-gradient for gradient in cast(Arrays, training.mean_gradient)],
            {GRADIENT_NORMS: [training.mean_gradient_norms]},
        )
