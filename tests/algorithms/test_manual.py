"""The manual's FedNova, marked and changed as the manual says, is still FedNova."""

import re

import numpy as np
import pytest

from tests.algorithms import problem
from tests.algorithms.problem import by_examples, local_sgd, vector
from tests.support import REPO


@pytest.mark.slow
def test_fednova_becomes_traceable_as_the_manual_says(make_process):
    page = (REPO / "docs" / "algorithms.md").read_text(encoding="utf-8")
    code = re.search(r"^# fednova\.py\n(.*?)^```", page, re.M | re.S)[1]
    sent = re.search(r"FedNova above would send\s+`(.*?)`", page)[1]
    mark = "    @fedtrain.traceable\n"
    for old, new in [
        ("np.float32(training.num_steps)", sent),
        ("    def client_update", f"{mark}    def client_update"),
    ]:
        assert code.count(old) == 1
        code = code.replace(old, new)
    exec(code, names := {})

    clients, process = problem.uneven_clients(), make_process(names["FedNova"])
    start = process.initialize()
    trained = [local_sgd(vector(start), client, 0.1) for client in clients]
    per_step = by_examples([delta / len(steps) for delta, steps in trained], clients)
    mean_steps = by_examples([len(steps) for _, steps in trained], clients)
    moved = vector(process.next(start, clients)[0]) - vector(start)
    np.testing.assert_allclose(moved, per_step * mean_steps, atol=1e-6)
