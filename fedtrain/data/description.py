"""A run's encoding as plain steps, for someone who has its exported model and no fedtrain.

docs/exports.md defines each key, and its example is tested against the encoders.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from fedtrain.data import names, nests
from fedtrain.data.encoders import cells, text
from fedtrain.data.encoders.arrays import PIXELS, ArrayInputs
from fedtrain.data.encoders.columns import Column
from fedtrain.data.encoders.finishing import Finishing, ShapedReconstruction
from fedtrain.data.encoders.ids import IdColumn
from fedtrain.data.encoders.label_columns import LabelColumns
from fedtrain.data.encoders.labels import BOOLEAN_KEYS, Labels
from fedtrain.data.encoders.masks import Masks, value_name
from fedtrain.data.encoders.named_columns import NamedColumns
from fedtrain.data.encoders.one_hot import FEATURES
from fedtrain.data.encoders.table import TableInputs, TableWithIds
from fedtrain.data.encoders.targets import ArrayTarget, OneHotClasses, Outputs
from fedtrain.data.encoders.weights import ClassWeights, SampleWeights, WeightsByOutput
from fedtrain.data.inference import loss_at, takes_logits
from fedtrain.data.numerals import read_cell
from fedtrain.data.preprocessing import Preprocessing

_VERSION = 1
Step = dict[str, Any]


def describe_encoding(assets: Mapping[str, Any], loss: Any) -> dict[str, Any]:
    """Returns the assets, and under `encoding` all that the code would otherwise have to add.

    `loss` is the model's, as it was trained. It tells whether the outputs are logits.
    """
    preprocessing = Preprocessing.from_assets(assets)
    encoding = {
        "version": _VERSION,
        "inputs": _inputs(preprocessing),
        "outputs": _outputs(preprocessing, loss),
        "label": _label(preprocessing.labels),
        "weights": _weights(preprocessing.weights),
        "key_replacements": _replacements(names.KEY_REPLACEMENTS),
    }
    return {**assets, "encoding": encoding}


def _inputs(preprocessing: Preprocessing) -> list[dict[str, Any]]:
    inputs, finishing, task = preprocessing.inputs, preprocessing.finishing, preprocessing.task
    if isinstance(inputs, ArrayInputs) and len(inputs.columns) > 1:
        return [
            _input(name, inputs.shapes[n], nests.at(inputs.dtype, path), _array(inputs, n))
            | {"path": list(path)}
            for n, (name, path) in enumerate(zip(inputs.columns, inputs.paths, strict=True))
        ]
    if isinstance(inputs, TableWithIds):
        by_name = {fields["name"]: _ids(IdColumn(**fields)) for fields in inputs.ids}
        if isinstance(inputs, NamedColumns):
            for name, own in inputs.columns_by_input.items():
                by_name[name] = _table(TableInputs([f for f in inputs.fitted if f["name"] in own]))
        elif inputs.fitted:
            by_name[FEATURES] = _table(inputs)
        if isinstance(task.input_dtype, dict):
            shapes, dtypes = task.input_shape, task.input_dtype
            return [_input(name, shapes[name], dtypes[name], by_name[name]) for name in by_name]
        (steps,) = by_name.values()
    elif isinstance(inputs, ArrayInputs):
        steps = _array(inputs, 0, is_scaled=finishing.mode != "crop")
    elif isinstance(inputs, TableInputs):
        steps = _table(inputs)
    else:
        steps = _text(inputs)
    return [_input(None, task.input_shape, task.input_dtype, steps + _finishing(finishing))]


def _input(name: str | None, shape: Sequence[int], dtype: str, steps: list[Step]) -> dict[str, Any]:
    path = [] if name is None else [name]
    return {"name": name, "path": path, "shape": list(shape), "dtype": dtype, "steps": steps}


def _array(inputs: ArrayInputs, place: int, is_scaled: bool = True) -> list[Step]:
    shape, are_pixels = inputs.shapes[place], inputs.dtypes[place] == PIXELS
    mode = {1: "L", 3: "RGB"}.get(math.prod(shape[2:])) if len(shape) > 1 else None
    takes_files = mode and inputs.dtypes == [PIXELS]
    step = {
        "step": "array",
        "name": inputs.columns[place],
        "shape": shape,
        "image_files": {"mode": mode, "resize": inputs.resizes} if takes_files else None,
    }
    return [step, {"step": "divide", "by": 255}] if are_pixels and is_scaled else [step]


def _finishing(finishing: Finishing) -> list[Step]:
    if finishing.mode == "crop":
        return [{"step": "centre_crop", "size": finishing.crop_size}, {"step": "standardize"}]
    if finishing.mode == "reconstruction" and not isinstance(finishing, ShapedReconstruction):
        return [{"step": "flatten"}, *[{"step": "invert"}] * finishing.inverts]
    return []


def _table(inputs: TableInputs) -> list[Step]:
    return [{"step": "table", "columns": [_column(Column(**fields)) for fields in inputs.fitted]}]


def _ids(column: IdColumn) -> list[Step]:
    step = {"step": "ids", "name": column.name, "vocabulary": column.ids, "unknown": column.unseen}
    return [{**step, "blank_keys": _blank_keys(column.missing)}]


def _column(column: Column) -> dict[str, Any]:
    own: dict[str, Any]
    if column.kind == "number":
        declared = [read_cell(code)[0] for code in column.missing]
        own = {
            "mean": column.mean,
            "deviation": column.deviation,
            "words": _truths() if column.is_boolean else {},
            "blank_keys": _keys([*cells.MISSING_NUMBER, *cells.with_infinities(column.missing)]),
            "blank_numbers": [number for number in declared if not math.isnan(number)],
        }
    else:
        own = {"categories": column.categories, "blank_keys": _blank_keys(column.missing)}
    return {"name": column.name, "kind": column.kind, "marks_blanks": column.marks_blanks, **own}


def _text(inputs: text.Tokens | text.LabelledWords | text.BagOfWords) -> list[Step]:
    first, size = inputs.columns[0], len(inputs.vocabulary)
    read = {
        "step": "text",
        "columns": inputs.columns,
        "replacements": _replacements(names.TEXT_REPLACEMENTS),
        "replace_in_arrays": first == "text",
    }
    if isinstance(inputs, text.Characters):
        split = {"step": "split", "pattern": r"[\s\S]", "casefold": False}
    elif first == "tokens":
        split = {"step": "split", "pattern": r"\S+", "casefold": False}
    else:
        split = {"step": "split", "pattern": text.WORD.pattern, "casefold": True}
    if isinstance(inputs, text.BagOfWords):
        of_all = isinstance(inputs, text.BagOfAllWords)
        counts = {"step": "word_fractions", "vocabulary": inputs.vocabulary, "of_all": of_all}
        return [read, split, counts]
    is_framed = first != "windows" and isinstance(inputs, text.Tokens)
    ids = {
        "step": "token_ids",
        "vocabulary": inputs.vocabulary,
        "first_id": 1,
        "padding": 0,
        "unknown": size + 1,
        "before": [size + 2] * is_framed,
        "after": [size + 3] * is_framed,
        "length": inputs.length,
        "continues": isinstance(inputs, text.Characters),
    }
    return [read, split, ids]


def _outputs(preprocessing: Preprocessing, loss: Any) -> dict[str, Any]:
    inputs, labels, task = preprocessing.inputs, preprocessing.labels, preprocessing.task
    if isinstance(labels, Outputs):
        parts = []
        for part, path in zip(labels.parts, labels.paths, strict=True):
            alone = dataclasses.replace(preprocessing, labels=part)
            parts.append({"path": path, **_outputs(alone, loss_at(loss, path, part.column))})
        return {"kind": "several", "size": task.num_outputs, "parts": parts}
    from_logits = takes_logits(loss_at(loss, (), ""))
    outputs: dict[str, Any] = {"kind": task.kind, "size": task.num_outputs}
    if task.kind == "compiled":
        return {**outputs, "kind": "array", "from_logits": from_logits}
    if task.kind == "regression" and isinstance(labels, Labels):
        outputs.update(mean=labels.mean, deviation=labels.deviation)
    elif task.kind != "reconstruction":
        known = inputs.names if isinstance(inputs, text.Tokens) else list(task.class_names)
        numbers = [str(number) for number in range(task.num_outputs)]
        outputs.update(names=known or numbers, from_logits=from_logits)
    return outputs


def _label(labels: Labels | text.Tags | None) -> dict[str, Any] | None:
    if labels is None:
        return None
    label: dict[str, Any] = {"column": labels.column}
    if isinstance(labels, text.Tags):
        return {**label, "rule": "tags", "separator": "|"}
    if isinstance(labels, Outputs):
        parts = zip(labels.parts, labels.paths, strict=True)
        return {
            **label,
            "rule": "several",
            "parts": [{"path": at, **(_label(p) or {})} for p, at in parts],
        }
    if isinstance(labels, OneHotClasses):
        label["one_hot"] = labels.width
    if isinstance(labels, ArrayTarget):
        label |= {"rule": "array", "shape": labels.shape, "dtype": labels.dtype}
        label |= {"one_hot": labels.classes} if labels.is_one_hot else {}
        if isinstance(labels, Masks):
            values = map(value_name, labels.pixel_values)
            label |= {"rule": "mask", "classes": dict(zip(values, labels.targets, strict=True))}
        return label
    if isinstance(labels, LabelColumns):
        columns = [
            {"name": name, "words": _truths(), "blank_keys": _blank_keys(missing)}
            for name, missing in labels.columns.items()
        ]
        return {**label, "rule": "columns", "columns": columns}
    label["blank_keys"] = _blank_keys(labels.missing)
    if labels.above is not None:
        return {**label, "rule": "above", "threshold": labels.above}
    if not labels.keys:
        return {**label, "rule": "numbers"}
    classes = {
        key: int(key in labels.positive) if labels.positive else number
        for number, key in enumerate(labels.keys)
    }
    if labels.keys == BOOLEAN_KEYS:
        classes = {word: classes[BOOLEAN_KEYS[truth]] for word, truth in _truths().items()}
    return {**label, "rule": "classes", "classes": classes}


def _weights(weights: SampleWeights | ClassWeights | None) -> dict[str, Any] | None:
    if isinstance(weights, ClassWeights):
        return {"by_class": weights.by_class}
    if isinstance(weights, WeightsByOutput):
        return {"columns": [part.column for part in weights.parts]}
    return {"column": weights.column} if weights else None


def _truths() -> dict[str, int]:
    return {word: int(word in cells.TRUE) for word in sorted(cells.TRUE | cells.FALSE)}


def _blank_keys(declared: Sequence[str]) -> list[str]:
    return _keys([*cells.MISSING, *declared, *map(cells.key_in_flag, declared)])


def _keys(texts: Sequence[str]) -> list[str]:
    return sorted(set(map(cells.category_key, texts)))


def _replacements(table: Mapping[int, Any]) -> dict[str, str]:
    return {chr(code): chr(code).translate(table) for code in table}
