"""TensorFlow Federated's SQLite and HDF5, whose clients are read on demand."""

import concurrent.futures
import contextlib
import pickle
import sqlite3

import h5py
import numpy as np
import pytest

from fedtrain.core.errors import UsageError
from fedtrain.data import loading
from fedtrain.data.loading import federated_data
from fedtrain.data.readers import hdf5, sqlite
from tests.data.writers import contents, load, write, write_hdf5, write_sqlite


def made_up(sizes, seed=0):
    rng = np.random.default_rng(seed)
    return {
        f"c{number:03d}": {"x": rng.random((size, 3), np.float32), "y": np.arange(size) % 3}
        for number, size in enumerate(sizes)
    }


def as_contents(clients):
    return {
        key: (features["x"].tolist(), features["y"].tolist()) for key, features in clients.items()
    }


WRITERS = {
    "hdf5": lambda folder, clients: write_hdf5(folder / "a.h5", clients),
    "sqlite": lambda folder, clients: write_sqlite(folder / "a.sqlite", {"default_split": clients}),
}


@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize("interleaved", [False, True])
def test_sqlite_gives_each_split_its_own_examples(indexed, interleaved, tmp_path):
    splits = {name: made_up([5, 1, 9], len(name)) for name in ("train", "heldout", "test")}
    path = write_sqlite(tmp_path / "a #1?.sqlite", splits, interleaved, indexed)
    before = path.read_bytes()
    data = federated_data(path)
    for clients, name in zip((data.train, data.validation, data.test), splits, strict=True):
        assert contents(clients) == as_contents(splits[name])
    assert path.read_bytes() == before


@pytest.mark.parametrize("given", ["", "a_train.h5"])
def test_hdf5_finds_its_test_file(given, tmp_path):
    train, test = made_up([4, 7]), made_up([2, 1, 3], seed=1)
    write_hdf5(tmp_path / "a_train.h5", train)
    write_hdf5(tmp_path / "a_test.h5", test)
    data = federated_data(tmp_path / given)
    assert (contents(data.train), contents(data.test)) == (as_contents(train), as_contents(test))


@pytest.mark.parametrize("kind", WRITERS)
def test_clients_load_from_threads_and_after_pickling(kind, tmp_path):
    clients = made_up([3, 0, 8, 5] * 5)
    train = load(WRITERS[kind](tmp_path, clients)).train
    assert [client.num_examples for client in train] == [3, 0, 8, 5] * 5
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda _: contents(train), range(4)))
    assert found == [as_contents(clients)] * 4
    assert contents(pickle.loads(pickle.dumps(list(train)))) == as_contents(clients)


@pytest.mark.parametrize(("kind", "reader"), [("hdf5", hdf5), ("sqlite", sqlite)])
def test_start_up_reads_a_sample_and_no_more(kind, reader, tmp_path, monkeypatch):
    path = WRITERS[kind](tmp_path, made_up([3] * 200))
    monkeypatch.setattr(loading, "_SAMPLE_CLIENTS", 5)
    read, original = set(), reader._Client.read
    monkeypatch.setattr(reader._Client, "read", lambda self: read.add(self.id) or original(self))
    data = federated_data(path)
    assert len(data.train) == 200
    assert len(read) == 5
    read.clear()
    federated_data(path, assets=data.assets).train[77].load()
    assert read == {"c000", "c077"}


@pytest.mark.parametrize("kind", WRITERS)
def test_a_store_can_be_dealt_anew(kind, tmp_path):
    data = load(WRITERS[kind](tmp_path, made_up([1, 11])), partition="iid", num_clients=4)
    assert [client.num_examples for client in data.train] == [3] * 4


@pytest.mark.parametrize("kind", WRITERS)
def test_a_file_cut_short_is_refused(kind, tmp_path):
    path = WRITERS[kind](tmp_path, made_up([50] * 20))
    write(path, path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(UsageError, match="damaged or cut short"):
        load(path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ("DELETE FROM examples WHERE rowid = 2", "counts 4 examples, and there are 3"),
        ("UPDATE examples SET serialized_example_proto = x'ff'", "not a tf.train.Example"),
        ("DROP TABLE client_metadata", "not in TensorFlow Federated's layout"),
        ("INSERT INTO client_metadata VALUES ('c', 'other', 1)", "has the splits"),
    ],
)
def test_a_wrong_database_is_explained(damage, message, tmp_path):
    path = WRITERS["sqlite"](tmp_path, made_up([4]))
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.execute(damage)
    with pytest.raises(UsageError, match=message):
        load(path)


def test_a_wrong_hdf5_file_is_explained(tmp_path):
    with h5py.File(tmp_path / "flat.h5", "w") as file:
        file["x"] = np.zeros(3)
    with pytest.raises(UsageError, match="no group 'examples', only 'x'"):
        load(tmp_path / "flat.h5")
    uneven = write_hdf5(tmp_path / "a.h5", {"a": {"x": np.zeros((3, 2)), "y": [0, 1]}})
    with pytest.raises(UsageError, match="client 'a': the arrays differ in length"):
        load(uneven)
