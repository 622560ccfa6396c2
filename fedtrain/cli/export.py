"""`fedtrain export`: a run's model as a .keras file or a SavedModel."""

import dataclasses
import json
import tempfile
from pathlib import Path

from fedtrain.assembly.trained import ModelChoice, TrainedModel
from fedtrain.cli import flags
from fedtrain.core.errors import UsageError
from fedtrain.core.settings import setting
from fedtrain.data.description import describe_encoding
from fedtrain.models import saving
from fedtrain.storage.folder import RunFolder, open_folder, split_location

USAGE = """fedtrain export RUN [--round=latest|best|N] [--output=PATH] [--flag=value ...]

Writes the model, and as JSON the vocabulary, classes and scalers that its inputs were encoded with.
Prints the model's path."""

_GRAPH_FILE = "saved_model.pb"


@dataclasses.dataclass(frozen=True)
class ExportSettings:
    """Output."""

    output: str | None = setting(None, "Where to write. Default: RUN/exports/round_N[.keras].")
    format: str | None = setting(
        None,
        "Default: keras, unless --output does not end in .keras.",
        choices=("keras", "saved_model"),
    )
    overwrite: bool = setting(False, "Replace a model that is at --output already.")

    def __post_init__(self) -> None:
        if self.output and self.output.endswith((".h5", ".tflite", ".onnx", ".pb")):
            raise UsageError(
                f"--output={self.output} names a format that export does not write. End it in "
                ".keras, or name a folder for a SavedModel."
            )
        if self.output and self.output.endswith(".keras") != self.is_keras:
            need = "must" if self.is_keras else "is a folder, and must not"
            raise UsageError(f"With --format={self.format}, --output {need} end in .keras.")

    @property
    def is_keras(self) -> bool:
        if self.format:
            return self.format == "keras"
        return not self.output or self.output.endswith(".keras")


def main(argv: list[str]) -> int:
    arguments = flags.parse(argv, ModelChoice, ExportSettings, usage=USAGE, positional=["RUN"])
    settings = arguments.settings(ExportSettings)
    trained = TrainedModel.load(arguments.positional[0], arguments.settings(ModelChoice))
    if settings.output:
        folder, name = split_location(settings.output)
        _check_is_free(folder, name, settings)
    else:
        folder = open_folder(trained.folder, "exports")
        name = f"round_{trained.round_num}" + (".keras" if settings.is_keras else "")

    model = trained.build()
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, name)
        if settings.is_keras:
            saving.save_keras(model, path)
            notes = path.with_suffix(".preprocessing.json")
        else:
            trained.start_backend().save_saved_model(model, path, trained.task)
            notes = path / "assets.extra" / "preprocessing.json"
        notes.parent.mkdir(exist_ok=True)
        notes.write_text(json.dumps(describe_encoding(trained.assets, model.loss), indent=1) + "\n")
        files = [file for file in Path(scratch).rglob("*") if file.is_file()]
        for file in sorted(files, key=lambda file: file.name in (name, _GRAPH_FILE)):
            folder.publish(file.relative_to(scratch).as_posix(), file)  # What loaders seek is last.
    print(folder.location(name))
    return 0


def _check_is_free(folder: RunFolder, name: str, settings: ExportSettings) -> None:
    entry = folder.entry(name)
    if entry is None or (
        entry.kind == "folder" and not settings.is_keras and not folder.list(name)
    ):
        return
    if settings.is_keras:
        is_model = entry.kind == "file"
    else:
        is_model = entry.kind == "folder" and _GRAPH_FILE in folder.list(name)
    if not is_model:
        raise UsageError(f"{settings.output} exists, and is no such model. Choose a new --output.")
    if not settings.overwrite:
        raise UsageError(f"{settings.output} exists. Add --overwrite, or choose a new --output.")
