"""A disk or a mount that fails is no mistake of the user's, and no damage to the file."""

import builtins
import contextlib
import errno
import gzip
import io
import itertools
import os
import sqlite3
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fedtrain.core import user_code
from fedtrain.core.errors import StorageError, UsageError
from fedtrain.data import fingerprints, preprocessing
from fedtrain.data.readers import hdf5, sqlite
from tests.data.writers import contents, load, write, write_hdf5, write_image, write_sqlite
from tests.support import run_cli, snapshot

TABLE = b"client,size,label\na,1,no\na,2,yes\nb,3,no\nb,5,yes\n"
ARRAYS = {"x": np.arange(8, dtype=np.float32).reshape(4, 2), "y": np.arange(4) % 2}


def write_data(folder, name):
    path = folder / name
    if name == "a.zip":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("a.csv", TABLE)
    elif name == "a.tgz":
        with tarfile.open(path, "w:gz") as archive:
            archive.add(write(folder / "a.csv", TABLE), "a.csv")
    elif name == "images":
        for shade, label in enumerate(("cat", "dog")):
            write_image(path / "a" / label / "1.png", np.full((2, 2), shade, np.uint8))
    else:
        {
            "a.csv": lambda: write(path, TABLE),
            "a.csv.gz": lambda: write(path, gzip.compress(TABLE)),
            "a.parquet": lambda: pd.read_csv(io.BytesIO(TABLE)).to_parquet(path),
            "a.npz": lambda: np.savez(path, **ARRAYS, client=list("aabb")),
            "a.h5": lambda: write_hdf5(path, {"a": ARRAYS, "b": ARRAYS}),
            "a.sqlite": lambda: write_sqlite(path, {"train": {"a": ARRAYS, "b": ARRAYS}}),
        }[name]()
    return path


@contextlib.contextmanager
def failing(folder, code, is_due):
    """Makes Python's reads of the files in a folder fail, whenever `is_due` of their count."""
    original, count, failures = io.open, itertools.count(), []

    def fail_if_due():
        if is_due(next(count)):
            failures.append(code)
            raise OSError(code, os.strerror(code))

    class File(io.FileIO):
        def readinto(self, buffer):
            fail_if_due()
            return super().readinto(buffer)

        def readall(self):
            fail_if_due()
            return super().readall()

    def opened(file, mode="r", *args, **kwargs):
        if mode == "rb" and isinstance(file, str | Path) and Path(file).is_relative_to(folder):
            return io.BufferedReader(File(os.fspath(file)))
        return original(file, mode, *args, **kwargs)

    fingerprints._digest_file.cache_clear()
    with pytest.MonkeyPatch.context() as patch:
        for module, name in ((io, "open"), (builtins, "open"), (tarfile, "bltn_open")):
            patch.setattr(module, name, opened)
        yield failures


@pytest.mark.parametrize(("code", "lasts"), [(errno.EIO, True), (errno.ESTALE, False)])
@pytest.mark.parametrize(
    "name",
    ["a.csv", "a.csv.gz", "a.parquet", "a.npz", "a.zip", "a.tgz", "a.h5", "a.sqlite", "images"],
)
def test_any_read_may_fail(name, code, lasts, tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setattr(preprocessing, "_MOST_BYTES_OF_DECODED_IMAGES", 0)
    path, caches = write_data(tmp_path, name), tmp_path_factory.mktemp("caches")
    expected = contents(load(path).train)
    for first in itertools.count():
        with failing(tmp_path, code, first.__le__ if lasts else first.__eq__) as failures:
            try:
                assert contents(load(path, data_cache_dir=caches / str(first)).train) == expected
            except StorageError as error:
                assert str(error).startswith(f"Cannot read {path}")
                assert os.strerror(code) in str(error)
        if not failures:
            break
    assert first > 1


def test_the_command_exits_with_1(tmp_path):
    flags = f"--data={write_data(tmp_path, 'a.csv')}", f"--root_output_dir={tmp_path / 'runs'}"
    with failing(tmp_path, errno.ESTALE, lambda count: True):
        assert "Run the same command again" in run_cli("train", *flags, status=1).stderr
    with failing(tmp_path, errno.EACCES, lambda count: True):
        assert "that you may read it" in run_cli("train", *flags, status=2).stderr


def break_descriptors_of(path):
    """Makes reads by C libraries fail with a real EIO, as a read of address 0 does."""
    broken = []
    with open("/proc/self/mem", "rb") as unmapped:
        for number in os.listdir("/proc/self/fd"):
            if os.path.realpath(f"/proc/self/fd/{number}") == str(path):
                broken.append(os.dup2(unmapped.fileno(), int(number)))
    assert broken


@pytest.mark.parametrize(("name", "reader"), [("a.h5", hdf5), ("a.sqlite", sqlite)])
def test_a_failure_inside_the_library(name, reader, tmp_path, monkeypatch):
    path, connect, breaks = write_data(tmp_path, name), reader._connect, []

    def connect_and_break(path):
        connection = connect(path)
        if breaks and breaks.pop():
            break_descriptors_of(path)
        return connection

    expected = contents(load(path).train)
    monkeypatch.setattr(reader, "_connect", connect_and_break)
    breaks.append(True)
    train = load(path).train
    assert not breaks and contents(train) == expected

    breaks += [True] * 9
    with (
        failing(tmp_path, errno.EIO, lambda count: len(breaks) < 9),
        pytest.raises(StorageError, match="Input/output error"),
    ):
        load(path)


def test_sqlite_takes_no_lock_and_makes_no_file(tmp_path):
    path = write_data(tmp_path, "a.sqlite")
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA journal_mode = WAL")
    before = snapshot(tmp_path)
    hold = "import fcntl, sys; f = open(sys.argv[1], 'r+'); fcntl.lockf(f, 2); print(); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-Suc", hold, path], **pipes) as holder:
        holder.stdout.readline()
        train = load(path).train
        assert contents(train)["b"] == (ARRAYS["x"].tolist(), [0, 1, 0, 1])
        assert snapshot(tmp_path) == before
        holder.communicate(b"\n")


def test_half_a_transaction_is_not_read(tmp_path):
    path = write_data(tmp_path, "a.sqlite")
    crash = """if True:
        import os, sqlite3, sys
        database = sqlite3.connect(sys.argv[1])
        database.execute("PRAGMA cache_size = 1")
        database.execute("UPDATE examples SET serialized_example_proto = zeroblob(50000)")
        os._exit(0)
    """
    subprocess.run([sys.executable, "-Sc", crash, path], check=True)
    with pytest.raises(StorageError, match="a program is writing to it, or was cut short"):
        load(path)
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.execute("VACUUM")
    assert contents(load(path).train)["a"][0] == ARRAYS["x"].tolist()


@pytest.mark.parametrize(("code", "kind"), [(errno.EIO, StorageError), (errno.ENOENT, UsageError)])
def test_a_failure_in_the_users_own_reading(code, kind, tmp_path):
    file = write(tmp_path / "model.py", f"raise OSError({code}, 'No weights')")
    with pytest.raises(kind, match=r"No weights\n  at .*model.py:1"):
        user_code.load(f"{file}:build", "--model")
