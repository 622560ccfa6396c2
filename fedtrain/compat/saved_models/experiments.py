"""A SavedModel checkpoint as one of ours, so that a run begun elsewhere can go on here.

Before the server's state, the FLARS binary saved the round and its results as CSV text, and the
GAN loop the round. `FileCheckpointManager` and `FileProgramStateManager` saved the state alone.
"""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedtrain.checkpoint.contents import Checkpoint
from fedtrain.checkpoint.history import History
from fedtrain.compat.saved_models.nests import fill, is_saved_model, leaves, read_stored
from fedtrain.compat.saved_models.server_states import server_state
from fedtrain.core.state import ServerState

HOOK_NAME = "metrics_hook"  # What the 2019 interface saves a hook's results under.


def read_checkpoint(
    path: str, round_num: int, template: Any, config: Mapping[str, Any] | None = None
) -> Checkpoint | None:
    """Returns the checkpoint with a state like `template`, or None if it is no SavedModel.

    `round_num` is the round in its name, and `config` the settings of the run that goes on.
    """
    if not is_saved_model(path):
        return None
    values, paths = read_stored(path)
    results = None
    if paths is None and _has_header(values, template):
        round_num, values = int(np.asarray(values[0])), values[1:]
        if _has_results(values, template):
            results, values = _parse_results(np.asarray(values[0]).item()), values[1:]
    if isinstance(template, ServerState) and paths is None:
        state = server_state(template, values, round_num, config or {}, path)
    else:
        state = fill(template, values, path, paths)
    return Checkpoint(
        state,
        round_num,
        history=History() if results is None else _history(results),
        hook_results={} if results is None else {HOOK_NAME: results},
        path=path,
    )


def _has_header(values: Sequence[Any], template: Any) -> bool:
    starts_with_round = bool(values) and _is_scalar(values[0], "i")
    return starts_with_round and _may_precede(values, template)


def _has_results(values: Sequence[Any], template: Any) -> bool:
    return bool(values) and _is_scalar(values[0], "O") and _may_precede(values, template)


def _may_precede(values: Sequence[Any], template: Any) -> bool:
    """The 2019 `ServerState` begins with a weight. Any other state may begin with anything."""
    return isinstance(template, ServerState) or len(values) > len(list(leaves(template)))


def _is_scalar(value: Any, kind: str) -> bool:
    return value is not None and value.ndim == 0 and value.dtype.kind == kind


def _parse_results(text: bytes) -> Any:
    import pandas as pd

    results, cells = (pd.read_csv(io.BytesIO(text), index_col=0, dtype=t) for t in (None, object))
    for name in results.select_dtypes(float):  # pandas 2 parses the last digits loosely.
        results[name] = [float(cell) for cell in cells[name]]
    return results


def _history(results: Any) -> History:
    if "round" not in results:
        return History()
    history = History()
    # The 2019 loop often recorded its last round twice.
    for row in results.drop_duplicates("round", keep="last").to_dict("records"):
        cells = {name: value for name, value in row.items() if value == value}
        history = history.with_row({"round": 0, **cells} | {"round": int(row["round"])})
    return history
