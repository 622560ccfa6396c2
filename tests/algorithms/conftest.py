import pytest

from fedtrain.algorithms.settings import TrainingSettings
from fedtrain.assembly.process import build_process, client_setup
from tests.algorithms.problem import network


@pytest.fixture(scope="session")
def make_process(tensorflow):
    """Builds processes from settings. Those whose clients train alike share one compiled engine."""
    from fedtrain.engines.threads import LocalEngine

    engines = {}

    def make(own_algorithm=None, workers=2, num_clients=10, seed=0, **flags):
        settings = TrainingSettings(**flags)
        setup = client_setup(settings, network, seed=0)
        key = setup, workers
        if type(setup.optimizer).__name__ == "KerasOptimizer":
            key = settings.client_optimizer, settings.optimizer_arguments
        if key not in engines:
            engines[key] = LocalEngine(setup, workers)
        return build_process(
            settings, engines[key], seed=seed, num_clients=num_clients, algorithm=own_algorithm
        )

    yield make
    for engine in engines.values():
        engine.close()
