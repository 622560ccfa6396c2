"""Puts the parts together for one job: settings, data, model, engine, hooks and the loop.

Whatever can be refused is refused before the loop writes, and if possible before TensorFlow loads.
"""

import contextlib
import dataclasses
import functools
import logging
import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fedtrain.algorithms.checks import check_task
from fedtrain.algorithms.sampling import sample_cohort
from fedtrain.assembly.config import Config
from fedtrain.assembly.hooks import build_hooks
from fedtrain.assembly.run_files import MODEL_FILE, FinalModel, SettingsFiles
from fedtrain.assembly.warm_start import WarmStart
from fedtrain.backends.tensorflow import backend as runtime
from fedtrain.backends.tensorflow import xla_rule as compilation
from fedtrain.checkpoint import changes, reading
from fedtrain.checkpoint.contents import Checkpoint
from fedtrain.checkpoint.errors import ForeignCheckpointError
from fedtrain.cli.assembly import assemble, start_tensorflow_for
from fedtrain.core.errors import UsageError
from fedtrain.core.settings import OnChange
from fedtrain.data.clients import FederatedData
from fedtrain.data.loading import load_data
from fedtrain.hooks.progress import Progress, describe_settings
from fedtrain.loop import rounds as loop
from fedtrain.loop.hook_protocol import Hook
from fedtrain.models import catalog
from fedtrain.models.building import build_model
from fedtrain.models.model_fn import ModelFn, layers_fingerprint

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Objects:
    """What a Python program gives in place of flags."""

    model: Callable[[], Any] | None = None
    hooks: Sequence[Hook] | None = None
    data: Any = None
    test_data: Any = None


def run_training(given: Mapping[str, Any], objects: Objects | None = None) -> Any:
    """Trains with the flags in `given`, from the run's newest checkpoint. Returns the state."""
    started_at, objects = time.monotonic(), objects or Objects()
    config = Config.from_flags(given)
    if config.run.model and not objects.model:
        catalog.check_exists(config.run.model)
        _check_is_not_overwritten(config)
    saved = _newest_checkpoint(config)
    source = _warm_start(config, saved)
    layers = [source.inherited_settings if source else {}, given, {"exp_name": config.name}]
    config = Config.from_flags(*layers)

    data = _load_data(config, objects, saved, source)
    config = Config.from_flags(_defaults_for(data, config), *layers)
    check_task(config.training, data.task)
    settings = {
        **config.to_check(saved.config if saved else {}),
        "data_fingerprint": (data.fingerprint, OnChange.NEEDS_NEW_RUN),
    }
    if from_python := [name for name, value in vars(objects).items() if value is not None]:
        settings["from_python"] = (from_python, OnChange.FREE)
    if saved:
        changes.check_settings(saved, settings, config.checkpoints.allow_config_change)
    saved = None  # It holds a whole state, which the loop reads again under the lock.
    seed, cohort_size = config.run.seed, config.training.clients_per_round
    cohort_fn = functools.partial(sample_cohort, data.train, cohort_size, seed)
    cohort_fn(1)
    model_fn = ModelFn(objects.model or str(config.run.model), data.task)

    start_tensorflow_for(config.engine)
    model = build_model(model_fn, seed)
    if config.run.model not in catalog.BUILT_IN:
        settings["model_fingerprint"] = (layers_fingerprint(model), OnChange.NEEDS_NEW_RUN)
    _log.info("%s", describe_settings(config, given, model))
    hooks, views = build_hooks(
        config.hooks,
        data=data,
        model_fn=model_fn,
        training=config.training,
        seed=seed,
        total_rounds=config.run.total_rounds,
        workers=config.engine.workers if config.engine.engine == "local" else None,
        extra_hooks=tuple(objects.hooks or ()),
    )
    with contextlib.ExitStack() as stack:
        process, client_datasets_fn = assemble(config, data, model_fn, cohort_fn, stack)
        return loop.run(
            process,
            client_datasets_fn,
            config.run.total_rounds,
            config.folder,
            hooks=hooks,
            config=settings,
            assets=dict(data.assets),
            environment={**runtime.describe(), "client_step": _kind_of_step(config, model)},
            views=[SettingsFiles(), *views, Progress(), FinalModel(model)],
            warm_start=functools.partial(source.apply, model_fn=model_fn) if source else None,
            started_at=started_at,
            **dataclasses.asdict(config.checkpoints),
        )


def _kind_of_step(config: Config, model: Any) -> str:
    if config.engine.engine == "tff":
        return "TFF"
    return "XLA" if compilation.uses_xla(model, config.training.client_batch_size) else "graph"


def _check_is_not_overwritten(config: Config) -> None:
    if config.values()["model"] == os.path.abspath(config.folder.location(MODEL_FILE)):
        raise UsageError(
            f"--model={config.run.model} is where this run would write its own model. "
            "Choose another --exp_name."
        )


def _newest_checkpoint(config: Config) -> Checkpoint | None:
    try:
        return reading.find_checkpoint(config.folder, prefix=config.checkpoints.checkpoint_prefix)
    except ForeignCheckpointError:  # The loop reads it, or says why it cannot.
        return None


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
    def load(assets: Any) -> FederatedData:
        return load_data(
            config.data,
            model=config.run.model or "",
            seed=config.run.seed,
            assets=assets,
            data=objects.data,
            test_data=objects.test_data,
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
        changes.check_settings(saved, {"data_fingerprint": fingerprint}, allow_change=True)
        raise


def _defaults_for(data: FederatedData, config: Config) -> dict[str, Any]:
    return {
        "model": config.run.model or catalog.default_for(data.task),
        "clients_per_round": min(config.training.clients_per_round, len(data.train)),
    }
