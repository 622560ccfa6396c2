"""Epsilon against published values and other accountants, and what is refused. Nothing trains."""

import json
import math

import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
import scipy.stats

from fedtrain.algorithms.aggregators import accounting, blt, loss_distribution
from tests.support import run_cli, run_python

THETAS = np.array([0.9999999999921251, 0.9944453083640997, 0.8985923474607591, 0.4912001418098778])
OMEGAS = [0.0070314825502323835, 0.10613806907600574, 0.1898159060327625, 0.1966594748073734]
BLT = {"sampler": "min_separation", "dp_mechanism": "blt"}


def as_flags(**flags):
    return [f"--{name}={value}" for name, value in flags.items()]


def forecast(clients, cohort, rounds, **flags):
    sizes = as_flags(num_clients=clients, clients_per_round=cohort, total_rounds=rounds)
    return json.loads(run_cli("privacy", "--json", *sizes, *as_flags(**flags)).stdout)


def gaussian_epsilon(gap, delta=1e-5):
    """Of two Gaussians whose means are `gap` deviations apart."""
    cdf = scipy.stats.norm.cdf
    return scipy.optimize.brentq(
        lambda e: cdf(gap / 2 - e / gap) - math.exp(e) * cdf(-gap / 2 - e / gap) - delta, 0, 300
    )


def library_epsilon(*stretches, delta=1e-5):
    import dp_accounting as dp

    accountant = dp.pld.PLDAccountant(value_discretization_interval=1e-3)
    for multiplier, rate, count in stretches:
        accountant.compose(dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(multiplier)), count)
    return accountant.get_epsilon(delta)


def blt_matrix(rounds):
    column = [1, *(THETAS ** np.arange(rounds - 1)[:, None] @ OMEGAS)]
    return np.tril(scipy.linalg.toeplitz(column))


@pytest.mark.parametrize(
    ("clients", "cohort", "multiplier", "rounds", "delta", "expected"),
    [  # By dp-accounting 0.6.0's PLDAccountant, on its default grid.
        (60_000, 256, 1.12, 14_063, 1e-5, 2.310),
        (10_000, 100, 4, 10_000, 1e-5, 0.947),
        (763_430, 5000, 1, 5000, 1e-9, 3.899),
        (763_430, 1667, 1, 5000, 1e-9, 1.262),
        (763_430, 1250, 1, 5000, 1e-9, 0.950),
        (200, 20, 1.5, 20, 1e-5, 1.693),
    ],
)
def test_poisson_epsilon(clients, cohort, multiplier, rounds, delta, expected):
    flags = {"sampler": "poisson", "dp_noise_multiplier": multiplier, "dp_delta": delta}
    found = forecast(clients, cohort, rounds, **flags)
    assert expected - 0.0005 <= found["epsilon"] <= expected + 0.001
    assert found["assumes"] == "adding or removing one client, Poisson sampling"


@pytest.mark.parametrize(
    "stretches",
    [
        [(1.0, 0.1, 1)],
        [(1.0, 0.1, 63)],
        [(1.0, 0.1, 64)],
        [(0.5, 0.9, 7)],
        [(1.0, 0.1, 5), (2.0, 0.1, 30), (2.0, 0.5, 3)],
    ],
)
def test_every_round_and_changed_settings_agree_with_the_librarys_accountant(stretches):
    expected = library_epsilon(*stretches)
    found = loss_distribution.poisson_epsilon(tuple(stretches), 1e-5)
    assert expected * (1 - 1e-4) <= found <= expected * 1.001


@pytest.mark.parametrize(("delta", "slack"), [(1e-5, 1.001), (1e-10, 1.001), (1e-18, 1.1)])
def test_with_everyone_sampled_it_bounds_the_exact_epsilon(delta, slack):
    exact = gaussian_epsilon(math.sqrt(50) / 3, delta)
    assert exact <= loss_distribution.poisson_epsilon(((3.0, 1.0, 50),), delta) <= exact * slack


def test_a_loss_too_wide_for_any_grid_still_has_a_bound():
    mean = 10**6 / 2  # Of the summed loss, whose deviation is 1000.
    assert mean + 4000 < loss_distribution.poisson_epsilon(((1.0, 1.0, 10**6),), 1e-5) < 1.02 * mean


def test_a_long_run_seldom_composes(monkeypatch):
    calls, compose = [], loss_distribution._read_off
    monkeypatch.setattr(loss_distribution, "_read_off", lambda *a: calls.append(a) or compose(*a))
    counts = range(100_000, 101_000)
    found = [loss_distribution.poisson_epsilon(((4.0, 0.01, n),), 1e-5) for n in counts]
    assert found == sorted(found)
    assert 0 < len(calls) < 40


@pytest.mark.parametrize(("rounds", "expected"), [(1500, 0.616), (3000, 0.633)])
def test_the_multiplier_for_a_target(rounds, expected):
    found = forecast(10**6, 1000, rounds, sampler="poisson", dp_target_epsilon=2, dp_delta=1e-6)
    assert found["noise_multiplier"] == pytest.approx(expected, abs=0.001)
    assert 1.999 < found["epsilon"] <= 2


@pytest.mark.parametrize(
    ("rounds", "apart", "multiplier", "rho", "expected"),
    [
        (100, 50, 1, 3.17226586, None),
        (2000, 400, 7.379, 0.19463, 3.926),
        (1280, 300, 7.379, 0.15353, 3.458),
    ],
)
def test_blt_epsilon(rounds, apart, multiplier, rho, expected):
    if rounds == 1280:  # The table has four turns, and the rounds leave room for a fifth.
        columns = blt_matrix(rounds)[:, ::apart]
        four, five = (np.sum(columns[:, :k].sum(axis=1) ** 2) / 2 / multiplier**2 for k in (4, 5))
        assert four == pytest.approx(rho, abs=1e-5)
        assert accounting._gaussian_epsilon([(1, 2 * four)], 1e-10) == pytest.approx(
            expected, abs=5e-4
        )
        rho, expected = five, None
    flags = {"min_separation_rounds": apart, "dp_noise_multiplier": multiplier, "dp_delta": 1e-10}
    found = forecast(10**6, 1000, rounds, **BLT, **flags)["epsilon"]
    assert found == pytest.approx(gaussian_epsilon(math.sqrt(2 * rho), 1e-10), rel=2e-5)
    assert expected is None or found == pytest.approx(expected, abs=5e-4)


def test_no_pattern_of_turns_is_worse_than_blts_sensitivity():
    matrix = blt_matrix(11)
    patterns = [np.array([n >> i & 1 for i in range(11)]) for n in range(2**11)]
    for apart in (1, 3, 4, 20):
        allowed = [p for p in patterns if (np.diff(np.flatnonzero(p)) >= apart).all()]
        worst = max(np.sum((matrix @ pattern) ** 2) for pattern in allowed)
        assert blt.squared_sensitivity(11, apart) == pytest.approx(worst)


def test_blts_float32_buffers_stay_true_over_a_long_run():
    zeros, rng, noises = [np.zeros(8, np.float32)], np.random.default_rng(0), []
    buffers = blt.empty_buffers(zeros)
    for _ in range(2000):
        (noise,), buffers = blt.noisy_mean(zeros, buffers, 1, 1.0, rng)
        noises.append(noise)
    draws = np.random.default_rng(0).standard_normal((2000, 8), np.float32)
    np.testing.assert_allclose(blt_matrix(2000) @ noises, draws, atol=1e-5)


def test_the_other_accountants(tmp_path):
    def epsilon(**flags):
        return forecast(200, 20, 25, dp_noise_multiplier=1.5, **flags)["epsilon"]

    assert forecast(200, 20, 20, dp_noise_multiplier=1.5)["epsilon"] == pytest.approx(10.51, 1e-3)
    assert epsilon(sampler="min_separation") == pytest.approx(gaussian_epsilon(3**0.5 / 1.5))
    (tmp_path / "own.py").write_text(
        "import fedtrain\n"
        "class First(fedtrain.Sampler):\n"
        "    def sample(self, state, draw): return None, range(draw.size)\n"
    )
    assert epsilon(sampler=f"{tmp_path}/own.py:First") == pytest.approx(gaussian_epsilon(10 / 1.5))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"dp_noise_multiplier": ""}, "Give --dp_noise_multiplier"),
        ({"num_clients": ""}, "Add --num_clients"),
        ({"dp_target_epsilon": 1}, "not both"),
        ({"total_rounds": 10**9}, "too many rounds"),
        ({"clients_per_round": 101}, "Cannot sample 101"),
        ({"dp_mechanism": "blt"}, "Add --sampler=min_separation"),
        ({"dp_mechanism": "blt", "sampler": "poisson"}, "Add --sampler=min_separation"),
        ({"sampler": "power_of_choice"}, "looks at the clients' data"),
        ({**BLT, "min_separation_rounds": 11}, "10 or less"),
        ({**BLT, "dp_noise_multiplier": "", "dp_target_epsilon": 1e-9, "dp_delta": 1e-9}, "Raise"),
    ],
)
def test_what_cannot_be_accounted_is_refused(flags, message):
    flags = as_flags(**{"num_clients": 100, "dp_noise_multiplier": 1, **flags})
    assert message in run_cli("privacy", *flags, status=2).stderr


@pytest.mark.slow
def test_the_command_loads_no_framework():
    outcome = run_python("""
        import sys
        from fedtrain.cli.main import run_command
        run_command(["privacy", "--num_clients=200", "--sampler=poisson", "--dp_target_epsilon=2"])
        sys.exit(len({"tensorflow", "jax", "keras"} & sys.modules.keys()))
    """)
    assert outcome.status == 0
    assert "adding or removing one client, Poisson sampling" in outcome.stdout
