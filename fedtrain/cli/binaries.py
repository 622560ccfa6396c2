"""`fedtrain train` as an absl binary of the user's own, with all of its flags."""

import contextlib
import sys
from typing import Any

from absl import flags as absl_flags

from fedtrain.algorithms.settings import OPTIMIZER_ARGUMENTS
from fedtrain.assembly import config
from fedtrain.assembly.training import train
from fedtrain.cli import flags
from fedtrain.core.console import exit_status_of
from fedtrain.core.errors import UsageError
from fedtrain.core.settings import takes_flags
from fedtrain.core.state import ServerState

_defaults: dict[str, Any] = {}


@takes_flags(config.OPTIONS)
def define_flags(**defaults: Any) -> None:
    """Defines the flags of `fedtrain train` as absl flags. Call it before `absl.app.run`.

    Args:
      **defaults: The binary's own defaults, by flag name.

    Example:
      >>> from absl import flags
      >>> fedtrain.define_flags(model="linear", total_rounds=2)
      >>> flags.FLAGS["total_rounds"].default
      2
    """
    registry = absl_flags.FLAGS
    _defaults.update(config.merge(defaults))
    if not registry.get_flags_for_module("fedtrain"):
        with contextlib.suppress(UsageError):  # absl reports an unreadable --flagfile itself.
            flags.define(config.OPTIONS, registry, sys.argv[1:])
    for name, value in _defaults.items():
        if name != OPTIMIZER_ARGUMENTS and flags.is_ours(name, registry):
            registry.set_default(name, value)
    if not registry.is_parsed():
        for flag in registry.get_flags_for_module("fedtrain"):  # So that --help lists them.
            registry.register_key_flag_for_module(sys.argv[0], flag)


@takes_flags(config.OPTIONS)
def train_from_flags(**settings: Any) -> ServerState:
    """Like `train`, with the flags that absl has parsed.

    A mistake by the user ends the program as it ends the command: a few lines, and a status.

    Args:
      **settings: As for `train`. They override the flags, but `hooks` add to those of --hooks.

    Example:
      >>> from absl import flags
      >>> fedtrain.define_flags(model="linear", total_rounds=2)
      >>> _ = flags.FLAGS(["train.py", "--total_rounds=3"])  # absl.app.run(main) does this.
      >>> fedtrain.train_from_flags().round_num
      3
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
