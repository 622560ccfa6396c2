"""Partitions, holdout and sampling."""

import collections

import numpy as np
import pytest

from fedtrain.algorithms.sampling import sample_cohort
from fedtrain.core.errors import UsageError
from fedtrain.data.loading import federated_data, load_data
from fedtrain.data.settings import DataSettings
from tests.data.writers import load, write_hdf5

ROWS = np.arange(1000, dtype=np.float32)[:, None]  # Each example says which it is.
LABELS = np.arange(1000) % 10


def rows_of(clients):
    return {client.id: client.load()[0][:, 0].astype(int).tolist() for client in clients}


def every_row(*parts):
    return sorted(row for part in parts for rows in rows_of(part).values() for row in rows)


@pytest.mark.parametrize("partition", ["iid", "shards", "dirichlet"])
def test_a_partition_deals_each_example_once_with_its_label(partition):
    data = load((ROWS, LABELS), partition=partition, num_clients=20)
    assert len(data.train) == 20
    assert every_row(data.train) == list(range(1000))
    for client in data.train:
        x, y = client.load()
        assert 0 < len(y) == client.num_examples
        np.testing.assert_array_equal(x[:, 0] % 10, y)
    other = load((ROWS, LABELS), partition=partition, num_clients=20, split_seed=1)
    assert rows_of(other.train) != rows_of(data.train)


def test_shards_give_a_client_two_classes_at_most():
    data = load((ROWS, LABELS), partition="shards", num_clients=20)
    assert {client.num_examples for client in data.train} == {50}
    assert max(len(set(client.load()[1])) for client in data.train) == 2


def test_a_small_alpha_makes_clients_differ_and_leaves_none_empty():
    def top_share(alpha):
        data = load((ROWS, LABELS), partition="dirichlet", num_clients=20, dirichlet_alpha=alpha)
        return np.mean([np.bincount(c.load()[1]).max() / c.num_examples for c in data.train])

    assert top_share(0.01) > 0.8
    assert top_share(100) < 0.25


def clients_of_uneven_mix(seed):
    rng = np.random.default_rng(seed)
    owners = rng.choice(6, 1000, p=[0.5, 0.3, 0.1, 0.06, 0.03, 0.01])
    return ROWS, np.minimum(rng.geometric(0.5, 1000) - 1, 4), owners


@pytest.mark.parametrize("seed", range(5))
def test_holdout_is_stratified_within_each_client(seed):
    _, labels, owners = arrays = clients_of_uneven_mix(seed)
    data = federated_data(arrays, test_fraction=0.2, validation_fraction=0.1, split_seed=seed)
    assert every_row(data.train, data.validation, data.test) == list(range(1000))
    for part, share, slack in ((data.test, 0.2, 1), (data.validation, 0.1, 1.25)):
        for client_id, rows in rows_of(part).items():
            own = labels[owners == int(client_id)]
            assert set(owners[rows]) <= {int(client_id)}
            assert abs(len(rows) - share * len(own)) <= 0.5
            fair = np.bincount(own, minlength=5) * len(rows) / len(own)
            assert abs(np.bincount(labels[rows], minlength=5) - fair).max() < slack


def test_whole_clients_are_held_out():
    arrays = ROWS, LABELS, np.arange(1000) // 50
    data = federated_data(arrays, holdout="clients", test_fraction=0.25, validation_fraction=0.1)
    parts = data.train, data.validation, data.test
    assert [len(part) for part in parts] == [13, 2, 5]
    assert {client.num_examples for part in parts for client in part} == {50}
    assert every_row(*parts) == list(range(1000))


def test_the_split_has_a_seed_of_its_own():
    def test_rows(seed, split_seed):
        settings = DataSettings(split_seed=split_seed)
        return every_row(load_data(settings, seed=seed, data=(ROWS, LABELS)).test)

    assert test_rows(1, 0) == test_rows(2, 0) != test_rows(1, 1)
    assert test_rows(1, -1) == test_rows(2, 1)


@pytest.mark.parametrize("holdout", ["examples", "clients"])
def test_clients_on_disk_are_split_like_clients_in_memory(holdout, tmp_path):
    x, y, owners = arrays = clients_of_uneven_mix(0)
    clients = {str(k): {"x": x[owners == k], "y": y[owners == k]} for k in range(6)}
    flags = {"holdout": holdout, "validation_fraction": 0.2}
    stored = federated_data(write_hdf5(tmp_path / "a.h5", clients), **flags)
    held = federated_data(arrays, **flags)
    for part in ("train", "validation", "test"):
        on_disk, in_memory = getattr(stored, part), getattr(held, part)
        assert rows_of(on_disk) == rows_of(in_memory)
        assert [c.num_examples for c in on_disk] == [c.num_examples for c in in_memory]


def test_a_client_with_one_example_keeps_it_for_training():
    data = federated_data((ROWS[:11], LABELS[:11], [0] * 10 + [1]), test_fraction=0.9)
    assert [client.num_examples for client in data.train] == [1, 1]


@pytest.mark.parametrize(
    ("clients", "flags", "message"),
    [
        (None, {"num_clients": 1001}, "Lower --num_clients"),
        (None, {"partition": "natural"}, "names none"),
        (LABELS, {"num_clients": 3}, "10 clients of its own"),
        (LABELS, {"holdout": "clients", "test_fraction": 0.01}, "leaves no test client"),
        (np.arange(1000), {}, "too small to spare any test example"),
        (None, {"test_fraction": 20}, "such as 0.2 for 20%"),
        (None, {"test_fraction": 0.5, "validation_fraction": 0.5}, "nothing to train on"),
    ],
)
def test_an_impossible_split_is_explained(clients, flags, message):
    with pytest.raises(UsageError, match=message):
        federated_data((ROWS, LABELS) if clients is None else (ROWS, LABELS, clients), **flags)


def test_cohorts_are_uniform_and_depend_on_seed_and_round_alone():
    cohorts = [sample_cohort(range(10), 3, 0, round_num) for round_num in range(2000)]
    assert all(len(set(cohort)) == 3 for cohort in cohorts)
    counts = collections.Counter(client for cohort in cohorts for client in cohort)
    assert len(counts) == 10
    assert max(abs(count - 600) for count in counts.values()) < 80  # Four deviations.
    assert sample_cohort(range(10), 3, 0, 7) == cohorts[7]
    assert sample_cohort(range(10**9), 3, 0, 7) != sample_cohort(range(10**9), 3, 1, 7)
