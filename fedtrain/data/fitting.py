"""Choosing the preprocessing that suits the data and the model, and fitting it."""

import dataclasses
import logging
from collections.abc import Sequence

from fedtrain.core.errors import UsageError
from fedtrain.data.encoders import arrays, cells, text
from fedtrain.data.encoders.finishing import Finishing
from fedtrain.data.encoders.label_fitting import fit_labels, positive_keys
from fedtrain.data.encoders.labels import Labels
from fedtrain.data.encoders.table import TableInputs
from fedtrain.data.names import column_key, listing
from fedtrain.data.preprocessing import InputEncoder, LabelEncoder, Preprocessing
from fedtrain.data.records import Records, concatenate
from fedtrain.data.settings import DataSettings
from fedtrain.data.stores import Source

_log = logging.getLogger(__name__)

USUAL_LABELS = ("label", "target", "labels", "y")
USUAL_CLIENTS = ("client", "client_id")
_LANGUAGE_MODELS = {"char_lstm": "characters", "word_lstm": "words"}
_TEXT_MODES = ("characters", "words", "bag_of_words")


@dataclasses.dataclass(frozen=True)
class Plan:
    """What each column is for, and which kind of preprocessing applies.

    `saved` is the preprocessing of a checkpoint, if the run starts from one. Its encoders are
    reused wherever they suit, because the model's weights were trained on their output.
    """

    settings: DataSettings
    saved: Preprocessing | None
    mode: str
    client_column: str | None
    label_column: str | None
    text_column: str | None
    missing_labels: list[str]

    @property
    def has_tags(self) -> bool:
        if self.mode != "bag_of_words" and not self.settings.label_column:
            return False
        return self.label_column == "tags" or (
            self.settings.label_type == "multilabel" and self.settings.label_column is not None
        )

    @property
    def saved_inputs(self) -> InputEncoder | None:
        """The checkpoint's encoder of inputs, unless the inputs are now of another kind."""
        if self.saved is None:
            return None
        modes = {self.mode, self.saved.finishing.mode}
        return self.saved.inputs if len(modes) == 1 or modes.isdisjoint(_TEXT_MODES) else None

    @property
    def saved_labels(self) -> LabelEncoder | None:
        """The checkpoint's encoder of labels, unless the flags now ask for other labels."""
        labels, settings = self.saved and self.saved.labels, self.settings
        if not labels or column_key(labels.column) != column_key(self.label_column or ""):
            return None
        if settings.label_type not in (None, labels.kind):
            return None
        if settings.num_classes not in (None, labels.num_outputs):
            return None
        if isinstance(labels, Labels) and (settings.label_column or _asks_yes_or_no(settings)):
            asked = positive_keys(settings, labels.keys), settings.positive_above
            return labels if asked == (labels.positive, labels.above) else None
        return labels


def make_plan(
    records: Records, settings: DataSettings, model: str, saved: Preprocessing | None
) -> Plan:
    """Decides what each column is for, from the flags and the columns' names and types."""
    text_column = _find_text(records, settings, model)
    label = None
    if settings.label_column:
        label = records.require(settings.label_column, "--label_column")
    elif saved and saved.labels:
        label = records.find(saved.labels.column)
    label = label or _usual_label(records) or (records.find("tags") if text_column else None)
    mode = settings.preprocessing or _choose_mode(records, model, text_column, label)
    was_words = saved and saved.finishing.mode == "words" and text_column == "tokens"
    if was_words and mode == "characters" and not settings.preprocessing:
        # The saved run read words, even if its model was char_lstm, the default for a small
        # vocabulary.
        mode = "words"
    if mode in _TEXT_MODES and text_column is None:
        raise UsageError(
            f"{records.name} has no text to read as {mode.replace('_', ' ')}. Name its column "
            f"with --text_column, or choose another --model. There are: {listing(records.columns)}."
        )
    if label is None and mode not in ("reconstruction", "characters", "words"):
        if records.kind == "images":
            raise UsageError(
                f"{records.name} has no class folders. Arrange it as class/image or "
                "client/class/image."
            )
        raise UsageError(
            f"{records.name} has no 'label', 'target' or 'y' to predict. Name the label with "
            f"--label_column. There are: {listing(records.columns, 30)}."
        )
    client: str | None
    if settings.client_column:
        client = records.require(settings.client_column, "--client_column")
    else:
        earlier = [saved.client_column] if saved and saved.client_column else []
        client = records.find(*earlier, *USUAL_CLIENTS)
    if label is not None and label == client:
        _log.warning("%r is both the client and the label, so each client has one class.", label)
    missing = cells.missing_codes(records, label, settings.missing_values) if label else []
    if mode in ("reconstruction", "characters", "words"):
        label = None
    return Plan(settings, saved, mode, client, label, text_column, missing)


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
    labels = fit_labels(labelled, plan.label_column, settings, plan.missing_labels, tokens)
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
    if labels and column_key(labels.column) in map(column_key, inputs.columns):
        raise UsageError(
            f"{labels.column!r} is both the label and an input of the model. "
            "Choose another --label_column, or start without the checkpoint."
        )
    if labels:
        found = f" with {labels.num_outputs:,} classes: {listing(labels.names, 10)}"
        _log.info("Label %r: %s%s.", labels.column, labels.kind, found if labels.names else "")
    return Preprocessing(inputs, labels, _finishing(plan, inputs, train), plan.client_column)


def _asks_yes_or_no(settings: DataSettings) -> bool:
    return bool(settings.positive_labels) or settings.positive_above is not None


def _usual_label(records: Records) -> str | None:
    """Finds the label by a usual name. `y` is the last choice, since it may be a coordinate."""
    found = [column for name in USUAL_LABELS if (column := records.find(name))]
    if len(found) - bool(records.find("y")) > 1:
        raise UsageError(
            f"{records.name}: the label could be any of {listing(found)}. Pass --label_column."
        )
    return next(iter(found), None)


def _find_text(records: Records, settings: DataSettings, model: str) -> str | None:
    if settings.text_column:
        return records.require(settings.text_column, "--text_column")
    is_for_text = model in _LANGUAGE_MODELS or model == "tag_regression"
    wants_text = is_for_text or settings.preprocessing in _TEXT_MODES
    if records.kind == "table" and not wants_text:
        return None
    column = records.find(*text.USUAL_NAMES, *(["x"] if records.kind == "arrays" else []))
    return column if column and records.columns[column].dtype == object else None


def _choose_mode(records: Records, model: str, text_column: str | None, label: str | None) -> str:
    x = records.columns.get(records.find(*arrays.USUAL_NAMES) or "")
    has_token_ids = records.kind == "arrays" and x is not None and x.dtype.kind in "iu"
    if model in _LANGUAGE_MODELS and not (has_token_ids and x is not None and x.ndim == 2):
        return _LANGUAGE_MODELS[model]
    if text_column:
        return "bag_of_words" if label else "words" if text_column == "tokens" else "characters"
    if model == "autoencoder":
        return "reconstruction"
    is_like_cifar = x is not None and x.shape[1:] == (32, 32, 3)
    return "crop" if model == "resnet18_gn" and is_like_cifar else "plain"


def _fit_inputs(plan: Plan, train: Records, classes: Labels | None, source: Source) -> InputEncoder:
    settings, column = plan.settings, plan.text_column or ""
    if plan.mode == "characters":
        return text.Characters.fit(train, column, settings)
    if plan.mode == "words":
        return text.Words.fit(train, column, settings, source.words)
    if plan.mode == "bag_of_words":
        return text.BagOfWords.fit(train, column, settings, source.words)
    not_inputs = {train.require(name, "--drop_columns") for name in settings.drop_columns}
    label = plan.label_column or train.find(settings.label_column or "", *USUAL_LABELS)
    not_inputs.update(name for name in (label, plan.client_column) if name)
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
