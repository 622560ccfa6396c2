"""From an optimizer's name and its `--<side>_<optimizer>_<argument>` flags to the optimizer."""

import ast
import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fedtrain.algorithms.work import StatelessOptimizer
from fedtrain.core.errors import UsageError
from fedtrain.optimizers.flars import FLARS
from fedtrain.optimizers.rules import SGD, Adagrad, Adam, Yogi

_RULES: dict[str, type] = {
    "sgd": SGD,
    "adagrad": Adagrad,
    "adam": Adam,
    "yogi": Yogi,
    "flars": FLARS,
}
_ALSO_IN_KERAS = ("sgd", "adagrad", "adam")
_ONLY_IN_KERAS = (
    *("adadelta", "adafactor", "adamax", "adamw", "ftrl"),
    *("lamb", "lion", "muon", "nadam", "rmsprop"),
)
SERVER_OPTIMIZERS = (*_RULES, *_ONLY_IN_KERAS)
CLIENT_OPTIMIZERS = tuple(name for name in SERVER_OPTIMIZERS if name != "flars")

# The spellings of TFF's optimizers and of the research code's Yogi.
_ALIASES = {
    "beta1": "beta_1",
    "beta2": "beta_2",
    "initial_preconditioner_value": "initial_accumulator_value",
}


def parse_arguments(entries: Sequence[str], chosen: Mapping[str, str]) -> dict[str, dict[str, Any]]:
    """Sorts entries like "client_adam_beta_1=0.8" by side, given each side's optimizer."""
    arguments: dict[str, dict[str, Any]] = {side: {} for side in chosen}
    for entry in entries:
        flag, _, text = entry.partition("=")
        side = flag.partition("_")[0]
        if side not in chosen:
            raise UsageError(f"--{flag} is not of the form --<client|server>_<optimizer>_<name>.")
        prefix = f"{side}_{chosen[side]}_"
        if not flag.startswith(prefix):
            raise UsageError(
                f"--{flag} is not an argument of --{side}_optimizer={chosen[side]}, whose flags "
                f"begin with --{prefix}. Remove it, or choose the optimizer that it belongs to."
            )
        name = flag.removeprefix(prefix)
        if name == "learning_rate":
            raise UsageError(f"Use --{side}_learning_rate in place of --{flag}.")
        arguments[side][_ALIASES.get(name, name)] = _parse_value(text)
    return arguments


def needs_keras(side: str, name: str, arguments: Iterable[str]) -> bool:
    """Whether only Keras has this optimizer, or for clients, one of these arguments."""
    if name not in _RULES:
        return True
    return (
        side == "client"
        and name in _ALSO_IN_KERAS
        and not _defaults(_RULES[name]).keys() >= {*arguments}
    )


def build_optimizer(side: str, name: str, arguments: Mapping[str, Any]) -> StatelessOptimizer:
    """Returns the optimizer. Loads TensorFlow only where `needs_keras`."""
    if needs_keras(side, name, arguments):
        return _build_keras_optimizer(side, name, arguments)
    _check_arguments(side, name, arguments, _defaults(_RULES[name]))
    try:
        # FLARS's own rate is for Python callers; here each round's rate is passed to `next`.
        return FLARS(1.0, **arguments) if name == "flars" else _RULES[name](**arguments)
    except UsageError as error:
        raise UsageError(f"{error} Check the flags of --{side}_optimizer={name}.") from None


def adapt(optimizer: Any) -> tuple[StatelessOptimizer, float]:
    """Returns a FLARS or Keras optimizer object as an update rule, and its rate."""
    if isinstance(optimizer, FLARS):
        return optimizer, optimizer.learning_rate
    import keras

    from fedtrain.models.keras_optimizer import KerasOptimizer

    if not isinstance(optimizer, keras.optimizers.Optimizer):
        raise UsageError(
            f"{optimizer!r} is not an optimizer. Give a name such as 'adam', a Keras optimizer "
            "such as keras.optimizers.Adam(0.01), or fedtrain.optimizers.FLARS(1.0)."
        )
    rate = float(optimizer.learning_rate)
    plain = keras.optimizers.SGD(rate, name=optimizer.name)
    if type(optimizer) is type(plain) and optimizer.get_config() == plain.get_config():
        return SGD(), rate
    return KerasOptimizer(optimizer), rate


def _build_keras_optimizer(
    side: str, name: str, arguments: Mapping[str, Any]
) -> StatelessOptimizer:
    import keras

    from fedtrain.models.keras_optimizer import KerasOptimizer

    kind = type(keras.optimizers.get(name))
    _check_arguments(side, name, arguments, _defaults(kind))
    try:
        return KerasOptimizer(kind(**arguments))
    except (TypeError, ValueError) as error:
        raise UsageError(f"Keras refused the --{side}_{name}_* flags: {error}") from None


def _defaults(kind: type) -> dict[str, Any]:
    return {
        name: parameter.default
        for name, parameter in inspect.signature(kind).parameters.items()
        if name not in ("learning_rate", "name", "kwargs")
    }


def _check_arguments(
    side: str, name: str, arguments: Mapping[str, Any], defaults: Mapping[str, Any]
) -> None:
    for argument, value in arguments.items():
        flag = f"--{side}_{name}_{argument}"
        if argument not in defaults:
            raise UsageError(f"{flag} is unknown. {name} takes: {', '.join(sorted(defaults))}.")
        default = defaults[argument]
        if isinstance(default, bool):
            if value not in (True, False):
                raise UsageError(f"{flag} takes true or false, not {value!r}.")
        elif type(value) not in (int, float) and value != default:
            raise UsageError(f"{flag} takes a number, not {value!r}.")


def _parse_value(text: str) -> Any:
    words = {"": True, "true": True, "false": False, "none": None}
    if text.lower() in words:
        return words[text.lower()]
    try:
        return ast.literal_eval(text)
    except (SyntaxError, ValueError):
        return text
