import errno
import fcntl
import shutil
import signal

import numpy as np
import pytest

import fedtrain
from fedtrain.core.errors import RunLockedError
from fedtrain.storage import lock
from fedtrain.storage.folder import open_folder
from tests.recovery import jobs, toy
from tests.support import BACKEND, run_cli, snapshot

EXAMPLES = np.eye(20, dtype="float32"), np.arange(20) % 2


@pytest.fixture(autouse=True)
def short_grace(monkeypatch):
    monkeypatch.setattr(lock, "_GRACE_SECS", 0.1)


def test_a_second_job_is_refused_and_the_first_is_unharmed(parent, run, tmp_path):
    first = parent.start(jobs.pause, run, 8, 3, "next", tmp_path / "gate", rounds_per_checkpoint=5)
    first.wait_for("paused")
    before = snapshot(run)
    with pytest.raises(RunLockedError, match=f"another job .process {first.pid} on"):
        toy.train(run, 8)
    assert f"running (process {first.pid}" in run_cli("status", run).stdout
    assert snapshot(run) == before
    (tmp_path / "gate").touch()
    assert first.wait() == 0
    toy.assert_ends_like_an_unbroken_run(run, 8)


def test_jobs_that_start_together_take_turns_or_are_refused(parent, run):
    started = [parent.start(jobs.train, run, 30) for _ in range(6)]
    for job in started:
        assert job.wait() == 0 or "is locked" in job.log, job.log
    assert sum(job.log.count("Saved") for job in started) == 31
    toy.assert_ends_like_an_unbroken_run(run, 30)


def test_two_runs_in_one_process_exclude_each_other(run):
    def hook(*_):
        with pytest.raises(RunLockedError):
            toy.train(run, 1)

    toy.train(run, 1, hooks=[hook])
    toy.assert_ends_like_an_unbroken_run(run, 1)


def test_a_killed_jobs_forked_worker_does_not_keep_the_lock(parent, run, tmp_path):
    try:
        assert parent.start(jobs.leave_a_worker_behind, run, tmp_path / "gate").wait() == -9
        assert "interrupted" in run_cli("status", run).stdout
        toy.train(run, 5)
    finally:
        (tmp_path / "gate").touch()
    toy.assert_ends_like_an_unbroken_run(run, 5)


def test_a_job_whose_folder_was_given_to_another_saves_nothing_there(parent, run, tmp_path):
    job = parent.start(jobs.pause, run, 8, 3, "next", tmp_path / "gate", rounds_per_checkpoint=5)
    job.wait_for("paused")
    shutil.rmtree(run)
    toy.train(run, 4)
    (tmp_path / "gate").touch()
    assert job.wait() == 1 and "lost its lock" in job.log
    toy.assert_ends_like_an_unbroken_run(run, 4)


def test_a_file_system_without_locks_gets_a_lease(run, monkeypatch, long_lease_secs):
    def no_locks(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    def second_job(state, metrics, round_num):
        if round_num == 1:
            with pytest.raises(RunLockedError):
                toy.train(run, 3)

    monkeypatch.setattr(fcntl, "flock", no_locks)
    toy.train(run, 3, hooks=[second_job], lease_secs=long_lease_secs)
    toy.assert_ends_like_an_unbroken_run(run, 3)


def test_the_lock_dies_with_its_process(parent, run):
    job = parent.start(jobs.pause, run, 8, 3, "hook")
    job.wait_for("paused")
    job.send(signal.SIGKILL)
    job.wait()
    toy.train(run, 8)
    toy.assert_ends_like_an_unbroken_run(run, 8)


def test_where_flock_holds_on_one_machine_only_the_earlier_job_stops(run, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)  # As two machines see such a mount.
    held = []

    def arrive(state, metrics, round_num):
        if round_num == 3:
            held.extend([lock.acquire_lock(open_folder(run), 1), snapshot(run)])

    with pytest.raises(RunLockedError, match="lost its lock"):
        toy.train(run, 8, hooks=[arrive], rounds_per_checkpoint=4)
    assert snapshot(run) == held[1]
    held[0].check()
    held[0].release()


def test_a_job_adds_nothing_to_a_run_that_was_moved_onto_its_folder(backend, tmp_path):
    flags = {"model": "linear", "root_output_dir": tmp_path, "backend": BACKEND}
    flags |= {"holdout": "examples", "data": {"a": EXAMPLES, "b": EXAMPLES}}
    fedtrain.train(exp_name="other", total_rounds=1, **flags)
    other, live = snapshot(tmp_path / "other"), {}

    def swap(state, metrics, round_num):
        if round_num == 2:
            (tmp_path / "live").rename(tmp_path / "away")
            (tmp_path / "other").rename(tmp_path / "live")
            live.update(snapshot(tmp_path / "away"))

    with pytest.raises(RunLockedError):
        fedtrain.train(exp_name="live", total_rounds=9, hooks=[swap], **flags)
    assert "clients.csv" in other
    assert (snapshot(tmp_path / "live"), snapshot(tmp_path / "away")) == (other, live)


def test_of_two_sweeps_on_one_folder_the_second_writes_nothing(tmp_path):
    held = lock.acquire_lock(open_folder(tmp_path / "sweep"), 1)
    before = snapshot(tmp_path)
    outcome = run_cli("sweep", f"--root_output_dir={tmp_path}", "--seeds=0", status=1)
    assert "is locked" in outcome.stderr and snapshot(tmp_path) == before
    held.release()
