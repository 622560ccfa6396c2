"""Any Keras 3 optimizer as one of our update rules. Keras is imported when one is first used."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fedtrain.core.errors import UsageError
from fedtrain.core.state import Arrays
from fedtrain.models import keras_internals
from fedtrain.models.building import KERAS_LOCK, build_model
from fedtrain.optimizers import catalog
from fedtrain.optimizers.flars import FLARS
from fedtrain.optimizers.rules import SGD, Optimizer
from fedtrain.optimizers.settings import OptimizerSettings


def from_settings(settings: OptimizerSettings) -> Optimizer:
    """Returns the optimizer that one side's flags name: our own, or else Keras's."""
    choice = settings.name, settings.optimizer, settings.arguments
    return (
        _NamedKerasOptimizer(*choice)
        if catalog.needs_keras(*choice)
        else catalog.build_rule(*choice)
    )


def from_object(optimizer: Any) -> tuple[Optimizer, float]:
    """Returns a FLARS or Keras optimizer object as an update rule, and its rate."""
    if isinstance(optimizer, FLARS):
        return optimizer, optimizer.learning_rate
    import keras

    if not isinstance(optimizer, keras.optimizers.Optimizer):
        raise UsageError(
            f"{optimizer!r} is not an optimizer. Give a name such as 'adam', a Keras optimizer "
            "such as keras.optimizers.Adam(0.01), or fedtrain.optimizers.FLARS(1.0)."
        )
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        optimizer = optimizer.inner_optimizer  # The backend scales a float16 model's loss itself.
    spared_names, spares_variables = keras_internals.weight_decay_exclusions(optimizer)
    if spares_variables:
        raise UsageError(
            "exclude_from_weight_decay(var_list=...) names one model's variables, and fedtrain "
            'builds its own. Give their names instead, as in var_names=["bias"].'
        )
    rate = float(optimizer.learning_rate)
    plain = keras.optimizers.SGD(rate, name=optimizer.name)
    if type(optimizer) is type(plain) and optimizer.get_config() == plain.get_config():
        return SGD(), rate
    return KerasOptimizer(type(optimizer), optimizer.get_config(), spared_names), rate


def name_weights(optimizers: Iterable[Optimizer], model_fn: Callable[[], Any], seed: int) -> None:
    """Tells those that are Keras's the paths of the model's weights, before they are used.

    Weight decay spares weights by their names, and Muon chooses its rule by their paths.
    """
    if unnamed := [o for o in optimizers if isinstance(o, KerasOptimizer) and not o.paths]:
        paths = [variable.path for variable in build_model(model_fn, seed).trainable_weights]
        for optimizer in unnamed:
            optimizer.paths = paths


class KerasOptimizer(Optimizer):
    """Runs a private copy of a Keras optimizer on given values. Its state is its variables.

    One with a Keras learning-rate schedule keeps that, and ignores the rate given to `next`.
    Call `initialize` before `next` is traced, since it makes the variables.
    """

    def __init__(
        self, kind: Any, config: Mapping[str, Any], spared_names: str | None = None
    ) -> None:
        """`spared_names` is a pattern for the weights that do not decay."""
        self._kind, self._config, self._spared_names = kind, config, spared_names
        self.paths: Sequence[str] = ()
        self._built: tuple[Any, list[Any]] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_built": None}

    def initialize(self, weights: Arrays) -> list[np.ndarray]:
        optimizer, _ = self._build(weights)
        return _as_saved(optimizer, [variable.numpy() for variable in optimizer.variables])

    def next(
        self, state: Any, weights: Arrays, gradients: Arrays, learning_rate: Any
    ) -> tuple[Any, Arrays]:
        import keras

        optimizer, variables = self._build(weights)
        values = zip([*optimizer.variables, *variables], [*state, *weights], strict=True)
        with keras.StatelessScope(list(values)) as scope:
            if isinstance(rate := keras_internals.rate_or_schedule(optimizer), keras.Variable):
                rate.assign(learning_rate)
            optimizer.apply([*map(keras.ops.convert_to_tensor, gradients)], variables)
        state = [scope.get_current_value(variable) for variable in optimizer.variables]
        stepped = [scope.get_current_value(variable) for variable in variables]
        if isinstance(weights[0], np.ndarray):
            return _as_saved(optimizer, state), [*map(keras.ops.convert_to_numpy, stepped)]
        return state, stepped

    def _build(self, weights: Arrays) -> tuple[Any, list[Any]]:
        with KERAS_LOCK:
            shapes = [tuple(weight.shape) for weight in weights]
            if self._built is None or [tuple(v.shape) for v in self._built[1]] != shapes:
                optimizer = self._new_optimizer()
                paths = self.paths or [f"variable_{place}" for place in range(len(weights))]
                variables = [_stand_in(*pair) for pair in zip(weights, paths, strict=True)]
                optimizer.build(variables)
                self._built = optimizer, variables
            return self._built

    def _new_optimizer(self) -> Any:
        kind, config = self._class_and_config()
        if config.get("gradient_accumulation_steps") or config.get("ema_overwrite_frequency"):
            raise UsageError(
                f"{kind.__name__} has gradient_accumulation_steps or ema_overwrite_frequency set, "
                "which fedtrain cannot run. Remove them; a larger batch does what accumulation "
                "does."
            )
        # Gradients come here unscaled.
        config = {k: v for k, v in config.items() if k != "loss_scale_factor"}
        optimizer = keras_internals.stateless_optimizer_class(kind).from_config(config)
        if self._spared_names:
            if not self.paths:
                raise TypeError("Call name_weights first: weight decay goes by the names.")
            optimizer.exclude_from_weight_decay(var_names=[self._spared_names])
        return optimizer

    def _class_and_config(self) -> tuple[Any, Mapping[str, Any]]:
        return self._kind, self._config


def _stand_in(weight: Any, path: str) -> Any:
    import keras

    *scopes, name = path.split("/")
    with contextlib.ExitStack() as stack:
        for scope in scopes:
            stack.enter_context(keras.name_scope(scope))
        return keras.Variable("zeros", weight.shape, weight.dtype.name, name=name)


def _as_saved(optimizer: Any, state: list[Any]) -> list[np.ndarray]:
    """Returns the state as NumPy arrays, with the step count in 64 bits on either backend."""
    return [
        np.array(value, np.int64 if variable is optimizer.iterations else None)
        for variable, value in zip(optimizer.variables, state, strict=True)
    ]


class _NamedKerasOptimizer(KerasOptimizer):
    """One that flags name. Its arguments can be checked only once Keras is loaded."""

    def __init__(self, side: str, name: str, arguments: Mapping[str, Any]) -> None:
        super().__init__(name, arguments)
        self._side = side

    def _class_and_config(self) -> tuple[Any, Mapping[str, Any]]:
        import keras

        side, name, arguments = self._side, self._kind, self._config
        kind = type(keras.optimizers.get(name))
        catalog.check_arguments(side, name, arguments, kind)
        try:
            return kind, kind(**arguments).get_config()
        except (TypeError, ValueError) as error:
            raise UsageError(f"Keras refused the --{side}_{name}_* flags: {error}") from None
