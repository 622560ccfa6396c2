"""Decides whether a sound checkpoint belongs to the run that is being started."""

import dataclasses
import itertools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from fedtrain.checkpoint import manifest
from fedtrain.checkpoint.contents import Checkpoint
from fedtrain.checkpoint.errors import IncompatibleCheckpointError
from fedtrain.core import nest, ties
from fedtrain.core.messages import as_list
from fedtrain.core.settings import OnChange
from fedtrain.core.state import ServerState

# Each setting's value, and what a change to it means. A third item is the value that a checkpoint
# without the setting stands for, since it came with a later release.
Config = Mapping[str, tuple[Any, OnChange] | tuple[Any, OnChange, Any]]

_NEW_RUN_ADVICE = (
    "Nothing was changed. Go back to what the run used, or start a new run under another "
    "--exp_name; --init_from={path} carries the weights over."
)
_logger = logging.getLogger(__name__)


def check_settings(
    saved: Checkpoint, config: Config, allow_change: bool
) -> dict[OnChange, list[str]]:
    """Raises unless the run may go on with these settings. Returns the changes, by kind."""
    changes: dict[OnChange, list[str]] = {kind: [] for kind in OnChange}
    for name, (value, on_change, *default) in config.items():
        before = saved.config.get(name, default[0] if default else value)
        if not _same(before, value):
            changes[on_change].append(f"{name}: {before!r} before, {value!r} now")
    if changes[OnChange.NEEDS_NEW_RUN]:
        raise IncompatibleCheckpointError(
            f"{saved.path} belongs to a run with another model, optimizer or data:"
            f"{as_list(changes[OnChange.NEEDS_NEW_RUN] + changes[OnChange.NEEDS_CONSENT])}\n"
            + _NEW_RUN_ADVICE.format(path=saved.path)
        )
    if changes[OnChange.NEEDS_CONSENT] and not allow_change:
        raise IncompatibleCheckpointError(
            f"{saved.path} was trained with other settings:"
            f"{as_list(changes[OnChange.NEEDS_CONSENT])}\nNothing was changed. Add "
            "--allow_config_change to go on with the new ones, or choose another --exp_name."
        )
    return changes


def _check_layout(
    saved: Checkpoint, wanted: Mapping[str, str], under: str = "", changes: Sequence[str] = ()
) -> None:
    """Raises unless the checkpoint's process began with a state laid out like `wanted`."""
    found = nest.layout(saved.state) if saved.initial_layout is None else saved.initial_layout
    found, wanted = _under(under, found), _under(under, wanted)
    differences = nest.layout_differences(found, wanted)
    if not differences and isinstance(saved.state, ServerState):  # Its weights go by position.
        order_then, order_now = ([p for p in x if p.startswith("model/")] for x in (found, wanted))
        differences = [] if order_then == order_now else ["the weights are in another order"]
    if differences:
        causes = f"These settings have changed:{as_list(changes)}\n" if changes else ""
        raise IncompatibleCheckpointError(
            f"{saved.path} holds the state of another model or optimizer:{as_list(differences)}\n"
            + causes
            + _NEW_RUN_ADVICE.format(path=saved.path)
        )


def continue_from(
    saved: Checkpoint, fresh: Checkpoint, config: Config, allow_change: bool
) -> Checkpoint:
    """Returns `saved` as this job carries it on. `fresh` is how the job would otherwise begin."""
    by_kind = check_settings(saved, config, allow_change)
    changes = by_kind[OnChange.NEEDS_CONSENT] + by_kind[OnChange.ANNOUNCED]
    # A momentum or an aggregator that the user has chosen to change may need other state.
    only_model = bool(by_kind[OnChange.NEEDS_CONSENT]) and isinstance(fresh.state, ServerState)
    _check_layout(saved, fresh.initial_layout or {}, "model/" if only_model else "", changes)
    if fresh.total_rounds is not None and saved.round_num > fresh.total_rounds:
        raise IncompatibleCheckpointError(
            f"{saved.path} is already past --total_rounds={fresh.total_rounds}. Ask for "
            f"{saved.round_num} rounds or more, or choose another --exp_name."
        )
    state = nest.restore(saved.state, fresh.state, convert_leaves=saved.initial_layout is None)
    resumed = dataclasses.replace(
        saved,
        state=state if isinstance(state, ServerState) else ties.like(saved.state, state),
        run_id=saved.run_id or _id_of_an_older_run(saved),
        total_rounds=fresh.total_rounds,
        # A program that carries on a run of `fedtrain train` knows less than that did.
        config=fresh.config if "model" in fresh.config else saved.config | fresh.config,
        assets=fresh.assets if saved.assets is None else saved.assets,
        environment=fresh.environment,
        initial_layout=fresh.initial_layout,
    )
    if resumed.finished and changes:
        _logger.warning(
            "The run is over, so the changed settings have no effect: %s.", "; ".join(changes)
        )
        length = {"total_rounds": fresh.total_rounds} if "total_rounds" in saved.config else {}
        return dataclasses.replace(resumed, config=saved.config | length)
    if resumed.finished:
        return resumed
    if only_model:
        resumed = dataclasses.replace(resumed, state=_refitted(resumed.state, saved, fresh))
    resumed = resumed.with_event("restart", f"resumed from round {saved.round_num}")
    if changes:
        _logger.warning("Going on with changed settings: %s.", "; ".join(changes))
        resumed = resumed.with_event("settings_changed", "; ".join(changes))
    if moves := "; ".join(
        f"{name} was {saved.environment[name]}, is {value}"
        for name, value in fresh.environment.items()
        if name in saved.environment and not _same(saved.environment[name], value)
    ):
        _logger.warning("The last bits may differ from an unbroken run's: %s.", moves)
        resumed = resumed.with_event("environment_changed", moves)
    return resumed


def _id_of_an_older_run(saved: Checkpoint) -> str:
    """Makes an id for a run saved without one. The first rows' times make it unique.

    It is derived and not random, so that every job gets the same id until one has saved it.
    """
    place = [saved.config.get(name) for name in ("root_output_dir", "exp_name")]
    return manifest.digest(ascii([place, *itertools.islice(saved.history, 2)]).encode())


def _refitted(state: ServerState, saved: Checkpoint, fresh: Checkpoint) -> ServerState:
    """Starts afresh those parts of the state that the new settings lay out differently."""
    then, now = saved.initial_layout or nest.layout(saved.state), fresh.initial_layout or {}
    parts = {
        part: getattr(fresh.state, part)
        for part in ("optimizer_state", "algorithm_state")
        if nest.layout_differences(_under(part, then), _under(part, now))
    }
    if isinstance(state.algorithm_state, dict) and isinstance(parts.get("algorithm_state"), dict):
        # What a fresh state lacks, such as the simulated clock, stays.
        parts["algorithm_state"] = state.algorithm_state | parts["algorithm_state"]
    if parts:
        _logger.warning("The new settings need other optimizer slots, so those start afresh.")
    return dataclasses.replace(state, **parts)


def _under(start: str, layout: Mapping[str, str]) -> dict[str, str]:
    return {path: leaf for path, leaf in layout.items() if path.startswith(start)}


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return list(one) == list(other)
    return bool(one == other) or (one != one and other != other)
