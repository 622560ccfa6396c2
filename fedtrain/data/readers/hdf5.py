"""TensorFlow Federated's HDF5: `examples/<client id>/<feature>`. Clients are read on demand."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

from fedtrain.core.errors import UsageError
from fedtrain.data import limits
from fedtrain.data.fingerprints import digest_file
from fedtrain.data.names import listing
from fedtrain.data.readers.files import damaged
from fedtrain.data.readers.tff_features import OpenFile, client_records
from fedtrain.data.records import Records
from fedtrain.data.stores import Mapped, Store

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
        import h5py

        place = f"{self.file.name}, client {self.id!r}"
        try:
            with self.file as hdf5:
                group = hdf5[f"examples/{self.id}"]
                features = dict(group.items()) if isinstance(group, h5py.Group) else {"": group}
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
                return function(features)
        except (OSError, KeyError, RuntimeError) as error:
            raise damaged(place, error) from error


def read(path: Path) -> Store:
    import h5py

    file = OpenFile(path, _connect)
    try:
        with file as hdf5:
            if not isinstance(hdf5.get("examples"), h5py.Group):
                raise UsageError(
                    f"{path} has no group 'examples', only {listing(hdf5) or 'nothing'}. Use "
                    "TensorFlow Federated's layout, examples/<client id>/<feature>, or .npz."
                )
            names: list[bytes] = []
            group = hdf5["examples"]
            # This is far faster than iterating over the group.
            group.id.links.iterate(names.append)
    except PermissionError:
        raise
    except (OSError, RuntimeError) as error:
        raise damaged(path, error) from error
    ids = sorted(name.decode() for name in names)
    clients = Mapped(functools.partial(_Client, file), ids)
    return Store(str(path), clients, functools.partial(digest_file, path))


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
