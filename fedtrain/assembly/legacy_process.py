"""The process behind the 2019 loop, made from its model and optimizer functions."""

from collections.abc import Callable
from typing import Any

from fedtrain.algorithms.round import FederatedProcess
from fedtrain.algorithms.settings import TrainingSettings
from fedtrain.assembly.process import build_process, create_process
from fedtrain.backends.tensorflow import backend as runtime
from fedtrain.core.errors import UsageError
from fedtrain.core.randomness import derive_seed
from fedtrain.models import building
from fedtrain.optimizers import FLARS

_TFF_CLIENT_RATE = 0.01  # The default of both Keras's SGD and TFF's.


def build_legacy_process(
    model_fn: Any, server_optimizer_fn: Any, client_optimizer_fn: Any, seed: int
) -> FederatedProcess:
    """Returns the process, which needs closing."""
    if hasattr(model_fn, "trainable_variables"):
        raise UsageError("model_fn must be a function that builds a new model on each call.")
    runtime.start_tensorflow()
    server, client = _made(server_optimizer_fn), _made(client_optimizer_fn)
    if building.is_keras_2():
        return _beside_tff(model_fn, server, client, seed)
    client = client or _optimizer_of(building.build_model(model_fn, seed))
    return create_process(model_fn, seed=seed, client_optimizer=client, server_optimizer=server)


def _made(maker: Callable[[], Any] | Any) -> Any:
    """TFF itself takes optimizers and functional models, and no longer functions that make them."""
    return maker() if callable(maker) else maker


def _optimizer_of(model: Any) -> Any:
    if getattr(model, "optimizer", None) is None:
        raise UsageError(
            "model_fn must return a compiled model, whose optimizer, loss and metrics are the "
            "clients'. Add model.compile(optimizer=..., loss=..., metrics=[...])."
        )
    return model.optimizer


def _beside_tff(model_fn: Any, server: Any, client: Any, seed: int) -> FederatedProcess:
    from fedtrain.compat.tff.process import start_tff

    tff = start_tff()
    from fedtrain.compat.tff.model import variable_model
    from fedtrain.compat.tff.optimizers import adapt
    from fedtrain.compat.tff.trainer import ModelEngine

    model = _built(model_fn, seed)
    if isinstance(model, tff.learning.models.FunctionalModel):
        model = variable_model(model)
    if isinstance(model, tff.learning.models.VariableModel):
        client = client or tff.learning.optimizers.build_sgdm(_TFF_CLIENT_RATE)
    client, client_rate = adapt(client or _optimizer_of(model))
    is_flars = isinstance(server, FLARS)
    server, server_rate = (server, server.learning_rate) if is_flars else adapt(server)
    settings = TrainingSettings(
        client_learning_rate=client_rate,
        server_learning_rate=server_rate,
        server_optimizer="flars" if is_flars else "sgd",
    )
    engine = ModelEngine(model, client, seed)
    return build_process(settings, engine, seed=seed, num_clients=None, server_optimizer=server)


def _built(model_fn: Any, seed: int) -> Any:
    """Builds a model of any kind as `build_model` does a Keras one: seeded and named afresh."""
    import keras

    keras.backend.reset_uids()
    keras.utils.set_random_seed(derive_seed(seed, purpose="initial weights") % 2**32)
    return _made(model_fn)
