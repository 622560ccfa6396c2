"""Builds a model from a seed, and names its weights. Works on Keras 2 and Keras 3."""

import collections
import contextlib
import random
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from fedtrain.core import caller, frozen
from fedtrain.core.arrays import aligned
from fedtrain.core.errors import UsageError
from fedtrain.core.randomness import derive_seed
from fedtrain.core.state import ModelWeights
from fedtrain.models import caveats, initial_weights, keras_internals

# Building and tracing change state that Keras shares between models.
KERAS_LOCK = threading.RLock()


def build_model(model_fn: Callable[[], Any], seed: int, borrow: frozen.Borrow | None = None) -> Any:
    """Returns the Keras model of `model_fn`, whose names and weights follow from the seed.

    With a backend's `borrow`, its frozen weights take no memory beside those of another such model.
    """
    import keras

    model = call_seeded(model_fn, seed)
    if not isinstance(model, keras.Model):
        raise UsageError(
            f"The model function returned {type(model).__name__}. It must return a Keras model."
        )
    caveats.warn_once(model, model_fn)
    if borrow:
        with _off_the_gpu():
            for variable in model.non_trainable_weights:
                frozen.share_value_of(variable, borrow)
    return model


def call_seeded(model_fn: Callable[[], Any], seed: int) -> Any:
    """Seeds the generators that initializers draw from, then builds a model of any kind."""
    import keras

    with KERAS_LOCK, initial_weights.as_on_tensorflow(), _off_the_gpu():
        keep_callers_generators()
        keep_callers_keras_state()
        keras_internals.restart_automatic_names()
        keras.utils.set_random_seed(derive_seed(seed, purpose="initial weights") % 2**32)
        return model_fn()


@contextlib.contextmanager
def _off_the_gpu() -> Iterator[None]:
    """Builds on the CPU under JAX, whose programs take their weights as arguments.

    The model's own weights would only fill the card, and compiling each step of building for it
    takes seconds in all.
    """
    import keras

    with contextlib.ExitStack() as stack:
        if keras.backend.backend() == "jax":
            with contextlib.suppress(RuntimeError):  # JAX_PLATFORMS may leave the CPU out.
                stack.enter_context(keras.device("cpu:0"))
        yield


def keep_callers_generators() -> None:
    """Has Python's, NumPy's and TensorFlow's global generators put back after the library call.

    That waits until the call's end, because a run's hooks and sampling may draw from them seeded.
    """
    caller.before_changing("generators", _remember_generators)
    caller.before_changing("TensorFlow's seed", keras_internals.remember_tensorflows_seed)


def keep_callers_keras_state() -> None:
    """Likewise for Keras's seed and its counters of names, which each thread has apart."""
    remember = keras_internals.remember_seed_and_names
    caller.before_changing("Keras", remember, which=threading.current_thread())


def _remember_generators() -> caller.Undo:
    python, numpy = random.getstate(), np.random.get_state(legacy=False)

    def restore() -> None:
        random.setstate(python)
        np.random.set_state(numpy)

    return restore


def has_input_penalty(model: Any, num_penalties: int) -> bool:
    """Whether some of the terms in `model.losses` come from a batch, and not from a weight."""
    weights = model.trainable_weights
    return num_penalties > sum(getattr(w, "regularizer", None) is not None for w in weights)


def weights_of(model: Any, shares_frozen: bool = False) -> ModelWeights:
    """Copies the model's weights, each under a name such as `dense_1/kernel`."""
    uses: collections.Counter[str] = collections.Counter()

    def named(variables: Sequence[Any], are_shared: bool) -> dict[str, np.ndarray]:
        arrays = {}
        for variable in variables:
            name = re.sub(r":\d+$", "", getattr(variable, "path", None) or variable.name)
            name = name.removeprefix(f"{model.name}/")
            uses[name] += 1
            value = np.array(variable.numpy())
            name = name if uses[name] == 1 else f"{name}_{uses[name]}"
            arrays[name] = frozen.shared(value) if are_shared else aligned(value)
        return arrays

    trainable = named(model.trainable_weights, are_shared=False)
    return ModelWeights(trainable, named(model.non_trainable_weights, shares_frozen))
