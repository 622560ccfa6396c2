"""Puts the parts together for one job: settings, data, model, engine, hooks and the loop.

Whatever can be refused is refused before the loop writes, and if possible before a backend loads.
"""

import contextlib
import dataclasses
import functools
import logging
import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fedtrain.algorithms import baselines
from fedtrain.algorithms.catalog import as_algorithm, load_algorithm
from fedtrain.algorithms.fedavg import FedAvg
from fedtrain.algorithms.sampling import sample_cohort
from fedtrain.assembly import process
from fedtrain.assembly.config import OPTIONS, Config, merge
from fedtrain.assembly.hooks import build_hooks
from fedtrain.assembly.run import run
from fedtrain.assembly.run_files import MODEL_FILE, FinalModel, SettingsFiles, describe_settings
from fedtrain.assembly.warm_start import WarmStart
from fedtrain.backends.protocol import Backend
from fedtrain.checkpoint import changes, reading
from fedtrain.checkpoint.contents import Checkpoint
from fedtrain.checkpoint.errors import ForeignCheckpointError, IncompatibleCheckpointError
from fedtrain.compat.tff.process import build_tff_process
from fedtrain.core import caller
from fedtrain.core.console import logging_to_console
from fedtrain.core.errors import UsageError
from fedtrain.core.settings import OnChange, takes_flags, values_of
from fedtrain.core.state import ServerState
from fedtrain.data.clients import FederatedData
from fedtrain.data.loading import load_data
from fedtrain.engines.ray.engine import RayEngine
from fedtrain.hooks.progress import Progress
from fedtrain.loop.hook_protocol import Hook
from fedtrain.models import catalog
from fedtrain.models.building import build_model
from fedtrain.models.model_fn import ModelFn, layers_fingerprint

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
    algorithm: Any = None


@takes_flags(OPTIONS)
@caller.left_as_found()
def train(**settings: Any) -> ServerState:
    """Does what `fedtrain train` does, resuming included, and returns the last state.

    Args:
      **settings: The flags, by name. Besides text, `model` takes a function that builds a Keras
        model; `algorithm` a subclass of `fedtrain.FedAvg` or an instance; `hooks` a list of hooks;
        and `data` and `test_data` whatever `fedtrain.federated_data` does, such as a DataFrame or
        arrays. Without `backend`, a Keras that is already on JAX decides.

    Example:
      >>> state = fedtrain.train(data="digits", model="linear", total_rounds=3, exp_name="first")
      >>> state.round_num
      3
    """
    objects: dict[str, Any] = {}
    for name in ("model", "algorithm", "data", "test_data"):
        value = settings.get(name)
        if value is not None and not isinstance(value, str | os.PathLike):
            objects[name], settings[name] = value, process.FROM_PYTHON
    if "model" in objects:
        settings["model"] += f":{getattr(objects['model'], '__name__', 'model')}"
    if "algorithm" in objects:
        settings["algorithm"] = process.reference_to(objects["algorithm"])
    hooks = settings.get("hooks") or ()
    if callable(hooks):
        raise UsageError("`hooks` must be a list. Write hooks=[my_hook].")
    if not isinstance(hooks, str):
        objects["hooks"] = [hook for hook in hooks if not isinstance(hook, str)] or None
        settings["hooks"] = [hook for hook in hooks if isinstance(hook, str)]
    logger = logging.getLogger("fedtrain")
    is_configured = logger.level or logger.isEnabledFor(logging.INFO)
    with contextlib.nullcontext() if is_configured else logging_to_console():
        return run_training(merge(process.python_defaults(), settings), Objects(**objects))


def run_training(given: Mapping[str, Any], objects: Objects | None = None) -> Any:
    """Trains with the flags in `given`, from the run's newest checkpoint. Returns the state."""
    started_at, objects = time.monotonic(), objects or Objects()
    config, data, settings, source = _prepare(given, objects)
    seed, cohort_size = config.run.seed, config.method.round.clients_per_round
    cohort_fn = functools.partial(sample_cohort, data.train, cohort_size, seed)
    cohort_fn(1)
    model_fn = ModelFn(objects.model or str(config.run.model), data.task)

    backend = process.start_backend(config.backend, config.engine)
    model = build_model(model_fn, seed)
    if config.run.model not in catalog.BUILT_IN:
        settings["model_fingerprint"] = (layers_fingerprint(model), OnChange.NEEDS_NEW_RUN)
    _log.info("%s", describe_settings(config, given, model))
    hooks, views = build_hooks(config, backend, data, model_fn, objects.hooks or ())
    with contextlib.ExitStack() as stack:
        built, client_datasets_fn = _process(config, backend, data, model_fn, cohort_fn, stack)
        return run(
            built,
            client_datasets_fn,
            config.run.total_rounds,
            config.folder,
            hooks=hooks,
            config=settings,
            assets=dict(data.assets),
            environment=_environment(config, backend, model),
            views=[SettingsFiles(), *views, Progress(), FinalModel(model)],
            warm_start=functools.partial(source.apply, model_fn=model_fn) if source else None,
            started_at=started_at,
            **values_of(config.checkpoints),
        )


def _prepare(
    given: Mapping[str, Any], objects: Objects
) -> tuple[Config, FederatedData, dict[str, Any], WarmStart | None]:
    """Returns the whole config, the data, the settings to check on resume, and any warm start.

    The flags alone say where the run is. A warm start and the data then give further defaults.
    """
    config = Config.from_flags(given)
    if config.run.model and not objects.model:
        catalog.check_exists(config.run.model)
        _check_is_not_overwritten(config)
    saved = _newest_checkpoint(config)
    source = _warm_start(config, saved)
    data = _load_data(config, objects, saved, source)
    config = Config.from_flags(
        _defaults_for(data, config),
        source.inherited_settings if source else {},
        {**given, "exp_name": config.name},
        algorithm=_own_algorithm(config, objects),
    )
    config.method.check_task(data.task)
    settings = {
        **config.to_check(saved.config if saved else {}),
        "data_fingerprint": (data.fingerprint, OnChange.NEEDS_NEW_RUN),
    }
    if from_python := [name for name, value in vars(objects).items() if value is not None]:
        settings["from_python"] = (from_python, OnChange.FREE)
    if saved:
        _check_settings(saved, settings, config.checkpoints.allow_config_change)
    return config, data, settings, source


def _own_algorithm(config: Config, objects: Objects) -> FedAvg | None:
    if objects.algorithm is not None:
        return as_algorithm(objects.algorithm)
    if not process.names_a_file(reference := config.method.flags()["algorithm"]):
        return None
    process.start_backend(config.backend, config.engine)  # The file may import Keras.
    return load_algorithm(reference)


def _process(
    config: Config,
    backend: Backend,
    data: FederatedData,
    model_fn: ModelFn,
    cohort_fn: baselines.CohortFn,
    stack: contextlib.ExitStack,
) -> tuple[Any, baselines.CohortFn]:
    """Returns the process and its `client_datasets_fn`. The engine is closed with `stack`."""
    method, seed, placing = config.method, config.run.seed, config.engine
    if placing.engine == "tff":
        tff_process = build_tff_process(
            method, model_fn, data.train, seed=seed, workers=placing.workers
        )
        return tff_process, cohort_fn
    setup = process.client_setup(method, model_fn, seed, config.backend)
    engine = stack.enter_context(contextlib.closing(process.open_engine(backend, setup, placing)))
    if config.run.baseline == "none":
        built = process.federated_process(engine, method, seed, len(data.train))
    else:
        built, cohort_fn = baselines.build_baseline(
            config.run.baseline, method.client.rate, engine, data, cohort_fn, seed=seed
        )
    if isinstance(engine, RayEngine) and (cohort := cohort_fn(1)):
        engine.start_workers(cohort)
    return built, cohort_fn


def _environment(config: Config, backend: Backend, model: Any) -> dict[str, str]:
    if config.engine.engine == "tff":
        return {**backend.describe(), "client_step": "TFF"}
    batch_size = config.method.local_training.batch_size
    return {**backend.describe(), **backend.describe_step(model, batch_size)}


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
        _check_settings(saved, {"data_fingerprint": fingerprint}, allow_change=True)
        raise


def _defaults_for(data: FederatedData, config: Config) -> dict[str, Any]:
    return {
        "model": config.run.model or catalog.default_for(data.task),
        "clients_per_round": min(config.method.round.clients_per_round, len(data.train)),
    }
