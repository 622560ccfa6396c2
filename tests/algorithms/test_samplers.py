"""Each sampler's rule and distribution, and samplers of a user's own."""

import collections
import itertools
import math
import re
from collections.abc import Sequence

import numpy as np
import pytest

import fedtrain
from fedtrain.algorithms.samplers import MinSeparation, Poisson, Sampling, sampling_of
from fedtrain.core.errors import UsageError
from tests.algorithms import problem
from tests.algorithms.clocks import idle_process, play, sized_clients, with_profiles, write_profiles

IN_TURN = """
import fedtrain

class InTurn(fedtrain.Sampler):
    def sample(self, first, draw):
        first = first or 0
        return first + draw.size, [(first + i) % len(draw.clients) for i in range(draw.size)]

class Broken(fedtrain.Sampler):
    def sample(self, state, draw):
        return state["visits"], []

def not_a_class():
    pass
"""


def cohorts(sizes, rounds, **flags):
    _, metrics = play(idle_process(**flags), sized_clients(sizes), rounds)
    return [[*map(int, ids)] for ids in metrics["sampled_clients"]]


def attendance(drawn, size):
    """Returns a table of 0 and 1, with a row for each round and a column for each client."""
    return np.array([np.isin(range(size), cohort) for cohort in drawn], float)


@pytest.mark.parametrize("clock", [None, "lognormal", "table"])
def test_the_uniform_sampler_draws_what_sample_cohort_does(clock, tmp_path):
    if clock == "table":  # Hours that never close during the test.
        hours = {"available_from": [0] * 50, "available_until": [23] * 50}
        clock = write_profiles(
            tmp_path, sized_clients([1] * 50), secs_per_example=[1] * 50, **hours
        )
    drawn = cohorts([1] * 50, 6, seed=3, clients_per_round=7, client_profiles=clock)
    assert drawn == [fedtrain.sample_cohort(range(50), 7, 3, t) for t in range(1, 7)]


def test_poisson_tosses_an_independent_coin_for_each_client():
    table = attendance(cohorts([1] * 10, 2000, sampler="poisson", clients_per_round=2), 10)
    assert table.mean(axis=0) == pytest.approx([0.2] * 10, abs=0.035)
    with_next_round = np.hstack([table[:-1], table[1:]])
    assert np.corrcoef(with_next_round.T) == pytest.approx(np.eye(20), abs=0.09)
    binomial = [math.comb(10, k) * 0.2**k * 0.8 ** (10 - k) for k in range(11)]
    shares = np.bincount(table.sum(axis=1).astype(int), minlength=11) / len(table)
    assert shares == pytest.approx(binomial, abs=0.03)


def test_an_empty_poisson_round_leaves_the_model_alone(make_process):
    process = with_profiles(make_process(sampler="poisson", clients_per_round=1, num_clients=5))
    state, clients, sizes = process.initialize(), problem.uneven_clients(), []
    for _ in range(8):
        before, (state, metrics) = state, process.next(state, clients)
        sizes.append(metrics["num_finished"])
        assert (problem.bits(state.model) == problem.bits(before.model)) == (sizes[-1] == 0)
    assert min(sizes) == 0 < max(sizes)


@pytest.mark.parametrize(("given", "separation"), [(2, 2), (None, 4)])
def test_min_separation_is_uniform_among_those_that_have_rested(given, separation):
    flags = {"sampler": "min_separation", "min_separation_rounds": given, "clients_per_round": 3}
    table = attendance(cohorts([1] * 14, 1000, **flags), 14)
    assert set(table.sum(axis=1)) == {3}
    assert table.mean(axis=0) == pytest.approx([3 / 14] * 14, abs=0.04)
    gaps = np.concatenate([np.diff(np.flatnonzero(column)) for column in table.T])
    assert gaps.min() == separation
    # A client that has just rested has the chance of any other, and so has one that waited.
    chance = 3 / (14 - 3 * (separation - 1))
    for gap in (separation, separation + 1):
        assert np.mean(gaps[gaps >= gap] == gap) == pytest.approx(chance, abs=0.04)


def test_power_of_choice_with_no_spare_candidate_samples_by_size():
    sizes = np.array([1, 0, 2, 3, 4])
    flags = {"sampler": "power_of_choice", "power_of_choice_candidates": 2, "clients_per_round": 2}
    counts = collections.Counter(map(tuple, cohorts(sizes, 1500, **flags)))
    p = sizes / sizes.sum()
    for a, b in itertools.combinations(range(5), 2):
        chance = p[a] * p[b] * (1 / (1 - p[a]) + 1 / (1 - p[b]))
        assert counts[a, b] / 1500 == pytest.approx(chance, abs=0.04 if chance else 0)


def test_power_of_choice_trains_the_highest_losses_and_asking_is_free(make_process, tmp_path):
    sound = problem.uneven_clients()
    clients = [*sound, problem.nan_client(), problem.empty_client()]
    table = write_profiles(tmp_path, clients, secs_per_example=[1] * 7)
    flags = {"sampler": "power_of_choice", "power_of_choice_candidates": 7, "clients_per_round": 2}
    process = with_profiles(make_process(client_profiles=table, num_clients=7, **flags))
    state, time = process.initialize(), 0
    w = problem.vector(state)
    for _ in range(4):
        worst = sorted(sound, key=lambda c: problem.loss_and_gradient(w, c.x, c.y)[0])[-2:]
        w = w + np.mean([problem.local_sgd(w, client, 0.1)[0] for client in worst], axis=0)
        time += max(client.num_examples for client in worst)
        state, metrics = process.next(state, clients)
        assert metrics["sampled_clients"] == sorted(client.id for client in worst)
        assert metrics["simulated_time"] == time
        assert metrics["bytes_down"] == metrics["bytes_up"] == 2 * 4 * problem.NUM_PARAMETERS
    np.testing.assert_allclose(problem.vector(state), w, atol=1e-5)


@pytest.mark.parametrize(
    "flags",
    [
        {"sampler": "uniform"},
        {"sampler": "poisson"},
        {"sampler": "min_separation"},
        {"client_profiles": "lognormal", "buffer_size": 3},
    ],
    ids=str,
)
def test_a_round_touches_few_of_a_trillion_clients(flags):
    touched = []

    class Everyone(Sequence):
        def __len__(self):
            return 10**12

        def __getitem__(self, place):
            touched.append(place)
            assert len(touched) < 500
            return fedtrain.ArrayClient(str(place), np.zeros((1, 1)), np.zeros(1))

    _, metrics = play(idle_process(**flags), Everyone(), 3)
    assert min(metrics["num_finished"]) > 0


@pytest.fixture
def own_file(tmp_path):
    (tmp_path / "mine.py").write_text(IN_TURN)
    return tmp_path / "mine.py"


def test_your_own_sampler_from_a_file_a_class_or_an_instance(own_file):
    scope = {}
    exec(IN_TURN, scope)
    for sampler in (f"{own_file}:InTurn", scope["InTurn"], scope["InTurn"]()):
        drawn = cohorts([1] * 5, 3, sampler=sampler, clients_per_round=2)
        assert drawn == [[0, 1], [2, 3], [0, 4]]


def test_your_own_sampler_sees_only_clients_that_are_free_with_their_sizes():
    seen = []

    class Largest(fedtrain.Sampler):
        def sample(self, state, draw):
            seen.append([client.id for client in draw.clients])
            assert draw.example_counts().tolist() == [c.num_examples for c in draw.clients]
            return None, np.argsort(-draw.example_counts())[: draw.size]

    flags = {"client_profiles": "lognormal", "buffer_size": 1, "clients_per_round": 2}
    _, metrics = play(idle_process(sampler=Largest, **flags), sized_clients([1, 9, 2, 8, 3]), 2)
    assert seen == [[*"01234"], sorted([*"024", *metrics["sampled_clients"][0]])]


def test_a_sampler_that_keeps_state_in_itself_gets_a_warning(caplog):
    class Forgetful(fedtrain.Sampler):
        def __init__(self):
            self.count, self.seen, self.rng = 0, [], np.random.default_rng(0)
            self.chances = np.full(5, 0.2)

        def sample(self, state, draw):
            self.count += 1
            self.seen.append(self.rng.choice(5, p=self.chances))
            return state, self.seen[-1:]

    cohorts([1] * 5, 3, sampler=Forgetful, clients_per_round=1)
    assert re.findall(r"Forgetful.sample changes self.(\w+)", caplog.text) == [
        "count",
        "seen",
        "rng",
    ]


def returning(value):
    return type("Mine", (fedtrain.Sampler,), {"sample": lambda self, state, draw: value})


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"sampler": returning([0, 1])}, r"Mine.sample must return \(state, positions\)"),
        ({"sampler": returning((0, 1))}, "must return"),
        ({"sampler": returning((None, ["0"]))}, "a whole number for each"),
        ({"sampler": returning((None, [True, False]))}, "a whole number for each"),
        ({"sampler": returning((None, [1, 1]))}, "Each may come once"),
        ({"sampler": returning((None, [-1]))}, "from 0 to 4"),
        ({"sampler": returning((None, [5]))}, "from 0 to 4"),
        (
            {"sampler": returning((0, [0, 1, 2])), "buffer_size": 1},
            "no more than draw.size, here 2",
        ),
        ({"sampler": type("Mine", (fedtrain.Sampler,), {"sampel": len})}, "no method `sample`"),
        ({"sampler": type("Mine", (returning(0),), {"sampling": "separated"})}, "Set it to"),
        ({"sampler": "FILE:not_a_class"}, "subclass of fedtrain.Sampler"),
        ({"sampler": "FILE:Broken"}, r"(?s)--sampler=.*mine.py.*not subscriptable"),
        ({"sampler": "poison"}, "Choose from: uniform, poisson"),
        ({"sampler": "min_separation", "min_separation_rounds": 3}, "Set it to 2 or less"),
        ({"sampler": "power_of_choice", "power_of_choice_candidates": 6}, "from 2 to 5"),
        ({"sampler": "power_of_choice", "client_weighting": "examples"}, "every client the same"),
        ({"min_separation_rounds": 2}, "no effect without --sampler=min_separation"),
        ({"sampler": "poisson", "buffer_size": 2}, "keeps a fixed number of clients at work"),
        ({"algorithm": "scaffold", "buffer_size": 2}, "to change together"),
        ({"round_deadline_secs": 1, "buffer_size": 2}, "waits for no client"),
        ({"round_deadline_secs": 1, "client_profiles": None}, "how long clients take"),
    ],
)
def test_a_mistake_is_explained(flags, message, own_file):
    flags = {"clients_per_round": 2, "client_profiles": "lognormal", **flags}
    if isinstance(flags.get("sampler"), str):
        flags["sampler"] = flags["sampler"].replace("FILE", str(own_file))
    with pytest.raises(fedtrain.FedtrainError, match=message):
        cohorts([1] * 5, 1, **flags)


@pytest.mark.parametrize("given", [[], {"a": 1}, iter([]), [(np.zeros((1, 1)), np.zeros(1))] * 2])
def test_next_wants_the_list_of_all_clients(given):
    with pytest.raises(UsageError, match="the same list of all clients"):
        play(idle_process(sampler="poisson", clients_per_round=1), given, 1)


def test_an_override_does_not_inherit_what_a_sampler_declares():
    assert sampling_of(fedtrain.Sampler()) is Sampling.UNIFORM
    assert sampling_of(MinSeparation()) is Sampling.SEPARATED
    assert sampling_of(type("Same", (Poisson,), {})()) is Sampling.POISSON
    assert sampling_of(type("Other", (Poisson,), {"sample": len})()) is None
    assert sampling_of(returning(0)()) is None
