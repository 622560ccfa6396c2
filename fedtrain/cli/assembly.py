"""From settings to a process on the chosen engine."""

import contextlib
from typing import Any

from fedtrain.algorithms import baselines
from fedtrain.assembly import process
from fedtrain.assembly.config import Config
from fedtrain.backends.tensorflow import backend as runtime
from fedtrain.compat.tff import support as tff_support
from fedtrain.core.errors import UsageError
from fedtrain.data.clients import FederatedData
from fedtrain.engines.settings import EngineSettings
from fedtrain.models.building import is_keras_2
from fedtrain.models.model_fn import ModelFn


def start_tensorflow_for(settings: EngineSettings) -> None:
    if settings.engine == "tff":
        tff_support.require_tff()
    workers = settings.workers if settings.engine == "local" else None
    runtime.start_tensorflow(settings.kernel_threads, workers)
    if settings.engine != "tff" and is_keras_2():
        raise UsageError(
            f"--engine={settings.engine} needs Keras 3, and this environment has Keras 2. "
            "Add --engine=tff, or use the default environment."
        )


def assemble(
    config: Config,
    data: FederatedData,
    model_fn: ModelFn,
    cohort_fn: baselines.CohortFn,
    stack: contextlib.ExitStack,
) -> tuple[Any, baselines.CohortFn]:
    """Returns the process and its `client_datasets_fn`. The engine is closed with `stack`."""
    training, seed, workers = config.training, config.run.seed, config.engine.workers
    built: Any
    if config.engine.engine == "tff":
        from fedtrain.compat.tff.process import build_tff_process

        built = build_tff_process(training, model_fn, data.train, seed=seed, workers=workers)
        stack.callback(built.close)
        return built, cohort_fn

    setup = process.client_setup(training, model_fn, seed)
    engine: Any
    if config.engine.engine == "ray":
        from fedtrain.engines.ray.engine import RayEngine

        engine = RayEngine(setup, config.engine.ray_address, workers)
    else:
        from fedtrain.engines.threads import LocalEngine

        engine = LocalEngine(setup, workers)
    stack.callback(engine.close)
    if (baseline := config.hooks.baseline) == "none":
        built = process.build_process(training, engine, seed=seed, num_clients=len(data.train))
    else:
        built, cohort_fn = baselines.build_baseline(
            baseline, training, engine, data, cohort_fn, seed=seed
        )
    if config.engine.engine == "ray" and (cohort := cohort_fn(1)):
        engine.start_workers(cohort)
    return built, cohort_fn
