"""Rounds on the real engine against the papers' formulas, written out in float64."""

import numpy as np
import pytest
import scipy.stats

import fedtrain
from tests.algorithms import problem
from tests.algorithms.problem import by_examples, flat, local_sgd, tensors, train, vector
from tests.support import documented_rng

RATE = 0.1


@pytest.fixture
def clients():
    return problem.uneven_clients()


def assert_reaches(state, w):
    np.testing.assert_allclose(vector(state), w, rtol=0, atol=2e-6)


def test_one_round_with_unequal_clients_and_ragged_batches(make_process, clients):
    process = make_process()
    w = vector(process.initialize())
    deltas, steps = zip(*(local_sgd(w, client, RATE) for client in clients), strict=True)
    state, metrics = train(process, clients, 1)

    assert_reaches(state, w + by_examples(deltas, clients))
    assert np.abs(by_examples(deltas, clients) - np.mean(deltas, axis=0)).max() > 1e-3
    total_loss = sum(size * loss for client in steps for size, loss, _ in client)
    assert metrics["loss"] == pytest.approx(total_loss / 170, rel=1e-6)
    assert metrics["num_examples"] == 170


def test_shuffled_epochs_with_a_cap_and_clipped_gradients(make_process, clients):
    clients = [fedtrain.ArrayClient(client.id, client.x, client.y) for client in clients]
    process = make_process(
        client_epochs_per_round=2, max_elements_per_client=70, client_clip_norm=0.9
    )
    w = vector(process.initialize())
    deltas, counts = [], []
    for client in clients:
        rng = documented_rng(0, 1, client.id, "shuffle")
        order = np.concatenate([rng.permutation(client.num_examples) for _ in range(2)])[:70]
        clip = lambda g, _: g * min(1, 0.9 / np.linalg.norm(g))  # noqa: E731
        deltas.append(local_sgd(w, client, RATE, clip, order)[0])
        counts.append(len(order))
    assert_reaches(train(process, clients, 1)[0], w + np.average(deltas, 0, counts))


@pytest.mark.parametrize(
    ("weighting", "weight"),
    [("uniform", lambda client: 1), ("tokens", lambda client: np.sum(client.y != 0))],
)
def test_weighting(make_process, clients, weighting, weight):
    process = make_process(client_weighting=weighting)
    w = vector(process.initialize())
    deltas = [local_sgd(w, client, RATE)[0] for client in clients]
    assert_reaches(
        train(process, clients, 1)[0], w + np.average(deltas, 0, [*map(weight, clients)])
    )


def test_schedules_reach_both_sides(make_process, clients):
    process = make_process(
        client_lr_warmup_steps=2,
        server_lr_schedule="exp_decay",
        server_lr_decay_steps=1,
        server_lr_decay_rate=0.5,
    )
    w = vector(process.initialize())
    for client_rate, server_rate in [(0.05, 1), (0.1, 0.5), (0.1, 0.25)]:
        w = w + server_rate * by_examples(
            [local_sgd(w, c, client_rate)[0] for c in clients], clients
        )
    state, metrics = train(process, clients, 3)
    assert_reaches(state, w)
    assert (metrics["client_learning_rate"], metrics["server_learning_rate"]) == (0.1, 0.25)


@pytest.mark.slow
@pytest.mark.parametrize("clip", [None, 0.5])
def test_fedsgd(make_process, clients, clip):
    process = make_process(algorithm="fedsgd", server_learning_rate=0.5, client_clip_norm=clip)
    w = vector(process.initialize())
    for _ in range(3):
        gradients = [problem.loss_and_gradient(w, client.x, client.y)[1] for client in clients]
        gradients = [g * min(1, (clip or np.inf) / np.linalg.norm(g)) for g in gradients]
        w = w - 0.5 * by_examples(gradients, clients)
    assert_reaches(train(process, clients, 3)[0], w)


def test_fedprox(make_process, clients):
    process = make_process(algorithm="fedprox", proximal_strength=2.0)
    w = vector(process.initialize())
    for _ in range(3):
        pull = lambda gradient, local, anchor=w: gradient + 2.0 * (local - anchor)  # noqa: E731
        w = w + by_examples([local_sgd(w, client, RATE, pull)[0] for client in clients], clients)
    assert_reaches(train(process, clients, 3)[0], w)


def test_scaffold_with_clients_that_come_back(make_process, clients):
    process = make_process(algorithm="scaffold", num_clients=5)
    state = process.initialize()
    w = vector(state)
    c, own = np.zeros_like(w), np.zeros((5, len(w)))
    for chosen in [(0, 1, 3), (1, 2), (0, 2, 3), (3, 1)]:
        deltas = []
        for i in chosen:
            delta, steps = local_sgd(w, clients[i], RATE, lambda g, _, s=c - own[i]: g + s)
            own[i] = own[i] - c - delta / (len(steps) * RATE)
            deltas.append(delta)
        w, c = w + np.mean(deltas, axis=0), own.mean(axis=0)
        state, _ = process.next(state, [clients[i] for i in chosen])

    assert_reaches(state, w)
    np.testing.assert_allclose(flat(state.algorithm_state["server"]), c, atol=2e-6)
    assert sorted(state.algorithm_state["clients"]) == ["0", "1", "2", "3"]
    for name, control in state.algorithm_state["clients"].items():
        np.testing.assert_allclose(flat(control), own[int(name)], atol=2e-6)


def test_scaffold_keeps_its_controls_once_the_rate_is_zero(make_process, clients):
    process = make_process(
        algorithm="scaffold", client_lr_schedule="cosine", client_lr_decay_steps=1
    )
    first, _ = train(process, clients, 1)
    second, metrics = process.next(first, clients)
    assert metrics["num_finished"] == 5
    assert problem.bits(second.algorithm_state) == problem.bits(first.algorithm_state)


@pytest.mark.slow
def test_mime_lite(make_process, clients):
    process = make_process(algorithm="mime_lite", optimizer_arguments=("client_sgd_momentum=0.5",))
    w = vector(process.initialize())
    momentum = np.zeros_like(w)
    for _ in range(3):
        deltas = [local_sgd(w, c, RATE, lambda g, _, m=momentum: g + m / 2)[0] for c in clients]
        gradients = [problem.loss_and_gradient(w, client.x, client.y)[1] for client in clients]
        momentum = momentum / 2 + by_examples(gradients, clients)
        w = w + by_examples(deltas, clients)
    assert_reaches(train(process, clients, 3)[0], w)


@pytest.mark.slow
@pytest.mark.parametrize(("momentum", "nesterov"), [(0.9, False), (0.9, True), (0.0, False)])
def test_flars(make_process, clients, momentum, nesterov):
    process = make_process(
        server_optimizer="flars",
        server_learning_rate=2.0,
        server_momentum=momentum,
        max_ratio=0.07,
        optimizer_arguments=(f"server_flars_nesterov={nesterov}", "server_flars_epsilon=0.01"),
    )
    w = vector(process.initialize())
    velocity, ratios_seen = np.zeros_like(w), set()
    for _ in range(3):
        steps = [step for client in clients for step in local_sgd(w, client, RATE)[1]]
        sizes, _, gradients = zip(*steps, strict=True)
        mean = np.average(gradients, 0, sizes)
        norms = np.average([[*map(np.linalg.norm, tensors(g))] for g in gradients], 0, sizes)
        ratios = [
            min(0.01 * np.linalg.norm(tensor) / (norm + 0.01) if tensor.any() else 1, 0.07)
            for tensor, norm in zip(tensors(w), norms, strict=True)
        ]
        ratios_seen.update(ratios)
        step = flat([2.0 * r * g for r, g in zip(ratios, tensors(mean), strict=True)])
        velocity = momentum * velocity - step
        w = w + (momentum * velocity - step if nesterov else velocity)

    assert min(ratios_seen) < max(ratios_seen) == 0.07
    # In the original, either of these two silently turned every ratio into 1.
    unusable = [problem.nan_client(), problem.empty_client()]
    assert_reaches(train(process, clients + unusable, 3)[0], w)


def krum(deltas, attackers, selected):
    def score(one):
        others = sorted(np.sum((one - other) ** 2) for other in deltas if other is not one)
        return sum(others[: len(deltas) - attackers - 2])

    return np.mean(sorted(deltas, key=score)[:selected], axis=0)


@pytest.mark.parametrize("count", [5, 10])
@pytest.mark.parametrize(
    ("flags", "combine"),
    [
        ({"aggregator": "median"}, lambda deltas: np.median(deltas, axis=0)),
        ({"aggregator": "trimmed_mean"}, lambda deltas: scipy.stats.trim_mean(deltas, 0.2)),
        ({"aggregator": "krum"}, lambda deltas: krum(deltas, len(deltas) // 5, 1)),
        ({"aggregator": "krum", "krum_selected": 3}, lambda d: krum(d, len(d) // 5, 3)),
    ],
)
def test_robust_combiners(make_process, flags, combine, count):
    clients = problem.uneven_clients((47, 20, 9, 63, 31, 5, 80, 41, 22, 35)[:count])
    process = make_process(**flags)
    w = vector(process.initialize())
    for _ in range(2):
        w = w + combine([local_sgd(w, client, RATE)[0] for client in clients])
    assert_reaches(train(process, clients, 2)[0], w)


class LoudFirstClient(fedtrain.FedAvg):
    def client_update(self, client, state, client_state):
        gain = {"0": 5000, "1": 30}.get(client.id, 1)
        return fedtrain.ClientUpdate([gain * change for change in client.train().delta])


def test_adaptive_zeroing_then_clipping(make_process, clients):
    process = make_process(LoudFirstClient(), aggregator="robust")
    state = process.initialize()
    w, zeroing, clipping, counts = vector(state), 10.0, 1.0, []
    for _ in range(4):
        deltas = np.array([local_sgd(w, client, RATE)[0] for client in clients])
        deltas[:2] *= [[5000], [30]]
        largest = np.abs(deltas).max(axis=1)
        deltas[largest > 2 * zeroing + 1] = 0
        norms = np.linalg.norm(deltas, axis=1)
        w = w + by_examples(deltas * (clipping / np.maximum(norms, clipping))[:, None], clients)

        state, metrics = process.next(state, clients)
        assert metrics["zeroing_norm"] == pytest.approx(2 * zeroing + 1)
        assert metrics["clipping_norm"] == pytest.approx(clipping)
        counts.append((np.sum(largest > 2 * zeroing + 1), np.sum(norms > clipping)))
        assert (metrics["zeroed_count"], metrics["clipped_count"]) == counts[-1]
        zeroing *= 10 ** (0.98 - np.mean(largest <= zeroing))
        clipping *= np.exp(0.2 * (0.8 - np.mean(norms <= clipping)))
    assert counts[0] == (1, 1)
    assert_reaches(state, w)


def test_fixed_bounds_before_a_median(make_process, clients):
    process = make_process(
        LoudFirstClient(), aggregator="zeroing,clipping,median", zeroing_norm=5, clipping_norm=0.15
    )
    w = vector(process.initialize())
    deltas = np.array([local_sgd(w, client, RATE)[0] for client in clients])
    deltas[:2] *= [[0], [30]]
    deltas *= 0.15 / np.maximum(np.linalg.norm(deltas, axis=1, keepdims=True), 0.15)
    assert_reaches(train(process, clients, 1)[0], w + np.median(deltas, axis=0))


class Reversing(fedtrain.FedAvg):
    """Two of the ten clients send their update reversed and ten times as large."""

    def client_update(self, client, state, client_state):
        gain = -10 if client.id in ("3", "7") else 1
        return fedtrain.ClientUpdate([gain * change for change in client.train().delta])


@pytest.mark.parametrize("aggregator", ["mean", "median", "trimmed_mean", "krum"])
def test_a_fifth_of_the_clients_attack(make_process, aggregator):
    process = make_process(Reversing(), aggregator=aggregator)
    accuracy = problem.accuracy(train(process, problem.population(), 30)[0])
    assert accuracy < 0.2 if aggregator == "mean" else accuracy > 0.88
