"""Fitting the encoders that a plan calls for."""

import dataclasses
import logging
import math
from collections.abc import Iterable, Sequence
from typing import Any

from fedtrain.core.errors import UsageError
from fedtrain.data import nests
from fedtrain.data.clients import Task
from fedtrain.data.encoders import arrays, output_fitting, text
from fedtrain.data.encoders.finishing import Finishing, ShapedReconstruction
from fedtrain.data.encoders.label_columns import LabelColumns
from fedtrain.data.encoders.label_fitting import fit_labels
from fedtrain.data.encoders.labels import Labels, flattened
from fedtrain.data.encoders.masks import Masks, has_masks
from fedtrain.data.encoders.named_columns import NamedColumns
from fedtrain.data.encoders.table import TableInputs, TableWithIds
from fedtrain.data.encoders.targets import Amounts, Outputs
from fedtrain.data.encoders.weights import USUAL_NAMES, ClassWeights, SampleWeights, WeightsByOutput
from fedtrain.data.names import column_key, listing, names_in
from fedtrain.data.planning import USUAL_LABELS, Plan
from fedtrain.data.preprocessing import InputEncoder, LabelEncoder, Preprocessing
from fedtrain.data.records import Records, concatenate
from fedtrain.data.signature import Signature
from fedtrain.data.stores import Source

_log = logging.getLogger(__name__)


def find_classes(plan: Plan, parts: Sequence[Records], source: Source) -> Labels | None:
    """Returns the labels' encoder, before any scaling. Tags are left to `fit`.

    It looks at test data as well as training data, because the holdout is stratified by class and
    so needs the classes before there is a split.
    """
    if plan.label_column is None:
        return None
    first, settings = parts[0], plan.settings
    outputs = plan.signature.outputs if plan.signature else ()
    are_alike = len({(each.shape, each.loss) for each in outputs}) == 1
    output = outputs[0] if are_alike else None
    if saved := plan.saved_labels:
        if not isinstance(saved, Labels):
            return None
        if plan.signature is None:
            return saved
        has_many_classes = saved.kind == "classification" and saved.num_outputs > 2
        if not (has_many_classes and output and output.size == 1):
            return output_fitting.classes_for(saved, output)
    if has_masks(first) and plan.label_column == "mask":
        return Masks.fit(parts, settings.image_size, output)
    is_nested = bool(nests.inside("y", plan.label_columns))
    is_a_later_one = len(outputs) == len(plan.label_columns) == 1 and not outputs[0].is_first
    if is_nested or is_a_later_one or (len(outputs) > 1 and len(plan.label_columns) > 1):
        labelled = _joined(parts, plan.label_columns)
        return output_fitting.fit_outputs(labelled, plan.label_columns, settings, outputs)
    if len(plan.label_columns) > 1:
        columns = LabelColumns.fit(parts, plan.label_columns, settings)
        return output_fitting.columns_for(columns, output) if output else columns
    values = first.columns[plan.label_column]
    if plan.has_tags and values.dtype == object:
        return None
    if source.num_classes and not settings.num_classes:
        settings = dataclasses.replace(settings, num_classes=source.num_classes)
    x = first.columns.get(first.find(*arrays.USUAL_NAMES) or "")
    is_sequence = x is not None and x.dtype.kind in "iu" and x.shape == values.shape
    tokens = int(x.max()) + 1 if x is not None and is_sequence else None
    labelled, missing = _joined(parts, plan.label_columns), plan.label_columns[plan.label_column]
    given = labelled, plan.label_column, settings, missing, tokens
    labels = output_fitting.fit_to_output(*given, output) if output else fit_labels(*given)
    if labels.kind != "compiled" and settings.num_classes not in (None, labels.num_outputs):
        raise UsageError(
            f"--num_classes={settings.num_classes}, but {plan.label_column!r} in {first.name} "
            f"makes {labels.num_outputs:,} output(s). Leave the flag out."
        )
    return labels


def _joined(parts: Sequence[Records], columns: Iterable[str]) -> Records:
    labels = [part.only(*(part.require(c, "--label_column") for c in columns)) for part in parts]
    return concatenate(labels, parts[0].name)


def trial_task(plan: Plan, records: Records, source: Source) -> Task | None:
    """Returns a task with the inputs that a model will get, before the labels are known."""
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)  # The real fit says all of it, and raises its errors too.
    try:
        inputs = plan.saved_inputs or _fit_inputs(plan, records, None, source)
        labels = Labels("", "regression", 1)
        return Preprocessing(inputs, labels, _finishing(plan, inputs, records), None).task
    except UsageError:
        return None
    finally:
        logging.disable(disabled)


def fit(plan: Plan, train: Records, classes: Labels | None, source: Source) -> Preprocessing:
    """Fits scalers, categories and vocabularies on training records."""
    settings = plan.settings
    inputs = plan.saved_inputs or _fit_inputs(plan, train, classes, source)
    labels = classes or plan.saved_labels
    if labels is None and plan.label_column:
        labels = text.Tags.fit(train, plan.label_column, settings.num_tags, source.tags)
    elif classes and classes.kind in ("regression", "compiled") and classes != plan.saved_labels:
        is_scaled = train.kind == "table" and settings.standardize_label
        labels = classes.standardized(train) if is_scaled else classes
    if plan.saved and (not plan.saved_inputs or (labels and not plan.saved_labels)):
        part = "labels" if plan.saved_inputs else "inputs"
        _log.warning("The checkpoint's %s were of another kind, so these are fitted anew.", part)
    used = set(map(column_key, inputs.columns))
    if both := [name for name in plan.label_columns if column_key(name) in used]:
        raise UsageError(
            f"{both[0]!r} is both the label and an input of the model. "
            "Choose another --label_column, or start without the checkpoint."
        )
    if labels:
        _tell(labels)
    if isinstance(inputs, TableWithIds | text.LabelledWords) and inputs.vocabulary_sizes:
        sizes = ", ".join(f"{size} for {name!r}" for name, size in inputs.vocabulary_sizes.items())
        _log.info("The model gets inputs of shape %s. Embedding rows: %s.", inputs.shape, sizes)
    finishing, weights = _finishing(plan, inputs, train), _fit_weights(plan, labels, train)
    preprocessing = Preprocessing(inputs, labels, finishing, plan.client_column, weights)
    if plan.mode == "reconstruction" and not _has_unit_targets(plan, preprocessing, train):
        return dataclasses.replace(preprocessing, has_unit_targets=False)
    return preprocessing


def _tell(labels: LabelEncoder) -> None:
    if isinstance(labels, Outputs):
        for part in labels.parts:
            _tell(part)
    elif isinstance(labels, Labels) and labels.kind == "compiled":
        y = labels.none()
        _log.info("Label %r: %s of shape %s.", labels.column, y.dtype, y.shape[1:])
    else:
        found = f" with {labels.num_outputs:,} classes: {listing(labels.names, 10)}"
        has_classes = labels.names and labels.kind != "regression"
        _log.info("Label %r: %s%s.", labels.column, labels.kind, found if has_classes else "")


def _has_unit_targets(plan: Plan, preprocessing: Preprocessing, train: Records) -> bool:
    """A run keeps the answer that it began with, since its model's last layer follows from it."""
    if plan.saved and plan.saved_inputs and plan.saved.finishing.mode == "reconstruction":
        return plan.saved.has_unit_targets
    if getattr(preprocessing.inputs, "dtypes", None) == [arrays.PIXELS]:
        return True
    x = preprocessing.inputs.encode(train) if train.kind != "table" else None
    if isinstance(inputs := preprocessing.inputs, TableInputs):
        x = inputs.compact(train)[:, [count is None for count in inputs.one_hot.counts]]
    return x is None or bool(x.min(initial=0) >= 0 and x.max(initial=0) <= 1)


def _fit_weights(
    plan: Plan, labels: LabelEncoder | None, train: Records
) -> SampleWeights | ClassWeights | None:
    if plan.settings.class_weight:
        return ClassWeights.fit(plan.settings.class_weight, labels, train)
    if plan.weight_column is None:
        return None
    column = plan.weight_column
    if plan.signature is None and plan.saved and isinstance(plan.saved.weights, SampleWeights):
        return plan.saved.weights
    if by_output := nests.inside(USUAL_NAMES[0], train.columns):
        parts = [SampleWeights(name, list(train.columns[name].shape[1:])) for name in by_output]
        _log.info("Sample weights: %s.", listing(by_output))
        return WeightsByOutput(column, parts=parts)
    weights = SampleWeights(column, _weight_shape(plan, labels, train, column))
    values = None if plan.saved else weights.encode(train)  # A resumed store shows one client.
    if values is not None and not values.any():
        raise UsageError(f"{train.name}: every weight in {column!r} is 0. Check them.")
    _log.info("Sample weights: %r.", column)
    return weights


def _weight_shape(
    plan: Plan, labels: LabelEncoder | None, train: Records, column: str
) -> list[int]:
    """Keras needs an axis in the weights for each but the last of an output's."""
    shape = list(flattened(train, column).columns[column].shape[1:])
    outputs = plan.signature.outputs if plan.signature else ()
    ranks = {len(output.shape) for output in outputs if output.shape}
    if plan.mode in ("characters", "words") or (labels and labels.kind == "next_token"):
        ranks = {2}
    return [1] * (ranks.pop() - 1) if len(ranks) == 1 and math.prod(shape) == 1 else shape


def _fit_inputs(plan: Plan, train: Records, classes: Labels | None, source: Source) -> InputEncoder:
    settings, column = plan.settings, plan.text_column or ""
    if plan.mode == "characters":
        return text.Characters.fit(train, column, settings)
    if plan.mode == "words":
        return text.Words.fit(train, column, settings, source.words)
    if plan.mode == "tokens":
        return text.LabelledWords.fit(train, column, settings, source.words)
    if plan.mode == "bag_of_words":
        return text.BagOfWords.fit(train, column, settings, source.words)
    not_inputs = {train.require(name, "--drop_columns") for name in settings.drop_columns}
    given = settings.label_column or ""
    labels: list[str | None] = [*plan.label_columns] or [train.find(given, *USUAL_LABELS)]
    if not plan.label_columns and not train.find(given):
        labels = [train.find(name) for name in names_in(given)] or labels
    not_inputs.update(filter(None, (*labels, plan.client_column, plan.weight_column)))
    not_inputs.update(nests.inside(USUAL_NAMES[0], train.columns))
    signature = plan.signature or Signature()
    if train.kind == "table":
        if NamedColumns.suits(signature, train, settings):
            return NamedColumns.fit_to(signature, train, not_inputs, settings)
        return TableInputs.fit(train, not_inputs, settings)
    columns = signature.input_names
    if not columns or not all(train.find(name) for name in columns):
        columns = arrays.input_columns(train, not_inputs)
    unscaled = [name for name in columns if _holds_no_pixels(train, name, classes, signature)]
    return arrays.ArrayInputs.fit(train, columns, settings, unscaled)


def _holds_no_pixels(
    train: Records, column: str, classes: Labels | None, signature: Signature
) -> bool:
    array, inputs = train.columns[train.require(column, "the model")], signature.inputs
    place = nests.path_in("x", column)
    own = [e for n, e in enumerate(inputs) if len(inputs) == 1 or e.name == column or place == [n]]
    if any(each.takes_whole_numbers for each in own):
        return True
    if signature.has_embeddings and array.ndim <= 2:
        return True
    kind = classes and classes.kind
    is_decided = kind == "compiled" or isinstance(classes, Amounts)
    return kind == "next_token" or (is_decided and array.dtype != "uint8")


def _finishing(plan: Plan, inputs: InputEncoder, train: Records) -> Finishing:
    settings, shape = plan.settings, inputs.shape
    is_nest = not isinstance(inputs.dtype, str) if isinstance(inputs, arrays.ArrayInputs) else False
    if (is_nest or isinstance(shape, dict)) and plan.mode in ("crop", "reconstruction"):
        raise UsageError(
            f"--preprocessing={plan.mode} needs one array of inputs, and {train.name} has "
            f"{listing(inputs.columns)}. Add the others to --drop_columns."
        )
    if plan.mode == "crop":
        if len(shape) < 2 or min(shape[:2]) < settings.crop_size:
            raise UsageError(
                f"Cannot crop {settings.crop_size}x{settings.crop_size} out of examples of shape "
                f"{shape}. Lower --crop_size, or pass --preprocessing=plain."
            )
        return Finishing("crop", settings.crop_size, settings.distort_train_images)
    if plan.mode == "reconstruction":
        if plan.signature is None:
            is_shaped = plan.saved and isinstance(plan.saved.finishing, ShapedReconstruction)
        else:
            shapes: list[Any] = [each.shape for each in plan.signature.outputs]
            shapes += [each.shape for each in plan.signature.inputs]
            is_shaped = len(next(filter(None, shapes), ())) > 1
        if is_shaped and len(shape) > 1:
            return ShapedReconstruction(plan.mode)
        return Finishing(plan.mode, inverts=inputs.columns == ["pixels"] and shape == (28, 28, 1))
    return Finishing(plan.mode)
