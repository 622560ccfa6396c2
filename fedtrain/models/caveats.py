"""Warns of what a model would do in Keras's `fit` or `evaluate`, and cannot do here."""

import logging
import weakref
from collections.abc import Iterator
from typing import Any

from fedtrain.models import keras_internals

_log = logging.getLogger(__name__)
_warned_of: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def warn_once(model: Any, model_fn: Any) -> None:
    """A run may build its model several times, from one `model_fn`."""
    if any(id(each) in _warned_of for each in (model, model_fn)):
        return
    for caveat in _caveats(model):
        _log.warning("%s", caveat)
        _warned_of.update({id(model): model, id(model_fn): model_fn})


def _caveats(model: Any) -> Iterator[str]:
    import keras

    def overrides(method: str) -> bool:
        return getattr(getattr(model, method), "__func__", None) is not getattr(keras.Model, method)

    name = type(model).__name__
    if overrides("train_step"):
        yield (
            f"{name}.train_step is not run: clients take plain steps on the model's loss.\n"
            "To change local training, override compute_loss in the model, or write an algorithm "
            "that calls client.train(loss=...) or client.train(gradient_rule=...)."
        )
    if overrides("test_step"):
        yield (
            f"{name}.test_step is not run: evaluation takes the model's loss and compiled metrics."
            "\nOverride compute_loss in the model, or give compile a metric of your own."
        )
    if keras_internals.is_keras_2():
        return
    ours = [keras_internals.compiled_metrics(model)]
    ours += [output.tracker for output in keras_internals.output_losses(model)]
    own = [m.name for m in model.metrics if m.name != "loss" and not any(m is o for o in ours)]
    if own or overrides("compute_metrics"):
        yield (
            f"Evaluation leaves out the metrics that {name} updates by itself "
            f"({', '.join(own) or 'in compute_metrics'}), so they are under train/ only.\n"
            "It reports those given to compile."
        )
    if model.run_eagerly:
        yield (
            "run_eagerly=True is not followed: the model is traced, so its Python code runs once "
            "and not for each batch.\nTo debug it eagerly, call its own fit."
        )
