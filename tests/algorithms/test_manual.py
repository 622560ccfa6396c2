"""The manual's two methods, against their papers' rules written out in float64."""

import re

import numpy as np
import pytest

from fedtrain.algorithms.personal import model_of
from tests.algorithms import problem
from tests.algorithms.problem import by_examples, flat, local_sgd, loss_and_gradient, train, vector
from tests.support import REPO

pytestmark = pytest.mark.slow
RATE = 0.1


@pytest.fixture
def clients():
    return problem.uneven_clients((47, 27, 67))  # Every last batch has 7 rows.


def from_the_manual(file_name, class_name):
    page = (REPO / "docs" / "methods.md").read_text(encoding="utf-8")
    code = re.search(rf"^# {file_name}\n(.*?)^```", page, re.M | re.S)[1]
    assert len([line for line in code.splitlines() if line]) <= 30
    exec(code, names := {"__name__": "manual"})
    return names[class_name]


def batches(client):
    for start in range(0, client.num_examples, problem.BATCH_SIZE):
        yield client.x[start : start + 20], client.y[start : start + 20]


def test_apfl(make_process, clients):
    process = make_process(from_the_manual("apfl.py", "APFL"), apfl_alpha=0.25)
    w = vector(process.initialize())
    own = [(w, 0.25)] * len(clients)
    for _ in range(3):
        deltas = [local_sgd(w, client, RATE)[0] for client in clients]
        for place, (client, (v, alpha)) in enumerate(zip(clients, own, strict=True)):
            local = w + deltas[place]
            for x, y in batches(client):
                v = v - RATE * alpha * loss_and_gradient(alpha * v + (1 - alpha) * local, x, y)[1]
            gradient = loss_and_gradient(alpha * v + (1 - alpha) * local, client.x, client.y)[1]
            own[place] = v, np.clip(alpha - RATE * (v - local) @ gradient, 0, 1)
        w = w + by_examples(deltas, clients)
    state, metrics = train(process, clients, 3)

    np.testing.assert_allclose(vector(state), w, rtol=0, atol=2e-6)
    assert metrics["alpha"] == pytest.approx(by_examples([a for _, a in own], clients), abs=1e-5)
    for client, (v, alpha) in zip(clients, own, strict=True):
        assert abs(alpha - 0.25) > 1e-3
        scored = model_of(process.method.algorithm, state, client.id).trainable.values()
        np.testing.assert_allclose(flat(scored), alpha * v + (1 - alpha) * w, rtol=0, atol=2e-6)


def test_per_fedavg(make_process, clients):
    method = from_the_manual("per_fedavg.py", "PerFedAvg")
    process = make_process(method, per_fed_avg_inner_rate=0.3)
    w, trained = vector(process.initialize()), []
    for client in clients:
        local = w
        for x, y in batches(client):
            half = (len(y) + 1) // 2
            adapted = local - 0.3 * loss_and_gradient(local, x[:half], y[:half])[1]
            local = local - RATE * loss_and_gradient(adapted, x, y)[1]
        trained.append(local)
    state, _ = train(process, clients, 1)
    np.testing.assert_allclose(vector(state), by_examples(trained, clients), rtol=0, atol=2e-6)
