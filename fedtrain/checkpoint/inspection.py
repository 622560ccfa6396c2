"""What `status` and `verify` find out about a run. Nothing here changes it."""

import contextlib
import dataclasses
import time
from typing import Any

from fedtrain.checkpoint import format, loading, manifest, reading
from fedtrain.checkpoint.errors import (
    CorruptCheckpointError,
    ForeignCheckpointError,
    IncompatibleCheckpointError,
    NoCheckpointError,
)
from fedtrain.checkpoint.history import History, Row
from fedtrain.checkpoint.recovery import find_newest_sound
from fedtrain.core.errors import StorageError
from fedtrain.storage import lock
from fedtrain.storage.folder import RunFolder, split_location


@dataclasses.dataclass(frozen=True)
class Verdict:
    name: str
    round: int | None
    status: str  # sound, corrupt, unreadable, unusable, foreign or busy.
    reason: str | None = None
    bytes: int | None = None

    @property
    def is_trouble(self) -> bool:
        return self.status in ("corrupt", "unreadable", "unusable")


def verify(folder: RunFolder) -> list[Verdict]:
    """Reads every checkpoint of a run in full, oldest first; or the one that `folder` is."""
    found: list[tuple[int | None, str]]
    if reading.is_checkpoint(folder):
        parent, name = split_location(folder)
        found = [(None, name)]
    else:
        parent, found = folder, list(reading.open_store(folder).names())
    verdicts = [verdict for entry in found if (verdict := _judge(parent, *entry))]
    if not verdicts:
        raise reading.no_run_error(folder)
    return verdicts


def _judge(folder: RunFolder, round_num: int | None, name: str) -> Verdict | None:
    try:
        round_num = format.read(folder, name, round_num, loading.A_VERDICT).round_num
        size = sum(entry.size for entry in folder.list(name).values())
        return Verdict(name, round_num, "sound", bytes=size)
    except NoCheckpointError:  # A running job has pruned it.
        return None
    except CorruptCheckpointError as error:
        if _is_busy(folder, name):
            return Verdict(name, round_num, "busy", "a running job is writing or deleting it")
        return Verdict(name, round_num, "corrupt", error.reason)
    except ForeignCheckpointError:
        return Verdict(name, round_num, "foreign", "another program wrote it, without digests")
    except IncompatibleCheckpointError as error:
        return Verdict(name, round_num, "unusable", str(error))
    except StorageError as error:
        return Verdict(name, round_num, "unreadable", str(error.__cause__))


def _is_busy(folder: RunFolder, name: str) -> bool:
    """In a bucket, a checkpoint has no manifest while it is on its way in or out."""
    return (
        not folder.is_local
        and manifest.NAME not in folder.list(name)
        and lock.holder_of(folder) is not None
    )


def status(folder: RunFolder) -> dict[str, Any]:
    """Describes a run as of the checkpoint that it would go on from."""
    if reading.is_checkpoint(folder):
        folder = split_location(folder)[0]
    store = reading.open_store(folder)
    holder = lock.holder_of(folder)
    newest, damaged = find_newest_sound(store, needs=loading.summary())
    if not (newest or damaged or holder):
        raise reading.no_run_error(folder)
    if newest and newest.finished and not holder:
        state = "stopped" if newest.stopped else "finished"
    else:
        state = "running" if holder else "interrupted" if newest else "damaged"
    metrics, metric_rounds = _latest_metrics(newest.history if newest else History())
    return {
        "run": str(folder),
        "status": state,
        "job": holder,
        "round": newest.round_num if newest else None,
        "total_rounds": newest.total_rounds if newest else None,
        "elapsed_secs": newest.elapsed_secs if newest else None,
        "checkpoint": newest.path if newest else None,
        "checkpoints": [name for _, name in store.names()],
        "damaged": {d.name: d.reason for d in damaged if not _is_busy(folder, d.name)},
        "metrics": metrics,
        "metric_rounds": metric_rounds,
        "events": list(newest.events) if newest else [],
        "config": newest.settings if newest else {},
    }


def status_with_progress(folder: RunFolder) -> dict[str, Any]:
    """Adds what a list of runs shows besides."""
    found = status(folder)
    restarts = sum(event["kind"] == "restart" for event in found["events"])
    secs = _secs_since_progress(folder, found["checkpoint"] or "")
    return {**found, "restarts": restarts, "secs_since_progress": secs}


def _secs_since_progress(folder: RunFolder, checkpoint: str) -> float | None:
    """Each round adds to results.csv, also between checkpoints."""
    names = ["results.csv", f"{checkpoint.rpartition('/')[2]}/{manifest.NAME}"]
    times = []
    for name in names:
        with contextlib.suppress(OSError):
            times.append(folder.modified_at(name))
    return round(max(0.0, time.time() - max(times)), 1) if times else None


def _latest_metrics(history: History) -> tuple[Row, dict[str, int | None]]:
    """Returns each column's last value, and the round that it is from."""
    values, rounds = {}, {}
    for row in history:
        for name, value in row.items():
            if name != "round" and not name.endswith("_secs"):
                values[name], rounds[name] = value, row.get("round")
    return values, rounds
