"""Saving and loading one nest, under the names of TFF's research code of 2019.

These functions write fedtrain's checkpoint format.
"""

import os
from typing import Any

from fedtrain.checkpoint import format
from fedtrain.checkpoint.contents import Checkpoint
from fedtrain.checkpoint.errors import ForeignCheckpointError
from fedtrain.checkpoint.settings import DEFAULT_PREFIX
from fedtrain.checkpoint.snapshot import Snapshot
from fedtrain.checkpoint.store import CheckpointStore, round_in_name
from fedtrain.compat import saved_models, templates
from fedtrain.core.errors import UsageError
from fedtrain.storage.folder import open_folder, split_location

__all__ = ["get_serial_number", "latest_checkpoint", "load", "save"]

Path = str | os.PathLike[str]


def get_serial_number(export_dir: Path, prefix: str = DEFAULT_PREFIX) -> int:
    """Returns the number in the name of `export_dir`, or -1 unless that is `prefix` and digits.

    Example:
      >>> fedtrain.checkpoint_utils.get_serial_number("runs/first/ckpt_000025")
      25
    """
    number = round_in_name(os.path.basename(os.fspath(export_dir).rstrip("/")), prefix)
    return -1 if number is None else number


def latest_checkpoint(root_output_dir: Path, prefix: str = DEFAULT_PREFIX) -> str | None:
    """Returns the path in `root_output_dir` that has the highest number after `prefix`, or None.

    It goes by the names alone, so that checkpoint may be damaged.

    Example:
      >>> for name in ("ckpt_9", "ckpt_10"):
      ...     fedtrain.checkpoint_utils.save({"step": 1}, f"saved/{name}")
      >>> fedtrain.checkpoint_utils.latest_checkpoint("saved")
      'saved/ckpt_10'
    """
    folder = open_folder(root_output_dir)
    names = CheckpointStore(folder, prefix).names()
    return folder.location(names[-1][1]) if names else None


def save(obj: Any, export_dir: Path, prefix: str | None = None) -> None:
    """Saves a nest as a new folder, which appears whole or not at all.

    Args:
      obj: Arrays, tensors, numbers and text, in any nest of dicts, lists, tuples, named tuples,
        dataclasses and attrs classes.
      export_dir: A path or an s3:// or gs:// address. Missing parents are made.
      prefix: If given, the folder's name must be this and digits.

    Raises:
      FileExistsError: `export_dir` exists. It is left as it was.
      ValueError: The name does not match `prefix`, or `obj` holds something that cannot be saved.

    Example:
      >>> fedtrain.checkpoint_utils.save({"weights": np.ones(2), "step": 7}, "saved/ckpt_7")
    """
    if prefix is not None and get_serial_number(export_dir, prefix) < 0:
        raise UsageError(f"{export_dir} must be named {prefix} and a number, as in {prefix}25.")
    Snapshot.take(Checkpoint(obj)).write(*split_location(export_dir))


def load(export_dir: Path, obj_template: Any) -> Any:
    """Loads a nest that `save` wrote, or the state in a checkpoint of `fedtrain.run`.

    It also reads the SavedModels of the 2019 code and of TFF's `FileProgramStateManager`.

    Args:
      export_dir: The checkpoint's folder.
      obj_template: A nest of the same structure. The result has its classes, and each leaf is an
        array, a tensor or a number as the template's is.

    Raises:
      FileNotFoundError: There is no such folder.
      OSError: The checkpoint is damaged or cannot be read.
      ValueError: Its structure, shapes or dtypes are not the template's.

    Example:
      >>> fedtrain.checkpoint_utils.save({"step": 7}, "saved/ckpt_7")
      >>> fedtrain.checkpoint_utils.load("saved/ckpt_7", {"step": 0})
      {'step': 7}
    """
    try:
        checkpoint = format.read(*split_location(export_dir))
    except ForeignCheckpointError:
        if saved_models.is_saved_model(export_dir):
            return saved_models.read_nest(export_dir, obj_template)
        raise
    return templates.restore(checkpoint, obj_template)
