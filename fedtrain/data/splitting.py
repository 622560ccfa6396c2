"""From a source's parts to training, validation and test clients."""

import dataclasses
import functools
import logging

import numpy as np

from fedtrain.core.errors import UsageError
from fedtrain.data.encoders.labels import Labels
from fedtrain.data.holdout import PARTS, Holdout
from fedtrain.data.names import listing
from fedtrain.data.partitions import Groups, deal, group_by_client
from fedtrain.data.prepared import Grouped, PartOfClient, strata
from fedtrain.data.records import Records
from fedtrain.data.settings import DataSettings
from fedtrain.data.stores import Mapped, Part, Store

_log = logging.getLogger(__name__)


def is_natural(part: Part, settings: DataSettings) -> bool:
    """Whether the clients are those that the data names."""
    has_clients = isinstance(part, Store) or part.clients is not None
    if settings.partition == "natural" and not has_clients:
        raise UsageError(
            f"--partition=natural needs clients, and {part.name} names none. Pass "
            "--client_column, or --partition=iid, shards or dirichlet."
        )
    natural = has_clients and settings.partition in (None, "natural")
    if natural and settings.num_clients is not None:
        count = len(part.clients if isinstance(part, Store) else set(np.asarray(part.clients)))
        if count != settings.num_clients:
            raise UsageError(
                f"{part.name} has {count:,} clients of its own, not the {settings.num_clients:,} "
                "of --num_clients. Leave that out, or deal the examples anew with --partition=iid."
            )
    return natural


def split_records(
    records: Records, classes: Labels | None, holdout: Holdout, settings: DataSettings
) -> dict[str, Grouped]:
    """Deals records to clients, then holds some out."""
    labels = strata(classes, records)
    if records.clients is not None:
        groups = group_by_client(records.clients)
    else:
        groups = deal(len(records), labels, settings, holdout.seed)
    if not holdout.held_parts():
        return {"train": Grouped.of(records, groups)}
    parts: dict[str, Groups] = {part: {} for part in PARTS}
    if settings.holdout == "clients":
        ids = list(groups)
        for part, chosen in holdout.split_clients(len(ids)).items():
            parts[part] = {ids[index]: groups[ids[index]] for index in chosen}
    else:
        for client_id, rows in groups.items():
            own_labels = None if labels is None else labels[rows]
            for part, chosen in holdout.split_examples(client_id, len(rows), own_labels).items():
                parts[part][client_id] = rows[chosen]
    for part in holdout.held_parts():
        if not any(map(len, parts[part].values())):
            raise UsageError(
                f"The clients of {records.name} are too small to spare any {part} example. Pass "
                f"--holdout=clients, or another --{part}_fraction (0 for none)."
            )
    return {part: Grouped.of(records, parts[part]) for part in ("train", *holdout.held_parts())}


def split_store(
    store: Store, classes: Labels | None, holdout: Holdout, settings: DataSettings
) -> dict[str, Store]:
    """Holds out examples or clients of a store, without reading any of them yet."""
    if not holdout.held_parts():
        return {"train": store}
    parts = ("train", *holdout.held_parts())
    if settings.holdout == "clients":
        chosen = holdout.split_clients(len(store.clients))
        clients = {part: Mapped(store.clients.__getitem__, chosen[part]) for part in parts}
    else:
        view = functools.partial(PartOfClient, holdout=holdout, classes=classes)
        clients = {p: Mapped(functools.partial(view, part=p), store.clients) for p in parts}
    return {part: dataclasses.replace(store, clients=clients[part]) for part in parts}


def warn_of_untrained_classes(classes: Labels | None, train: Records) -> None:
    """Warns of classes that no training example has, which are most often misspellings."""
    if classes is None or not classes.keys:
        return
    counts = np.bincount(classes.encode(train), minlength=classes.num_outputs)
    absent = [name for name, count in zip(classes.names, counts, strict=True) if not count]
    if absent:
        _log.warning("No training example has the class %s.", listing(absent))
