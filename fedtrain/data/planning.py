"""Deciding what each column is for, and which preprocessing suits the data and the model."""

import dataclasses
import logging

from fedtrain.core.errors import UsageError
from fedtrain.data import nests
from fedtrain.data.encoders import arrays, cells, text, weights
from fedtrain.data.encoders.label_fitting import positive_keys
from fedtrain.data.encoders.labels import Labels
from fedtrain.data.encoders.masks import has_masks
from fedtrain.data.encoders.named_columns import NamedColumns
from fedtrain.data.encoders.table import TableWithIds
from fedtrain.data.names import column_key, listing, names_in
from fedtrain.data.preprocessing import InputEncoder, LabelEncoder, Preprocessing
from fedtrain.data.records import Records
from fedtrain.data.settings import DataSettings
from fedtrain.data.signature import Signature

_log = logging.getLogger(__name__)

USUAL_LABELS = ("label", "target", "labels", "y")
USUAL_CLIENTS = ("client", "client_id")
_LANGUAGE_MODELS = {"char_lstm": "characters", "word_lstm": "words"}
_TEXT_MODES = ("characters", "words", "bag_of_words", "tokens")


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
    label_columns: dict[str, list[str]]  # Each with its codes for a missing value.
    text_column: str | None
    weight_column: str | None
    signature: Signature | None  # None if nobody asked the model, as when a run is resumed.

    @property
    def label_column(self) -> str | None:
        return ",".join(self.label_columns) or None

    @property
    def has_tags(self) -> bool:
        if len(self.label_columns) > 1:
            return False
        if self.mode not in ("bag_of_words", "tokens") and not self.settings.label_column:
            return False
        return self.label_column == "tags" or (
            self.settings.label_type == "multilabel" and self.settings.label_column is not None
        )

    @property
    def saved_inputs(self) -> InputEncoder | None:
        """The checkpoint's encoder of inputs, unless the inputs are now of another kind."""
        if self.saved is None:
            return None
        inputs, asked = self.saved.inputs, set(map(column_key, self.settings.embedding_columns))
        embedded = inputs.vocabulary_sizes if isinstance(inputs, TableWithIds) else {}
        if isinstance(inputs, NamedColumns):  # Its model asked for ids beyond those of the flag.
            asked |= set(map(column_key, embedded))
        if asked and asked != set(map(column_key, embedded)):
            return None
        modes = {self.mode, self.saved.finishing.mode}
        return inputs if len(modes) == 1 or modes.isdisjoint(_TEXT_MODES) else None

    @property
    def saved_labels(self) -> LabelEncoder | None:
        """The checkpoint's encoder of labels, unless the flags now ask for other labels."""
        labels, settings = self.saved and self.saved.labels, self.settings
        if not labels or column_key(labels.column) != column_key(self.label_column or ""):
            return None
        if self.signature is None and type(labels) not in (Labels, text.Tags):
            return labels  # The model chose these, whatever the flags said.
        if settings.label_type not in (None, labels.kind):
            return None
        if settings.num_classes not in (None, labels.num_outputs):
            return None
        if isinstance(labels, Labels) and (settings.label_column or settings.asks_yes_or_no):
            asked = positive_keys(settings, labels.keys), settings.positive_above
            return labels if asked == (labels.positive, labels.above) else None
        return labels


def make_plan(
    records: Records,
    settings: DataSettings,
    model: str,
    saved: Preprocessing | None,
    signature: Signature | None = None,
) -> Plan:
    """Decides what each column is for, from the flags and the columns' names and types."""
    text_column = _find_text(records, settings, model)
    labels = _find_labels(records, settings, saved, text_column, signature or Signature())
    label = next(iter(labels), None)
    mode = settings.preprocessing or _choose_mode(records, model, text_column, label)
    if saved and saved.finishing.mode == "tokens" and mode == "bag_of_words":
        mode = settings.preprocessing or "tokens"
    was_words = saved and saved.finishing.mode == "words" and text_column == "tokens"
    if was_words and mode == "characters" and not settings.preprocessing:
        # The saved run read words, even if its model was char_lstm, the default for a small
        # vocabulary.
        mode = "words"
    if mode == "crop" and has_masks(records):
        raise UsageError("--preprocessing=crop would not crop the masks. Use --image_size instead.")
    if mode in _TEXT_MODES and text_column is None:
        raise UsageError(
            f"{records.name} has no text to read as {mode.replace('_', ' ')}. Name its column "
            f"with --text_column, or choose another --model. There are: {listing(records.columns)}."
        )
    if label is None and mode not in ("reconstruction", "characters", "words"):
        if records.kind == "images":
            raise UsageError(
                f"{records.name} has no class folders. Arrange it as class/image or "
                "client/class/image. For segmentation, put images/ and masks/ side by side."
            )
        if signature and len(signature.outputs) > 1:
            raise UsageError(
                f"{records.name} needs a column for each of the model's outputs, "
                f"{listing(signature.output_names)}. Name the outputs as their columns, or give "
                f"--label_column=a,b in their order. There are: {listing(records.columns, 30)}."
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
    if client in labels:
        _log.warning("%r is both the client and the label, so each client has one class.", client)
    if settings.embedding_columns and (records.kind != "table" or mode not in ("plain", "raw")):
        raise UsageError(
            "--embedding_columns is for a table's columns, with a label to predict and no "
            "--text_column. Leave it out: arrays of whole numbers reach the model as they are."
        )
    missing = {name: cells.missing_codes(records, name, settings.missing_values) for name in labels}
    if mode in ("reconstruction", "characters", "words"):
        missing = {}
    weight = _find_weights(records, settings, saved, labels)
    return Plan(settings, saved, mode, client, missing, text_column, weight, signature)


def reads_prose(settings: DataSettings, model: str) -> bool:
    return model in _LANGUAGE_MODELS or settings.preprocessing in ("characters", "words")


def _find_labels(
    records: Records,
    settings: DataSettings,
    saved: Preprocessing | None,
    text_column: str | None,
    signature: Signature,
) -> list[str]:
    if given := settings.label_column:
        names = [given] if records.find(given) else names_in(given) or [given]
        return list(dict.fromkeys(records.require(name, "--label_column") for name in names))
    earlier = (
        [records.find(name) for name in saved.labels.columns] if saved and saved.labels else []
    )
    if earlier and all(earlier):
        return list(filter(None, earlier))
    if has_masks(records):
        return ["mask"]
    if nested := nests.inside("y", records.columns):
        return nested
    named = [column for name in signature.output_names if name and (column := records.find(name))]
    if len(named) == len(signature.outputs) > 1:
        return named
    label = _usual_label(records) or (records.find("tags") if text_column else None)
    return [label] if label else named if len(named) == len(signature.outputs) else []


def _find_weights(
    records: Records, settings: DataSettings, saved: Preprocessing | None, labels: list[str]
) -> str | None:
    column: str | None
    if settings.weight_column:
        column = records.require(settings.weight_column, "--weight_column")
    elif saved and isinstance(saved.weights, weights.SampleWeights):
        column = saved.weights.column_in(records)
    else:
        column = weights.usual_column(records)
    taken = {*labels, *map(records.find, settings.drop_columns)}
    if column in taken and not settings.weight_column:
        column = None
    if column and saved and not saved.weights and not settings.weight_column:
        _log.warning(
            "The checkpoint was trained without sample weights, so %r is not used as such. "
            "In a new run, --weight_column=%s uses it.",
            *(column, column),
        )
        return None
    if column and settings.class_weight:
        raise UsageError(
            f"{records.name} has sample weights in {column!r}, and as in Keras those cannot go "
            "with --class_weight. Multiply the class weights into them, and leave that flag out."
        )
    unused = records.find(*weights.USUAL_NAMES)
    if not column and unused and unused not in taken:
        _log.warning("%r is not used as weights, unless --weight_column names it.", unused)
    return column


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
