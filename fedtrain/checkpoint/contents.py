"""What a checkpoint holds."""

import dataclasses
import datetime
from typing import Any

from fedtrain.checkpoint.history import History, Row

# The fields of `Checkpoint` that the manifest holds as nests, and the types they must have.
FIELDS: dict[str, Any] = {
    "total_rounds": int | None,
    "stopped": bool,
    "elapsed_secs": float,
    "config": dict,
    "environment": dict,
    "events": tuple,
    "initial_layout": dict | None,
    "state": object,
    "hook_results": dict,
    "assets": object,
}
# These may be missing from a manifest.
LATER_FIELDS: dict[str, Any] = {"run_id": str, "hook_roster": dict, "before_hooks": dict}


@dataclasses.dataclass(frozen=True, eq=False)
class Checkpoint:
    """A run as it stood after one round."""

    state: Any
    round_num: int = 0
    total_rounds: int | None = None
    stopped: bool = False  # A hook ended the run.
    elapsed_secs: float = 0.0  # Spent on the rounds so far, over all restarts.
    history: History = dataclasses.field(default_factory=History)
    hook_results: dict[str, Any] = dataclasses.field(default_factory=dict)
    config: dict[str, Any] = dataclasses.field(default_factory=dict)
    assets: Any = None
    environment: dict[str, Any] = dataclasses.field(default_factory=dict)
    # Each has a round, a time, a detail and a kind: restart, fallback, settings_changed,
    # environment_changed or warm_start.
    events: tuple[dict[str, Any], ...] = ()
    # Of the state that `initialize` gave. Later states may grow, but this identifies the process.
    initial_layout: dict[str, str] | None = None
    run_id: str | None = None  # The same over restarts, and new for a fork.
    hook_roster: dict[str, Any] | None = None  # See loop/hook_names.py.
    before_hooks: dict[str, Any] | None = None  # See loop/last_evaluation.py.
    path: str | None = None  # Where it was read from.
    digest: str | None = None  # Of the manifest there, which has those of the other files.

    @property
    def settings(self) -> dict[str, Any]:
        """The config without its notes on where the values came from."""
        return {name: value for name, value in self.config.items() if not name.startswith("_")}

    @property
    def rows(self) -> list[Row]:
        """One row a round. This decodes them all, so keep the list or iterate over `history`."""
        return list(self.history)

    @property
    def finished(self) -> bool:
        return self.stopped or (
            self.total_rounds is not None and self.round_num >= self.total_rounds
        )

    def with_event(self, kind: str, detail: str) -> "Checkpoint":
        time = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        event = {"kind": kind, "round": self.round_num, "time": time, "detail": detail}
        return dataclasses.replace(self, events=(*self.events, event))
