"""`fedtrain export`: a run's model as a .keras file or a SavedModel."""

import dataclasses
import urllib.parse

from fedtrain.assembly.exporting import export
from fedtrain.assembly.trained import ModelChoice, TrainedModel
from fedtrain.cli import flags
from fedtrain.core.errors import UsageError
from fedtrain.core.settings import setting
from fedtrain.storage.folder import open_folder, split_location

USAGE = """fedtrain export RUN [--round=latest|best|N] [--client=ID] [--flag=value ...]

Writes the model, with a JSON file that says how to encode its inputs and read its outputs.
Prints the model's path."""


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
    trained.warn_if_untrained()
    if settings.output:
        folder, name = split_location(settings.output)
    else:
        folder = open_folder(trained.folder, "exports")
        name = f"round_{trained.round_num}"
        if (client := arguments.given.get("client")) is not None:  # An id may hold any character.
            name += "_client_" + urllib.parse.quote(client, safe="").replace(".", "%2E")
        name += ".keras" if settings.is_keras else ""
    export(trained, folder, name, settings.overwrite or (False if settings.output else None))
    print(folder.location(name))
    return 0
