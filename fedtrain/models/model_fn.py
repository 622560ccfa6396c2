"""From `--model` to a built, compiled Keras model. Keras is imported when one is built."""

import copy
import dataclasses
import functools
import hashlib
import os
from collections.abc import Callable, Mapping
from typing import Any, Literal

from fedtrain.core import user_code
from fedtrain.core.errors import UsageError
from fedtrain.data.clients import Task
from fedtrain.models import arguments, catalog, keras_internals

# What tells two models with the same weights apart, and is spelt alike in every Keras version.
_TELLING_ATTRIBUTES = ("activation", "rate", "strides", "padding", "pool_size", "momentum")


@dataclasses.dataclass(frozen=True)
class ModelFn:
    """Builds a fresh model for the task on each call, compiled with its loss and metrics.

    `model` is a built-in name, a `.keras` file, `file.py:function`, `module:function`, or the
    function itself. It can be pickled whenever `model` can.

    `loss` is "own" for the copy of a model that a run saved, where a guess would stand in for a
    loss that could not be saved. It is "optional" where the model will only predict.
    """

    model: str | Callable[[], Any]
    task: Task
    arguments: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # By flag name.
    loss: Literal["own_or_guessed", "own", "optional"] = "own_or_guessed"

    def __post_init__(self) -> None:
        if isinstance(self.model, str):
            catalog.check_exists(self.model)
            catalog.check_fits(self.model, self.task)

    def __call__(self) -> Any:
        from fedtrain.models import checks, objectives

        model = self.unchecked()
        if self.model in catalog.BUILT_IN:
            objectives.compile_built_in(model, self.task, str(self.model))
        else:
            checks.fit_to_task(model, self.task, self._label, self.loss)
        return model

    def unchecked(self) -> Any:
        """Returns the model as its author made it. Only a built-in one depends on the task."""
        import keras

        keywords = {flag.removeprefix(arguments.PREFIX): v for flag, v in self.arguments.items()}
        with user_code.blaming(self._label):
            if (build := self._function()) is None:
                return keras.models.load_model(os.path.expanduser(str(self.model)))
            if arguments.requires(build, "vocabulary_sizes"):
                keywords["vocabulary_sizes"] = copy.copy(self.task.vocabulary_sizes)
            return build(**keywords)

    def needs_vocabulary_sizes(self) -> bool:
        build = self._function()
        return build is not None and arguments.requires(build, "vocabulary_sizes")

    def defaults(self) -> dict[str, Any]:
        """Returns the default of each `--model_<argument>`. This imports the model's code."""
        return arguments.defaults_of(self._function())

    @property
    def _label(self) -> str:
        return f"--model={getattr(self.model, '__name__', self.model)}"

    def _function(self) -> Callable[..., Any] | None:
        """Returns None for a .keras file."""
        import keras

        from fedtrain.models import architectures

        if self.model in catalog.BUILT_IN:
            builder = getattr(architectures, catalog.BUILT_IN[self.model].builder)
            return functools.partial(builder, self.task)
        if isinstance(self.model, str) and self.model.endswith(".keras"):
            return None
        build = user_code.load(self.model, "--model") if isinstance(self.model, str) else self.model
        if isinstance(build, keras.Model) or not callable(build):
            raise UsageError(
                f"--model names a {type(build).__name__}. Name a function that needs no argument "
                "and builds a new Keras model each time: every worker needs its own."
            )
        return build


def layers_fingerprint(model: Any) -> str:
    """Returns a digest of the layers' kinds and main settings, by which a run knows its model."""

    def describe(layer: Any) -> list[Any]:
        values = [getattr(layer, name, None) for name in _TELLING_ATTRIBUTES]
        plain = [getattr(value, "__name__", value) for value in values]
        return [
            type(layer).__name__,
            [value for value in plain if isinstance(value, str | int | float | tuple)],
        ]

    layers = [describe(layer) for layer in keras_internals.all_layers(model, include_self=False)]
    return hashlib.blake2b(repr(layers).encode(), digest_size=6).hexdigest()
