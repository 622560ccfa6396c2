"""The methods that papers compare against, each beside its formulas in float64."""

import numpy as np
import pytest

from fedtrain.algorithms.personal import model_of
from tests.algorithms import normed, problem
from tests.algorithms.problem import (
    NUM_PARAMETERS,
    bits,
    by_examples,
    flat,
    local_sgd,
    train,
    vector,
)

RATE = 0.1
# Clients come back after a round or two away, and client 4 never trains.
COHORTS = [(0, 1, 3), (1, 2, 3), (0, 2, 3)]
CLIENTS = problem.uneven_clients()

pytestmark = pytest.mark.slow


def rounds(process):
    """Yields each round's clients, with the state and the metrics after it."""
    state = process.initialize()
    for chosen in COHORTS:
        cohort = [CLIENTS[i] for i in chosen]
        state, metrics = process.next(state, cohort)
        yield cohort, state, metrics


def last_state(process):
    return [*rounds(process)][-1][1]


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=4e-6)


def own_model(process, state, client):
    return normed.vector(model_of(process.method.algorithm, state, client.id))


def batches(client):
    for start in range(0, client.num_examples, problem.BATCH_SIZE):
        yield tuple(part[start : start + problem.BATCH_SIZE] for part in (client.x, client.y))


@pytest.mark.parametrize(
    ("beta", "nesterov", "mu"),
    [(0, False, 0), (0.6, False, 0), (0.6, True, 0), (0, False, 2)],
)
def test_fednova(make_process, beta, nesterov, mu):
    momentum = {"client_sgd_momentum": beta, "client_sgd_nesterov": nesterov} if beta else {}
    process = make_process(algorithm="fednova", fednova_proximal_strength=mu, **momentum)

    def change(start, gradient_functions):
        local, velocity = start, 0
        for gradient_at in gradient_functions:
            gradient = gradient_at(local) + mu * (local - start)
            velocity = beta * velocity + gradient
            local = local - RATE * (gradient + beta * velocity if nesterov else velocity)
        return local - start

    def work(steps):
        if nesterov:  # The paper's definition: the sum of the gradients' factors.
            return change(0, [lambda _: 1] * steps) / -RATE
        if mu:
            return (1 - (1 - RATE * mu) ** steps) / (RATE * mu)
        return (steps - beta * (1 - beta**steps) / (1 - beta)) / (1 - beta)

    w = vector(process.initialize())
    for cohort, state, _ in rounds(process):
        steps = [
            [lambda at, b=b: problem.loss_and_gradient(at, *b)[1] for b in batches(client)]
            for client in cohort
        ]
        directions = [change(w, own) / work(len(own)) for own in steps]
        w = w + by_examples([work(len(own)) for own in steps], cohort) * by_examples(
            directions, cohort
        )
        assert_close(vector(state), w)


def test_fednova_with_equal_step_counts_is_fedavg(make_process):
    cohort = problem.uneven_clients((41, 60, 52))
    nova, plain = (train(make_process(algorithm=a), cohort, 2)[0] for a in ("fednova", "fedavg"))
    assert_close(vector(nova), vector(plain))


def test_feddyn(make_process, either_way):
    alpha, process = 0.5, make_process(algorithm="feddyn", feddyn_alpha=0.5, num_clients=5)
    w = vector(process.initialize())
    h, g = 0 * w, {client.id: 0 * w for client in CLIENTS}
    for cohort, state, metrics in rounds(process):
        deltas = []
        for client in cohort:
            own = lambda raw, at, g=g[client.id], w=w: raw - g + alpha * (at - w)  # noqa: E731
            deltas.append(local_sgd(w, client, RATE, own)[0])
            g[client.id] = g[client.id] - alpha * deltas[-1]
        h = h - alpha / 5 * np.sum(deltas, 0)
        w = w + np.mean(deltas, 0) - h / alpha
        assert_close(vector(state), w)
        saved = state.algorithm_state
        assert_close(flat(saved["server"]), sum(map(flat, saved["clients"].values())) / 5)
        assert metrics["bytes_down"] == metrics["bytes_up"] == 3 * 4 * NUM_PARAMETERS


def contrastive_gradient(w, received, previous, x, temperature):
    z, z_received, z_previous = (problem.forward(each, x)[0] for each in (w, received, previous))

    def cosine_and_slope(other):
        length = np.linalg.norm(z, axis=1, keepdims=True)
        unit = other / np.linalg.norm(other, axis=1, keepdims=True)
        cosine = np.sum(z * unit, 1, keepdims=True) / length
        return cosine / temperature, (unit - cosine * z / length) / length / temperature

    (a, slope_a), (b, slope_b) = map(cosine_and_slope, (z_received, z_previous))
    inner = (slope_b - slope_a) / (1 + np.exp(a - b)) * (1 - z**2) / len(x)
    return flat([x.T @ inner, inner.sum(0), np.zeros(170)])


def test_moon(make_process, either_way):
    process = make_process(algorithm="moon", moon_mu=5, moon_temperature=0.3)
    w, previous = vector(process.initialize()), {}
    for cohort, state, _ in rounds(process):
        for client in cohort:
            local = w
            for x, y in batches(client):
                term = contrastive_gradient(local, w, previous.get(client.id, w), x, 0.3)
                local = local - RATE * (problem.loss_and_gradient(local, x, y)[1] + 5 * term)
            previous[client.id] = local
        w = by_examples([previous[client.id] for client in cohort], cohort)
        assert_close(vector(state), w)
    assert np.abs(w - vector(last_state(make_process()))).max() > 1e-3


def test_fedsam_moves_the_statistics_once_in_a_step(make_process, either_way):
    process = make_process(algorithm="fedsam", fedsam_rho=0.3, model=normed.network)

    def uphill(gradient, w, x, y):
        return normed.gradient_and_moments(w + 0.3 * gradient / np.linalg.norm(gradient), x, y)[0]

    w = normed.vector(process.initialize().model)
    for cohort, state, _ in rounds(process):
        w = by_examples([normed.trained(w, client, RATE, uphill) for client in cohort], cohort)
        assert_close(normed.vector(state.model), w)


@pytest.mark.parametrize(
    "flags",
    [
        {"algorithm": "moon", "moon_mu": 0},
        {"algorithm": "fedsam", "fedsam_rho": 0},
        {"aggregator": "top_k", "top_k_fraction": 1},
        {"aggregator": "geometric_median", "geometric_median_smoothing": 100},
    ],
    ids=str,
)
def test_the_setting_that_gives_fedavg(make_process, flags):
    assert_close(vector(last_state(make_process(**flags))), vector(last_state(make_process())))


def head_then_body(w, client, rate):
    """The moving statistics are those of the body's pass."""
    head = normed.trained(w, client, rate, lambda gradient, *_: gradient * normed.HEAD, epochs=2)
    w = np.where(normed.STATISTICS, w, head)
    return normed.trained(w, client, rate, lambda gradient, *_: gradient * ~normed.HEAD)


SPLITS = {
    "fedper": ({"algorithm": "fedper"}, normed.HEAD, normed.trained),
    "fedbn": ({"algorithm": "fedbn"}, normed.NORM | normed.STATISTICS, normed.trained),
    "local training": ({"personal_layers": "."}, normed.PLACES >= 0, normed.trained),
    "fedrep": ({"algorithm": "fedrep", "fedrep_head_epochs": 2}, normed.HEAD, head_then_body),
}


@pytest.mark.parametrize("name", SPLITS)
def test_weights_that_stay_with_clients(make_process, name, either_way):
    flags, stays, trained = SPLITS[name]
    process = make_process(model=normed.network, **flags)
    w = normed.vector(process.initialize().model)
    own = {client.id: w for client in CLIENTS}
    for cohort, state, metrics in rounds(process):
        own |= {c.id: trained(np.where(stays, own[c.id], w), c, RATE) for c in cohort}
        w = np.where(stays, w, by_examples([own[client.id] for client in cohort], cohort))
        assert_close(normed.vector(state.model), w)
        for client in CLIENTS:
            assert_close(own_model(process, state, client), np.where(stays, own[client.id], w))
        assert metrics["bytes_down"] == metrics["bytes_up"] == 3 * 4 * np.sum(~stays)


@pytest.mark.parametrize(("strength", "epochs"), [(1.5, 2), (0, None)])
def test_ditto(make_process, strength, epochs):
    flags = {"algorithm": "ditto", "ditto_strength": strength, "ditto_epochs": epochs}
    process, fedavg = (make_process(model=normed.network, **each) for each in (flags, {}))
    w, own = normed.vector(process.initialize().model), {}
    for (cohort, state, metrics), (_, plain, expected) in zip(
        rounds(process), rounds(fedavg), strict=True
    ):
        pull = lambda gradient, v, *_, w=w: gradient + strength * (v - w)  # noqa: E731
        own |= {c.id: normed.trained(own.get(c.id, w), c, RATE, pull, epochs or 1) for c in cohort}
        w = by_examples([normed.trained(w, client, RATE) for client in cohort], cohort)
        assert_close(normed.vector(state.model), w)
        for client in CLIENTS:
            assert_close(own_model(process, state, client), own.get(client.id, w))
        assert bits(state.model) == bits(plain.model)
        for column in ("loss", "num_examples", "bytes_down", "bytes_up"):
            assert metrics[column] == expected[column]


def test_top_k(make_process, either_way):
    process, k = make_process(aggregator="top_k", top_k_fraction=0.1), 121
    w, errors = vector(process.initialize()), {}
    for cohort, state, metrics in rounds(process):
        sent = []
        for client in cohort:
            u = local_sgd(w, client, RATE)[0] + errors.get(client.id, 0)
            chosen = np.argsort(-np.abs(u), kind="stable")[:k]
            sent.append(np.where(np.isin(np.arange(len(u)), chosen), u, 0))
            errors[client.id] = u - sent[-1]
            kept = flat(state.algorithm_state["stages"][client.id]["top_k"])
            assert_close(kept, errors[client.id])
            assert kept @ kept <= (1 - k / NUM_PARAMETERS) * (u @ u)
        w = w + by_examples(sent, cohort)
        assert_close(vector(state), w)
        assert metrics["bytes_up"] == 3 * np.ceil(k * (32 + 11) / 8)
        assert metrics["bytes_down"] == 3 * 4 * NUM_PARAMETERS


def test_geometric_median(make_process):
    process = make_process(aggregator="geometric_median", geometric_median_iterations=4)
    w = vector(process.initialize())
    for cohort, state, _ in rounds(process):
        deltas, v = np.array([local_sgd(w, client, RATE)[0] for client in cohort]), 0
        for _ in range(4):
            distances = np.maximum(1e-6, np.linalg.norm(v - deltas, axis=1))
            v = np.average(deltas, 0, [client.num_examples for client in cohort] / distances)
        w = w + v
        assert_close(vector(state), w)
