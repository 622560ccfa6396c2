"""A run in Weights & Biases. Only the tracker's own process imports this."""

import glob
import os
import shutil
from pathlib import Path
from typing import Any

import wandb

from fedtrain.checkpoint.history import Row
from fedtrain.hooks.trackers.names import unreserved, valid_text

_OUTCOME = "fedtrain/outcome"


class Tracker:
    def __init__(self) -> None:
        os.environ.pop("WANDB_RESUME", None)
        wandb.teardown()  # After a failure, its helper process may be dead or hold the run.

    def open(
        self,
        run_id: str,
        name: str,
        folder: str | None,
        settings: dict[str, Any],
        is_training: bool,
    ) -> str:
        """Resumes or makes the run, and returns where it is.

        Offline nobody can say what has arrived. So each job writes the whole run, to a folder
        that takes the place of the earlier ones.
        """
        is_offline = wandb.setup().settings.mode in ("offline", "dryrun")
        self._run = wandb.init(
            id=run_id,
            name=os.environ.get("WANDB_NAME") or valid_text(name),
            config=_acceptable(settings),
            resume=None if is_offline else "allow",
            settings=wandb.Settings(console="off"),
        )
        self._next_round = self._run.step
        self._run.summary.update({_OUTCOME: "running", "fedtrain/folder": valid_text(folder or "")})
        own = Path(self._run.settings.sync_dir)
        folders = own.parent.glob(f"offline-run-*/run-{glob.escape(run_id)}.wandb")
        self._replaced = {file.parent for file in folders} - {own} if is_offline else set()
        return self._run.url or str(own)

    def log(self, rows: list[Row]) -> None:
        for row in rows:
            if row["round"] >= self._next_round:
                self._run.log(_acceptable(row), step=row["round"], commit=True)

    def finish(self, outcome: str) -> None:
        self._run.summary[_OUTCOME] = outcome
        if outcome == "interrupted":
            self._run.mark_preempting()
        self._run.finish(exit_code=0 if outcome in ("finished", "stopped") else 1)
        wandb.teardown()
        for folder in self._replaced:
            shutil.rmtree(folder, ignore_errors=True)


def _acceptable(values: dict[str, Any]) -> dict[str, Any]:
    return {
        unreserved(name): valid_text(value) if isinstance(value, str) else value
        for name, value in values.items()
        if value is not None
    }
