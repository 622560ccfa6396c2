"""The clients' side of FLARS. The server's is `fedtrain.optimizers.FLARS`."""

from typing import Any, cast

import numpy as np

from fedtrain.algorithms.fedavg import ClientUpdate, FedAvg, Participant
from fedtrain.core.state import Arrays

GRADIENT_NORMS = "gradient_norms"


class FlarsClients(FedAvg):
    """Clients train as usual, but send the means of their steps' gradients and gradient norms."""

    def client_update(self, client: Participant, state: Any, client_state: Any) -> ClientUpdate:
        training = client.train(track_gradients=True)
        return ClientUpdate(
            [-gradient for gradient in cast(Arrays, training.mean_gradient)],
            {GRADIENT_NORMS: [np.asarray(training.mean_gradient_norms)]},
        )
