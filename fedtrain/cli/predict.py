"""`fedtrain predict`: a run's predictions for a file, as CSV on standard output."""

import contextlib
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedtrain.assembly.trained import ModelChoice, ReadingSettings, TrainedModel
from fedtrain.cli import flags
from fedtrain.core.csv_text import csv_line
from fedtrain.core.errors import UsageError
from fedtrain.data import inference
from fedtrain.data.clients import Task, count_rows, take_rows
from fedtrain.evaluation.metrics import class_probabilities

USAGE = """fedtrain predict RUN FILE [--flag=value ...]

Writes a line of CSV for each example, in the file's order: the columns that are not inputs, such as
identifiers, and then the prediction. FILE is raw, like the training data, and needs no labels."""

Columns = dict[str, Sequence[Any]]
_MOST_PROBABILITY_COLUMNS = 100
_OUTPUTS_AT_ONCE = 2**24


def main(argv: list[str]) -> int:
    arguments = flags.parse(
        argv, ModelChoice, ReadingSettings, usage=USAGE, positional=["RUN", "FILE"]
    )
    location, file = arguments.positional
    trained = TrainedModel.load(location, arguments.settings(ModelChoice))
    trained.warn_if_untrained()
    reading = trained.data_settings(**vars(arguments.settings(ReadingSettings)))
    inputs = inference.load_inputs(file, trained.assets, reading)
    x, task = inputs.x, inputs.task
    if not (count := count_rows(x)):
        raise UsageError(f"{file} has no example to predict for. Check that it is the right file.")

    model = trained.build()
    from_logits = inference.takes_logits(model.loss)
    positions = task.input_shape[0] if task.kind == "next_token" else 1
    step = max(1, _OUTPUTS_AT_ONCE // (positions * task.num_outputs))
    with contextlib.closing(trained.evaluator(model)) as evaluator:
        for start in range(0, count, step):
            rows = slice(start, start + step)
            part = take_rows(x, rows)
            outputs = evaluator.predict(trained.weights, part)
            own = _columns(task, trained.assets, part, outputs, from_logits)
            columns: Columns = {}
            for name, values in inputs.identifiers.items():
                header = name
                while header in own or (
                    header != name and header in {*inputs.identifiers, *columns}
                ):
                    header = f"input_{header}"
                columns[header] = values[rows]
            columns.update(own)
            if not start:
                sys.stdout.write(csv_line(columns))
            sys.stdout.writelines(map(csv_line, zip(*columns.values(), strict=True)))
    return 0


def _columns(task: Task, assets: Any, x: Any, outputs: np.ndarray, from_logits: bool) -> Columns:
    if task.kind == "next_token":
        return _next_token(inference.token_names(assets), x, outputs, from_logits)
    outputs = outputs.reshape(len(outputs), -1)
    names = task.class_names or [str(number) for number in range(task.num_outputs)]
    if task.kind == "classification":
        shares = class_probabilities(outputs, from_logits)
        columns = _likeliest(shares, names)
        if len(names) <= _MOST_PROBABILITY_COLUMNS:
            columns = {"prediction": columns["prediction"], **_probabilities(shares, names)}
        return columns
    if task.kind == "multilabel":
        shares = (1 + np.tanh(outputs / 2)) / 2 if from_logits else outputs
        tags = ["|".join(names[tag] for tag in np.flatnonzero(row >= 0.5)) for row in shares]
        return {"prediction": tags, **_probabilities(shares, names)}
    if task.kind == "reconstruction":
        errors = np.square(outputs - x.reshape(len(x), -1)).mean(axis=1)
        return {"mean_squared_error": _rounded(errors)}
    values = inference.in_label_units(outputs, assets).T
    if len(values) == 1:
        return {"prediction": _rounded(values[0])}
    return {f"prediction_{name}": _rounded(v) for name, v in zip(names, values, strict=True)}


def _next_token(names: list[str], x: np.ndarray, outputs: np.ndarray, from_logits: bool) -> Columns:
    """Returns the likeliest token to follow each row's text."""
    is_text = (x != 0) & (x != (names.index("<end>") if names else 0))
    last = (is_text * np.arange(x.shape[1])).argmax(axis=1)
    return _likeliest(class_probabilities(outputs[np.arange(len(x)), last], from_logits), names)


def _likeliest(shares: np.ndarray, names: Sequence[str]) -> Columns:
    return {
        "prediction": [
            names[best] if best < len(names) else best for best in shares.argmax(axis=1)
        ],
        "probability": _rounded(shares.max(axis=1)),
    }


def _probabilities(shares: np.ndarray, names: Sequence[str]) -> Columns:
    return {f"probability_{name}": _rounded(shares[:, place]) for place, name in enumerate(names)}


def _rounded(values: np.ndarray) -> list[float]:
    """Keeps the digits that float32 has."""
    return [float(f"{value:.7g}") for value in values.tolist()]
