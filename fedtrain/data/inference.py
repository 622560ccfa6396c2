"""New data for a trained model, encoded with the assets that its checkpoint holds."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedtrain.core.errors import UsageError
from fedtrain.data import nests
from fedtrain.data.clients import Client, Features, Task
from fedtrain.data.encoders.labels import Labels, unlabelled_rows
from fedtrain.data.encoders.table import TableWithIds
from fedtrain.data.encoders.text import Tokens
from fedtrain.data.loading import tidied
from fedtrain.data.names import column_key
from fedtrain.data.prepared import make_clients
from fedtrain.data.preprocessing import LabelEncoder, Preprocessing
from fedtrain.data.records import Records, as_text
from fedtrain.data.settings import DataSettings
from fedtrain.data.sources import open_source
from fedtrain.data.stores import Part, read_whole


@dataclasses.dataclass(frozen=True)
class Inputs:
    """A file's examples, encoded for the model and in the file's order."""

    x: Features
    y: Any  # None unless every example has a label that the model knows of.
    identifiers: dict[str, list[str]]  # Each column that is not an input, as it was written.
    task: Task


def task_of(assets: Mapping[str, Any]) -> Task:
    return Preprocessing.from_assets(assets).task


def token_names(assets: Mapping[str, Any]) -> list[str]:
    """Returns the text of each token id, or nothing if the data came as ids."""
    inputs = Preprocessing.from_assets(assets).inputs
    return inputs.names if isinstance(inputs, Tokens) else []


def takes_logits(loss: Any) -> bool:
    """Whether a model's loss says that the outputs are logits. Some say so only in their config."""
    config: dict[str, Any] = getattr(loss, "get_config", dict)()
    return bool(config.get("from_logits", getattr(loss, "from_logits", False)))


def loss_at(loss: Any, path: nests.Path, name: str) -> Any:
    """Returns one output's part of a compiled loss, which may go by its place or by its name."""
    if isinstance(loss, dict | list | tuple) and not path and len(loss) == 1:
        return next(iter(loss.values() if isinstance(loss, dict) else loss))
    for key in path:
        if isinstance(loss, dict):
            loss = loss.get(key, loss.get(name))
        elif isinstance(loss, list | tuple) and isinstance(key, int):
            loss = loss[key] if key < len(loss) else None
    return loss


def labels_of(assets: Mapping[str, Any]) -> LabelEncoder | None:
    return Preprocessing.from_assets(assets).labels


def load_clients(
    data: Any, assets: Mapping[str, Any], settings: DataSettings | None = None
) -> Sequence[Client]:
    """Returns all labelled examples of a file, or of a set's test part, by client."""
    preprocessing = Preprocessing.from_assets(assets)
    part, labels = _open(data, preprocessing, settings), preprocessing.labels
    columns = labels.columns if isinstance(labels, Labels) else {}
    part = tidied(part, columns, preprocessing.client_column)
    return make_clients(part, preprocessing, "test")


def load_inputs(
    data: Any, assets: Mapping[str, Any], settings: DataSettings | None = None
) -> Inputs:
    """Returns every example of a file, or of a set's test part, with or without labels."""
    preprocessing = Preprocessing.from_assets(assets)
    records = read_whole(_open(data, preprocessing, settings))
    stored, finishing = preprocessing.encode_inputs(records, for_scoring=True)
    x, y = finishing.apply(stored, _labels(records, preprocessing))
    rows = preprocessing.rows_in(records)
    identifiers = {
        name: [as_text(value) for value in values.repeat(rows)]
        for name, values in _other_columns(records, preprocessing).items()
    }
    return Inputs(x, y, identifiers, preprocessing.task)


def _open(data: Any, preprocessing: Preprocessing, settings: DataSettings | None) -> Part:
    source = open_source(data, settings or DataSettings(), preprocessing, flag="The data")
    return source.test or source.train


def _labels(records: Records, preprocessing: Preprocessing) -> Any:
    labels = preprocessing.labels
    if not labels:
        return None
    for name, missing in labels.columns.items():
        if not (column := records.find(name)):
            return None
        if isinstance(labels, Labels) and unlabelled_rows(records, column, missing).any():
            return None
    try:
        return labels.encode(records)
    except UsageError:
        # Predicting needs no labels, so an unknown one, such as a folder `unsorted`, is no error.
        return None


def _other_columns(records: Records, preprocessing: Preprocessing) -> dict[str, np.ndarray]:
    inputs = {column_key(name) for name in preprocessing.inputs.columns}
    if isinstance(preprocessing.inputs, TableWithIds):  # They say what a prediction is about.
        inputs -= set(map(column_key, preprocessing.inputs.vocabulary_sizes))
    others = {} if records.clients is None else {"client": records.clients}
    for name, values in records.columns.items():
        if values.ndim == 1 and column_key(name) not in inputs:
            others[name] = values
    return others
