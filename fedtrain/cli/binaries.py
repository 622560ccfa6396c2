"""`fedtrain train` from Python: with keywords, or as an absl binary of the user's own."""

import contextlib
import inspect
import logging
import os
import sys
import traceback
from typing import Any

from absl import flags as absl_flags

from fedtrain.algorithms.catalog import OWN_CLASSES
from fedtrain.algorithms.settings import OPTIMIZER_ARGUMENTS
from fedtrain.assembly import config, own_classes
from fedtrain.assembly.preparation import Objects
from fedtrain.assembly.process import python_defaults
from fedtrain.assembly.training import run_training
from fedtrain.cli import flags
from fedtrain.core import caller
from fedtrain.core.console import exit_status_of, logging_to_console
from fedtrain.core.errors import UsageError
from fedtrain.core.settings import takes_flags
from fedtrain.core.state import ServerState
from fedtrain.core.user_code import FROM_PYTHON
from fedtrain.loop.signals import exiting_on_signals

_defaults: dict[str, Any] = {}


@takes_flags(config.OPTIONS)
@caller.left_as_found()
def train(*, flagfile: str | os.PathLike[str] | None = None, **settings: Any) -> ServerState:
    """Does what `fedtrain train` does, resuming included.

    Args:
      flagfile: A file of flags, such as a run's config.flags. Keywords override it.
      **settings: Any flags of `fedtrain train`, by name. Some also take an object. `model` takes a
        function that builds a Keras model, and `hooks` a list of hooks. `data` and `test_data` take
        what `federated_data` does. `algorithm`, `sampler`, `aggregator` and `attack` take your
        class or an instance of it, and a class `MyMethod` adds the keywords `my_method_<argument>`.
        Without `backend`, the run uses JAX if Keras has already been imported on JAX.

    Returns:
      The `ServerState` after the last round.

    Raises:
      UsageError: A setting is wrong, or the run folder holds a run with other settings.
      FedtrainError: The run failed for another reason, such as a full disk or a hook's error.
      SystemExit: A signal or `max_wall_secs` ended the job, as for `run`.

    Example:
      >>> state = fedtrain.train(data="digits", model="linear", total_rounds=3, exp_name="first")
      >>> state.round_num
      3
    """
    objects: dict[str, Any] = {}
    for name in ("model", "data", "test_data"):
        value = settings.get(name)
        if value is not None and not isinstance(value, str | os.PathLike):
            objects[name], settings[name] = value, FROM_PYTHON
    if "model" in objects:
        settings["model"] += f":{getattr(objects['model'], '__name__', 'model')}"
    named = own_classes.named_by(settings)
    parts = {each.flag: settings[each.flag] for each in named if not isinstance(each.given, str)}
    for flag in OWN_CLASSES:
        if settings.get(flag) is not None:
            settings[flag] = own_classes.as_text(flag, settings[flag])
    if not isinstance(settings.get("client_profiles"), str | os.PathLike | None):
        raise UsageError("client_profiles takes a file. Save the table, and give its path.")
    hooks = settings.pop("hooks", None) or ()
    if callable(hooks):
        raise UsageError("`hooks` must be a list. Write hooks=[my_hook].")
    if isinstance(hooks, str):
        settings["hooks"] = hooks
    elif hooks:
        objects["hooks"] = [hook for hook in hooks if not isinstance(hook, str)] or None
        settings["hooks"] = [hook for hook in hooks if isinstance(hook, str)]
    logger = logging.getLogger("fedtrain")
    is_configured = logger.level or logger.isEnabledFor(logging.INFO)
    console = contextlib.nullcontext() if is_configured else logging_to_console()
    with console, exiting_on_signals():
        words = [] if flagfile is None else [f"--flagfile={os.fspath(flagfile)}"]
        usage = "fedtrain.train(flagfile=FILE)"
        in_file = flags.parse(words, *config.SECTIONS, usage=usage, has_own_classes=bool(named))
        given = config.merge(python_defaults(), in_file.given, settings)
        return run_training(given, Objects(**objects, parts=parts))


@takes_flags(config.OPTIONS)
def define_flags(**defaults: Any) -> None:
    """Defines the flags of `fedtrain train` as absl flags. Call it before `absl.app.run`.

    Args:
      **defaults: Your program's own defaults, by flag name.

    Raises:
      UsageError: A name is not that of a flag.

    Example:
      >>> from absl import flags
      >>> fedtrain.define_flags(model="linear", total_rounds=2)
      >>> flags.FLAGS["total_rounds"].default
      2
    """
    registry = absl_flags.FLAGS
    prefixes = own_classes.prefixes_in(defaults) + _prefixes_of_the_binarys_classes()
    own = {n: v for n, v in defaults.items() if n.startswith(prefixes) and config.is_class_flag(n)}
    _defaults.update(config.merge({n: v for n, v in defaults.items() if n not in own}), **own)
    if not registry.get_flags_for_module("fedtrain"):
        with contextlib.suppress(UsageError):  # absl reports an unreadable --flagfile itself.
            flags.define(config.OPTIONS, registry, sys.argv[1:], prefixes)
    for name, value in _defaults.items():
        if name != OPTIMIZER_ARGUMENTS and flags.is_ours(name, registry):
            registry.set_default(name, value)
    if not registry.is_parsed():
        for flag in registry.get_flags_for_module("fedtrain"):  # So that --help lists them.
            registry.register_key_flag_for_module(sys.argv[0], flag)


def _prefixes_of_the_binarys_classes() -> tuple[str, ...]:
    """Returns the flag prefixes of every class that the binary defines.

    absl parses the flags before `train_from_flags` is told which of those classes is used.
    """
    classes = [base for bases in OWN_CLASSES.values() for base in bases]
    for cls in classes:
        classes += cls.__subclasses__()
    names = [cls.__name__ for cls in classes if not cls.__module__.startswith("fedtrain.")]
    # Flags are usually defined at the top of a file, before its classes are.
    frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
    codes = [frame.f_code for frame in frames if frame.f_code.co_name == "<module>"]
    for code in codes:
        codes += filter(inspect.iscode, code.co_consts)
        if not code.co_flags & inspect.CO_OPTIMIZED and code.co_name.isidentifier():
            names.append(code.co_name)  # Only a class's body is neither a function nor a module.
    return tuple(prefix for name in names for prefix in own_classes.prefixes_of(name))


@takes_flags(config.OPTIONS)
def train_from_flags(**settings: Any) -> ServerState:
    """Calls `train` with the flags that absl has parsed. Call `define_flags` first.

    Args:
      **settings: As for `train`. They override the flags, except that `hooks` are added to those
        of `--hooks`.

    Returns:
      The `ServerState` after the last round.

    Raises:
      SystemExit: The run failed or was interrupted. As with the command, the cause has been
        printed in a few lines, and the code is the command's exit status.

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
