"""The process behind the 2019 loop, made from its model and optimizer functions."""

from collections.abc import Callable
from typing import Any

from fedtrain.algorithms.round import FederatedProcess
from fedtrain.assembly.process import create_process, method_of_keywords, python_defaults
from fedtrain.backends import catalog as backends
from fedtrain.backends.trainer import ClientSetup
from fedtrain.core.errors import UsageError
from fedtrain.engines.threads import ThreadEngine
from fedtrain.models import building
from fedtrain.models.keras_internals import is_keras_2

_TFF_CLIENT_RATE = 0.01  # The default of both Keras's SGD and TFF's.


def build_legacy_process(
    model_fn: Any, server_optimizer_fn: Any, client_optimizer_fn: Any, seed: int
) -> FederatedProcess:
    """Returns the process, which needs closing."""
    if hasattr(model_fn, "trainable_variables"):
        raise UsageError("model_fn must be a function that builds a new model on each call.")
    backends.start(python_defaults().get("backend", "tensorflow"))
    server, client = _made(server_optimizer_fn), _made(client_optimizer_fn)
    if is_keras_2():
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
    from fedtrain.compat.tff.trainer import TffModelTrainer

    model = building.call_seeded(lambda: _made(model_fn), seed)
    if isinstance(model, tff.learning.models.FunctionalModel):
        model = variable_model(model)
    if isinstance(model, tff.learning.models.VariableModel):
        client = client or tff.learning.optimizers.build_sgdm(_TFF_CLIENT_RATE)
    optimizers = {"client_optimizer": client or _optimizer_of(model), "server_optimizer": server}
    method = method_of_keywords(optimizers, adapt)
    setup = ClientSetup(lambda: model, optimizer=method.client_optimizer, seed=seed)
    return FederatedProcess(ThreadEngine(TffModelTrainer(setup), workers=1), method, seed)
