import pytest

from fedtrain.algorithms.work import ClientWork
from fedtrain.assembly.process import client_setup, federated_process, method_of_keywords
from fedtrain.backends.settings import BackendSettings
from fedtrain.engines.threads import ThreadEngine
from tests.algorithms.problem import network
from tests.support import BACKEND


@pytest.fixture(scope="session")
def make_process(backend):
    """Builds processes from flags. Those whose clients train alike share their compiled code.

    On JAX, clients train in traced blocks of four unless the test says otherwise.
    """
    trainers, engines = {}, {}

    def make(
        own_algorithm=None,
        workers=2,
        num_clients=10,
        seed=0,
        clients_per_block=4,
        model=network,
        **flags,
    ):
        method = method_of_keywords(flags | ({"algorithm": own_algorithm} if own_algorithm else {}))
        setup = client_setup(method, model, 0, BackendSettings(backend.name, clients_per_block))
        key = (
            model,
            setup.local,
            setup.clients_per_block,
            method.client.optimizer,
            str(method.client.arguments),
        )
        if key not in trainers:
            trainers[key] = backend.trainer(setup)
        if (key, workers) not in engines:
            engines[key, workers] = ThreadEngine(trainers[key], workers)
        return federated_process(engines[key, workers], method, seed, num_clients)

    yield make
    for engine in engines.values():
        engine.close()


@pytest.fixture(params=["traced", "untraced"] if BACKEND == "jax" else ["untraced"])
def either_way(request, monkeypatch):
    """Runs a test in traced blocks too, where the backend has them."""
    if request.param == "untraced":
        monkeypatch.setattr(ClientWork, "untraceable", ["The method"])
