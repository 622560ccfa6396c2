"""`fedtrain train` from Python: as a function, or as an absl binary with all of its flags."""

import contextlib
import logging
import os
import sys
from typing import Any

from absl import flags as absl_flags

from fedtrain.assembly import config
from fedtrain.cli import flags
from fedtrain.core.console import exit_status_of, logging_to_console
from fedtrain.core.errors import UsageError
from fedtrain.core.state import ServerState

_defaults: dict[str, Any] = {}


def train(**settings: Any) -> ServerState:
    """Does what `fedtrain train` does, resuming included, and returns the last state.

    Args:
      **settings: The flags, by name. Besides text, `model` takes a function that builds a Keras
        model; `hooks` takes a list of hooks; and `data` and `test_data` take whatever
        `fedtrain.federated_data` does, such as a DataFrame or arrays.
    """
    from fedtrain.assembly.training import Objects, run_training

    objects: dict[str, Any] = {}
    for name in ("model", "data", "test_data"):
        value = settings.get(name)
        if value is not None and not isinstance(value, str | os.PathLike):
            objects[name], settings[name] = value, config.FROM_PYTHON
    if "model" in objects:
        settings["model"] += f":{getattr(objects['model'], '__name__', 'model')}"
    hooks = settings.get("hooks") or ()
    if callable(hooks):
        raise UsageError("`hooks` must be a list. Write hooks=[my_hook].")
    if not isinstance(hooks, str):
        objects["hooks"] = [hook for hook in hooks if not isinstance(hook, str)] or None
        settings["hooks"] = [hook for hook in hooks if isinstance(hook, str)]
    logger = logging.getLogger("fedtrain")
    is_configured = logger.level or logger.isEnabledFor(logging.INFO)
    with contextlib.nullcontext() if is_configured else logging_to_console():
        return run_training(config.merge(settings), Objects(**objects))


def define_flags(**defaults: Any) -> None:
    """Defines the flags of `fedtrain train` as absl flags. Call it before `absl.app.run`.

    Args:
      **defaults: The binary's own defaults, by flag name.
    """
    registry = absl_flags.FLAGS
    _defaults.update(config.merge(defaults))
    if not registry.get_flags_for_module("fedtrain"):
        with contextlib.suppress(UsageError):  # absl reports an unreadable --flagfile itself.
            flags.define(config.OPTIONS, registry, sys.argv[1:])
    for name, value in _defaults.items():
        if name != flags.OPTIMIZER_ARGUMENTS:
            registry.set_default(name, value)
    if not registry.is_parsed():
        for flag in registry.get_flags_for_module("fedtrain"):  # So that --help lists them.
            registry.register_key_flag_for_module(sys.argv[0], flag)


def train_from_flags(**settings: Any) -> ServerState:
    """Like `train`, with the flags that absl has parsed. `settings` override them.

    A mistake by the user ends the program as it ends the command: a few lines, and a status.
    """
    states = []

    def command() -> int:
        if "client_optimizer" not in absl_flags.FLAGS or not absl_flags.FLAGS.is_parsed():
            raise UsageError("Call fedtrain.define_flags(), then absl.app.run(main), before this.")
        given = flags.given_values(config.OPTIONS, absl_flags.FLAGS)
        if "hooks" in given and not isinstance(hooks := settings.get("hooks", ""), str):
            settings["hooks"] = [*given["hooks"], *hooks]
        states.append(train(**config.merge(_defaults, given, settings)))
        return 0

    if status := exit_status_of(command):
        raise SystemExit(status)
    return states[0]
