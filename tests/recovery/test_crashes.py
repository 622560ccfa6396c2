"""Real processes, really killed."""

import itertools
import os
import random
import signal
import stat
import time

import pytest

from fedtrain.storage import staging
from fedtrain.storage.folder import open_folder
from tests.recovery import jobs, sweeps, toy
from tests.support import run_python


@pytest.mark.parametrize(
    ("prepare", "rounds", "on_corrupt"),
    [
        (sweeps.start_afresh, 3, "delete"),
        (sweeps.start_over_damage, 4, "delete"),
        (sweeps.start_over_damage, 3, "quarantine"),
    ],
)
def test_a_crash_at_any_file_operation_loses_nothing(
    parent, run, prepare, rounds, on_corrupt, both_formats_slowly
):
    crashed = sweeps.sweep(
        parent, jobs.crash_at_operation, run.joinpath, prepare, rounds, on_corrupt=on_corrupt
    )
    print(f"{len(crashed)} crash points")
    assert set(crashed) >= {"open", "write", "fsync", "rename", "mkdir", "unlink"}
    # After a fallback with two kept, the first save has no earlier one to share with.
    assert ("link" in crashed) == (both_formats_slowly == 2 and on_corrupt == "delete")
    assert "rmdir" in crashed or on_corrupt == "quarantine"


@pytest.mark.slow
def test_a_crash_while_recovering_from_a_damaged_shared_file_loses_nothing(
    parent, run, monkeypatch
):
    toy.use_format_2(monkeypatch.setattr)
    assert "link" in sweeps.sweep(
        parent, jobs.crash_at_operation, run.joinpath, sweeps.start_over_shared_damage, 4
    )


def test_200_kills_at_random_moments(parent, tmp_path, both_formats_slowly):
    rng, kills, rounds = random.Random(0), 0, 40
    for run_number in itertools.count():
        folder, saved = tmp_path / str(run_number), []
        options = {"keep_checkpoints": sweeps.KEEP, "rounds_per_checkpoint": 1 + run_number % 3}
        for attempt in itertools.count():
            job = parent.start(jobs.train, folder, rounds, **options)
            job.wait_for("started")
            time.sleep(rng.uniform(0, 0.02 + 0.002 * attempt))  # A slow machine gets there too.
            job.send(signal.SIGKILL)
            if (status := job.wait()) == 0:
                break
            assert status == -signal.SIGKILL, job.log
            kills += 1
            saved += sweeps.rounds_saved_by(job)
            sweeps.assert_nothing_kept_is_lost(folder, saved)
        toy.assert_ends_like_an_unbroken_run(folder, rounds)
        assert len(toy.entries(folder)) == 1 + sweeps.KEEP + 1
        if kills >= 200:
            break


def test_a_checkpoint_is_on_the_disk_before_it_has_its_name(run, monkeypatch, both_formats):
    """A kill leaves the page cache intact and a power cut does not, so check the order itself."""
    toy.train(run, 2, keep_checkpoints=2)
    earlier = {path.stat().st_ino for path in run.glob("ckpt_*/*")}
    steps, fsync, rename = [], os.fsync, os.rename

    def noting_fsync(descriptor):
        fsync(descriptor)
        steps.append(os.fstat(descriptor).st_ino)

    def noting_rename(source, target):
        rename(source, target)
        if stat.S_ISDIR(os.stat(target).st_mode):
            steps.append("commit" if "ckpt_" in os.path.basename(target) else "prune")

    monkeypatch.setattr(os, "fsync", noting_fsync)
    monkeypatch.setattr(os, "rename", noting_rename)
    toy.train(run, 3, keep_checkpoints=2)

    newest, commit = run / "ckpt_000003", steps.index("commit")
    files = {path.stat().st_ino for path in newest.iterdir()} - earlier
    assert files == set(steps[commit - len(files) - 1 : commit - 1])
    assert steps[commit - 1 :] == [newest.stat().st_ino, "commit", run.stat().st_ino, "prune"]


def test_a_full_disk_stops_the_run_and_leaves_earlier_checkpoints(parent, run, both_formats):
    job = parent.start(jobs.run_out_of_space, run, 12, at=4, size=20_000)
    assert job.wait() == 1
    assert f"Could not save {run}/ckpt_000004" in job.log and "File too large" in job.log
    assert "is saved" not in job.log
    assert toy.entries(run) == ["ckpt_000000", "results.csv"]
    toy.train(run, 12, toy.Toy(20_000))
    toy.assert_ends_like_an_unbroken_run(run, 12, size=20_000)


def test_a_kill_among_files_that_belong_together_leaves_no_mix_that_loads(parent, tmp_path):
    names = ["notes.json", "variables/data", "model"]
    for number in range(50):
        folder = tmp_path / str(number)
        staging.replace_together(open_folder(folder), dict.fromkeys(names, b"old"))
        status = parent.start(jobs.crash_while_replacing, folder, names, number).wait()
        found = [(folder / name).read_bytes() for name in names if (folder / name).exists()]
        assert not (folder / "model").exists() or found in ([b"old"] * 3, [b"new"] * 3)

        staging.clear_abandoned(str(folder))
        assert sorted(os.listdir(folder)) == ["model", "notes.json", "variables"]
        assert len({(folder / name).read_bytes() for name in names}) == 1
        if not status:
            break
    assert 6 < number < 49 and (folder / "model").read_bytes() == b"new"


def test_the_next_command_deletes_a_killed_ones_temporary_folder(tmp_path, monkeypatch):
    program = """
        import os
        from fedtrain.storage.staging import scratch_folder
        with scratch_folder() as scratch:
            (scratch / "model").touch()
            os.kill(os.getpid(), 9)
    """
    assert run_python(program, env={"TMPDIR": str(tmp_path)}).status == -9
    (abandoned,) = tmp_path.iterdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with staging.scratch_folder() as live, staging.scratch_folder():
        assert live.exists() and not abandoned.exists()
    assert not list(tmp_path.iterdir())
