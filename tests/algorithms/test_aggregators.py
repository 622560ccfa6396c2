"""Privacy, quantisation and the sizes that the digits network does not reach."""

import math

import numpy as np
import pytest
import scipy.optimize
import scipy.stats
import threadpoolctl

import fedtrain
from fedtrain.algorithms.aggregators.base import Updates
from fedtrain.algorithms.aggregators.bounds import Clipping
from fedtrain.algorithms.aggregators.byzantine import Krum, Median, TrimmedMean
from fedtrain.algorithms.aggregators.privacy import PrivateMean
from fedtrain.algorithms.aggregators.quantization import Quantization
from tests.algorithms import problem
from tests.algorithms.problem import NUM_PARAMETERS, bits, local_sgd, train, vector


def combine(combiner, rows):
    return combiner.combine(None, Updates(len(rows), len(rows), each=[[row] for row in rows]))[0]


def rows(count, size=40_000):
    return np.random.default_rng(count).normal(size=(count, size, 2)).astype(np.float32)


@pytest.mark.parametrize("count", [1, 2, 3, 6, 13, 15])
def test_order_statistics_over_several_blocks(count):
    updates = rows(count)
    np.testing.assert_allclose(combine(Median(), updates), np.median(updates, 0), atol=1e-6)
    cut = {1: 0, 2: 0, 3: 1, 6: 2, 13: 3, 15: 3}[count]
    expected = np.sort(updates, axis=0)[cut : count - cut].mean(axis=0)
    np.testing.assert_allclose(combine(TrimmedMean(0.2), updates), expected, atol=1e-6)


@pytest.mark.parametrize("count", [1, 2, 3, 9])
def test_krum_returns_the_central_update_of_any_cohort(count):
    updates = rows(count)
    updates[(count - 1) // 2] *= 0.1
    # With three, the small update and the one nearest to it tie, and the first of them is taken.
    nearest = min(
        {0, count - 1}, key=lambda other: np.sum((updates[other] - updates[count // 2]) ** 2)
    )
    expected = {1: 0, 2: 0, 3: min(1, nearest), 9: 4}[count]
    assert np.array_equal(combine(Krum(0.2), updates), updates[expected])


def test_an_update_too_large_to_square_is_clipped_not_lost():
    (clipped,), _ = Clipping(2.0).prepare(1.0, [np.full(4, 1e30, np.float32)], 0)
    np.testing.assert_allclose(clipped, 1, rtol=1e-6)


def test_blas_threads_change_no_bit():
    updates, outcomes = rows(5, 200_000), []
    for threads in (1, 2):
        with threadpoolctl.threadpool_limits(threads):
            clipped = Clipping(1.0).prepare(1.0, list(updates), 0)
            outcomes.append(bits((clipped, combine(Krum(0.2, 2), updates))))
    assert outcomes[0] == outcomes[1]


@pytest.mark.parametrize("num_bits", [1, 3, 16])
def test_quantization_is_unbiased_and_uses_only_its_levels(num_bits):
    values = np.random.default_rng(0).uniform(-1, 3, 500).astype(np.float32)
    spacing = np.ptp(values) / (2**num_bits - 1)
    draws = np.array(
        [
            Quantization(num_bits).prepare(None, [values], rng)[0][0]
            for rng in map(np.random.default_rng, range(400))
        ]
    )
    assert len(np.unique(draws)) <= 2**num_bits
    assert np.abs(draws - values).max() <= spacing * 1.02
    # A draw's deviation is at most half the spacing, so 0.125 is five standard errors.
    assert np.abs(draws.mean(axis=0, dtype=np.float64) - values).max() < 0.125 * spacing


def test_quantization_leaves_constant_and_tiny_tensors_exact():
    update = [np.full(100, 0.3, np.float32), np.float32([1, 2]), np.zeros((), np.float32)]
    assert bits(Quantization(4).prepare(None, update, np.random.default_rng(0))[0]) == bits(update)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "down", "up"),
    [
        ({}, 4 * NUM_PARAMETERS, 4 * NUM_PARAMETERS),
        ({"quantization_bits": 4}, 4 * NUM_PARAMETERS, NUM_PARAMETERS // 2 + 4 * 8),
        ({"algorithm": "scaffold"}, 8 * NUM_PARAMETERS, 8 * NUM_PARAMETERS),
        ({"server_optimizer": "flars"}, 4 * NUM_PARAMETERS, 4 * NUM_PARAMETERS + 4 * 4),
    ],
)
def test_bytes(make_process, flags, down, up):
    _, metrics = train(make_process(**flags), [*problem.uneven_clients(), problem.nan_client()], 1)
    assert (metrics["bytes_down"], metrics["bytes_up"]) == (6 * down, 5 * up)


def test_the_private_mean_is_clipped_updates_plus_fresh_noise_over_the_cohort(make_process):
    clients = problem.uneven_clients()
    cohort = [*clients, problem.empty_client()]
    process = make_process(dp_noise_multiplier=0.7, dp_clip_norm=0.15)
    state, noises = process.initialize(), []
    for _ in range(4):
        w = vector(state)
        deltas = [local_sgd(w, client, 0.1)[0] for client in clients]
        total = sum(delta * min(1, 0.15 / np.linalg.norm(delta)) for delta in deltas)
        state, _ = process.next(state, cohort)
        noises.append((6 * (vector(state) - w) - total) / (0.7 * 0.15))
    assert scipy.stats.kstest(np.ravel(noises), "norm").pvalue > 0.01
    assert np.std(noises) == pytest.approx(1, abs=0.03)
    assert np.abs(np.corrcoef(noises) - np.eye(4)).max() < 0.1


def test_without_noise_the_adaptive_clip_follows_the_median_norm(make_process):
    clients = problem.uneven_clients()
    process = make_process(dp_noise_multiplier=0.0)
    w, clip = vector(process.initialize()), 0.1
    for _ in range(8):
        deltas = np.array([local_sgd(w, client, 0.1)[0] for client in clients])
        norms = np.linalg.norm(deltas, axis=1, keepdims=True)
        w = w + np.mean(deltas * np.minimum(1, clip / norms), axis=0)
        used, clip = clip, clip * math.exp(-0.2 * (np.mean(norms <= clip) - 0.5))
    state, metrics = train(process, clients, 8)
    np.testing.assert_allclose(vector(state), w, atol=2e-6)
    assert metrics["dp_clip_norm"] == pytest.approx(used)
    assert metrics["epsilon"] == math.inf


@pytest.mark.parametrize("cohort", [10, 100])
def test_votes_and_updates_together_have_the_noise_that_is_accounted(cohort):
    mean = PrivateMean(1.0, None, 1e-5)
    state, updates = mean.initialize(0), Updates(cohort, cohort, [np.zeros(100_000, np.float32)])
    noise = mean.combine(state, updates)[0] * cohort
    clips = [
        mean.advance(state, Updates(0, cohort, population_size=1000, seed=seed))[0]["clip"]
        for seed in range(800)
    ]
    vote_noise = np.log(np.array(clips) / 0.1) / 0.2 * cohort
    # One client adds an update of norm 0.1 and a vote of one half.
    assert math.hypot(0.1 / noise.std(), 0.5 / vote_noise.std()) == pytest.approx(1, abs=0.03)
    assert vote_noise.std() == pytest.approx(max(1, cohort / 20), rel=0.08)


def epsilon_after(mean, cohort_sizes, population):
    state = mean.initialize(0)
    for size in cohort_sizes:
        state, metrics = mean.advance(state, Updates(size, size, population_size=population))
    return metrics["epsilon"]


def divergence_bound(order, share, deviation):
    """Theorem 9 of Wang, Balle and Kasiviswanathan (arXiv 1808.00087), for a Gaussian."""

    def gaussian(j):
        return j / (2 * deviation**2)

    second = min(4 * math.expm1(gaussian(2)), 2 * math.exp(gaussian(2)))
    terms = [second, *(2 * math.exp((j - 1) * gaussian(j)) for j in range(3, order + 1))]
    total = sum(share**j * math.comb(order, j) * term for j, term in enumerate(terms, 2))
    return math.log1p(total) / (order - 1)


def test_epsilon_is_that_of_replacing_one_client_in_cohorts_of_fixed_size():
    def epsilon(order):  # The conversion of Canonne, Kamath and Steinke (arXiv 2004.00010).
        spent = 30 * divergence_bound(order, 0.01, 0.5) + 2 * divergence_bound(order, 0.1, 0.5)
        return spent + math.log1p(-1 / order) - math.log(1e-5 * order) / (order - 1)

    found = epsilon_after(PrivateMean(1.0, 1.0, 1e-5), [10] * 30 + [100] * 2, population=1000)
    assert found == pytest.approx(min(map(epsilon, range(2, 15))), rel=1e-6)


def test_epsilon_bounds_the_exact_loss_of_two_opposite_clients():
    # Balle and Wang (2018): Gaussians whose means are `gap` deviations apart. With everyone in
    # each of 9 rounds, swapping an update for its opposite moves the sum by twice the clip.
    gap, normal = 2 / 4.0 * math.sqrt(9), scipy.stats.norm.cdf
    exact = scipy.optimize.brentq(
        lambda e: normal(gap / 2 - e / gap) - math.exp(e) * normal(-gap / 2 - e / gap) - 1e-5, 0, 50
    )
    assert exact < epsilon_after(PrivateMean(4.0, 1.0, 1e-5), [10] * 9, 10) < 1.12 * exact


def test_noise_added_after_rounds_without_it_promises_nothing(make_process, tmp_path):
    cohort, rows_seen = problem.uneven_clients(), []
    fedtrain.run(make_process(), lambda _: cohort, 1, tmp_path)
    private = make_process(dp_noise_multiplier=0.1, dp_clip_norm=0.5)
    fedtrain.run(
        private, lambda _: cohort, 2, tmp_path, hooks=[lambda s, m, r: rows_seen.append(m)]
    )
    assert [metrics["epsilon"] for metrics in rows_seen] == [math.inf]
