"""The bytes that a client receives and sends, from the sizes of the arrays alone."""

from typing import Any

from fedtrain.algorithms.aggregators.chain import Chain
from fedtrain.algorithms.fedavg import FedAvg
from fedtrain.algorithms.personal import Split
from fedtrain.algorithms.results import ClientResults
from fedtrain.core.nest import arrays_in
from fedtrain.core.state import ServerState


def bytes_down(state: ServerState, algorithm: FedAvg) -> int:
    own_state = state.algorithm_state["server"] if algorithm.sends_state else None
    return _bytes((Split.of(state).sent(state.model), own_state))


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
