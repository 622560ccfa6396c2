"""`fedtrain predict`: a run's predictions for a file, as CSV or as arrays."""

import contextlib
import dataclasses
import os
import sys
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fedtrain.assembly.trained import ModelChoice, ReadingSettings, TrainedModel
from fedtrain.cli import flags
from fedtrain.core.csv_text import csv_line
from fedtrain.core.errors import UsageError
from fedtrain.core.settings import setting
from fedtrain.data import inference
from fedtrain.data.clients import count_rows, join_rows, take_rows
from fedtrain.evaluation.evaluator import Evaluator
from fedtrain.evaluation.predictions import Predictions
from fedtrain.storage import staging
from fedtrain.storage.folder import split_location

USAGE = """fedtrain predict RUN FILE [--flag=value ...]

Writes a line of CSV for each example, in the file's order: the columns that are not inputs, such as
identifiers, and then the prediction. FILE is raw, like the training data, and needs no labels."""

Parts = Iterable[tuple[slice, Any, Any]]  # Some rows, with their inputs and outputs.
_OUTPUTS_AT_ONCE = 2**24


@dataclasses.dataclass(frozen=True)
class PredictSettings:
    """Output."""

    output: str | None = setting(
        None,
        "A .csv file to write, or an .npz file for the model's outputs in their own shapes. "
        "Default: CSV on standard output.",
    )
    overwrite: bool = setting(False, "Replace a file that is at --output already.")

    def __post_init__(self) -> None:
        if self.output and not self.output.lower().endswith((".csv", ".npz")):
            raise UsageError(f"--output={self.output} must end in .csv or .npz.")


def main(argv: list[str]) -> int:
    classes = (ModelChoice, ReadingSettings, PredictSettings)
    arguments = flags.parse(argv, *classes, usage=USAGE, positional=["RUN", "FILE"])
    location, file = arguments.positional
    settings = arguments.settings(PredictSettings)
    if settings.output:
        _check_is_free(settings.output, settings.overwrite, file)
    trained = TrainedModel.load(location, arguments.settings(ModelChoice))
    trained.warn_if_untrained()
    reading = trained.data_settings(**vars(arguments.settings(ReadingSettings)))
    inputs = inference.load_inputs(file, trained.assets, reading)
    if not count_rows(inputs.x):
        raise UsageError(f"{file} has no example to predict for. Check that it is the right file.")

    model = trained.build()
    predictions = Predictions(model, trained.assets)
    with contextlib.closing(trained.evaluator(model)) as evaluator:
        parts = _parts(trained, evaluator, inputs)
        if not settings.output:
            sys.stdout.writelines(_lines(inputs, predictions, parts))
            return 0
        folder, name = split_location(settings.output)
        with staging.scratch_folder() as scratch:
            _write(scratch / name, inputs, predictions, parts)
            staging.replace_together(folder, {name: scratch / name})
    print(folder.location(name))
    return 0


def _check_is_free(output: str, overwrite: bool, file: str) -> None:
    folder, name = split_location(output)
    if not (entry := folder.entry(name)):
        return
    source = os.path.realpath(os.path.expanduser(file))
    if entry.kind != "file" or (folder.is_local and os.path.realpath(folder.path(name)) == source):
        what = "the file to predict for" if entry.kind == "file" else "no plain file"
        raise UsageError(f"{output} is {what}. Choose a new --output.")
    if not overwrite:
        raise UsageError(f"{output} exists. Add --overwrite, or choose a new --output.")


def _parts(trained: TrainedModel, evaluator: Evaluator, inputs: inference.Inputs) -> Parts:
    task = inputs.task
    positions = task.input_shape[0] if task.kind == "next_token" else 1
    step = max(1, _OUTPUTS_AT_ONCE // (positions * task.num_outputs))
    for start in range(0, count_rows(inputs.x), step):
        rows = slice(start, start + step)
        x = take_rows(inputs.x, rows)
        yield rows, x, evaluator.predict(trained.weights, x)


def _write(path: Path, inputs: inference.Inputs, predictions: Predictions, parts: Parts) -> None:
    if path.suffix.lower() == ".csv":
        with path.open("w", encoding="utf-8", newline="") as text:
            text.writelines(_lines(inputs, predictions, parts))
        return
    own = join_rows(*(predictions.arrays(outputs) for _, _, outputs in parts))
    # `np.savez` would take a column called `file` for its own argument.
    with zipfile.ZipFile(path, "w") as archive:
        for name, values in _with_identifiers(inputs, slice(None), own).items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asarray(values), allow_pickle=False)


def _lines(inputs: inference.Inputs, predictions: Predictions, parts: Parts) -> Iterator[str]:
    for rows, x, outputs in parts:
        columns = _with_identifiers(inputs, rows, predictions.columns(x, outputs))
        if not rows.start:
            yield csv_line(columns)
        yield from map(csv_line, zip(*columns.values(), strict=True))


def _with_identifiers(inputs: inference.Inputs, rows: slice, own: dict[str, Any]) -> dict[str, Any]:
    columns: dict[str, Any] = {}
    for name, values in inputs.identifiers.items():
        header = name
        while header in own or (header != name and header in {*inputs.identifiers, *columns}):
            header = f"input_{header}"
        columns[header] = values[rows]
    return columns | own
