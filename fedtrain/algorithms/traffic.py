"""The bytes that a client receives and sends, from the sizes of the arrays alone."""

from typing import Any

from fedtrain.algorithms.aggregators.chain import Chain
from fedtrain.algorithms.work import ClientResults
from fedtrain.core.nest import arrays_in
from fedtrain.core.state import ServerState


def bytes_down(state: ServerState) -> int:
    return _bytes((state.model, state.algorithm_state["server"]))


def bytes_of_update(state: ServerState, aggregator: Chain) -> int:
    return aggregator.encoded_bytes(list(state.model.trainable.values()))


def bytes_beside_update(state: ServerState, results: ClientResults) -> int:
    """Returns the size of one client's extras and moving statistics, given what some sent."""
    weights = enumerate(state.model.non_trainable.values())
    return _bytes(
        (results.extras, [w for position, w in weights if position in results.statistics])
    )


def _bytes(nest: Any) -> int:
    return sum(array.nbytes for array in arrays_in(nest))
