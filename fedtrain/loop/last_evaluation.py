"""Keeps a run's end from leaving a trace when the end is moved.

Evaluation runs in the last round, on schedule or not. If --total_rounds later changes which round
that is, the hooks of the saved round are called again, with its training skipped. So a checkpoint
of a round that is off schedule also holds what the hooks had before it, as `before_hooks`.
"""

import dataclasses
from typing import Any

from fedtrain.checkpoint import codec
from fedtrain.checkpoint.contents import Checkpoint
from fedtrain.loop.hook_protocol import RoundMetrics


def before_hooks(
    previous: Checkpoint, metrics: RoundMetrics, results: dict[str, Any] | None
) -> dict[str, Any]:
    """`results` is a copy of the hooks', or None if they are too large to copy every round."""
    return {
        "was_last": metrics.round_num == previous.total_rounds,
        "num_columns": len(previous.history.columns),
        "metrics": dict(metrics),
        "row": dict(metrics.row),
        "results": results,
        "unchanged": [],
    }


def for_saving(checkpoint: Checkpoint) -> Checkpoint:
    """Leaves out the second copy of results that the round did not change."""
    before, now = checkpoint.before_hooks, checkpoint.hook_results
    if not before or not before["results"]:
        return checkpoint
    unchanged = [
        name
        for name, results in before["results"].items()
        if name in now and codec.are_equal(results, now[name])
    ]
    changed = {name: each for name, each in before["results"].items() if name not in unchanged}
    notes = {"results": changed, "unchanged": before["unchanged"] + unchanged}
    return dataclasses.replace(checkpoint, before_hooks=before | notes)


@dataclasses.dataclass(frozen=True)
class Replay:
    """The run as it stood before the hooks of its saved round, and that round's metrics."""

    previous: Checkpoint
    metrics: RoundMetrics
    # The hooks' results are from after the round, so only those that do no harm twice are called.
    only_repeatable: bool


def replay_of(resumed: Checkpoint, is_off_schedule: bool, was_finished: bool) -> Replay | None:
    """Returns None where the saved round is as an unbroken run of this length would have it."""
    before, metrics = resumed.before_hooks, RoundMetrics(resumed.round_num)
    was_last = before["was_last"] if before else was_finished
    if resumed.stopped or not resumed.history or was_last == resumed.finished:
        return None
    if before and before["results"] is not None:
        metrics.update(before["metrics"])
        metrics.row = dict(before["row"])
        unchanged = {name: resumed.hook_results[name] for name in before["unchanged"]}
        results, num_columns = unchanged | before["results"], before["num_columns"]
    elif resumed.finished and is_off_schedule:
        metrics.row = resumed.rows[-1]
        results, num_columns, before = resumed.hook_results, len(resumed.history.columns), None
    else:
        return None
    previous = dataclasses.replace(
        resumed,
        round_num=resumed.round_num - 1 if before else resumed.round_num,
        history=resumed.history.without_last_row(num_columns),
        hook_results=results,
    )
    return Replay(previous, metrics, only_repeatable=before is None)
