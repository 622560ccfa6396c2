"""The noise that reaches the weights, and what a private round asks of its sampler."""

import contextlib
import functools
import math

import numpy as np
import pytest

import fedtrain
from fedtrain.algorithms.samplers import MinSeparation
from fedtrain.assembly.process import method_of_keywords
from fedtrain.core.nest import arrays_in
from tests.algorithms import problem
from tests.algorithms.problem import NUM_PARAMETERS, bits, local_sgd, train, vector
from tests.algorithms.test_privacy_accounting import (
    BLT,
    blt_matrix,
    forecast,
    gaussian_epsilon,
    library_epsilon,
)
from tests.gpu.conftest import gpu  # noqa: F401

POISSON = {"sampler": "poisson"}
NOISE = {"dp_noise_multiplier": 0.7, "dp_clip_norm": 0.15}


class Untraced(fedtrain.FedAvg):
    """JAX would compile a block for each of the many aggregators here. This needs none."""

    def client_update(self, client, state, client_state):
        return super().client_update(client, state, client_state)


@pytest.fixture
def make_untraced(make_process):
    return functools.partial(make_process, Untraced)


def five_clients():
    return problem.uneven_clients([20] * 5)


def noises_of(process, clients, rounds):
    """Returns each round's noise in units of `NOISE`, and the rounds' metrics."""
    state, noises, rows = process.initialize(), [], []
    for _ in range(rounds):
        w = vector(state)
        state, metrics = process.next(state, clients)
        deltas = [local_sgd(w, c, 0.1)[0] for c in clients if c.id in metrics["finished_clients"]]
        total = sum(delta * min(1, 0.15 / np.linalg.norm(delta)) for delta in deltas)
        size = process.method.round.clients_per_round
        noises.append((size * (vector(state) - w) - total) / (0.7 * 0.15))
        rows.append(metrics)
    return np.array(noises), rows


def test_poisson_rounds_divide_by_the_expected_cohort_and_all_get_noise(make_untraced):
    process = make_untraced(**POISSON, **NOISE, num_clients=5, clients_per_round=2)
    noises, rows = noises_of(process, five_clients(), 24)
    assert {0, 1, 2, 3} <= {len(row["sampled_clients"]) for row in rows}
    assert noises.std(axis=1) == pytest.approx(1, abs=0.08)
    assert noises.std() == pytest.approx(1, abs=0.015)
    assert np.abs(np.corrcoef(noises) - np.eye(24)).max() < 0.12
    assert rows[-1]["epsilon"] == pytest.approx(library_epsilon((0.7, 0.4, 24)), rel=1e-3)


def check_blt(make):
    clients, sizes = five_clients(), {"num_clients": 5, "clients_per_round": 2}
    noises, rows = noises_of(make(**BLT, **NOISE, **sizes), clients, 7)
    matrix = blt_matrix(7)
    inverse = np.linalg.inv(matrix)
    np.testing.assert_allclose(np.cov(noises), inverse @ inverse.T, atol=0.15)
    # The same seed gives the other mechanism the draws that this one correlates.
    draws, _ = noises_of(make(sampler="min_separation", **NOISE, **sizes), clients, 7)
    np.testing.assert_allclose(matrix @ noises, draws, atol=1e-3)
    gap = np.linalg.norm(matrix[:, ::2].sum(axis=1)) / 0.7
    assert rows[-1]["epsilon"] == pytest.approx(gaussian_epsilon(gap))


def test_blts_noise_has_its_correlation(make_untraced):
    check_blt(make_untraced)


@pytest.mark.slow
def test_blts_noise_has_its_correlation_on_a_gpu(gpu):  # noqa: F811
    with contextlib.ExitStack() as stack:

        @functools.cache
        def make(**flags):
            process = fedtrain.create_process(problem.network, clients_per_block=2, **flags)
            return stack.enter_context(contextlib.closing(process))

        check_blt(make)
        process = make(**BLT, **NOISE, num_clients=5, clients_per_round=2).on_device()
        state, _ = train(process, empty_clients(5), 2)
    buffers = arrays_in(state.aggregator_state["privacy"]["buffers"])
    assert not any(isinstance(buffer, np.ndarray) for buffer in buffers)


def test_blt_keeps_its_correlation_under_the_adaptive_clip(make_untraced):
    def in_units_of_the_clip(**flags):
        process = make_untraced(dp_noise_multiplier=1, num_clients=2, clients_per_round=1, **flags)
        state, steps = process.initialize(), []
        for _ in range(5):
            before = vector(state)
            state, metrics = process.next(state, [problem.empty_client(), problem.nan_client()])
            steps.append((vector(state) - before) / metrics["dp_clip_norm"])
        assert metrics["dp_clip_norm"] != 0.1
        return np.array(steps)

    draws = in_units_of_the_clip(sampler="min_separation")
    np.testing.assert_allclose(blt_matrix(5) @ in_units_of_the_clip(**BLT), draws, atol=1e-4)
    # The votes have a deviation of 1 and move by a half, which leaves the updates the rest.
    assert math.hypot(1 / draws.std(), 0.5) == pytest.approx(1, abs=0.03)


class First(fedtrain.Sampler):
    def sample(self, state, draw):
        return None, range(draw.size)


@pytest.mark.parametrize("flags", [POISSON, BLT, {"sampler": First}])
@pytest.mark.parametrize("fate", ["dropped", "empty", "non_finite"])
def test_a_round_in_which_nobody_finishes_gets_noise(make_untraced, flags, fate):
    client = {"empty": problem.empty_client()}.get(fate) or problem.nan_client()
    rate = 0.999 if fate == "dropped" else 0
    process = make_untraced(
        **flags, **NOISE, num_clients=1, clients_per_round=1, client_dropout_rate=rate
    )
    noises, (row,) = noises_of(process, [client], 1)
    assert row["client_reasons"] == [fate]
    assert noises.std() == pytest.approx(1, abs=0.07)


def test_so_does_one_in_which_all_are_late(backend):
    clock = {"client_profiles": "lognormal", "round_deadline_secs": 1e-9}
    process = fedtrain.create_process(
        problem.network, num_clients=5, clients_per_round=2, **clock, **NOISE
    )
    with contextlib.closing(process):
        noises, (row,) = noises_of(process, five_clients(), 1)
    assert row["num_late"] == 2
    assert noises.std() == pytest.approx(1, abs=0.07)


def test_clients_get_the_clip_alone_and_the_algorithm_no_true_count(make_process, monkeypatch):
    counts, sent = [], []

    class Counting(Untraced):
        def server_update(self, state, aggregate):
            counts.append(aggregate.num_finished)
            return state, aggregate.delta

    process = make_process(
        Counting, **BLT, **NOISE, num_clients=5, clients_per_round=2, client_dropout_rate=0.6
    )
    run = process.engine.run_clients
    monkeypatch.setattr(process.engine, "run_clients", lambda *a: sent.append(a[0]) or run(*a))
    state, _ = train(process, five_clients(), 4)
    assert counts == [2] * 4
    assert [list(work.aggregator_state["privacy"]) for work in sent] == [["clip"]] * 4
    buffers = arrays_in(state.aggregator_state["privacy"]["buffers"])
    assert sum(buffer.nbytes for buffer in buffers) == 4 * 4 * NUM_PARAMETERS


def sampler(choose, declares=None, base=fedtrain.Sampler):
    def sample(self, state, draw):
        return None, choose(draw)

    return type("Own", (base,), {"sample": sample, "sampling": declares})


def some(draw, count):
    return draw.rng.choice(len(draw.clients), count, replace=False)


def by_coins(draw):
    return np.flatnonzero(draw.rng.random(len(draw.clients)) < draw.rate)


def empty_clients(count):
    empty = problem.empty_client()
    return [fedtrain.ArrayClient(str(i), empty.x, empty.y) for i in range(count)]


@pytest.mark.parametrize(
    ("own", "message"),
    [
        (sampler(lambda draw: np.argsort(draw.losses([0, 1]))), "looks at the clients' data"),
        (sampler(lambda draw: [draw.example_counts().argmax()]), "looks at the clients' data"),
        (sampler(lambda draw: [draw.clients[0].num_examples]), "looks at the clients' data"),
        (sampler(lambda draw: range(draw.size), "uniform"), "drew nothing from draw.rng"),
        (sampler(lambda draw: some(draw, 6), "uniform"), "6 clients and not 5"),
        (sampler(lambda draw: some(draw, draw.size), "poisson"), "exactly 5 clients"),
        (sampler(lambda draw: some(draw, 90), "poisson"), "about 5 are expected"),
        (sampler(lambda draw: [], "separated"), "Own.sampling is 'separated'"),
        (sampler(lambda draw: [], "separated", MinSeparation), "Nothing holds Own"),
    ],
)
def test_a_sampler_that_would_void_epsilon_is_refused(make_process, own, message):
    with pytest.raises(fedtrain.UsageError, match=message):
        process = make_process(sampler=own, **NOISE, num_clients=100, clients_per_round=5)
        train(process, empty_clients(100), 1)


def test_a_sampler_gets_the_credit_that_it_declares(make_process):
    def epsilon(own):
        process = make_process(sampler=own, **NOISE, num_clients=20, clients_per_round=2)
        return train(process, empty_clients(20), 16)[1]["epsilon"]

    assert epsilon(sampler(by_coins, "poisson")) == epsilon("poisson")
    built_in = forecast(20, 2, 16, **NOISE)["epsilon"]
    assert epsilon(sampler(lambda draw: some(draw, 2), "uniform")) == built_in
    assert epsilon(sampler(by_coins)) == pytest.approx(gaussian_epsilon(4 * 2 / 0.7))


def test_a_changed_process_goes_on_with_the_account_or_is_refused(make_process):
    clients = empty_clients(10)

    def after(state, **flags):
        return train(make_process(**{**NOISE, "clients_per_round": 2, **flags}), clients, 3, state)

    poisson, correlated = after(None, **POISSON)[0], after(None, **BLT)[0]
    _, metrics = after(poisson, **POISSON, dp_noise_multiplier=2, clients_per_round=5)
    assert metrics["epsilon"] == pytest.approx(library_epsilon((0.7, 0.2, 3), (2, 0.5, 3)), 1e-3)
    for state, flags in [(poisson, BLT), (correlated, {"sampler": "min_separation"})]:
        with pytest.raises(fedtrain.UsageError, match="another --sampler or --dp_mechanism"):
            after(state, **flags)
    before = bits(correlated)
    for change in {"dp_noise_multiplier": 2}, {"clients_per_round": 5}:
        with pytest.raises(fedtrain.UsageError, match=r"=0\.7 and --min_separation_rounds=5"):
            after(correlated, **BLT, **change)
    assert bits(correlated) == before
    plain, _ = train(make_process(**POISSON), clients, 1)
    assert after(plain, **POISSON)[1]["epsilon"] == after(plain, **BLT)[1]["epsilon"] == math.inf


def test_other_refusals():
    with pytest.raises(fedtrain.UsageError, match="whose updates are in each step"):
        method_of_keywords({**NOISE, "client_profiles": "lognormal", "buffer_size": 2})
    with pytest.raises(fedtrain.UsageError, match="no effect without --dp_noise_multiplier or"):
        method_of_keywords(BLT)
    with pytest.raises(fedtrain.UsageError, match="needs the number of rounds"):
        fedtrain.create_process(problem.network, dp_target_epsilon=1)
