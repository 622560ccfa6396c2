"""FedRep (Collins et al., 2021, arXiv 2102.07078)."""

import dataclasses

from fedtrain.algorithms.contract import ClientUpdate, Participant, traceable
from fedtrain.algorithms.fedper import FedPer
from fedtrain.core.settings import setting


@dataclasses.dataclass(frozen=True)
class FedRep(FedPer):
    """As FedPer, but a client first trains its head alone, and then the body alone."""

    name = "fedrep"

    head_epochs: int = setting(
        1,
        "For fedrep: passes that train the head. The body gets --client_epochs_per_round.",
        minimum=1,
        added_later=True,
    )

    @traceable
    def client_update(self, client: Participant, state: None, client_state: None) -> ClientUpdate:
        names = {*client.weight_names}
        head = client.train(trainable=names & client.personal_names, epochs=self.head_epochs)
        body = client.train(trainable=names - client.personal_names, weights=head.weights)
        delta = [first + second for first, second in zip(head.delta, body.delta, strict=True)]
        return ClientUpdate(delta, training=body)
