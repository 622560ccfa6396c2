"""Decides, in the background, which files a new checkpoint takes over from an earlier one.

It takes them from the last but one, and never a file that the last has. So there are two lines of
checkpoints, which take turns, and one damaged file leaves the other line sound. A file is read
against its digest before it is taken.
"""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

from fedtrain.checkpoint import array_file, manifest, parts
from fedtrain.checkpoint.array_file import ARRAYS, Tensor
from fedtrain.checkpoint.shelf import Record
from fedtrain.core.errors import FedtrainError
from fedtrain.storage.folder import Content, Entry, RunFolder

# Small items are packed together, so a file may outlive some of them. Less waste means more
# rewriting, and at about this share the two cost the disk least.
_MOST_WASTE = 0.12
# Files of more items than this waste about as much whatever their size, so they may as well be few.
_MANY_IN_A_FILE, _FEW_FILES = 8, 512
_DONORS_TRIED = 3

# What some files hold, by their digests. It spares a save from reading files that it does not take.
Inventory = MutableMapping[str, dict[str, "_Held"]]

_logger = logging.getLogger(__name__)


class _Packing(NamedTuple):
    """Small files waste least, but each costs a link at every save, or in a bucket a request."""

    files: int
    least_bytes: int
    most_bytes: int

    def file_bytes(self, wanted: Mapping[Any, "_Wanted"]) -> int:
        total = sum(each.size for each in wanted.values())
        size = max(total // self.files, self.least_bytes)
        if size * len(wanted) > _MANY_IN_A_FILE * total:
            size = max(size, total // _FEW_FILES)
        return min(size, self.most_bytes)


_ON_A_DISK = _Packing(4096, 16 * 2**10, 16 * 2**20)
_IN_A_BUCKET = _Packing(256, 2**20, 64 * 2**20)


class _Held(NamedTuple):
    size: int
    identity: Any  # Equal for equal content.


class _Wanted(NamedTuple):
    key: str
    size: int
    identity: Any
    tensor: Callable[[], Tensor]


class _Offer(NamedTuple):
    """A file of the donor's."""

    name: str
    source: str
    record: dict[str, Any]
    items: dict[str, _Held]


@dataclasses.dataclass(frozen=True)
class Donor:
    """An earlier checkpoint, and those of its files that may be shared, by their new names."""

    folder: RunFolder
    name: str
    members: dict[str, Any]
    files: dict[str, str]
    entries: dict[str, Entry]
    known: Inventory
    _sound: set[str] = dataclasses.field(default_factory=set)

    @classmethod
    def find(
        cls, folder: RunFolder, names: Sequence[tuple[int, str]], round_num: int, known: Inventory
    ) -> "Donor | None":
        """`names` are the run's checkpoints, oldest first."""
        last = max((number for number, _ in names if number < round_num), default=None)
        others = [name for number, name in reversed(names) if last != number <= round_num]
        taken: set[str] = set()
        with contextlib.suppress(OSError):
            for name in (name for number, name in names if number == last):
                taken |= {*folder.list(name), *_shareable(_members(folder, name))}
            for name in others[:_DONORS_TRIED]:
                members = _members(folder, name)
                # One that has any file of the last's is of the same line.
                if (files := _shareable(members)) and taken.isdisjoint(files):
                    return cls(folder, name, members, files, folder.list(name), known)
        return None

    def offers_of_arrays(self) -> Iterator[_Offer]:
        names = [name for name in self.files if name.startswith("arrays-")]
        return self._offers(names, lambda key, item: (item.dtype, item.shape, item.digest))

    def offers_of_clients(self, path: str) -> Iterator[_Offer]:
        listed = self.members.get("by_client", {}).get(path, ())
        names = [name for name in listed if name in self.files]
        return self._offers(names, lambda key, item: (key, item.digest))

    def is_sound(self, offer: _Offer) -> bool:
        return offer.name in self._sound or self._read(offer, itemise=False) is not None

    def _offers(
        self, names: list[str], identify: Callable[[str, parts.Item], Any]
    ) -> Iterator[_Offer]:
        for name in names:
            record = self.members["files"][self.files[name]]
            offer = _Offer(name, f"{self.name}/{self.files[name]}", record, {})
            if items := self.known.get(record["xxh3_128"]):
                yield offer._replace(items=items)
            elif found := self._read(offer, itemise=True):
                items = {key: _Held(item.size, identify(key, item)) for key, item in found.items()}
                yield offer._replace(items=items)

    def _read(self, offer: _Offer, itemise: bool) -> dict[str, parts.Item] | None:
        """Returns None, with a warning, unless the file is as its manifest says."""
        size, reason = offer.record["size"], "is damaged"
        try:
            if self.entries.get(self.files[offer.name]) == Entry("file", size):
                found = (parts.scan if itemise else parts.skim)(self.folder, offer.source, size)
                if found.digest == offer.record["xxh3_128"] and not found.error:
                    self._sound.add(offer.name)
                    return found.items
        except OSError as error:
            reason = f"cannot be read ({error})"
        path = self.folder.location(offer.source)
        _logger.warning("%s %s, so the new checkpoint does without it.", path, reason)
        return None


def _members(folder: RunFolder, name: str) -> dict[str, Any]:
    try:
        if folder.is_local and folder.entry(name) != Entry("folder"):
            return {}
        entry = folder.entry(f"{name}/{manifest.NAME}")
        if not entry or entry.kind != "file" or entry.size > manifest.MAX_BYTES:
            return {}
        return manifest.unseal(folder.read(f"{name}/{manifest.NAME}"), name)
    except (FedtrainError, OSError):
        return {}


def _shareable(members: dict[str, Any]) -> dict[str, str]:
    if members.get("format") == 1:  # It was written before anything was known to stay the same.
        name = f"arrays-{members['files'][ARRAYS]['xxh3_128'][:16]}.safetensors"
        return {name: ARRAYS} if parts.is_name(name) else {}
    return {name: name for name in members.get("files", ()) if parts.is_name(name)}


class Plan:
    """The files that a checkpoint has beyond format 1's, and what its manifest says of them."""

    def __init__(self, folder: RunFolder, donor: Donor | None) -> None:
        self._donor, self._packing = donor, _ON_A_DISK if folder.is_local else _IN_A_BUCKET
        self._taken: list[_Offer] = []
        self._new: dict[str, list[_Wanted]] = {}
        # These two are complete once `files` has run out.
        self.records: dict[str, dict[str, Any]] = {}
        self.inventory: Inventory = {}
        self.shared: dict[str, list[str]] = {}
        self.by_client: dict[str, list[str]] = {}

    def add_arrays(self, tensors: Mapping[str, Tensor], digests: Mapping[str, str]) -> None:
        """Arrays are known by their content, so equal ones are stored once."""
        identities = {name: (t.dtype, t.shape, digests[name]) for name, t in tensors.items()}
        wanted: dict[Any, _Wanted] = {}
        for name, tensor in tensors.items():
            get = functools.partial(tensors.__getitem__, name)
            each = _Wanted(name, len(tensor.data), identities[name], get)
            wanted.setdefault(each.identity, each)
        offers = [*self._donor.offers_of_arrays()] if self._donor and wanted else []
        places: dict[Any, list[str]] = {}
        for offer in self._take(offers, wanted):
            places |= {item.identity: [offer.name, key] for key, item in offer.items.items()}
        missing = [each for identity, each in wanted.items() if identity not in places]
        for name in self._pack("arrays", missing, wanted):
            places |= {each.identity: [name, each.key] for each in self._new[name]}
        self.shared = {name: places[identity] for name, identity in identities.items()}

    def add_clients(self, path: str, records: Mapping[str, Record]) -> None:
        wanted = {}
        for place, (client_id, record) in enumerate(records.items()):
            key = f"{place}:{client_id}"
            get = functools.partial(_tensor, record)
            each = _Wanted(key, record.size, (key, record.digest), get)
            wanted[each.identity] = each
        keys = {key for key, _ in wanted}
        # A later file can replace a client's record, but cannot take a client away.
        offers = self._donor.offers_of_clients(path) if self._donor else ()
        fitting = [offer for offer in offers if offer.items.keys() <= keys]
        taken = self._take(fitting, wanted)
        found = {key: item.identity for offer in taken for key, item in offer.items.items()}
        missing = [each for each in wanted.values() if found.get(each.key) != each.identity]
        self.by_client[path] = [o.name for o in taken] + self._pack("clients", missing, wanted)

    def files(self) -> Iterator[tuple[str, Sequence[Content] | str]]:
        """Yields each name with its content or with the file that has it, one at a time."""
        for offer in self._taken:
            self.records[offer.name] = offer.record
            self.inventory[offer.record["xxh3_128"]] = offer.items
            yield offer.name, offer.source
        for name, items in self._new.items():
            content = array_file.join({each.key: each.tensor() for each in items})
            self.records[name] = record = manifest.record_of(content)
            self.inventory[record["xxh3_128"]] = {e.key: _Held(e.size, e.identity) for e in items}
            yield name, content

    def _take(self, offers: list[_Offer], wanted: Mapping[Any, _Wanted]) -> list[_Offer]:
        """Returns the offers that are worth having and sound, in their order."""
        chosen, donor = self._choose(offers, wanted), self._donor
        if donor and (damaged := {offer.name for offer in chosen if not donor.is_sound(offer)}):
            return self._take([offer for offer in offers if offer.name not in damaged], wanted)
        self._taken += chosen
        return chosen

    def _choose(self, offers: list[_Offer], wanted: Mapping[Any, _Wanted]) -> list[_Offer]:
        used, waste = {}, {}
        seen: set[Any] = set()
        for offer in reversed(offers):
            sizes = {item.identity: item.size for item in offer.items.values()}
            useful = {identity for identity in sizes if identity in wanted} - seen
            seen |= useful
            if size := sum(sizes[identity] for identity in useful):
                used[offer.name] = size
                waste[offer.name] = sum(item.size for item in offer.items.values()) - size
        total = sum(each.size for each in wanted.values())
        excess = sum(waste.values()) - _MOST_WASTE * total
        for name in sorted(used, key=lambda name: -waste[name] / used[name]):
            if excess > 0:
                excess -= waste[name]
                del used[name]
        # Each save leaves a file that is not full. They must not pile up.
        file_bytes = self._packing.file_bytes(wanted)
        small = sorted((name for name in used if used[name] < file_bytes / 4), key=used.__getitem__)
        if len(small) > 8 + len(used) // 8:
            for name in small[: 8 + len(used) // 32]:
                del used[name]
        return [offer for offer in offers if offer.name in used]

    def _pack(self, kind: str, missing: list[_Wanted], wanted: Mapping[Any, _Wanted]) -> list[str]:
        file_bytes = self._packing.file_bytes(wanted)
        names: list[str] = []
        room = 0
        # Small ones first, so that large ones do not come between them.
        for each in sorted(missing, key=lambda each: 2 * each.size > file_bytes):
            if each.size > room:
                names.append(parts.new_name(kind))
                self._new[names[-1]], room = [], file_bytes
            self._new[names[-1]].append(each)
            room -= each.size
        return names


def _tensor(record: Record) -> Tensor:
    return Tensor("U8", (record.size,), record.content())
