"""`fedtrain.run`: the loop, given what it needs to drive and to resume other programs' runs."""

import dataclasses
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from fedtrain.algorithms.aggregators.chain import Chain
from fedtrain.algorithms.catalog import OWN_CLASSES
from fedtrain.algorithms.kept import SLOTS
from fedtrain.algorithms.method import Method
from fedtrain.algorithms.round import FederatedProcess
from fedtrain.assembly import own_classes, own_flags, privacy
from fedtrain.assembly.config import is_ours
from fedtrain.assembly.disk_forecast import DiskForecast
from fedtrain.checkpoint import changes, reading
from fedtrain.checkpoint.contents import Checkpoint
from fedtrain.checkpoint.settings import CheckpointSettings
from fedtrain.compat import saved_models
from fedtrain.compat.tff import support
from fedtrain.core.arguments import arguments_of, plain
from fedtrain.core.device import on_host
from fedtrain.core.errors import UsageError
from fedtrain.core.settings import OnChange, build, checked_keywords, options_of, takes_flags
from fedtrain.loop import rounds
from fedtrain.loop.hook_protocol import Hook
from fedtrain.loop.views import View
from fedtrain.storage.folder import Location, open_folder

_OPTIONS = options_of(CheckpointSettings)


@takes_flags(_OPTIONS)
def run(
    process: Any,
    client_datasets_fn: Callable[[int], Any],
    total_rounds: int = 100,
    output_dir: Location | None = None,
    *,
    hooks: Iterable[Hook] = (),
    config: changes.Config | None = None,
    assets: Any = None,
    environment: Mapping[str, Any] | None = None,
    views: Iterable[View] = (),
    warm_start: Callable[[Checkpoint], Checkpoint] | None = None,
    started_at: float | None = None,
    read_ahead: reading.ReadAhead | None = None,
    **checkpoint_flags: Any,
) -> Any:
    """Runs any process up to `total_rounds`, from the newest sound checkpoint if there is one.

    Each round gets its clients' data, calls the process's `next` and then the hooks, adds a row to
    results.csv, and saves a checkpoint if one is due.

    Args:
      process: An object with `initialize()`, which returns a state, and `next(state, client_data)`,
        which returns `(state, metrics)`. It may come from `create_process` or from TFF.
      client_datasets_fn: Given a round's number, from 1, returns that round's `client_data`.
      total_rounds: The last round.
      output_dir: The run folder: a path, or an s3:// or gs:// address. None writes nothing.
      hooks: Each is called as `hook(server_state, train_metrics, round_num)`, for round 0 and after
        each round. It returns None, a dict of further columns, or `fedtrain.STOP`.
      config: Internal. Each setting's value and `OnChange`, saved and then checked on resume.
      assets: Internal. A nest that is saved with every checkpoint.
      environment: Internal. Versions and the like; a resume elsewhere gets a notice.
      views: Internal. Files and displays that follow the run, besides results.csv.
      warm_start: Internal. Changes how a run begins. Not called once it has checkpoints.
      started_at: Internal. The `time.monotonic()` that `max_wall_secs` counts from.
      read_ahead: Internal. The checkpoint to resume from, if the caller has read it already.
      **checkpoint_flags: The flags that say when to save and what to keep, such as
        `rounds_per_checkpoint`, `keep_checkpoints` and `on_corrupt`.

    Returns:
      The state after the last round.

    Raises:
      UsageError: An argument is wrong, or the folder holds a run of another process.
      FedtrainError: A hook raised an error, a save failed, or another job holds the folder.
      SystemExit: SIGTERM, SIGINT, SIGUSR1 or SIGHUP came, or `max_wall_secs` ran out. The last
        finished round has been saved. The code is 128 plus the signal's number, and 143 for the
        time limit.

    Example:
      >>> process = fedtrain.create_process(compiled_model)
      >>> fedtrain.run(process, lambda round_num: clients, 2, "runs/mine").round_num
      2
      >>> fedtrain.run(process, lambda round_num: clients, 5, "runs/mine").round_num  # From 2.
      5
    """
    settings = build(
        CheckpointSettings, checked_keywords(_OPTIONS, checkpoint_flags, "fedtrain.run")
    )
    if not hasattr(total_rounds, "__index__") or total_rounds < 0:
        raise UsageError(f"total_rounds must be a whole number from 0 up, not {total_rounds!r}.")
    folder = None if output_dir is None else open_folder(output_dir)
    if folder:
        prefix = reading.prefix_in_use(folder, settings.checkpoint_prefix)
        settings = dataclasses.replace(settings, checkpoint_prefix=prefix)
    uses_gpu = isinstance(process, FederatedProcess) and process.engine.uses_gpu
    # A user's subclass may treat the clients' states as the dicts that they have always been.
    is_federated = isinstance(process, FederatedProcess) and _is_ours(process)
    if folder and is_federated:
        views = [*views, DiskForecast(process, settings)]
    return rounds.run(
        process.on_device() if uses_gpu else support.adapt(process),
        client_datasets_fn,
        operator.index(total_rounds),
        folder,
        settings,
        hooks=hooks,
        config=config if config and "model" in config else _settings_of(process, config or {}),
        assets=assets,
        environment=environment,
        views=views,
        warm_start=warm_start,
        started_at=started_at,
        read_ahead=read_ahead,
        read_foreign=saved_models.read_checkpoint,
        changeable=_changeable_part(process),
        as_numpy=on_host if uses_gpu else lambda state: state,
        client_slots=SLOTS if is_federated else (),
    )


def _settings_of(process: Any, given: changes.Config) -> changes.Config:
    """Returns what can be known of a run that no flags of ours describe."""
    if not isinstance(process, FederatedProcess):
        settings = _announced("process", process)
    else:
        method = process.method
        values = {**method.flags(), "seed": process.seed, "num_clients": process.population_size}
        if not process.draws_cohorts:
            del values["clients_per_round"]
        if process.profiles:
            values["profiles_fingerprint"] = process.profiles.fingerprint
        settings = {name: (plain(value), OnChange.ANNOUNCED) for name, value in values.items()}
        settings |= _announced("client_optimizer", method.client_optimizer)
        settings |= _announced("server_optimizer", method.server_optimizer)
        settings |= arguments_of_own_classes(method)
        settings |= privacy.settings_of(method)
    settings |= given
    return {**settings, **own_flags.to_check({*settings, "model"})}


def _is_ours(process: Any) -> bool:
    return type(process).__module__.startswith("fedtrain.")


def _changeable_part(process: Any) -> Callable[[Any], Any]:
    """Of our processes' states, a user's code gets hold of the method's parts alone."""
    if not _is_ours(process):
        return lambda state: state
    if isinstance(process, FederatedProcess) and _own_classes(process.method):
        return lambda state: (state.algorithm_state, state.aggregator_state)
    return lambda state: None


def _own_classes(method: Method) -> list[tuple[str, Any]]:
    """Returns the user's instances, each with the flag that named it."""
    parts = {flag: getattr(method, flag) for flag in OWN_CLASSES}
    return [
        (flag, part)
        for flag, whole in parts.items()
        for part in (whole.users_parts if isinstance(whole, Chain) else [whole])
        if part is not None and not type(part).__module__.startswith("fedtrain.")
    ]


def arguments_of_own_classes(
    method: Method, saved: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Returns, as settings, those attributes of the user's instances that no flag records."""
    settings: dict[str, Any] = {}
    for flag, instance in _own_classes(method):
        prefixes = own_classes.prefixes_of(type(instance).__name__)
        name = f"{flag}.{prefixes[0][:-1]}" if isinstance(getattr(method, flag), Chain) else flag
        for key, entry in _announced(name, instance, every_attribute=True).items():
            as_flags = [prefix + key.removeprefix(f"{name}.") for prefix in prefixes]
            as_flags = [each for each in as_flags if not is_ours(each)]
            if not any(each in method.other_flags for each in as_flags):
                # The run may have been given the class where it now has an instance.
                before = [saved[each] for each in as_flags if saved and each in saved]
                settings[key] = (*entry, *before[:1])
    return settings


def _announced(name: str, instance: Any, every_attribute: bool = False) -> dict[str, Any]:
    """Returns an object's arguments as settings, named like `algorithm.strength`."""
    found = arguments_of(instance, every_attribute=every_attribute)
    return {f"{name}.{key}": (value, OnChange.ANNOUNCED) for key, value in found.items()}
