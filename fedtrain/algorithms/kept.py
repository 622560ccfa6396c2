"""What clients keep between rounds, and where a run's `algorithm_state` holds it."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from fedtrain.core.state import ServerState

# A client's values by slot, without those that it has none for. In the state, a slot is a mapping
# by client id: a dict, which the loop replaces with a `ClientStates` once it is large. Reading a
# value of that may read the disk, and `|` does not copy it.
Kept = dict[str, Any]

ALGORITHM = "clients"  # The algorithm's `client_state`.
PERSONAL = "personal"  # Its personal weights, by name.
STATISTICS = "personal_statistics"  # Those of the model of `FedAvg.personal_weights`, by name.
STAGES = "stages"  # The aggregator's stages' states, by their names.
MODEL_SLOTS = (ALGORITHM, PERSONAL, STATISTICS)  # What may go into a client's own model.
SLOTS = (*MODEL_SLOTS, STAGES)


def kept_by(state: ServerState, client_ids: Iterable[str]) -> dict[str, Kept]:
    """Leaves out the clients that keep nothing."""
    slots = {slot: held for slot in SLOTS if (held := state.algorithm_state.get(slot))}
    found = (
        (client_id, {slot: held[client_id] for slot, held in slots.items() if client_id in held})
        for client_id in (client_ids if slots else ())
    )
    return {client_id: kept for client_id, kept in found if kept}


def keeping(state: ServerState, new: Mapping[str, Kept]) -> ServerState:
    parts = {}
    for slot in SLOTS:
        if changed := {client_id: kept[slot] for client_id, kept in new.items() if slot in kept}:
            parts[slot] = state.algorithm_state.get(slot, {}) | changed
    return with_parts(state, **parts)


def with_parts(state: ServerState, **parts: Any) -> ServerState:
    return dataclasses.replace(state, algorithm_state=state.algorithm_state | parts)
