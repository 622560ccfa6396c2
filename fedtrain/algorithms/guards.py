"""Refuses cohorts and models that an algorithm would silently get wrong."""

import collections
from collections.abc import Sequence

from fedtrain.algorithms.work import RoundResult
from fedtrain.core.errors import UsageError
from fedtrain.core.state import ModelWeights
from fedtrain.data.clients import Client


def refuse_repeats(cohort: Sequence[Client]) -> None:
    for client_id, count in collections.Counter(client.id for client in cohort).items():
        if count > 1:
            raise UsageError(
                f"The cohort has {count} clients with the id {client_id!r}. Give each client an "
                "id of its own, and sample without replacement."
            )


def refuse_client_states(result: RoundResult) -> None:
    if any(kept.state is not None for kept in result.kept.values()):
        raise UsageError(
            "This algorithm keeps a state for each client, so it must know who is who. "
            "Give the clients as fedtrain.ArrayClient(id, x, y)."
        )


def refuse_moving_statistics(model: ModelWeights) -> None:
    trained_layers = {name.rpartition("/")[0] for name in model.trainable}
    for name in model.non_trainable:
        layer, _, variable = name.rpartition("/")
        if variable.startswith("moving_") and layer in trained_layers:
            raise UsageError(
                f"The moving statistics of {layer} would leave clients without noise, which "
                "defeats --dp_noise_multiplier. Use group or layer normalization, or freeze it."
            )
