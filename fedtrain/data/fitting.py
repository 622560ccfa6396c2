"""Fitting the encoders that a plan calls for."""

import dataclasses
import logging
from collections.abc import Sequence

from fedtrain.core.errors import UsageError
from fedtrain.data.encoders import arrays, text
from fedtrain.data.encoders.finishing import Finishing
from fedtrain.data.encoders.label_columns import LabelColumns
from fedtrain.data.encoders.label_fitting import fit_labels
from fedtrain.data.encoders.labels import Labels, flattened
from fedtrain.data.encoders.table import TableInputs, TableWithIds
from fedtrain.data.encoders.weights import ClassWeights, SampleWeights
from fedtrain.data.names import column_key, listing, names_in
from fedtrain.data.planning import USUAL_LABELS, Plan
from fedtrain.data.preprocessing import InputEncoder, LabelEncoder, Preprocessing
from fedtrain.data.records import Records, concatenate
from fedtrain.data.stores import Source

_log = logging.getLogger(__name__)


def find_classes(plan: Plan, parts: Sequence[Records], source: Source) -> Labels | None:
    """Returns the labels' encoder, before any scaling. Tags are left to `fit`.

    It looks at test data as well as training data, because the holdout is stratified by class and
    so needs the classes before there is a split.
    """
    if plan.label_column is None:
        return None
    if plan.saved_labels is not None:
        return plan.saved_labels if isinstance(plan.saved_labels, Labels) else None
    first, settings = parts[0], plan.settings
    if len(plan.label_columns) > 1:
        return LabelColumns.fit(parts, plan.label_columns, settings)
    values = first.columns[plan.label_column]
    if plan.has_tags and values.dtype == object:
        return None
    if source.num_classes and not settings.num_classes:
        settings = dataclasses.replace(settings, num_classes=source.num_classes)
    x = first.columns.get(first.find(*arrays.USUAL_NAMES) or "")
    is_sequence = x is not None and x.dtype.kind in "iu" and x.shape == values.shape
    tokens = int(x.max()) + 1 if x is not None and is_sequence else None
    columns = [part.only(part.require(plan.label_column, "--label_column")) for part in parts]
    labelled = concatenate(columns, first.name)
    missing = plan.label_columns[plan.label_column]
    labels = fit_labels(labelled, plan.label_column, settings, missing, tokens)
    if settings.num_classes not in (None, labels.num_outputs):
        raise UsageError(
            f"--num_classes={settings.num_classes}, but {plan.label_column!r} in {first.name} "
            f"makes {labels.num_outputs:,} output(s). Leave the flag out."
        )
    return labels


def fit(plan: Plan, train: Records, classes: Labels | None, source: Source) -> Preprocessing:
    """Fits scalers, categories and vocabularies on training records."""
    settings = plan.settings
    inputs = plan.saved_inputs or _fit_inputs(plan, train, classes, source)
    labels = plan.saved_labels or classes
    if labels is None and plan.label_column:
        labels = text.Tags.fit(train, plan.label_column, settings.num_tags, source.tags)
    elif classes and classes.kind == "regression" and not plan.saved_labels:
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
        found = f" with {labels.num_outputs:,} classes: {listing(labels.names, 10)}"
        has_classes = labels.names and labels.kind != "regression"
        _log.info("Label %r: %s%s.", labels.column, labels.kind, found if has_classes else "")
    if isinstance(inputs, TableWithIds | text.LabelledWords):
        sizes = ", ".join(f"{size} for {name!r}" for name, size in inputs.vocabulary_sizes.items())
        _log.info("The model gets inputs of shape %s. Embedding rows: %s.", inputs.shape, sizes)
    finishing, weights = _finishing(plan, inputs, train), _fit_weights(plan, labels, train)
    return Preprocessing(inputs, labels, finishing, plan.client_column, weights)


def _fit_weights(
    plan: Plan, labels: LabelEncoder | None, train: Records
) -> SampleWeights | ClassWeights | None:
    if plan.settings.class_weight:
        return ClassWeights.fit(plan.settings.class_weight, labels, train)
    if plan.weight_column is None:
        return None
    column = plan.weight_column
    weights = SampleWeights(column, list(flattened(train, column).columns[column].shape[1:]))
    values = None if plan.saved else weights.encode(train)  # A resumed store shows one client.
    if values is not None and not values.any():
        raise UsageError(f"{train.name}: every weight in {column!r} is 0. Check them.")
    _log.info("Sample weights: %r.", column)
    return weights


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
    if train.kind == "table":
        return TableInputs.fit(train, not_inputs, settings)
    columns = arrays.input_columns(train, not_inputs)
    are_tokens = classes is not None and classes.kind == "next_token"
    return arrays.ArrayInputs.fit(train, columns, settings, are_tokens)


def _finishing(plan: Plan, inputs: InputEncoder, train: Records) -> Finishing:
    settings, shape = plan.settings, inputs.shape
    if isinstance(shape, dict) and plan.mode in ("crop", "reconstruction"):
        raise UsageError(
            f"--preprocessing={plan.mode} needs one array of inputs, and {train.name} has "
            f"{listing(shape)}. Add the others to --drop_columns."
        )
    if plan.mode == "crop":
        if len(shape) < 2 or min(shape[:2]) < settings.crop_size:
            raise UsageError(
                f"Cannot crop {settings.crop_size}x{settings.crop_size} out of examples of shape "
                f"{shape}. Lower --crop_size, or pass --preprocessing=plain."
            )
        return Finishing("crop", settings.crop_size, settings.distort_train_images)
    if plan.mode == "reconstruction":
        return Finishing(plan.mode, inverts=inputs.columns == ["pixels"] and shape == (28, 28, 1))
    return Finishing(plan.mode)
