"""Reads the weights in a .keras or .weights.h5 file, without building or running what it names.

These files do not record variables' names. A weight is known by its layer and its place there, as
in `encoder/0`. A layer that its author did not name is known by its class and order, as in Keras.
"""

import io
import os
import re
import zipfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fedtrain.core.errors import UsageError
from fedtrain.models.building import build_model, weights_of
from fedtrain.storage.folder import split_location
from fedtrain.storage.staging import scratch_folder

SUFFIXES = (".keras", ".h5")

_LAYER_LISTS = ("layers", "_layer_checkpoint_dependencies")
_NOT_WEIGHTS = re.compile(r"_?(optimizer|metrics|compile_|loss_tracker)")


class KerasFile:
    def __init__(self, location: str) -> None:
        folder, name = split_location(location)
        try:
            content = folder.read(name)
            if name.lower().endswith(".keras"):
                content = zipfile.ZipFile(io.BytesIO(content)).read("model.weights.h5")
            self._has_names = any(layer for _, layer in _groups(content))
            self.weights = _read_weights(content, self._has_names)
        except Exception as error:  # HDF5 and zlib have many ways to report a damaged file.
            raise UsageError(
                f"Cannot read --init_from={location}: {error}. Name a whole file that Keras's "
                "model.save or model.save_weights wrote."
            ) from None
        if not self.weights:
            raise UsageError(
                f"--init_from={location} holds no weights in Keras's present format. Load it with "
                "Keras, and write it again with model.save_weights('NAME.weights.h5')."
            )

    def names_in(self, model_fn: Callable[[], Any] | None) -> dict[str, str]:
        """Returns the model's own name for each weight that a file of that model would hold."""
        if model_fn is None:
            raise TypeError("A warm start from a Keras file needs the model function.")
        # Keras alone knows where it files a variable, so number them and have it write a file.
        model = build_model(model_fn, seed=0)
        names = [name for group in weights_of(model) for name in group]
        for number, variable in enumerate([*model.trainable_weights, *model.non_trainable_weights]):
            variable.assign(np.full(variable.shape, number, variable.numpy().dtype))
        with scratch_folder() as scratch:
            path = os.path.join(scratch, "numbered.weights.h5")
            model.save_weights(path)
            with open(path, "rb") as file:
                numbered = _read_weights(file.read(), self._has_names)
        return {key: names[int(array.flat[0])] for key, array in numbered.items() if array.size}


def _groups(content: bytes) -> Iterator[tuple[Any, str | None]]:
    """Yields each layer's group of variables, parents first, with its name if that was recorded."""
    import h5py

    def walk(group: Any) -> Iterator[tuple[Any, str | None]]:
        if "vars" in group:
            yield group["vars"], group["vars"].attrs.get("name")
        for key in group:
            is_own = isinstance(group.get(key, getlink=True), h5py.HardLink)
            is_group = is_own and isinstance(group[key], h5py.Group)
            if is_group and key != "vars" and not _NOT_WEIGHTS.match(key):
                yield from walk(group[key])

    with h5py.File(io.BytesIO(content), "r") as file:
        yield from walk(file)


def _read_weights(content: bytes, use_names: bool) -> dict[str, np.ndarray]:
    given_names: dict[str, str] = {}
    weights = {}
    for variables, layer_name in _groups(content):
        keys = variables.name.strip("/").split("/")[:-1]
        is_listed = len(keys) > 1 and keys[-2] in _LAYER_LISTS
        if use_names and layer_name and is_listed and _stem(layer_name) != _stem(keys[-1]):
            given_names["/".join(keys)] = layer_name
        parts = [
            given_names.get("/".join(keys[: depth + 1]), key)
            for depth, key in enumerate(keys)
            if key not in _LAYER_LISTS
        ]
        for place, dataset in variables.items():
            if dataset.external or dataset.is_virtual:
                raise OSError("it points to data in other files")
            array = np.asarray(dataset)
            if dataset.attrs.get("dtype") == "bfloat16":
                import ml_dtypes

                array = array.view(ml_dtypes.bfloat16)
            weights["/".join([*parts, place])] = array
    return weights


def _stem(name: str) -> str:
    return re.sub(r"_\d+$", "", name)
