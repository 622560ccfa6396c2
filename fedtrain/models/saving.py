"""Writes a .keras file that needs nothing of fedtrain's to load."""

import warnings
from pathlib import Path
from typing import Any

from fedtrain.core.errors import UsageError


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


def _keep_stock_objectives(model: Any) -> None:
    import keras

    config = model.get_compile_config() or {}
    loss, metrics = config.get("loss"), config.get("metrics")
    if loss is None or not _is_stock(loss):
        model.compile(optimizer="sgd")
        return
    stock = [metric for metric in metrics if _is_stock(metric)] if type(metrics) is list else []
    loss, stock = keras.utils.deserialize_keras_object([loss, stock])
    model.compile(optimizer="sgd", loss=loss, metrics=stock)


def _is_stock(config: Any) -> bool:
    if isinstance(config, dict):
        module = config.get("module", "keras") or ""
        return module.partition(".")[0] == "keras" and all(map(_is_stock, config.values()))
    return all(map(_is_stock, config)) if isinstance(config, list | tuple) else True
