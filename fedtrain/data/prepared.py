"""Clients made from records: held in memory in compact form, or read on demand."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedtrain.data.clients import Client, Examples, Features, take_rows
from fedtrain.data.encoders.labels import Labels
from fedtrain.data.encoders.text import Characters
from fedtrain.data.holdout import Holdout
from fedtrain.data.partitions import Groups, group_by_client
from fedtrain.data.preprocessing import Completion, Preprocessing, with_weights
from fedtrain.data.records import Records
from fedtrain.data.stores import HeldRecords, Mapped, Part, Store, StoredClient


@dataclasses.dataclass(frozen=True, eq=False)
class CompactClient:
    """A client in memory, whose examples get their final form when it is loaded.

    Its arrays are views of arrays that all clients share, but pickling it copies only its own rows.
    """

    id: str
    num_examples: int
    x: Features
    y: Any
    finishing: Completion
    sample_weight: Any = None

    def load(self, rng: np.random.Generator | None = None) -> Examples:
        return with_weights(self.finishing.apply(self.x, self.y, rng), self.sample_weight)


@dataclasses.dataclass(frozen=True, eq=False)
class PartOfClient:
    """The training, validation or test records of a stored client."""

    whole: StoredClient
    part: str
    holdout: Holdout
    classes: Labels | None

    @property
    def id(self) -> str:
        return self.whole.id

    @property
    def num_records(self) -> int:
        return self.holdout.sizes(self.whole.num_records)[self.part]

    def read(self) -> Records:
        records = self.whole.read()
        if not len(records):
            return records
        split = self.holdout.split_examples(self.id, len(records), strata(self.classes, records))
        return records.take(split[self.part])


@dataclasses.dataclass(frozen=True, eq=False)
class OnDemandClient:
    """A client that is read and encoded each time that it is loaded, and keeps nothing."""

    stored: StoredClient
    preprocessing: Preprocessing

    @property
    def id(self) -> str:
        return self.stored.id

    @functools.cached_property
    def num_examples(self) -> int:
        count = self.stored.num_records
        if count and isinstance(self.preprocessing.inputs, Characters):
            return int(self.preprocessing.rows_in(self.stored.read()).sum())
        return count

    def load(self, rng: np.random.Generator | None = None) -> Examples:
        records = self.stored.read()
        if len(records):
            return self.preprocessing.examples(records, rng)
        return self.preprocessing.no_examples()


def is_fixed(client: Client) -> bool:
    """Whether a client loads the same examples each time. A user's own may not."""
    if isinstance(client, OnDemandClient):
        return not client.preprocessing.finishing.distorts
    return isinstance(client, CompactClient) and not client.finishing.distorts


@dataclasses.dataclass(frozen=True)
class Grouped:
    """Records sorted by client. Those of `ids[i]` end just before position `ends[i]`."""

    records: Records
    ids: list[str]
    ends: np.ndarray

    @classmethod
    def of(cls, records: Records, groups: Groups) -> "Grouped":
        ordered = records.take(np.concatenate(list(groups.values())))
        return cls(ordered, list(groups), np.cumsum([len(rows) for rows in groups.values()]))


def strata(classes: Labels | None, records: Records) -> np.ndarray | None:
    return classes.strata(records) if classes else None


def make_clients(part: Part | Grouped, preprocessing: Preprocessing, name: str) -> Sequence[Client]:
    """Returns a part's clients. If the records name no clients, all go to one called `name`."""
    for_scoring = name != "train"
    preprocessing = preprocessing.for_scoring() if for_scoring else preprocessing
    on_demand = functools.partial(OnDemandClient, preprocessing=preprocessing)
    if isinstance(part, Records):
        everything = {name: np.arange(len(part))}
        part = Grouped.of(
            part, everything if part.clients is None else group_by_client(part.clients)
        )
    if isinstance(part, Store):
        return Mapped(on_demand, part.clients)
    records, bounds = part.records, np.append(0, part.ends)
    if preprocessing.is_bulky(records) or not len(records):
        spans = zip(part.ids, bounds[:-1], bounds[1:], strict=True)
        return [on_demand(HeldRecords(id_, records.take(np.arange(a, b)))) for id_, a, b in spans]
    inputs, finishing = preprocessing.encode_inputs(records, for_scoring)
    examples = inputs, *preprocessing.encode_targets(records)
    # A long text makes several examples, so positions among records and among examples differ.
    offsets = np.append(0, np.cumsum(preprocessing.rows_in(records)))[bounds].tolist()
    clients = []
    for client_id, start, end in zip(part.ids, offsets[:-1], offsets[1:], strict=True):
        x, y, weights = take_rows(examples, slice(start, end))
        clients.append(CompactClient(client_id, end - start, x, y, finishing, weights))
    return clients
