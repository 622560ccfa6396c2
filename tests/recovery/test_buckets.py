"""Run folders on real S3 and GCS emulators. The crash sweep for S3 is in tests/faults."""

import concurrent.futures
import json
import os
import pathlib
import sys
import time

import pytest

from fedtrain.core.errors import RunLockedError, StorageError, UsageError
from fedtrain.storage import bucket_folder, lock, staging
from fedtrain.storage.folder import open_folder
from tests.recovery import emulators, toy
from tests.support import run_cli


@pytest.fixture(scope="module")
def buckets():
    with emulators.s3() as s3, emulators.gcs() as gcs:
        yield {"s3": s3, "gs": gcs}


@pytest.fixture(params=["s3", "gs"])
def url(buckets, request):
    formats = [value for name, value in request.node.callspec.params.items() if "formats" in name]
    return f"{buckets[request.param]}/{request.node.originalname}{''.join(map(str, formats))}"


@pytest.fixture
def s3_url(buckets, request):
    return f"{buckets['s3']}/{request.node.originalname}"


def test_resume_fallback_retention_and_commands(url, tmp_path, monkeypatch, both_formats_slowly):
    monkeypatch.chdir(tmp_path)
    toy.train(url, 3, keep_checkpoints=2)
    toy.damage(url, 3)
    assert "corrupt" in run_cli("verify", url, status=1).stdout
    toy.train(pathlib.Path(url), 4, keep_checkpoints=2, on_corrupt="quarantine")
    toy.assert_ends_like_an_unbroken_run(url, 4)
    assert toy.entries(url) == [
        *("ckpt_000000", "ckpt_000003", "ckpt_000004", "quarantine", "results.csv")
    ]
    assert len(toy.entries(f"{url}/quarantine/ckpt_000003")) == (3 if toy.FORMAT == 1 else 7)
    assert "finished" in run_cli("status", url).stdout
    assert "Sound: 1 of 1" in run_cli("verify", f"{url}/ckpt_000004/").stdout
    assert os.listdir() == []


def test_a_run_copied_to_a_bucket_and_back_resumes(url, tmp_path, both_formats_slowly):
    def copy_while_locked(source, target, at):
        def hook(state, metrics, round_num):
            if round_num == at:
                toy.write_files(target, toy.files_in(source))  # As `aws s3 sync` would.

        return {"hooks": [hook], "rounds_per_checkpoint": 0}

    toy.train(tmp_path / "there", 2)
    toy.train(tmp_path / "there", 3, **copy_while_locked(tmp_path / "there", url, 3))
    toy.train(url, 4)
    toy.train(url, 5, **copy_while_locked(url, tmp_path / "back", 5))
    toy.assert_ends_like_an_unbroken_run(url, 5)
    assert "running" not in run_cli("status", tmp_path / "back").stdout
    toy.train(tmp_path / "back", 6)
    toy.assert_ends_like_an_unbroken_run(tmp_path / "back", 6)


def test_a_state_that_is_uploaded_in_parts(url, monkeypatch):
    monkeypatch.setattr(bucket_folder, "_PART_BYTES", 5 * 2**20)
    toy.train(url, 1, toy.Toy(2**19))
    toy.assert_ends_like_an_unbroken_run(url, 1, size=2**19)


def test_a_live_lease_refuses_a_second_job(url, long_lease_secs):
    def second_job(state, metrics, round_num):
        if round_num == 1:
            with pytest.raises(RunLockedError, match=f"process {os.getpid()}"):
                toy.train(url, 2)
            open_folder(url).write("ckpt_000009/arrays.safetensors", b"on its way")
            assert "busy" in run_cli("verify", url).stdout
            assert "running" in run_cli("status", url).stdout
            open_folder(url).remove("ckpt_000009/arrays.safetensors")

    toy.train(url, 2, hooks=[second_job], lease_secs=long_lease_secs, rounds_per_checkpoint=0)
    toy.assert_ends_like_an_unbroken_run(url, 2)


def test_a_dead_jobs_lease_is_waited_out(url):
    open_folder(url).write(".lease-4", json.dumps({"host": "gone", "pid": 1, "secs": 0.5}).encode())
    started = time.monotonic()
    toy.train(url, 0)
    assert time.monotonic() - started >= 0.5
    assert toy.entries(url) == ["ckpt_000000", "results.csv"]


def test_a_job_that_lost_its_lease_commits_and_deletes_nothing(url):
    def taken_over(state, metrics, round_num):
        if round_num == 3:
            open_folder(url).create(".lease-2", b"{}")

    toy.train(url, 2)
    before = open_folder(url).read("results.csv")
    with pytest.raises(RunLockedError, match="lost its lock"):
        toy.train(url, 5, hooks=[taken_over], keep_checkpoints=2)
    assert toy.entries(url) == [
        *(".lease-2", "ckpt_000000", "ckpt_000001", "ckpt_000002", "results.csv")
    ]
    assert open_folder(url).read("results.csv") == before


def test_one_of_several_jobs_takes_over_a_dead_lease(s3_url, long_lease_secs):
    """S3 only: the GCS emulator ignores the condition of a conditional create."""
    folder = open_folder(s3_url)
    folder.write(".lease-1", json.dumps({"secs": 0.2}).encode())
    with pytest.raises(FileExistsError):
        folder.create(".lease-1", b"{}")
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        attempts = [pool.submit(lock.acquire_lock, folder, long_lease_secs) for _ in range(3)]
    (winner,) = [attempt.result() for attempt in attempts if not attempt.exception()]
    winner.check()
    winner.release()
    assert sum(isinstance(attempt.exception(), RunLockedError) for attempt in attempts) == 2


def test_folder_markers_are_not_files(s3_url):
    toy.train(s3_url, 1)
    store = open_folder(s3_url)._store
    for marker in ("", "ckpt_000001/"):
        store.call_s3("put_object", Bucket="runs", Key=f"{s3_url.split('/', 3)[3]}/{marker}")
    toy.train(s3_url, 3, keep_checkpoints=2)
    toy.assert_ends_like_an_unbroken_run(s3_url, 3)
    assert toy.sound_rounds(s3_url) == [0, 2, 3]


def test_a_store_that_fails_is_not_taken_for_damage(s3_url, monkeypatch):
    toy.train(s3_url, 1)
    store = open_folder(s3_url)._store
    listing = store.ls

    def failing(path, **options):
        if path.endswith("ckpt_000001"):
            raise RuntimeError("503 Slow Down")
        return listing(path, **options)

    with monkeypatch.context() as patch:
        patch.setattr(store, "ls", failing)
        with pytest.raises(StorageError, match=r"Slow Down.*Nothing was deleted"):
            toy.train(s3_url, 2)
    assert toy.sound_rounds(s3_url) == [0, 1]


def test_a_missing_bucket_fails_before_round_1(buckets):
    with pytest.raises(StorageError, match="Cannot write to s3://absent/run"):
        toy.train("s3://absent/run", 1, cohort=None)


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("s3://bucket/run", r'pip install "\.\[s3\]"'),
        (pathlib.Path("gs://bucket/run"), r'pip install "\.\[gcs\]"'),
        ("hdfs://cluster/run", "s3:// or gs://"),
        ("s3://", "names no bucket"),
    ],
)
def test_a_url_never_becomes_a_local_folder(location, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "s3fs", None)
    monkeypatch.setitem(sys.modules, "gcsfs.core", None)
    with pytest.raises(UsageError, match=message):
        toy.train(location, 1)
    assert os.listdir() == []


@pytest.mark.parametrize(("status", "code"), [(409, "ConditionalRequestConflict"), (412, "412")])
def test_the_lease_understands_each_answer_to_a_conditional_write(
    s3_url, monkeypatch, status, code
):
    import botocore.exceptions
    import s3fs

    call, attempts = s3fs.S3FileSystem._call_s3, []

    async def answering(self, method, *args, **kwargs):
        if "IfNoneMatch" in kwargs and len(attempts) < 2:
            attempts.append(method)
            answer = {"Error": {"Code": code}, "ResponseMetadata": {"HTTPStatusCode": status}}
            raise s3fs.errors.translate_boto_error(botocore.exceptions.ClientError(answer, method))
        return await call(self, method, *args, **kwargs)

    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", answering)
    toy.train(f"{s3_url}/{status}", 2)
    assert len(attempts) == 2
    toy.assert_ends_like_an_unbroken_run(f"{s3_url}/{status}", 2)


@pytest.mark.parametrize("on_corrupt", ["delete", "quarantine"])
def test_a_folders_marker_object_goes_with_its_checkpoint(s3_url, on_corrupt):
    import s3fs

    toy.train(url := f"{s3_url}/{on_corrupt}", 3)
    for name in toy.entries(url)[:-1]:
        key = f"{url.removeprefix('s3://runs/')}/{name}/"
        s3fs.S3FileSystem().call_s3("put_object", Bucket="runs", Key=key, Body=b"")
    toy.damage(url, 3)
    toy.train(url, 6, keep_checkpoints=2, rounds_per_checkpoint=2, on_corrupt=on_corrupt)
    assert "Sound: 3 of 3" in run_cli("verify", url).stdout


def test_strangers_and_the_list_of_runs_in_a_bucket(url):
    open_folder(url).write("mine/results.csv", b"name,score\n")
    with pytest.raises(UsageError, match=r"mine/results\.csv"):
        toy.train(f"{url}/mine", 1)
    toy.train(f"{url}/a/b", 1)
    (found,) = json.loads(run_cli("status", url, "--json").stdout)
    assert (found["run"], found["status"]) == (f"{url}/a/b", "finished")
    assert found["secs_since_progress"] is not None


def test_files_are_replaced_together_in_a_bucket(url, monkeypatch):
    folder = open_folder(url)
    staging.replace_together(folder, {"x/a": b"old", "gone": b"old", "b": b"old"})
    with pytest.raises(StorageError):
        staging.replace_together(folder, {"x/a": b"new", "b": pathlib.Path("/no/such/file")})
    assert (folder.read("x/a"), toy.entries(url)) == (b"old", ["b", "gone", "x"])
    staging.replace_together(folder, {"x/a": b"new", "gone": None, "b": b"new"})
    assert (folder.read("x/a"), folder.read("b"), toy.entries(url)) == (b"new", b"new", ["b", "x"])
