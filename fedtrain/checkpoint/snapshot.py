"""A checkpoint on its way to the disk: taken while the loop waits, and written while it goes on."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fedtrain.checkpoint import array_file, codec, manifest
from fedtrain.checkpoint import shelf as shelves
from fedtrain.checkpoint.array_file import ARRAYS, Tensor
from fedtrain.checkpoint.contents import FIELDS, LATER_FIELDS, Checkpoint
from fedtrain.checkpoint.history import HISTORY
from fedtrain.checkpoint.sharing import Donor, Inventory, Plan
from fedtrain.core import ties
from fedtrain.core.arrays import LARGE_BYTES
from fedtrain.core.client_states import ClientStates
from fedtrain.core.errors import StorageError
from fedtrain.core.state import ServerState
from fedtrain.storage.folder import Content, RunFolder

_FROZEN = "state/model/non_trainable/"
_TRAINABLE = "state/model/trainable/"  # Each round makes new arrays, so a save need not copy them.
_SMALLEST_SHARED = 256
_SMALLEST_UNCOPIED = 16 * 2**10  # Moving statistics are smaller, as a rule.

# Given a state, returns the part that its process might change in place.
Changeable = Callable[[Any], Any]


@dataclasses.dataclass
class Sharing:
    """What a job needs in order to write format 2."""

    shelf: shelves.Shelf
    changeable: Changeable
    # The digests of the state's arrays at the last save.
    last_digests: set[str] = dataclasses.field(default_factory=set)
    inventories: tuple[Inventory, ...] = ()  # Of the last two saves.

    def go_on_from(self, state: Any) -> None:
        encoder = codec.Encoder(by_client={})
        encoder.encode(state, "state")
        arrays = [array for array in encoder.arrays.values() if array.nbytes >= _SMALLEST_SHARED]
        self.last_digests = {manifest.digest(array_file.bytes_of(array)) for array in arrays}


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """A checkpoint's content, which nothing that the run goes on to do can change."""

    members: dict[str, Any]
    arrays: memoryview  # A file of all arrays but the frozen and the uncopied.
    history: Sequence[Content]
    sharing: Sharing | None = None
    frozen: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    aliases: dict[str, str] = dataclasses.field(default_factory=dict)  # Views of frozen arrays.
    by_client: dict[str, ClientStates] = dataclasses.field(default_factory=dict)
    uncopied: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

    @classmethod
    def take(
        cls,
        checkpoint: Checkpoint,
        prefix: str | None = None,
        workspace: array_file.Workspace | None = None,
        sharing: Sharing | None = None,
    ) -> "Snapshot":
        """Without `sharing`, it is written in format 1."""
        state, encoder = checkpoint.state, codec.Encoder(by_client={} if sharing else None)
        names = [*FIELDS, *(name for name in LATER_FIELDS if getattr(checkpoint, name))]
        try:
            nests = {name: encoder.encode(getattr(checkpoint, name), name) for name in names}
        except RecursionError:
            raise codec.containing_itself() from None
        members = {
            "round": int(checkpoint.round_num),
            "prefix": prefix,
            "files": None,
            "columns": checkpoint.history.columns,
            **nests,
        }
        tied = {"hook_results": ties.find(checkpoint.hook_results)}
        if not isinstance(state, ServerState):  # Ours is never changed in place.
            tied["state"] = ties.find(state)
        if any(tied.values()):
            members["ties"] = tied
        frozen: dict[str, np.ndarray] = {}
        aliases: dict[str, str] = {}
        uncopied: dict[str, np.ndarray] = {}
        by_client = encoder.by_client or {}
        if sharing and sharing.changeable(state) is not state:
            frozen, aliases = _frozen_among(encoder.arrays)
            uncopied = {
                name: array
                for name, array in encoder.arrays.items()
                if name.startswith(_TRAINABLE) and array.nbytes >= LARGE_BYTES
            }
        if sharing and sharing.changeable(state) is not None:
            for states in by_client.values():
                for cell in states.recent.values():
                    sharing.shelf.record_of(cell)
        apart = {*frozen, *aliases, *uncopied}
        rest = {name: array for name, array in encoder.arrays.items() if name not in apart}
        arrays = array_file.pack(rest, workspace or array_file.Workspace())
        history = checkpoint.history.blocks
        return cls(members, arrays, history, sharing, frozen, aliases, by_client, uncopied)

    def write(
        self,
        folder: RunFolder,
        name: str,
        guard: Callable[[], None] = lambda: None,
        others: Callable[[], Sequence[tuple[int, str]]] = tuple,
    ) -> None:
        """Commits the checkpoint under a new name. `guard` may raise to prevent that.

        `others` lists the checkpoints that it may share files with.
        """
        try:
            if not (self.by_client or self._lasting):
                pieces = array_file.join(self._tensors) if self.uncopied else [self.arrays]
                files = {ARRAYS: pieces, HISTORY: self.history}
                folder.commit(name, files, (manifest.NAME, lambda: self._seal(files)), guard)
                return
            assert self.sharing
            known = collections.ChainMap(*self.sharing.inventories)
            donor = Donor.find(folder, others(), self.members["round"], known)
            try:
                self._write_parts(folder, name, guard, donor)
            except FileNotFoundError:
                if donor is None:
                    raise
                self._write_parts(folder, name, guard, None)  # Somebody has just deleted it.
        except (FileExistsError, StorageError):
            raise
        except OSError as error:
            raise StorageError(
                f"Could not save {folder.location(name)}: {error}. Earlier checkpoints are "
                "untouched. Free some space or restore access, then run the same command again."
            ) from error

    def _write_parts(
        self, folder: RunFolder, name: str, guard: Callable[[], None], donor: Donor | None
    ) -> None:
        assert self.sharing
        plan, lasting = Plan(folder, donor), self._lasting
        plan.add_arrays({each: self._tensors[each] for each in lasting}, lasting)
        for path, states in self.by_client.items():
            cells = states.cells().items()
            plan.add_clients(path, {i: self.sharing.shelf.record_of(cell) for i, cell in cells})
        rest = {each: tensor for each, tensor in self._tensors.items() if each not in lasting}
        files = {ARRAYS: array_file.join(rest), HISTORY: self.history}
        added = {"shared": plan.shared, "aliases": self.aliases, "by_client": plan.by_client}

        def seal() -> bytes:
            return self._seal(files, plan.records, format=2, **added)

        folder.commit(name, files, (manifest.NAME, seal), guard, plan.files())
        self.sharing.inventories = (plan.inventory, *self.sharing.inventories[:1])

    def _seal(self, files: dict[str, Any], more: Any = (), **added: Any) -> bytes:
        records = {name: manifest.record_of(content) for name, content in files.items()}
        return manifest.seal({**self.members, "files": records | dict(more), **added})

    @functools.cached_property
    def _tensors(self) -> dict[str, Tensor]:
        apart = (self.uncopied | self.frozen).items()
        return array_file.tensors_in(self.arrays) | {n: array_file.tensor_of(a) for n, a in apart}

    @functools.cached_property
    def _lasting(self) -> dict[str, str]:
        """The digests of the arrays that are likely to be in later checkpoints too."""
        if not self.sharing:
            return {}
        if not (self.frozen or self.uncopied) and len(self.arrays) < shelves.WORTH_SHARING_BYTES:
            self.sharing.last_digests = set()
            return {}
        sizes = {name: len(tensor.data) for name, tensor in self._tensors.items()}
        digests = {
            name: manifest.digest(tensor.data)
            for name, tensor in self._tensors.items()
            if sizes[name] >= _SMALLEST_SHARED
        }
        now = {digest for name, digest in digests.items() if f"{name}/".startswith("state/")}
        lasting = now & self.sharing.last_digests | {digests[n] for n in self.frozen}
        self.sharing.last_digests = now
        found = {name: digest for name, digest in digests.items() if digest in lasting}
        size = sum(sizes[name] for name in found)
        return found if self.frozen or size >= shelves.WORTH_SHARING_BYTES else {}


def _frozen_among(arrays: dict[str, np.ndarray]) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """Returns the model's large frozen weights, and the other arrays that are views of them."""
    frozen = {
        name: array
        for name, array in arrays.items()
        if name.startswith(_FROZEN) and array.nbytes >= _SMALLEST_UNCOPIED
    }
    if sum(array.nbytes for array in frozen.values()) < shelves.WORTH_SHARING_BYTES:
        return {}, {}
    names = {codec.address_of(array): name for name, array in frozen.items()}
    views = {
        name: names.get(codec.address_of(array))
        for name, array in arrays.items()
        if name.startswith(("hook_results/", "before_hooks/")) and not array.flags.writeable
    }
    return frozen, {name: first for name, first in views.items() if first}
