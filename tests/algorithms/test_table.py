"""Every algorithm, optimizer and aggregator goes through the same tests, on both backends."""

import dataclasses

import numpy as np
import pytest

import fedtrain
from fedtrain.algorithms import catalog
from fedtrain.algorithms.aggregators.catalog import COMBINERS, STAGES
from fedtrain.algorithms.personal import model_of
from fedtrain.algorithms.sampling import sample_cohort
from fedtrain.algorithms.work import ClientWork
from fedtrain.core.nest import arrays_in, layout
from fedtrain.optimizers.catalog import SERVER_OPTIMIZERS
from fedtrain.optimizers.settings import SCHEDULES
from tests.algorithms import normed, problem
from tests.algorithms.problem import bits, train, vector
from tests.support import read_results

pytestmark = pytest.mark.slow


def server(name, rate, *arguments):
    return {
        "server_optimizer": name,
        "server_learning_rate": rate,
        "optimizer_arguments": arguments,
    }


def client(name, rate, *arguments):
    return {
        "client_optimizer": name,
        "client_learning_rate": rate,
        "optimizer_arguments": arguments,
    }


def decay(side, kind):
    return {
        f"{side}_lr_schedule": kind,
        f"{side}_lr_warmup_steps": 2,
        f"{side}_lr_decay_steps": 20,
        f"{side}_lr_decay_rate": 0.5,
    }


TABLE = {
    "fedavg": {},
    "fedsgd": {"algorithm": "fedsgd", "server_learning_rate": 0.7, "server_momentum": 0.7},
    "fedprox": {"algorithm": "fedprox", "proximal_strength": 0.1},
    "scaffold": {"algorithm": "scaffold"},
    "mime_lite": {"algorithm": "mime_lite"},
    "mime_lite yogi": {"algorithm": "mime_lite", **client("yogi", 0.002)},
    "mime_lite keras": {
        "algorithm": "mime_lite",
        **client("adamax", 0.01, "client_adamax_epsilon=0.03"),
    },
    "fednova": {"algorithm": "fednova"},
    "feddyn": {"algorithm": "feddyn"},
    "moon": {"algorithm": "moon"},
    "fedsam": {"algorithm": "fedsam"},
    "fedper": {"algorithm": "fedper"},
    "fedrep": {"algorithm": "fedrep"},
    "fedbn": {"algorithm": "fedbn", "model": normed.network},
    "ditto": {"algorithm": "ditto"},
    "uniform": {"client_weighting": "uniform"},
    "tokens": {"client_weighting": "tokens"},
    "dropout": {"client_dropout_rate": 0.3},
    "server momentum": {"server_momentum": 0.9},
    "server nesterov": server("sgd", 1, "server_sgd_momentum=0.5", "server_sgd_nesterov=true"),
    "server adagrad": server("adagrad", 0.3),
    "server adam": server("adam", 0.05),
    "server yogi": server("yogi", 0.05),
    "server flars": {**server("flars", 5, "server_flars_eeta=0.02"), "server_momentum": 0.7},
    "server adadelta": server("adadelta", 30),
    "server adafactor": server("adafactor", 0.1),
    "server adamax": server("adamax", 0.05),
    "server adamw": server("adamw", 0.05),
    "server ftrl": server("ftrl", 0.7),
    "server lamb": server("lamb", 0.1),
    "server lion": server("lion", 0.04),
    "server muon": server("muon", 0.1),
    "server nadam": server("nadam", 0.05),
    "server rmsprop": server("rmsprop", 0.03),
    "client momentum": client("sgd", 0.1, "client_sgd_momentum=0.5"),
    "client adagrad": client("adagrad", 0.1),
    "client adagrad of the paper": client("adagrad", 0.1, "client_adagrad_epsilon_outside_root"),
    "client adam": client("adam", 0.01),
    "client yogi": client("yogi", 0.01),
    "client keras": client("adamax", 0.01, "client_adamax_epsilon=0.03"),
    "client clipping": {"client_clip_norm": 0.5, "client_learning_rate": 0.2},
    "exp_decay": decay("client", "exp_decay"),
    "inv_lin_decay": decay("server", "inv_lin_decay"),
    "inv_sqrt_decay": decay("client", "inv_sqrt_decay"),
    "cosine": decay("server", "cosine"),
    "robust": {"aggregator": "robust"},
    "median": {"aggregator": "median"},
    "trimmed_mean": {"aggregator": "trimmed_mean"},
    "krum": {"aggregator": "krum"},
    "geometric_median": {"aggregator": "geometric_median"},
    "top_k": {"aggregator": "top_k", "top_k_fraction": 0.1},
    "label_flip": {"attack": "label_flip", "aggregator": "median"},
    "sign_flip": {"attack": "sign_flip", "aggregator": "geometric_median"},
    "ipm": {"attack": "ipm", "ipm_epsilon": 0.1},
    "alie": {"attack": "alie", "alie_z": 0.5, "aggregator": "top_k", "top_k_fraction": 0.5},
    "backdoor": {"attack": "backdoor", "backdoor_scale": 1},
    "quantization": {"quantization_bits": 3},
    "long chain": {"aggregator": "robust+trimmed_mean", "quantization_bits": 8},
    "private, fixed clip": {"dp_noise_multiplier": 0.1, "dp_clip_norm": 0.5},
    "private, adaptive clip": {"dp_noise_multiplier": 0.1, "server_learning_rate": 2},
}


@pytest.fixture(params=TABLE)
def flags(request):
    return TABLE[request.param]


def cohort(round_num):
    return sample_cohort(problem.population(), 5, 0, round_num)


def accuracy(process, state):
    """That of one client's model, which for most methods is the server's."""
    model = model_of(process.method.algorithm, state, cohort(20)[0].id)
    if model.non_trainable:
        return normed.accuracy(model)
    return problem.accuracy(dataclasses.replace(state, model=model))


def test_the_table_is_complete(make_process):
    used = set()
    for flags in TABLE.values():
        used |= {value for value in flags.values() if isinstance(value, str)}
        used |= {link.name for link in make_process(**flags).method.aggregator.links}
    defaults = {"fedavg", "constant"}
    named = (catalog.ALGORITHMS, catalog.ATTACKS, STAGES, COMBINERS, SERVER_OPTIMIZERS)
    assert set().union(*named, SCHEDULES) - defaults <= used


def test_it_learns(make_process, flags):
    process = make_process(**flags)
    assert accuracy(process, process.initialize()) < 0.25
    assert accuracy(process, fedtrain.run(process, cohort, 20)) > 0.8


def test_it_resumes_bit_for_bit(make_process, flags, tmp_path):
    unbroken = fedtrain.run(make_process(**flags), cohort, 4, tmp_path / "unbroken")
    fedtrain.run(make_process(**flags), cohort, 2, tmp_path / "broken")
    asked = []
    resumed = fedtrain.run(
        make_process(**flags), lambda r: asked.append(r) or cohort(r), 4, tmp_path / "broken"
    )
    assert asked == [3, 4]
    assert bits(resumed) == bits(unbroken)
    assert read_results(tmp_path / "broken") == read_results(tmp_path / "unbroken")
    assert {weight.dtype for weight in resumed.model.trainable.values()} == {np.dtype("float32")}


def test_an_empty_or_nan_client_does_no_harm(make_process, flags):
    process, good = make_process(**flags), cohort(1)
    start, _ = train(process, good, 1)
    before = bits(start)
    # Of the others' size, since a short batch would compile each method a second time.
    bad = [problem.empty_client(), problem.nan_client(good[0].num_examples)]
    state, metrics = process.next(start, [bad[0], *good, bad[1]])

    # A private mean divides by the clients sampled, so its control has two that send nothing.
    silent = [fedtrain.ArrayClient(one.id, bad[0].x, bad[0].y) for one in bad]
    control, control_metrics = process.next(
        start, good + silent if "dp_noise_multiplier" in flags else good
    )
    np.testing.assert_allclose(vector(state), vector(control), rtol=0, atol=1e-6)
    assert metrics["loss"] == pytest.approx(control_metrics["loss"])
    assert metrics["finished_clients"] == control_metrics["finished_clients"]
    assert (metrics["num_empty"], metrics["num_non_finite"]) == (1, 1)

    idle, _ = process.next(start, bad)
    for part in ("model", "optimizer_state", "algorithm_state"):
        assert bits(getattr(idle, part)) == before[part]
    assert bits(start) == before


@pytest.mark.parametrize("name", ["fedavg", "scaffold", "long chain", "private, adaptive clip"])
def test_the_number_of_workers_changes_no_bit(make_process, name):
    one, two = (fedtrain.run(make_process(workers=n, **TABLE[name]), cohort, 3) for n in (1, 2))
    assert bits(one) == bits(two)


def test_a_traced_block_equals_its_clients_trained_alone(jax, make_process, flags, monkeypatch):
    """Uneven clients with short batches, in blocks of four; and one at a time, on NumPy arrays."""
    clients = [fedtrain.ArrayClient(c.id, c.x, c.y) for c in problem.uneven_clients()]
    process = make_process(**flags, **({"attacker_fraction": 0.4} if "attack" in flags else {}))
    start, _ = train(process, clients[:3], 1)  # So that there are states, for some clients.
    together, metrics = process.next(start, clients)
    monkeypatch.setattr(ClientWork, "untraceable", ["The method"])
    alone, expected = process.next(start, clients)

    assert metrics.get("num_attackers") != 0
    for name in ("sampled_clients", "finished_clients", "client_reasons", "client_is_attacker"):
        assert metrics.pop(name, None) == expected.pop(name, None)
    for name in ("client_losses", "client_update_norms"):
        found, wanted = (np.array(each.pop(name), float) for each in (metrics, expected))
        np.testing.assert_allclose(found, wanted, rtol=1e-5)
    assert metrics == pytest.approx(expected, rel=1e-5)
    assert layout(together) == layout(alone)
    found, wanted = (problem.flat(arrays_in(state)) for state in (together, alone))
    # Adaptive rules divide by a gradient's size, and so magnify the rounding of a tiny one.
    np.testing.assert_allclose(found, wanted, rtol=1e-3, atol=2e-5)
