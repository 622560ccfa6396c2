"""Writes a model in forms that need nothing of fedtrain's to load."""

import contextlib
import io
import warnings
from pathlib import Path
from typing import Any

from fedtrain.core import user_code
from fedtrain.core.errors import UsageError
from fedtrain.data.clients import Task
from fedtrain.models.building import is_keras_2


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


def save_saved_model(model: Any, path: Path, task: Task) -> None:
    """Saves a SavedModel whose `serve` function and default signature take a batch of any size."""
    import tensorflow as tf

    shapes: Any = task.input_shape
    dtypes: Any = task.input_dtype
    if isinstance(shapes, dict):
        spec = {key: tf.TensorSpec((None, *shapes[key]), dtypes[key], key) for key in shapes}
    else:
        spec = tf.TensorSpec((None, *shapes), dtypes, "inputs")
    with user_code.blaming("Exporting a SavedModel"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if is_keras_2():
            _export_from_keras_2(model, path, spec)
        else:
            model.export(str(path), format="tf_saved_model", input_signature=[spec], verbose=False)


def _export_from_keras_2(model: Any, path: Path, spec: Any) -> None:
    import keras

    archive = keras.export.ExportArchive()
    archive.track(model)
    archive.add_endpoint("serve", lambda x: model(x, training=False), [spec])
    with contextlib.redirect_stdout(io.StringIO()):
        archive.write_out(str(path))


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
