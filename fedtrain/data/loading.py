"""From settings to federated data: read, deal to clients, hold out, fit, encode."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from fedtrain.core import caller
from fedtrain.core.settings import build, checked_keywords, options_of, takes_flags
from fedtrain.data import fitting, planning, splitting
from fedtrain.data.clients import Client, FederatedData
from fedtrain.data.encoders.cells import with_client_ids
from fedtrain.data.encoders.labels import without_unlabelled
from fedtrain.data.encoders.table import TableInputs
from fedtrain.data.encoders.weights import SampleWeights
from fedtrain.data.fingerprints import fingerprint
from fedtrain.data.holdout import PARTS, Holdout
from fedtrain.data.prepared import Grouped, make_clients
from fedtrain.data.preprocessing import Preprocessing
from fedtrain.data.records import Records
from fedtrain.data.settings import DataSettings
from fedtrain.data.signature import SignatureFn
from fedtrain.data.sources import open_source
from fedtrain.data.stores import Part, Source, Store, read_whole, sample_of

_log = logging.getLogger(__name__)

_DEFAULT_TEST_FRACTION = 0.2
_SAMPLE_CLIENTS = 1_000
_OPTIONS = options_of(DataSettings)


def load_data(
    settings: DataSettings,
    *,
    model: str = "",
    seed: int = 0,
    assets: Mapping[str, Any] | None = None,
    data: Any = None,
    test_data: Any = None,
    signature_fn: SignatureFn | None = None,
) -> FederatedData:
    """Returns the data that the settings name.

    Args:
      settings: The data flags.
      model: The text of --model, which chooses the default preprocessing.
      seed: The run's seed. It matters only with --split_seed=-1.
      assets: Those of a checkpoint, to be used in place of fitting.
      data: Anything that `federated_data` takes, to be read in place of --data.
      test_data: Likewise, in place of --test_data.
      signature_fn: Asks the model what it takes. Without it, `assets` or a guess decide.
    """
    if test_data is not None:
        settings = dataclasses.replace(settings, test_data="test_data")  # Checks it against others.
    else:
        test_data = settings.test_data
    data = settings.data if data is None else data
    return _load(data, test_data, settings, model, seed, assets, signature_fn)


@takes_flags(_OPTIONS)
@caller.left_as_found()
def federated_data(
    data: Any = "digits",
    test_data: Any = None,
    *,
    model: str = "",
    assets: Mapping[str, Any] | None = None,
    **flags: Any,
) -> FederatedData:
    """Reads data, splits it among clients and encodes it, as `fedtrain train` does.

    It sees no model of yours, so it guesses the task from the labels.

    Args:
      data: A name or a path, as for `--data`, or data in memory: a DataFrame; arrays `(x, y)` or
        `(x, y, client)`; a dict of arrays named as in an .npz file; a `tf.data.Dataset`; a dict
        from client id to one client's data, or a list of clients' data or of `ArrayClient`s; or a
        TensorFlow Federated `ClientData`. Within one client's data or a `tf.data.Dataset`, a third
        array holds sample weights.
      test_data: Test data in any of those forms. If there is none, a fifth of each client's
        examples is held out.
      model: A built-in model's name, which chooses the default preprocessing.
      assets: The `assets` of earlier data, to encode this data in the same way.
      **flags: Any data flag, such as `label_column="outcome"` or `drop_columns=["id"]`.

    Returns:
      A `FederatedData`.

    Raises:
      UsageError: The data is missing or damaged, or a flag does not fit it.

    Example:
      >>> data = fedtrain.federated_data("digits", partition="shards", num_clients=20)
      >>> len(data.train), data.task.kind
      (20, 'classification')
    """
    settings = build(DataSettings, checked_keywords(_OPTIONS, flags, "fedtrain.federated_data"))
    return load_data(settings, model=model, assets=assets, data=data, test_data=test_data)


def tidied(part: Part, labels: Mapping[str, list[str]], client: str | None) -> Part:
    """Returns a part without its unlabelled rows, and with its clients where it names them."""
    if isinstance(part, Store):
        return part
    for label, missing in labels.items():
        part = without_unlabelled(part, part.require(label, "--label_column"), missing)
    return with_client_ids(part, part.find(client) if client else None)


def _load(
    data: Any,
    test_data: Any,
    settings: DataSettings,
    model: str,
    seed: int,
    assets: Mapping[str, Any] | None,
    signature_fn: SignatureFn | None,
) -> FederatedData:
    saved = Preprocessing.from_assets(assets) if assets else None
    source = _open(data, test_data, settings, saved, planning.reads_prose(settings, model))
    digest = fingerprint([source.train, source.validation, source.test])
    signature = signature_fn(None) if signature_fn else None
    plan = planning.make_plan(_records_of(source.train, 1), settings, model or "", saved, signature)
    parts = _tidied_parts(source, plan)
    if signature_fn and signature and signature.needs_inputs:
        task = fitting.trial_task(plan, _records_of(parts["train"], _SAMPLE_CLIENTS), source)
        plan = dataclasses.replace(plan, signature=signature_fn(task) if task else signature)

    # Of a store, a sample stands for the whole, and one client will do if nothing is to be fitted.
    is_fitted = plan.saved_inputs and (plan.saved_labels or not plan.label_column)
    sample_size = 1 if is_fitted and not settings.class_weight else _SAMPLE_CLIENTS
    labelled = [_records_of(part, sample_size) for part in parts.values() if plan.label_column]
    classes = fitting.find_classes(plan, labelled, source)
    del labelled

    test_fraction = settings.test_fraction
    if test_fraction is None:
        test_fraction = 0.0 if "test" in parts else _DEFAULT_TEST_FRACTION
    split_seed = seed if settings.split_seed == -1 else settings.split_seed
    takes_last = settings.holdout == "last_examples"
    holdout = Holdout(test_fraction, settings.validation_fraction, split_seed, takes_last)
    whole = parts["train"]
    split: dict[str, Part | Grouped] = {**parts}
    if isinstance(whole, Store):
        split.update(stores := splitting.split_store(whole, classes, holdout, settings))
        train = sample_of(stores["train"], sample_size)
    else:
        split.update(groups := splitting.split_records(whole, classes, holdout, settings))
        train = groups["train"].records
        splitting.warn_of_untrained_classes(classes, train)

    preprocessing = fitting.fit(plan, train, classes, source)
    clients = {name: make_clients(part, preprocessing, name) for name, part in split.items()}
    # A run that has begun goes on, whatever it needs.
    if isinstance(preprocessing.inputs, TableInputs) and not plan.saved_inputs:
        largest = max(clients["train"], key=lambda client: client.num_examples)
        preprocessing.inputs.check_client(largest.id, largest.num_examples)
    weights = preprocessing.weights
    for name in parts:
        if isinstance(weights, SampleWeights) and not weights.column_in(
            _records_of(parts[name], 1)
        ):
            _log.warning("The %s data has no %r, so it is scored unweighted.", name, weights.column)
    for part in split.values():
        if isinstance(part, Store):  # A misfit should show before round 1.
            preprocessing.examples(sample_of(part, 1))
    _log.info("Data: %s: %s.", whole.name, _summary(clients))
    train_clients, validation, test = (clients.get(name, []) for name in PARTS)
    return FederatedData(
        train_clients, validation, test, preprocessing.task, preprocessing.to_assets(), digest
    )


def _open(
    data: Any,
    test_data: Any,
    settings: DataSettings,
    saved: Preprocessing | None,
    wants_prose: bool,
) -> Source:
    """Returns the source, without the parts that a flag replaces."""
    finds_test = test_data is None and settings.test_fraction is None
    roles = {"test": finds_test, "validation": not settings.validation_fraction}
    siblings = [role for role in roles if roles[role]]
    source = open_source(data, settings, saved, siblings, wants_prose=wants_prose)
    source = dataclasses.replace(
        source,
        test=source.test if roles["test"] else None,
        validation=source.validation if roles["validation"] else None,
    )
    if test_data is None:
        return source
    other = open_source(test_data, settings, saved, flag="--test_data", wants_prose=wants_prose)
    return dataclasses.replace(source, test=other.test or other.train)


def _tidied_parts(source: Source, plan: planning.Plan) -> dict[str, Part]:
    # A row with no tags is an example like any other.
    labels = {} if plan.has_tags else plan.label_columns
    parts = {
        name: tidied(getattr(source, name), labels, plan.client_column)
        for name in PARTS
        if getattr(source, name) is not None
    }
    if splitting.is_natural(parts["train"], plan.settings):
        return parts
    return {
        name: dataclasses.replace(read_whole(part), clients=None) for name, part in parts.items()
    }


def _records_of(part: Part, most_clients: int) -> Records:
    return part if isinstance(part, Records) else sample_of(part, most_clients)


def _summary(clients: Mapping[str, Sequence[Client]]) -> str:
    phrases = []
    for name in (name for name in PARTS if name in clients):
        group = clients[name]
        phrase = f"{len(group):,} {name} client{'' if len(group) == 1 else 's'}"
        if isinstance(group, list):
            phrase += f" with {sum(client.num_examples for client in group):,} examples"
        phrases.append(phrase)
    return ", ".join(phrases)
