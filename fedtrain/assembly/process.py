"""Builds the process that `fedtrain.run` drives, from flags or from Python."""

import dataclasses
from collections.abc import Callable
from typing import Any

from fedtrain.algorithms import catalog as choosing
from fedtrain.algorithms.fedavg import FedAvg
from fedtrain.algorithms.round import FederatedProcess
from fedtrain.algorithms.settings import TrainingSettings
from fedtrain.algorithms.work import ClientSetup, Engine, StatelessOptimizer
from fedtrain.core.errors import UsageError
from fedtrain.core.messages import did_you_mean
from fedtrain.optimizers.catalog import SERVER_OPTIMIZERS, adapt, build_optimizer
from fedtrain.optimizers.flars import FLARS
from fedtrain.optimizers.rules import SGD

_SIDES = ("client", "server")


def create_process(
    model_fn: Callable[[], Any],
    *,
    seed: int = 0,
    num_clients: int | None = None,
    workers: int | None = None,
    **settings: Any,
) -> FederatedProcess:
    """Returns a process for `fedtrain.run` that trains on this machine. By default it is FedAvg.

    Args:
      model_fn: Returns a new Keras model, compiled with its loss and metrics.
      seed: Decides the initial weights, shuffling, dropout and noise.
      num_clients: The size of the population. SCAFFOLD and differential privacy need it.
      workers: Clients trained side by side. By default, the cores this process may use.
      **settings: The round, optimizer, algorithm and aggregator flags of `fedtrain train`, such as
        `client_learning_rate=0.05` or `server_adam_beta_2=0.99`. Besides a name, `algorithm` takes
        a subclass of `fedtrain.FedAvg` or an instance; and an optimizer takes a Keras optimizer,
        or on the server `fedtrain.optimizers.FLARS(...)`, which then gives the learning rate.
    """
    from fedtrain.backends.tensorflow.backend import start_tensorflow
    from fedtrain.engines.threads import LocalEngine

    if not callable(model_fn) or hasattr(model_fn, "trainable_weights"):
        raise UsageError("model_fn must be a function that builds and compiles a Keras model.")
    start_tensorflow()
    optimizers = {side: _take_optimizer(settings, side) for side in _SIDES}
    algorithm = None
    if not isinstance(settings.get("algorithm", ""), str):
        algorithm = choosing.as_algorithm(settings.pop("algorithm"))
    training = _training_settings(settings)
    engine = LocalEngine(client_setup(training, model_fn, seed, optimizers["client"]), workers)
    return build_process(
        training,
        engine,
        seed=seed,
        num_clients=num_clients,
        algorithm=algorithm,
        client_optimizer=optimizers["client"],
        server_optimizer=optimizers["server"],
    )


def client_setup(
    settings: TrainingSettings,
    model_fn: Callable[[], Any],
    seed: int,
    optimizer: StatelessOptimizer | None = None,
) -> ClientSetup:
    """Returns what an engine is built from. `optimizer` replaces the one that settings name."""
    optimizer = optimizer or _optimizer(settings, "client")
    return ClientSetup(
        model_fn=model_fn,
        optimizer=None if optimizer == SGD() else optimizer,
        epochs=settings.client_epochs_per_round,
        batch_size=settings.client_batch_size,
        max_elements=settings.max_elements_per_client,
        clip_norm=settings.client_clip_norm,
        seed=seed,
    )


def build_process(
    settings: TrainingSettings,
    engine: Engine,
    *,
    seed: int,
    num_clients: int | None,
    algorithm: FedAvg | None = None,
    client_optimizer: StatelessOptimizer | None = None,
    server_optimizer: StatelessOptimizer | None = None,
) -> FederatedProcess:
    """Returns the process. The last three replace what settings name; rates come from settings."""
    if algorithm is not None and settings.server_optimizer == "flars":
        raise UsageError("FLARS decides what clients send, so it takes no other algorithm.")
    client_optimizer = client_optimizer or _optimizer(settings, "client")
    return FederatedProcess(
        engine=engine,
        algorithm=algorithm or choosing.build_algorithm(settings, client_optimizer, num_clients),
        chain=choosing.build_chain(settings, num_clients),
        server_optimizer=server_optimizer or _optimizer(settings, "server"),
        client_rate=settings.schedule("client"),
        server_rate=settings.schedule("server"),
        settings=settings,
        seed=seed,
    )


def _optimizer(settings: TrainingSettings, side: str) -> StatelessOptimizer:
    return build_optimizer(side, getattr(settings, f"{side}_optimizer"), settings.arguments(side))


def _take_optimizer(settings: dict[str, Any], side: str) -> StatelessOptimizer | None:
    """Takes an optimizer object out of `settings`, and leaves its rate there."""
    if isinstance(settings.get(f"{side}_optimizer", ""), str):
        return None
    optimizer, rate = adapt(settings.pop(f"{side}_optimizer"))
    own = {f"{side}_learning_rate", *(("server_momentum", "max_ratio") if side == "server" else ())}
    for name in settings:
        if name in own or _is_optimizer_argument(name, side):
            raise UsageError(f"{side}_optimizer is an object, so set {name} on it, not beside it.")
    settings[f"{side}_learning_rate"] = rate
    if isinstance(optimizer, FLARS):
        settings[f"{side}_optimizer"] = "flars"
    return optimizer


def _training_settings(given: dict[str, Any]) -> TrainingSettings:
    names = {
        spelling: field.name
        for field in dataclasses.fields(TrainingSettings)
        for spelling in (field.name, *field.metadata["aliases"])
    }
    values: dict[str, Any] = {}
    arguments = [*given.pop("optimizer_arguments", ())]
    for name, value in given.items():
        if name in names:
            values[names[name]] = value
        elif any(_is_optimizer_argument(name, side) for side in _SIDES):
            arguments.append(f"{name}={value}")
        else:
            raise UsageError(f"create_process has no setting {name}.{did_you_mean(name, names)}")
    return TrainingSettings(**values, optimizer_arguments=tuple(arguments))


def _is_optimizer_argument(name: str, side: str) -> bool:
    return name.startswith(tuple(f"{side}_{optimizer}_" for optimizer in SERVER_OPTIMIZERS))
