"""The cache among other people's files, and on file systems that lack locks or fsync."""

import concurrent.futures
import contextlib
import errno
import fcntl
import os
import resource
import socket
import sqlite3
import stat
import threading
import zipfile

import pytest

from fedtrain.core.errors import FedtrainError, StorageError, UsageError
from fedtrain.data import archives, cache
from fedtrain.data.readers import sqlite
from tests.data.writers import load, write, write_sqlite
from tests.support import snapshot


def write_set(folder):
    write(folder / "part" / "a.txt", "ours")


def fails_with(code, only_if=lambda *args: True):
    def fail(*args):
        if only_if(*args):
            raise OSError(code, os.strerror(code))

    return fail


@contextlib.contextmanager
def room_for_a_mebibyte():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def zip_of(path, rows):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("a.csv", "client,size,label\n" + "a,1,no\na,2,yes\n" * rows)
    return path


@pytest.mark.parametrize("kind", ["file", "folder", "link"])
@pytest.mark.parametrize("name", [".set.lock", ".set.partial", ".set.partial-abcdefgh"])
def test_a_stranger_beside_the_set_is_left_alone(name, kind, tmp_path):
    if kind == "link":
        (tmp_path / name).symlink_to(tmp_path / "nowhere")
    else:
        write(tmp_path / name / "notes.txt" if kind == "folder" else tmp_path / name, "theirs")
    before = snapshot(tmp_path)
    cache.fill(tmp_path / "set", write_set)
    after = snapshot(tmp_path)
    assert after.pop("set/part/a.txt") == b"ours"
    assert before.items() <= after.items()
    assert set(after) - set(before) <= {"set", "set/part", ".set.lock"}


@pytest.mark.parametrize("name", ["cache", "cache/unpacked", "cache/unpacked/set"])
def test_a_stranger_in_the_way_is_named(name, tmp_path):
    stranger = write(tmp_path / name, "theirs")
    before = snapshot(tmp_path)
    with pytest.raises(UsageError, match=f"^{stranger} is in the way"):
        cache.fill(tmp_path / "cache/unpacked/set", write_set)
    assert snapshot(tmp_path) == before


def test_a_strangers_folder_is_not_taken_for_a_set(own_cache):
    write(own_cache / "mnist" / "thesis.tex", "theirs")
    before = snapshot(own_cache)
    with pytest.raises(UsageError, match=f"^{own_cache / 'mnist'} .* holds none of its files"):
        load("mnist", data_mirror=own_cache.as_uri())
    assert snapshot(own_cache) == before


def test_only_abandoned_scratch_makes_room(tmp_path):
    for name, host in {"here": socket.gethostname(), "busy": "other", "old": "other"}.items():
        write(tmp_path / f".set.partial-{name}" / "fedtrain-scratch", host)
    os.utime(tmp_path / ".set.partial-old" / "fedtrain-scratch", (0, 0))

    def check(folder):
        left = {path.name for path in tmp_path.glob(".set.partial-*")} - {folder.parent.name}
        assert left == {".set.partial-busy"}

    cache.fill(tmp_path / "set", check)
    assert sorted(os.listdir(tmp_path)) == [".set.lock", "set"]


def test_jobs_without_locks_each_get_the_whole_set(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", fails_with(errno.ENOLCK))
    all_at_work = threading.Barrier(3, timeout=60)

    def job(_):
        def write_in_two_steps(folder):
            write(folder / "1", "first")
            all_at_work.wait()
            write(folder / "2", "second")

        cache.fill(tmp_path / "set", write_in_two_steps)
        return snapshot(tmp_path / "set")

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert list(pool.map(job, range(3))) == [{"1": b"first", "2": b"second"}] * 3
    assert sorted(os.listdir(tmp_path)) == [".set.lock", "set"]


def test_folders_need_no_fsync(tmp_path, monkeypatch):
    on_folders = fails_with(errno.EINVAL, lambda fd: stat.S_ISDIR(os.fstat(fd).st_mode))
    monkeypatch.setattr(os, "fsync", on_folders)
    cache.fill(tmp_path / "set", write_set)
    assert (tmp_path / "set/part/a.txt").read_text() == "ours"


@pytest.mark.parametrize(
    ("code", "advice"),
    [(errno.ENOSPC, "Free some"), (errno.EIO, "Check the mount"), (errno.EROFS, "may write")],
)
def test_the_advice_fits_the_failure(code, advice, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", fails_with(code))
    with pytest.raises(StorageError, match=f"{tmp_path / 'set'}: {os.strerror(code)}.*{advice}"):
        cache.fill(tmp_path / "set", write_set)
    assert os.listdir(tmp_path) == [".set.lock"]


def test_a_failed_write_blames_the_cache_and_not_the_archive(tmp_path, own_cache):
    archive, message = zip_of(tmp_path / "a.zip", 200_000), f"^Cannot fill the cache at {own_cache}"
    with room_for_a_mebibyte(), pytest.raises(StorageError, match=message):
        load(archive)


def test_an_archive_at_odds_with_itself_does_not_blame_the_cache(tmp_path):
    with zipfile.ZipFile(zip_of(tmp_path / "a.zip", 1), "a") as archive:
        archive.writestr("a.csv/b.csv", "")
    with pytest.raises(UsageError, match="a file and a folder of one name"):
        load(tmp_path / "a.zip")


def test_sqlite_needs_no_room_for_temporary_files(tmp_path):
    path = write_sqlite(tmp_path / "a.sqlite", {"train": {"a": {"x": [1.0], "y": [0]}}})
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        ids = [(f"{number:01000d}",) for number in range(5000)]  # Too many to sort in its cache.
        database.executemany("INSERT INTO client_metadata VALUES (?, 'train', 0)", ids)
    with room_for_a_mebibyte():
        assert len(sqlite.read(path).train.clients) == 5001


def test_an_archive_replaced_as_it_is_unpacked_is_not_cached(tmp_path, monkeypatch):
    archive, unpack = zip_of(tmp_path / "a.zip", 1), archives.unpack
    original = archive.read_bytes()
    with monkeypatch.context() as patch, pytest.raises(FedtrainError, match="has changed"):
        patch.setattr(archives, "unpack", lambda path, folder: unpack(zip_of(path, 5), folder))
        load(archive)
    assert load(write(archive, original)).train[0].num_examples == 2
