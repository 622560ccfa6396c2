"""Writes a .keras file that needs nothing of fedtrain's to load."""

import collections
import io
import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from fedtrain.core.errors import UsageError
from fedtrain.core.state import ModelWeights
from fedtrain.models import keras_internals


def save_keras(model: Any, path: Path) -> None:
    """Saves a .keras file, compiled with whichever of its loss and metrics are Keras's own."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            _keep_stock_objectives(model)
            model.save(path)
    except (NotImplementedError, TypeError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise UsageError(
            f"Keras cannot write this model as a .keras file: {cause}\n"
            "Give its custom layers a get_config method, or export a SavedModel."
        ) from error


def is_keras_file(content: bytes) -> bool:
    return bool(_arrays_in(content))


def holding(weights: ModelWeights) -> Callable[[bytes], bool]:
    """Returns a test of whether a .keras or .weights.h5 file is whole, and has these weights."""

    def holds(content: bytes) -> bool:
        wanted = (_digest(array) for part in weights for array in part.values())
        return collections.Counter(wanted) <= _arrays_in(content)

    return holds


def _arrays_in(content: bytes) -> collections.Counter[int]:
    import h5py

    found: collections.Counter[int] = collections.Counter()

    def count(name: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset):
            found[_digest(item[()])] += 1

    try:
        if content.startswith(b"PK"):
            with zipfile.ZipFile(io.BytesIO(content)) as archive:
                content = b"" if archive.testzip() else archive.read("model.weights.h5")
        with h5py.File(io.BytesIO(content)) as file:
            file.visititems(count)
    except Exception:  # Damage shows as errors of many classes.
        found.clear()
    return found


def _digest(array: Any) -> int:
    return xxhash.xxh3_64_intdigest(np.asarray(array).tobytes())


def _keep_stock_objectives(model: Any) -> None:
    import keras

    config = model.get_compile_config() or {}
    loss, metrics = config.get("loss"), config.get("metrics")
    if loss is None or not _is_stock(loss):
        model.compile(optimizer="sgd")
        return
    arguments = {
        "loss": loss,
        "loss_weights": config.get("loss_weights"),
        "metrics": _stock_metrics(metrics, _has_several_outputs(model)) or [],
        "weighted_metrics": _stock_metrics(
            config.get("weighted_metrics"), _has_several_outputs(model)
        ),
    }
    model.compile(optimizer="sgd", **keras.utils.deserialize_keras_object(arguments))


def _has_several_outputs(model: Any) -> bool:
    outputs = getattr(model, "outputs", None) or keras_internals.output_losses(model)
    return len(outputs) > 1


def _stock_metrics(config: Any, by_output: bool = False) -> Any:
    """Leaves the others out. Where there is an entry for each output, each keeps its place."""
    if isinstance(config, dict) and config.get("class_name") == "__tuple__":
        config = list(config["config"]["value"])
    if isinstance(config, dict) and "class_name" not in config:
        return {output: _stock_metrics(each) for output, each in config.items()}
    if isinstance(config, list | tuple):
        kept = [*map(_stock_metrics, config)]
        return kept if by_output else [each for each in kept if each]
    return config if _is_stock(config) else []


def _is_stock(config: Any) -> bool:
    if isinstance(config, dict):
        module = config.get("module", "keras") or ""
        return module.partition(".")[0] == "keras" and all(map(_is_stock, config.values()))
    return all(map(_is_stock, config)) if isinstance(config, list | tuple) else True
