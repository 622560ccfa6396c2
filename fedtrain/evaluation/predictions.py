"""A model's outputs in the terms of its labels, as the columns or arrays that `predict` writes."""

import dataclasses
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedtrain.core.errors import UsageError
from fedtrain.data import inference, nests
from fedtrain.data.encoders.labels import Labels
from fedtrain.data.encoders.targets import ArrayTarget, Outputs
from fedtrain.evaluation.metrics import class_probabilities

_log = logging.getLogger(__name__)

Columns = dict[str, Sequence[Any]]
_MOST_PROBABILITY_COLUMNS = 100
_MOST_VALUE_COLUMNS = 1_000


@dataclasses.dataclass(frozen=True)
class _Output:
    suffix: str  # Tells its columns from those of other outputs.
    values: np.ndarray
    labels: Any  # Their encoder, if it has labels.
    from_logits: bool


class Predictions:
    """Each method takes what `Evaluator.predict` returned."""

    def __init__(self, model: Any, assets: Mapping[str, Any]) -> None:
        self._model, self._assets = model, assets
        self._task, self._labels = inference.task_of(assets), inference.labels_of(assets)
        self._has_warned = False

    def arrays(self, outputs: Any) -> dict[str, np.ndarray]:
        return {f"prediction{o.suffix}": self._unscaled(o) for o in self._each(outputs)}

    def columns(self, x: Any, outputs: Any) -> Columns:
        columns: Columns = {}
        for output in self._each(outputs):
            for name, values in self._columns(x, output).items():
                head, separator, rest = name.partition("_")
                columns[head + output.suffix + separator + rest] = values
        return columns

    def _each(self, outputs: Any) -> list[_Output]:
        found, labels = [], self._labels
        leaves = list(nests.leaves(outputs))
        names = getattr(self._model, "output_names", None) if isinstance(outputs, tuple) else None
        for place, (path, values) in enumerate(leaves):
            name = names[place] if names else "_".join(map(str, path))
            own = None if place else labels
            if isinstance(labels, Outputs):
                parts = zip(labels.parts, labels.paths, strict=True)
                own = next((part for part, at in parts if at in ([*path], [name])), None)
            loss = inference.loss_at(self._model.loss, path, name)
            suffix = f"_{name}" if len(leaves) > 1 else ""
            found.append(_Output(suffix, values, own, inference.takes_logits(loss)))
        return found

    def _columns(self, x: Any, output: _Output) -> Columns:
        labels, from_logits = output.labels, output.from_logits
        kind = labels.kind if labels else "compiled" if output.suffix else self._task.kind
        if kind == "next_token":
            return _next_token(inference.token_names(self._assets), x, output.values, from_logits)
        flat = output.values.reshape(len(output.values), -1)
        if kind == "reconstruction" and flat.size == x.size:
            errors = np.square(flat - x.reshape(flat.shape)).mean(axis=1)
            return {"mean_squared_error": _rounded(errors)}
        names = list(labels.names) if labels else []
        if isinstance(labels, ArrayTarget) and labels.classes and labels.num_outputs == 1:
            kind, names = "classification", [str(number) for number in range(labels.classes)]
        if kind == "classification" and max(flat.shape[1], 2) >= len(names):
            shares = class_probabilities(flat, from_logits)
            columns = _likeliest(shares, names)
            if len(names) <= _MOST_PROBABILITY_COLUMNS:
                columns = {"prediction": columns["prediction"], **_probabilities(shares, names)}
            return columns
        if kind == "multilabel" and flat.shape[1] == len(names):
            shares = (1 + np.tanh(flat / 2)) / 2 if from_logits else flat
            tags = ["|".join(names[tag] for tag in np.flatnonzero(row >= 0.5)) for row in shares]
            return {"prediction": tags, **_probabilities(shares, names)}
        values = self._unscaled(output).reshape(flat.shape).T
        if len(values) == 1:
            return {"prediction": _rounded(values[0])}
        if kind != "regression" or len(values) != labels.num_outputs:
            names = _places(output.values.shape[1:])
        pairs = zip(names or range(len(values)), values, strict=True)
        return {f"prediction_{name}": _rounded(column) for name, column in pairs}

    def _unscaled(self, output: _Output) -> np.ndarray:
        labels, values = output.labels, output.values
        if not isinstance(labels, Labels) or not labels.is_scaled:
            return values
        if math.prod(values.shape[1:]) == labels.num_outputs:
            return labels.unscaled(values.reshape(len(values), -1)).reshape(values.shape)
        if not self._has_warned:
            _log.warning(
                "The model has not one output for each label, so its outputs are written as they "
                "are. It learnt %r standardised, with the mean %s and the deviation %s.",
                *(labels.column, labels.mean, labels.deviation),
            )
            self._has_warned = True
        return values


def _places(shape: tuple[int, ...]) -> list[str]:
    if math.prod(shape) > _MOST_VALUE_COLUMNS:
        raise UsageError(
            f"Each prediction is an array of shape {shape}, which is too large for a line of CSV. "
            "Add --output=predictions.npz."
        )
    return ["_".join(map(str, place)) for place in np.ndindex(*(n for n in shape if n != 1))]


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
