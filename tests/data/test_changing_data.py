"""Files that change while a job reads its clients from them."""

import contextlib
import os
import pickle
import shutil
import sqlite3
import tempfile

import numpy as np
import pytest
import xxhash

import fedtrain
from fedtrain.checkpoint.reading import load_checkpoint
from fedtrain.core.errors import FedtrainError, UsageError
from fedtrain.data import fingerprints, preprocessing
from tests.data.writers import contents, load, write_hdf5, write_image, write_sqlite
from tests.support import read_results, run_cli

KINDS = ["sqlite", "hdf5", "images"]
OVERWRITE = (
    "UPDATE examples SET serialized_example_proto = "
    "(SELECT serialized_example_proto FROM examples WHERE rowid = 1)"
)


@pytest.fixture(autouse=True)
def images_are_read_on_demand(monkeypatch):
    monkeypatch.setattr(preprocessing, "_MOST_BYTES_OF_DECODED_IMAGES", 0)


def write_data(folder, kind, seed=0):
    """Every seed gives files of the same names and sizes."""
    path = write_files(folder, kind, seed)
    # A file's times move in ticks of some milliseconds, and a change within the same one is unseen.
    with tempfile.TemporaryFile(dir=folder) as clock:
        written_by = os.fstat(clock.fileno()).st_ctime_ns
        while os.fstat(clock.fileno()).st_ctime_ns == written_by:
            os.utime(clock.fileno())
    return path


def write_files(folder, kind, seed):
    rng = np.random.default_rng(seed)
    folder.mkdir(exist_ok=True)
    clients = {name: {"x": rng.random((4, 3), np.float32), "y": [0, 1] * 2} for name in "ab"}
    if kind == "sqlite":
        return write_sqlite(folder / "a.sqlite", {"train": clients})
    if kind == "hdf5":
        return write_hdf5(folder / "a.h5", clients)
    for name in ("a/cat/1", "a/dog/1", "b/cat/1", "b/dog/1"):
        write_image(folder / f"{name}.bmp", rng.integers(256, size=(4, 4), dtype=np.uint8))
    return folder


def copy_files(source, target, how):
    for file in [file for file in source.rglob("*") if file.is_file()]:
        place = target / file.relative_to(source)
        before = place.stat()
        if how == "renamed over":
            os.replace(shutil.copy(file, f"{place}.new"), place)
        else:
            shutil.copyfile(file, place)
        shift = 0 if how == "with its old time" else 10**9
        os.utime(place, ns=(before.st_atime_ns, before.st_mtime_ns + shift))


def assert_stops(clients, message="has changed since this job first read it"):
    for _ in range(2):  # Another thread, or a hook that catches the error, may ask again.
        with pytest.raises(FedtrainError, match=message) as raised:
            contents(clients)
        assert not isinstance(raised.value, UsageError)


@pytest.mark.parametrize("how", ["in place", "renamed over", "with its old time"])
@pytest.mark.parametrize("kind", KINDS)
def test_other_content_is_never_handed_out(kind, how, tmp_path):
    train = load(write_data(tmp_path / "data", kind)).train
    sent = pickle.dumps(list(train))
    write_data(tmp_path / "other", kind, seed=1)
    copy_files(tmp_path / "other", tmp_path / "data", how)
    assert_stops(train)
    assert_stops(pickle.loads(sent))


@pytest.mark.parametrize("how", ["in place", "renamed over"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_same_content_goes_on(kind, how, tmp_path):
    path = write_data(tmp_path / "data", kind)
    data = load(path)
    before, sent = contents(data.train), pickle.dumps(list(data.train))
    copy_files(shutil.copytree(tmp_path / "data", tmp_path / "copy"), tmp_path / "data", how)
    assert contents(data.train) == contents(pickle.loads(sent)) == before
    assert load(path).fingerprint == data.fingerprint


@pytest.mark.parametrize("kind", KINDS)
def test_a_deleted_or_emptied_file_is_not_called_damaged(kind, tmp_path):
    train = load(write_data(tmp_path / "data", kind)).train
    for file in (tmp_path / "data").rglob("*.*"):
        file.write_bytes(b"")
    assert_stops(train)
    shutil.rmtree(tmp_path / "data")
    assert_stops(train, "has been moved or deleted")


@pytest.mark.parametrize("kind", KINDS)
def test_a_new_working_folder_changes_nothing(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train = load(write_data(tmp_path / "data", kind).relative_to(tmp_path)).train
    before = contents(train)
    (tmp_path / "elsewhere").mkdir()
    write_data(tmp_path / "elsewhere" / "data", kind, seed=1)
    monkeypatch.chdir("elsewhere")
    assert contents(train) == before


@pytest.mark.parametrize("journal", ["DELETE", "WAL"])
def test_an_update_stops_the_job_and_changes_the_fingerprint(journal, tmp_path):
    path = write_data(tmp_path, "sqlite")
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as writer:
        writer.execute(f"PRAGMA journal_mode = {journal}")
        data = load(path)
        first_row = contents(data.train)["a"][0][0]
        writer.execute(OVERWRITE + " WHERE client_id = 'b'")  # With WAL, the file stays as it is.
        assert_stops(data.train)
        again = load(path)
        assert again.fingerprint != data.fingerprint
        assert contents(again.train)["b"][0] == [first_row] * 4


@pytest.mark.parametrize("kind", ["sqlite", "hdf5"])
def test_an_untouched_file_is_not_digested_again(kind, tmp_path, monkeypatch):
    train = load(write_data(tmp_path, kind)).train
    before = contents(train)
    monkeypatch.setattr(xxhash, "xxh3_128", None)
    assert contents(train) == contents(pickle.loads(pickle.dumps(list(train)))) == before


def test_a_file_too_large_to_compare_stops_when_it_is_touched(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprints, "MOST_BYTES_DIGESTED", 100)
    path = write_data(tmp_path, "hdf5")
    data = load(path)
    before, sent = contents(data.train), pickle.dumps(list(data.train))
    path.chmod(0o444)
    assert contents(data.train) == before
    os.utime(path, (1, 1))
    assert_stops(data.train, "too large to compare")
    assert load(path).fingerprint == data.fingerprint
    assert contents(pickle.loads(sent)) == before  # As a worker finds a copy on its own disk.
    os.utime(path, (2, 2))
    assert_stops(pickle.loads(sent), "too large to compare")


def test_a_memory_map_is_read_once(tmp_path):
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (4, 2))
    data = fedtrain.federated_data((x, [0, 1] * 2), (x, [0, 1] * 2), num_clients=1)
    x[:] = 7
    assert [client.load()[0].max() for client in (*data.train, *data.test)] == [0, 0]


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_run_stops_and_goes_on_once_the_data_is_back(kind, tmp_path, backend):
    path = write_data(tmp_path / "data", kind)
    shutil.copytree(tmp_path / "data", tmp_path / "kept")
    write_data(tmp_path / "other", kind, seed=1)
    settings = {"data": path, "model": "linear", "total_rounds": 10, "root_output_dir": tmp_path}
    settings["test_fraction"] = 0.5
    flags = [f"--{name}={value}" for name, value in settings.items()]
    run_cli("train", *flags, "--exp_name=unbroken")

    def replace(state, metrics, round_num):
        if round_num == 4:
            copy_files(tmp_path / "other", tmp_path / "data", "in place")

    with pytest.raises(FedtrainError, match="has changed"):
        fedtrain.train(**settings, exp_name="run", hooks=[replace], backend=backend.name)
    assert load_checkpoint(tmp_path / "run").round_num == 4
    assert "data_fingerprint" in run_cli("train", *flags, "--exp_name=run", status=2).stderr
    copy_files(tmp_path / "kept", tmp_path / "data", "renamed over")
    run_cli("train", *flags, "--exp_name=run")
    assert read_results(tmp_path / "run") == read_results(tmp_path / "unbroken")
