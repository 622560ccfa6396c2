"""Scores each client before and after it trains the server's model on its own data."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from fedtrain.algorithms.baselines import train_locally
from fedtrain.algorithms.work import Engine
from fedtrain.backends.batching import with_weights
from fedtrain.core.errors import UsageError
from fedtrain.core.randomness import derive_rng
from fedtrain.data.clients import ArrayClient, Client, FederatedData, take_rows
from fedtrain.data.holdout import PARTS
from fedtrain.evaluation.evaluator import Evaluator, Groups
from fedtrain.evaluation.tally import Scores


def has_pooled_test_set(data: FederatedData) -> bool:
    """Whether the test examples are one set that belongs to no client."""
    is_one_set = len(data.test) == 1 and data.test[0].id in PARTS  # It is named after its part.
    return is_one_set and all(client.id != data.test[0].id for client in data.train)


@dataclasses.dataclass(eq=False)
class FineTuning:
    """A client that was held out whole tunes on half of its examples and is scored on the rest."""

    engine: Engine  # Its clients train for the epochs of fine-tuning.
    data: FederatedData
    learning_rate: float

    def __post_init__(self) -> None:
        if not self.data.test or has_pooled_test_set(self.data):
            raise UsageError(
                "--finetune_epochs needs test examples for each client, and this data has none. "
                "Hold some out with --test_fraction=0.2."
            )
        self._places = {client.id: place for place, client in enumerate(self.data.train)}

    def before_and_after(
        self,
        evaluator: Evaluator,
        with_models: Callable[[Sequence[Client]], Groups],
        round_num: int,
    ) -> tuple[Scores, Scores]:
        """`with_models` pairs clients with the weights that they start from."""
        pairs = [self._tuning_and_scoring(client) for client in self.data.test]
        scored, tuning = [scoring for _, scoring in pairs], {one.id: one for one, _ in pairs}

        def tuned() -> Groups:
            for weights, clients in with_models(scored):
                for client in clients:
                    own, _ = train_locally(
                        self.engine, weights, tuning[client.id], round_num, self.learning_rate
                    )
                    yield own, [client]

        return evaluator.evaluate_groups(with_models(scored)), evaluator.evaluate_groups(tuned())

    def close(self) -> None:
        self.engine.close()

    def _tuning_and_scoring(self, client: Client) -> tuple[Client, Client]:
        if client.id in self._places:
            return self.data.train[self._places[client.id]], client
        if not client.num_examples:
            return client, client
        examples, size = client.load(), client.num_examples
        order = derive_rng(0, client_id=client.id, purpose="fine-tuning split").permutation(size)

        def part(rows: np.ndarray) -> Client:
            x, y, weights = with_weights(take_rows(examples, rows))
            return ArrayClient(client.id, x, y, sample_weight=weights)

        return part(order[: size // 2]), part(order[size // 2 :])
