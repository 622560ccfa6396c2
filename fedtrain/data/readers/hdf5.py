"""TensorFlow Federated's HDF5: `examples/<client id>/<feature>`. Clients are read on demand."""

import contextlib
import dataclasses
import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fedtrain.core.errors import FedtrainError, UsageError
from fedtrain.data import limits
from fedtrain.data.failures import damaged, unreadable
from fedtrain.data.names import listing
from fedtrain.data.readers.open_file import OpenFile
from fedtrain.data.readers.tff_features import client_records
from fedtrain.data.records import Records
from fedtrain.data.stores import Mapped, Store
from fedtrain.data.watching import WatchedFile

_METADATA_CACHE_BYTES = 1 << 20


@dataclasses.dataclass(frozen=True)
class _Client:
    file: OpenFile
    id: str

    @property
    def num_records(self) -> int:
        return self._visit(lambda features: next((f.shape[0] for f in features.values()), 0))

    def read(self) -> Records:
        arrays = self._visit(lambda features: {name: f[()] for name, f in features.items()})
        return client_records(self.file.name, self.id, arrays)

    def _visit(self, function: Any) -> Any:
        place = f"{self.file.name}, client {self.id!r}"
        with _explained(place):
            return self.file.read(lambda hdf5: function(self._features(hdf5, place)))

    def _features(self, hdf5: Any, place: str) -> dict[str, Any]:
        import h5py

        group = hdf5[f"examples/{self.id}"]
        # `group.items()` would give None for what it fails to read.
        features = {n: group[n] for n in group} if isinstance(group, h5py.Group) else {"": group}
        for name, feature in features.items():
            if not name or not isinstance(feature, h5py.Dataset) or not feature.shape:
                raise UsageError(
                    f"{place}: expected a group with an array for each feature, as in "
                    "examples/<client id>/<feature>. Save the file in that layout."
                )
            if feature.nbytes > limits.MAX_MEMORY_BYTES:
                raise UsageError(
                    f"{place}: {name!r} takes {limits.in_units(feature.nbytes)}; the limit "
                    f"is {limits.in_units(limits.MAX_MEMORY_BYTES)}. Split the client."
                )
        return features


def read(path: Path) -> Store:
    file = OpenFile(str(path), WatchedFile(path), _connect)
    with _explained(str(path)):
        ids = file.read(functools.partial(_client_ids, path))
    return Store(str(path), Mapped(functools.partial(_Client, file), ids), file.digest)


def _client_ids(path: Path, hdf5: Any) -> list[str]:
    import h5py

    if "examples" not in hdf5 or not isinstance(group := hdf5["examples"], h5py.Group):
        raise UsageError(
            f"{path} has no group 'examples', only {listing(hdf5) or 'nothing'}. Use "
            "TensorFlow Federated's layout, examples/<client id>/<feature>, or .npz."
        )
    names: list[bytes] = []
    group.id.links.iterate(names.append)  # This is far faster than iterating over the group.
    return sorted(name.decode() for name in names)


@contextlib.contextmanager
def _explained(place: str) -> Iterator[None]:
    try:
        yield
    except FedtrainError:
        raise
    except (OSError, KeyError, RuntimeError) as error:
        # h5py picks the class by the step that failed. Only the text always has the system's code.
        if code := re.search(r"errno = ([1-9]\d*)", str(error)):
            raise unreadable(place, OSError(int(code[1]), os.strerror(int(code[1])))) from error
        raise damaged(place, error) from error


def _connect(path: Path) -> Any:
    import h5py

    # Cluster file systems often lack locks, and a reader needs none.
    try:
        file = h5py.File(path, "r", locking=False)
    except OSError as error:
        if "locking flag" not in str(error):
            raise
        return h5py.File(path, "r")  # This process has it open already, with locks.
    # Without a cap, HDF5's metadata cache grows by hundreds of megabytes as clients are visited.
    config = file.id.get_mdc_config()
    config.set_initial_size = True
    config.initial_size = config.min_size = config.max_size = _METADATA_CACHE_BYTES
    file.id.set_mdc_config(config)
    return file
