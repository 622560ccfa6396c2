"""Puts the parts together for one job: settings, data, model, engine, hooks and the loop.

Whatever can be refused is refused before the loop writes, and if possible before a backend loads.
"""

import contextlib
import dataclasses
import functools
import logging
import time
from collections.abc import Callable, Mapping
from typing import Any

from fedtrain.algorithms import baselines
from fedtrain.algorithms.attacks.attackers import Attackers
from fedtrain.algorithms.population import Population
from fedtrain.algorithms.sampling import sample_cohort
from fedtrain.assembly import devices, own_flags, privacy, process
from fedtrain.assembly.config import Config
from fedtrain.assembly.hooks import build_hooks
from fedtrain.assembly.preparation import Objects, prepare, with_model_arguments
from fedtrain.assembly.run import run
from fedtrain.assembly.run_files import FinalModel, SettingsFiles, describe_settings
from fedtrain.assembly.warm_start import WarmStart
from fedtrain.backends.protocol import Backend
from fedtrain.checkpoint import reading
from fedtrain.checkpoint.contents import Checkpoint
from fedtrain.compat.tff.process import build_tff_process
from fedtrain.core.settings import OnChange, values_of
from fedtrain.core.state import ServerState
from fedtrain.data.clients import FederatedData
from fedtrain.data.profiles import Profiles, load_profiles
from fedtrain.engines.ray.engine import RayEngine
from fedtrain.hooks.progress import Progress
from fedtrain.models import catalog
from fedtrain.models.building import build_model
from fedtrain.models.constant import constant_weights
from fedtrain.models.model_fn import ModelFn, layers_fingerprint

_log = logging.getLogger(__name__)


def run_training(given: Mapping[str, Any], objects: Objects | None = None) -> Any:
    """Trains with the flags in `given`, from the run's newest checkpoint. Returns the state."""
    started_at, objects = time.monotonic(), objects or Objects()
    config = Config.from_flags(given)
    folder = config.folder  # Before any code of the user's can change the working directory.
    prefix = reading.prefix_in_use(folder, config.checkpoints.checkpoint_prefix)
    given = {**given, "checkpoint_prefix": prefix}
    config, data, settings, ahead, source = prepare(given, objects)
    seed, cohort_size = config.run.seed, config.method.round.clients_per_round
    cohort_fn = functools.partial(sample_cohort, data.train, cohort_size, seed)
    if profiles := _profiles(config):
        settings["profiles_fingerprint"] = (profiles.fingerprint, OnChange.NEEDS_CONSENT)
    config.method.check_profiles(profiles)
    Population(data.train, config.method, profiles)  # For its checks, before a backend loads.
    attackers = config.method.attackers(seed, data.train)
    if plan := _privacy_plan(config, data, ahead.checkpoint, source):
        config = dataclasses.replace(config, method=plan.applied_to(config.method))
        settings |= privacy.settings_of(config.method)
    saved = ahead.checkpoint.config if ahead.checkpoint else {}
    model_fn = ModelFn(objects.model or settings["model"][0], data.task)

    backend = process.start_backend(config.backend, config.engine)
    model_fn = with_model_arguments(model_fn, config, settings, saved)
    settings |= own_flags.to_check(settings, saved)
    model = build_model(model_fn, seed, backend.borrow)
    if config.run.model not in catalog.BUILT_IN:
        settings["model_fingerprint"] = (layers_fingerprint(model), OnChange.NEEDS_NEW_RUN)
    config = devices.with_block_width(config, backend, model, saved)
    settings["clients_per_block"] = config.to_check(saved)["clients_per_block"]
    _log.info("%s", describe_settings(config, given, settings, model))
    devices.announce(config, backend)
    is_shared = _one_model_serves_all(config)
    shared_fn = (lambda: model) if is_shared else model_fn
    final_model = FinalModel(model, backend.borrow if is_shared and not backend.gpus else None)
    hooks, views = build_hooks(config, backend, data, shared_fn, objects.hooks or (), attackers)
    with contextlib.ExitStack() as stack:
        built, client_datasets_fn = _process(
            config, backend, data, shared_fn, cohort_fn, profiles, attackers, stack
        )
        return run(
            built,
            client_datasets_fn,
            config.run.total_rounds,
            folder,
            hooks=hooks,
            config=settings,
            assets=dict(data.assets),
            environment=_environment(config, backend, model),
            views=[SettingsFiles(), *views, Progress(), final_model],
            warm_start=functools.partial(_begin_from, source, model_fn, plan) if source else None,
            started_at=started_at,
            read_ahead=ahead,
            **values_of(config.checkpoints),
        )


def _one_model_serves_all(config: Config) -> bool:
    """Training only traces a model, so evaluation and the final save can put weights in it.

    Other engines' workers build their own, JAX's code for training would slow evaluation, and the
    majority baseline overwrites a model's weights to begin with.
    """
    is_local = config.engine.engine == "local" and config.backend.backend == "tensorflow"
    return is_local and config.run.baseline != "majority"


def _profiles(config: Config) -> Profiles | None:
    if not (given := config.method.clock.client_profiles):
        return None
    return load_profiles(given, config.run.seed, config.data.decimal_mark, config.data.encoding)


def _privacy_plan(
    config: Config, data: FederatedData, saved: Checkpoint | None, source: WarmStart | None
) -> privacy.Plan | None:
    """Finds or recalls a private run's multiplier, and refuses rounds that it cannot account."""
    start = saved or (source.foreseen if source else None)
    start = start if start and isinstance(start.state, ServerState) else None
    plan = privacy.plan_of(config.method, len(data.train), config.run.total_rounds, start)
    if not plan or config.run.baseline != "none":
        return None
    plan = plan.settled(saved.config.get(privacy.FOUND_MULTIPLIER) if saved else None)
    return dataclasses.replace(plan, start=None)  # It holds a whole state.


def _begin_from(
    source: WarmStart, model_fn: ModelFn, plan: privacy.Plan | None, fresh: Checkpoint
) -> Checkpoint:
    begun = source.apply(fresh, model_fn)
    return plan.checked_fork(begun) if plan else begun


def _process(
    config: Config,
    backend: Backend,
    data: FederatedData,
    model_fn: Callable[[], Any],
    cohort_fn: baselines.CohortFn,
    profiles: Profiles | None,
    attackers: Attackers | None,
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
    engine = process.open_engine(
        backend, setup, placing, *devices.foresight(config, data, cohort_fn)
    )
    stack.callback(engine.close)
    if config.run.baseline == "none":
        built = process.federated_process(
            engine, method, seed, len(data.train), profiles, attackers=attackers
        )
    else:
        built, cohort_fn = baselines.build_baseline(
            config.run.baseline,
            method.client.rate,
            engine,
            data,
            cohort_fn,
            seed=seed,
            constant_weights=functools.partial(constant_weights, model_fn, seed, data.train),
        )
    if isinstance(engine, RayEngine) and (cohort := cohort_fn(1)):
        engine.start_workers(cohort)
    return built, (lambda round_num: data.train) if method.needs_population else cohort_fn


def _environment(config: Config, backend: Backend, model: Any) -> dict[str, str]:
    if config.engine.engine == "tff":
        return {**backend.describe(), "client_step": "TFF"}
    batch_size = config.method.local_training.batch_size
    return {**backend.describe(), **backend.describe_step(model, batch_size)}
