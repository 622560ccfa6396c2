"""sweep.json: which cells a sweep's folder is meant to hold, for reports made while it runs."""

import json

from fedtrain.checkpoint import reading
from fedtrain.checkpoint.contents import Checkpoint
from fedtrain.checkpoint.loading import A_LOOK, Needs
from fedtrain.core.errors import FedtrainError
from fedtrain.storage.folder import RunFolder, open_folder
from fedtrain.storage.ownership import OwnFiles

PLAN_FILE = "sweep.json"
Plan = dict[str, dict[str, str]]  # Each cell's folder, and the flags that the grid gives it.


def write_plan(files: OwnFiles, plan: Plan) -> None:
    files.write(PLAN_FILE, (json.dumps({"cells": plan}, indent=1) + "\n").encode())


def read_plan(folder: RunFolder) -> Plan | None:
    """Returns None for a folder that is not a sweep's."""
    if not folder.entry(PLAN_FILE):
        return None
    try:
        cells = json.loads(folder.read(PLAN_FILE))["cells"]
        if any("/" in name or name in ("", ".", "..") for name in cells):
            raise ValueError("a cell lies outside the folder")
        return {name: {k: str(v) for k, v in flags.items()} for name, flags in cells.items()}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise FedtrainError(
            f"{folder.location(PLAN_FILE)} is damaged ({error}). Move it away, and run the sweep's "
            "command again."
        ) from error


def newest_checkpoint(sweep: RunFolder, cell: str, needs: Needs = A_LOOK) -> Checkpoint | None:
    """Also None for a cell that cannot be read: training it says why, and the others go on."""
    try:
        return reading.find_checkpoint(open_folder(sweep, cell), needs=needs)
    except (FedtrainError, OSError):
        return None
