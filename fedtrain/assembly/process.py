"""From a method and its settings to a process on a backend and an engine."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fedtrain.algorithms import catalog
from fedtrain.algorithms.attacks.attackers import Attackers
from fedtrain.algorithms.buffered import BufferedProcess
from fedtrain.algorithms.method import Method
from fedtrain.algorithms.round import FederatedProcess
from fedtrain.algorithms.settings import OPTIMIZER_ARGUMENTS
from fedtrain.algorithms.work import Engine
from fedtrain.assembly import config, own_classes
from fedtrain.backends import catalog as backends
from fedtrain.backends.protocol import Backend
from fedtrain.backends.settings import BackendSettings
from fedtrain.backends.trainer import ClientSetup
from fedtrain.compat.tff.support import require_tff
from fedtrain.core import caller, nest
from fedtrain.core.errors import UsageError
from fedtrain.core.machine import share_of_cores
from fedtrain.core.messages import did_you_mean
from fedtrain.core.settings import build, checked_keywords, options_of, takes_flags
from fedtrain.data.clients import Client
from fedtrain.data.profiles import Profiles, load_profiles
from fedtrain.engines.settings import EngineSettings
from fedtrain.engines.threads import ThreadEngine
from fedtrain.models import keras_optimizer
from fedtrain.models.keras_internals import is_keras_2
from fedtrain.optimizers import catalog as optimizers
from fedtrain.optimizers.rules import Optimizer

_OPTIONS = options_of(*catalog.SECTIONS, BackendSettings, EngineSettings)


@takes_flags(_OPTIONS)
@caller.left_as_found(but=caller.IMPORT_PATH)  # An algorithm's file may import in any round.
def create_process(
    model_fn: Callable[[], Any],
    *,
    seed: int = 0,
    num_clients: int | None = None,
    workers: int | None = None,
    **settings: Any,
) -> FederatedProcess:
    """Builds a federated process for `run`, or for a loop of your own. By default it is FedAvg.

    Args:
      model_fn: Returns a new Keras model, compiled with its loss and metrics.
      seed: Decides the initial weights, shuffling, dropout and noise.
      num_clients: The number of all clients. SCAFFOLD, FedDyn and differential privacy need it.
      workers: How many clients train side by side. By default, one for each core.
      **settings: The flags of `fedtrain train` for rounds, optimizers, algorithms, aggregators,
        attacks, samplers, the backend and the engine, such as `server_adam_beta_2=0.99`. They take
        objects as in `train`. `client_optimizer` and `server_optimizer` also take a Keras
        optimizer, and the server `fedtrain.optimizers.FLARS(...)`. That object then gives the
        learning rate.

    Returns:
      A process with `initialize()`, `next(state, clients)` and `close()`. `clients` is the round's
      cohort, as `ArrayClient`s, `(x, y)` pairs or batched `tf.data` datasets. With `sampler` or
      `client_profiles` the process draws its own cohorts, and takes the same list of all clients in
      every round.

    Raises:
      UsageError: A setting is unknown or wrong, or two of them cannot be combined.

    Example:
      >>> process = fedtrain.create_process(compiled_model, client_learning_rate=0.05)
      >>> state, metrics = process.next(process.initialize(), clients)
      >>> state.round_num, metrics["num_finished"]
      (1, 3)
    """
    if not callable(model_fn) or hasattr(model_fn, "trainable_weights"):
        raise UsageError("model_fn must be a function that builds and compiles a Keras model.")
    settings = {**python_defaults(), **settings, "workers": workers or None}
    computing, placing = build(BackendSettings, settings), build(EngineSettings, settings)
    if placing.engine == "tff":
        raise UsageError("fedtrain.run takes TFF's processes as they are. Build one with TFF.")
    if settings.get("dp_target_epsilon") is not None:
        raise UsageError(
            "dp_target_epsilon needs the number of rounds, which a process does not know. Use "
            "fedtrain.train, or give the dp_noise_multiplier that `fedtrain privacy` finds."
        )
    backend = start_backend(computing, placing)
    method = method_of_keywords(settings)
    profiles = load_profiles(path, seed) if (path := method.clock.client_profiles) else None
    engine = open_engine(backend, client_setup(method, model_fn, seed, computing), placing)
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(engine.close)
        has_sampler = settings.get("sampler") is not None
        process = federated_process(engine, method, seed, num_clients, profiles, has_sampler)
        on_failure.pop_all()
    return nest.rebuild(process, {**vars(process), "copies_initial_weights": True})


def python_defaults() -> dict[str, Any]:
    """A program that has put Keras on JAX need not say so again."""
    return {"backend": "jax"} if backends.of_loaded_keras() == "jax" else {}


def start_backend(computing: BackendSettings, placing: EngineSettings) -> Backend:
    if placing.engine == "tff":
        require_tff()
    workers = placing.workers if placing.engine == "local" else None
    backend = backends.start(computing.backend, computing.kernel_threads, workers)
    if placing.engine != "tff" and is_keras_2():
        raise UsageError(
            f"--engine={placing.engine} needs Keras 3, and this environment has Keras 2. "
            "Add --engine=tff, or use the default environment."
        )
    return backend


def client_setup(
    method: Method, model_fn: Callable[[], Any], seed: int, computing: BackendSettings
) -> ClientSetup:
    local, optimizer = method.local_training, method.client_optimizer
    keras_optimizer.name_weights([optimizer, method.server_optimizer], model_fn, seed)
    return ClientSetup(model_fn, local, optimizer, seed, computing.clients_per_block)


def open_engine(
    backend: Backend,
    setup: ClientSetup,
    placing: EngineSettings,
    upcoming: Callable[[int], Sequence[Client]] | None = None,
    fixed_population: Sequence[Client] = (),
) -> Engine:
    """Returns the local or the Ray engine, which needs closing.

    The last two are for `ThreadEngine` and `Trainer.hold`, and only save time.
    """
    if placing.engine == "ray":
        from fedtrain.engines.ray.engine import RayEngine

        return RayEngine(backend, setup, placing.ray_address, placing.workers)
    trainer = backend.trainer(setup)
    if fixed_population:
        trainer.hold(fixed_population)
    # While one thread waits for a GPU, another loads its next block.
    default = 2 * trainer.num_gpus or share_of_cores(backend.kernel_threads or 1)
    return ThreadEngine(trainer, placing.workers or default, upcoming)


def federated_process(
    engine: Engine,
    method: Method,
    seed: int,
    population_size: int | None,
    profiles: Profiles | None = None,
    draws_cohorts: bool = False,
    attackers: Attackers | None = None,
) -> FederatedProcess:
    kind = BufferedProcess if method.clock.buffer_size else FederatedProcess
    draws_cohorts |= method.needs_population
    attackers = attackers or method.attackers(seed)
    return kind(engine, method, seed, population_size, draws_cohorts, profiles, attackers)


def method_of_keywords(
    keywords: Mapping[str, Any],
    adapt: Callable[[Any], tuple[Optimizer, float]] = keras_optimizer.from_object,
) -> Method:
    """Takes flags by name. The algorithm, the sampler and the optimizers may be objects.

    `adapt` returns an optimizer object as an update rule, with its learning rate.
    """
    flags, rules = dict(keywords), {}
    for side in optimizers.SIDES:
        if not isinstance(flags.get(f"{side}_optimizer", ""), str):
            rules[side] = _take_optimizer(flags, side, adapt)
    named = own_classes.named_by(flags)
    others = {name: flags.pop(name) for name in list(flags) if named and config.is_class_flag(name)}
    own = own_classes.make(named, others, config.is_ours, _unknown_keyword)
    flags |= {each.flag: own_classes.as_text(each.flag, flags[each.flag]) for each in named}
    open_ended = [name for name in flags if optimizers.is_argument_flag(name)]
    arguments = [f"{name}={flags.pop(name)}" for name in open_ended]
    flags[OPTIMIZER_ARGUMENTS] = [*flags.get(OPTIMIZER_ARGUMENTS, ()), *arguments]
    return catalog.choose_method(
        checked_keywords(_OPTIONS, flags, "fedtrain.create_process"),
        lambda side: rules.get(side.name) or keras_optimizer.from_settings(side),
        own.instances,
        own.values,
    )


def _unknown_keyword(name: str) -> str:
    return f"fedtrain.create_process has no argument {name!r}.{did_you_mean(name, _OPTIONS)}"


def _take_optimizer(flags: dict[str, Any], side: str, adapt: Callable[[Any], Any]) -> Optimizer:
    """Takes an optimizer object out of `flags`, and leaves its name and its rate there."""
    rule, rate = adapt(flags.pop(f"{side}_optimizer"))
    own = {f"{side}_learning_rate", *(("server_momentum", "max_ratio") if side == "server" else ())}
    for name in flags:
        if name in own or (name.startswith(side) and optimizers.is_argument_flag(name)):
            raise UsageError(f"{side}_optimizer is an object, so set {name} on it, not beside it.")
    flags[f"{side}_learning_rate"] = rate
    if built_in := optimizers.name_of(rule):
        flags[f"{side}_optimizer"] = built_in
    return rule
