"""Works out a job's settings and data from its flags, and checks them against its checkpoint."""

import dataclasses
import functools
import logging
import os
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

from fedtrain.assembly import own_classes, process
from fedtrain.assembly.asking import ask_model
from fedtrain.assembly.config import (
    CLASS_FLAGS_GIVEN,
    MODEL_FLAGS_GIVEN,
    OPTIONS,
    Config,
    is_ours,
    unknown_flag,
)
from fedtrain.assembly.run import arguments_of_own_classes
from fedtrain.assembly.run_files import MODEL_FILE
from fedtrain.assembly.warm_start import WarmStart
from fedtrain.checkpoint import changes, reading
from fedtrain.checkpoint.contents import Checkpoint
from fedtrain.checkpoint.errors import IncompatibleCheckpointError
from fedtrain.checkpoint.settings import WarmStartSettings
from fedtrain.core.arguments import plain
from fedtrain.core.errors import UsageError
from fedtrain.core.settings import OnChange, options_of
from fedtrain.data.clients import FederatedData
from fedtrain.data.loading import load_data
from fedtrain.loop.hook_protocol import Hook
from fedtrain.models import arguments, catalog
from fedtrain.models.model_fn import ModelFn

ENCODING_ADVICE = (
    "If this is the same text file, and it is not UTF-8, its encoding may now be guessed "
    "otherwise. Add --encoding=cp1252, or the encoding that the run's first warning named."
)

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Objects:
    """What a Python program gives in place of flags."""

    model: Callable[[], Any] | None = None
    hooks: Sequence[Hook] | None = None
    data: Any = None
    test_data: Any = None
    parts: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # See `OWN_CLASSES`.

    @property
    def names(self) -> list[str]:
        given = [name for name, value in vars(self).items() if value is not None]
        return [name for name in (*given, *self.parts) if name != "parts"]


def prepare(
    given: Mapping[str, Any], objects: Objects
) -> tuple[Config, FederatedData, dict[str, Any], reading.ReadAhead, WarmStart | None]:
    """Returns the whole config, the data, its settings, and any checkpoint and warm start.

    The flags alone say where the run is. A warm start and the data then give further defaults.
    """
    config = Config.from_flags(given)
    if config.run.model and not objects.model:
        catalog.check_exists(config.run.model)
        _check_is_not_overwritten(config)
    prefixes = own_classes.prefixes_in(config.method.flags())
    if not all(name.startswith(prefixes) for name in config.class_flags):
        _own_instances(config, objects)  # Refuses a misspelt flag before the data can miss it.
    ahead = reading.ReadAhead(config.folder, config.checkpoints.checkpoint_prefix)
    saved = ahead.checkpoint
    source = _warm_start(config, saved)
    data = _load_data(config, objects, saved, source)
    own = _own_instances(config, objects)
    config = Config.from_flags(
        _defaults_for(data, config),
        source.inherited_settings if source else {},
        {**given, "exp_name": config.name},
        own=own,
    )
    config.method.check_task(data.task)
    settings = {
        **config.to_check(saved.config if saved else {}),
        "data_fingerprint": (data.fingerprint, OnChange.NEEDS_NEW_RUN),
    }
    if objects.names:
        settings["from_python"] = (objects.names, OnChange.FREE)
    settings |= _class_settings(config, own, saved.config if saved else {})
    if saved:
        _check_settings(saved, settings, config.checkpoints.allow_config_change)
        settings |= _origin(saved, settings)
    return config, data, settings, ahead, source


def with_model_arguments(
    model_fn: ModelFn, config: Config, settings: dict[str, Any], saved: Mapping[str, Any]
) -> ModelFn:
    """Gives the model its `--model_<argument>` flags, and adds all of them to `settings`."""
    defaults = model_fn.defaults()
    given = arguments.parse(config.model_flags, defaults, str(config.run.model))
    for flag, default in defaults.items():
        on_change = _on_change(flag, given, saved.get(MODEL_FLAGS_GIVEN, ()))
        settings[flag] = (plain(given.get(flag, default)), on_change, plain(default))
    settings[MODEL_FLAGS_GIVEN] = (list(given), OnChange.FREE)
    return dataclasses.replace(model_fn, arguments=given)


def _class_settings(
    config: Config, own: own_classes.Made, saved: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns the flags of the user's classes, and the other attributes of their instances."""
    before = dict(own.defaults)
    for named in own_classes.named_by(config.method.flags(), from_python=True):
        # The run may have been given an instance, whose attributes it recorded.
        start = f"{named.flag}."
        found = {key.removeprefix(start): saved[key] for key in saved if key.startswith(start)}
        before |= {prefix + key: v for prefix in named.prefixes for key, v in found.items()}
    settings: dict[str, Any] = {}
    for flag, value in own.values.items():
        on_change = _on_change(flag, config.class_flags, saved.get(CLASS_FLAGS_GIVEN, ()))
        settings[flag] = (value, on_change, before.get(flag, value))
    if config.class_flags:
        settings[CLASS_FLAGS_GIVEN] = (list(config.class_flags), OnChange.FREE)
    return settings | arguments_of_own_classes(config.method, saved)


def _on_change(flag: str, given: Container[str], given_before: Container[str]) -> OnChange:
    """A default that was edited in the user's code is no flag that could be taken back."""
    return OnChange.NEEDS_CONSENT if flag in given or flag in given_before else OnChange.ANNOUNCED


def _origin(saved: Checkpoint, settings: Mapping[str, Any]) -> dict[str, Any]:
    """A run that has begun keeps the record of what it began from."""
    now, then = settings["init_from"][0], saved.config.get("init_from")
    if now and now != then:
        _log.warning(
            "--init_from=%s is ignored, because this run has already begun, from %s. To begin "
            "from it, choose another --exp_name.",
            *(now, then or "new weights"),
        )
    names = [name for name in options_of(WarmStartSettings) if name in saved.config]
    return {name: (saved.config[name], OnChange.FREE) for name in names}


def _own_instances(config: Config, objects: Objects) -> own_classes.Made:
    named = own_classes.named_by({**config.method.flags(), **objects.parts})
    if any(isinstance(each.given, str) for each in named):
        process.start_backend(config.backend, config.engine)  # The file may import Keras.
    return own_classes.make(
        named, config.class_flags, is_ours, lambda name: str(unknown_flag(name, OPTIONS))
    )


def _check_settings(saved: Checkpoint, settings: changes.Config, allow_change: bool) -> None:
    try:
        changes.check_settings(saved, settings, allow_change)
    except IncompatibleCheckpointError as error:
        # A run without this setting is from before the present way of guessing encodings.
        if "encoding" not in saved.config and "data_fingerprint:" in str(error):
            raise IncompatibleCheckpointError(f"{error}\n{ENCODING_ADVICE}") from None
        raise


def _check_is_not_overwritten(config: Config) -> None:
    if config.values()["model"] == os.path.abspath(config.folder.location(MODEL_FILE)):
        raise UsageError(
            f"--model={config.run.model} is where this run would write its own model. "
            "Choose another --exp_name."
        )


def _warm_start(config: Config, saved: Checkpoint | None) -> WarmStart | None:
    settings = config.warm_start
    if settings.init_from and not saved:
        return WarmStart(settings)
    if saved and settings.init_keep:  # The source may be gone, but the run has what it inherited.
        return WarmStart(dataclasses.replace(settings, init_from=saved.path))
    return None


def _load_data(
    config: Config, objects: Objects, saved: Checkpoint | None, source: WarmStart | None
) -> FederatedData:
    """A run that has begun follows its encoders, and does not ask the model again."""

    def load(assets: Any) -> FederatedData:
        return load_data(
            config.data,
            model=config.run.model or "",
            seed=config.run.seed,
            assets=assets,
            data=objects.data,
            test_data=objects.test_data,
            signature_fn=None if saved else functools.partial(ask_model, config, objects.model),
        )

    if not saved:
        return load(source and source.assets)
    try:
        return load(saved.assets)
    except UsageError:
        # Most likely these are another run's data or flags, which is then the thing to say.
        now = config.to_check(saved.config)
        relevant = {name: now[name] for name in vars(config.data)}
        changes.check_settings(saved, relevant, allow_change=True)
        fingerprint = (load(None).fingerprint, OnChange.NEEDS_NEW_RUN)
        _check_settings(saved, {"data_fingerprint": fingerprint}, allow_change=True)
        raise


def _defaults_for(data: FederatedData, config: Config) -> dict[str, Any]:
    return {
        "model": config.run.model or catalog.default_for(data.task),
        "clients_per_round": min(config.method.round.clients_per_round, len(data.train)),
    }
