"""Writes a run's model with the JSON of its encoding: both, or neither."""

import json
import os
from pathlib import Path

from fedtrain.assembly.trained import TrainedModel
from fedtrain.core.errors import UsageError
from fedtrain.data.description import describe_encoding
from fedtrain.models import saving
from fedtrain.storage import staging
from fedtrain.storage.folder import RunFolder
from fedtrain.storage.ownership import OwnFiles, marked

_GRAPH_FILE = "saved_model.pb"
_ADVICE = "choose a new --output"


def export(trained: TrainedModel, folder: RunFolder, name: str, overwrite: bool | None) -> None:
    """A `name` that does not end in .keras gets a SavedModel.

    `overwrite` is None for the run's own place for exports, where ours are replaced unasked.
    """
    is_keras = name.endswith(".keras")
    model_file = name if is_keras else f"{name}/{_GRAPH_FILE}"
    notes = name.removesuffix(".keras") + ("." if is_keras else "/assets.extra/")
    notes += "preprocessing.json"
    if folder.is_local:
        staging.clear_abandoned(folder.path())
    if folder.is_local and os.path.isfile(folder.path()):
        raise UsageError(f"{folder} is a file, so nothing can go in it. Move it, or {_ADVICE}.")
    files = OwnFiles(folder)
    if overwrite is False and (entry := folder.entry(model_file)) and entry.kind == "file":
        raise UsageError(f"{folder.location(name)} exists. Add --overwrite, or {_ADVICE}.")
    if is_keras:
        # --overwrite covers a model of the user's own. Release 0.1.0 did not mark its models.
        also = saving.is_keras_file if overwrite else saving.holding(trained.weights)
        files.claim([name], _ADVICE, also)
    else:
        _claim_folder(files, name, notes, bool(overwrite))
    files.claim([notes], _ADVICE)

    model = trained.build()
    encoding = json.dumps(describe_encoding(trained.assets, model.loss), indent=1) + "\n"
    contents: dict[str, bytes | Path] = {notes: encoding.encode()}
    with staging.scratch_folder() as scratch:
        if is_keras:
            saving.save_keras(model, scratch / name)
            contents[name] = marked(scratch / name)
        else:
            trained.start_backend().save_saved_model(model, scratch / name, trained.task)
            made = [path for path in scratch.rglob("*") if path.is_file()]
            made.sort(key=lambda path: path.name == _GRAPH_FILE)
            contents |= {path.relative_to(scratch).as_posix(): path for path in made}
            files.refuse([each for each in contents if folder.list(each)], _ADVICE)
        staging.replace_together(folder, contents)


def _claim_folder(files: OwnFiles, name: str, notes: str, overwrite: bool) -> None:
    entry, inside = files.folder.entry(name), files.folder.list(name)
    if entry is None or (entry.kind == "folder" and not inside):
        return
    is_model = overwrite and {_GRAPH_FILE, "variables"} <= inside.keys()
    if entry.kind != "folder" or not (is_model or files.is_ours(notes)):
        raise UsageError(
            f"{files.folder.location(name)} exists, and is no such model. Nothing was changed. "
            f"Move it away, or {_ADVICE}."
        )
