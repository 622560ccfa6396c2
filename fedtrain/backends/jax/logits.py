"""Cross-entropy from the logits behind a softmax or sigmoid, as Keras has it on TensorFlow.

On JAX, Keras clips the probabilities instead. An example that the model gets badly wrong then
has no gradient, and a run on unscaled features can diverge where TensorFlow's learns.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from fedtrain.models import keras_internals

_ACTIVATIONS = ("softmax", "sigmoid")
Logits = dict[str, Any]  # By the activation that made the outputs from them; empty if neither did.


def logits_of(outputs: Any) -> Logits:
    found = {name: keras_internals.noted_on(outputs, f"_{name}_logits") for name in _ACTIVATIONS}
    return {name: logits for name, logits in found.items() if logits is not None}


def attach(outputs: Any, logits: Logits) -> None:
    for name, values in logits.items():
        keras_internals.note_on(outputs, f"_{name}_logits", values)


def used_by_losses() -> contextlib.AbstractContextManager[None]:
    """While it lasts, activations attach their logits, and cross-entropies look for them."""
    return keras_internals.nn_ops_made_by(
        {
            "softmax": functools.partial(_attaching, "softmax"),
            "sigmoid": functools.partial(_attaching, "sigmoid"),
            "categorical_crossentropy": functools.partial(_preferring, "softmax"),
            "sparse_categorical_crossentropy": functools.partial(_preferring, "softmax"),
            "binary_crossentropy": functools.partial(_preferring, "sigmoid"),
        }
    )


def _attaching(name: str, activation: Callable[..., Any]) -> Callable[..., Any]:
    def call(x: Any, **axis: Any) -> Any:
        outputs = activation(x, **axis)
        if _is_last(axis, x):
            attach(outputs, {name: x})
        return outputs

    return call


def _preferring(name: str, loss: Callable[..., Any]) -> Callable[..., Any]:
    def call(target: Any, output: Any, from_logits: bool = False, **axis: Any) -> Any:
        logits = logits_of(output).get(name)
        if logits is not None and not from_logits and _is_last(axis, output):
            output, from_logits = logits, True
        return loss(target, output, from_logits=from_logits, **axis)

    return call


def _is_last(axis: dict[str, Any], array: Any) -> bool:
    return axis.get("axis", -1) in (-1, len(array.shape) - 1)
