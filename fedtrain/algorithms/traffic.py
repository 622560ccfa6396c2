"""The bytes that a client receives and sends, from the sizes of the arrays alone."""

from collections.abc import Collection, Sequence
from typing import Any

from fedtrain.algorithms.aggregators.chain import Chain
from fedtrain.algorithms.fedavg import FedAvg
from fedtrain.algorithms.personal import Split
from fedtrain.algorithms.results import ClientResults
from fedtrain.algorithms.work import Engine
from fedtrain.core.nest import arrays_in
from fedtrain.core.state import ServerState
from fedtrain.data.clients import Client


def bytes_down(state: ServerState, algorithm: FedAvg, moving: Collection[int]) -> int:
    """Returns the bytes sent to one client. Non-trainable weights count only if `moving`."""
    others = enumerate(state.model.non_trainable.items())
    model = state.model._replace(non_trainable=dict(item for i, item in others if i in moving))
    own_state = state.algorithm_state["server"] if algorithm.sends_state else None
    return _bytes((Split.of(state).sent(model), own_state))


def moving_among(state: ServerState, engine: Engine, clients: Sequence[Client]) -> Collection[int]:
    """Returns the positions of the moving statistics, which takes a client with an example."""
    if not state.model.non_trainable:
        return ()
    sample = next((client for client in clients if client.num_examples), None)
    return () if sample is None else engine.moving_statistics(sample)


def bytes_of_update(state: ServerState, aggregator: Chain) -> int:
    return aggregator.encoded_bytes(Split.of(state).shared_of(state.model))


def bytes_beside_update(state: ServerState, results: ClientResults) -> int:
    """Returns the size of one client's extras and moving statistics, given what some sent."""
    weights = enumerate(state.model.non_trainable.values())
    return _bytes(
        (results.extras, [w for position, w in weights if position in results.statistics])
    )


def _bytes(nest: Any) -> int:
    return sum(array.nbytes for array in arrays_in(nest))
