"""Which names are checkpoints, and which of them are kept."""

import errno
import os
import shutil

import pytest

from tests.recovery import toy
from tests.recovery.restarts import rounds_trained
from tests.support import snapshot

pytestmark = pytest.mark.usefixtures("both_formats_slowly")


@pytest.mark.parametrize("last", [10, 1000])
def test_rounds_are_ordered_as_numbers_whatever_their_padding(run, last):
    toy.train(run, last - 2, rounds_per_checkpoint=0)
    toy.train(run, last)
    for round_num, name in [
        (last - 2, f"{last - 2}"),
        (last - 1, f"{last - 1}"),
        (last, f"0{last}"),
    ]:
        (run / f"ckpt_{round_num:06d}").rename(run / f"ckpt_{name}")
    assert rounds_trained(run, last + 1, keep_checkpoints=2) == [last + 1]
    assert set(toy.entries(run)) == {
        *("ckpt_000000", f"ckpt_0{last}", f"ckpt_{last + 1:06d}", "results.csv")
    }


@pytest.mark.parametrize("prefix", ["a.b+(c)[*]_", "v2", ""])
def test_a_prefix_is_plain_text(run, prefix):
    (run / "aXbbc*_99").mkdir(parents=True)  # What the first would match as a pattern.
    toy.train(run, 3, checkpoint_prefix=prefix, keep_checkpoints=2)
    assert rounds_trained(run, 4, checkpoint_prefix=prefix, keep_checkpoints=2) == [4]
    assert set(toy.entries(run)) == {
        *(f"{prefix}00000{round_num}" for round_num in (0, 3, 4)),
        *("aXbbc*_99", "results.csv"),
    }


def test_neighbours_are_untouched(run):
    toy.train(run, 2)
    names = ["ckpt_5.backup", "old_ckpt_9", "ckpt_", "ckpt_-1", "ckpt_7\n", "ckpt_\u0669", "CKPT_8"]
    for name in [*names, ".temp_ckpt_3"]:
        shutil.copytree(run / "ckpt_000001", run / name)
    (run / "old_ckpt_9/manifest.json").unlink()
    before = {name: snapshot(run / name) for name in [*names, ".temp_ckpt_3"]}
    assert rounds_trained(run, 12, keep_checkpoints=2) == list(range(3, 13))
    assert {name: snapshot(run / name) for name in before} == before


def test_retention_keeps_the_first_the_newest_and_what_is_not_only_ours(run, tmp_path):
    toy.train(run, 9, rounds_per_checkpoint=2, keep_checkpoints=10)
    (run / "ckpt_000002/notes.txt").write_text("the good one")
    (run / "ckpt_000004").rename(tmp_path / "kept")
    (run / "ckpt_000004").symlink_to(tmp_path / "kept")
    (run / "ckpt_000006/.DS_Store").touch()
    toy.train(run, 15, rounds_per_checkpoint=2, keep_checkpoints=3)
    assert toy.sound_rounds(run) == [0, 2, 4, 12, 14, 15]


def test_a_checkpoint_without_a_manifest_takes_no_sound_ones_place(run):
    toy.train(run, 4)
    (run / "ckpt_000003/manifest.json").unlink()
    toy.train(run, 5, keep_checkpoints=3)
    assert toy.sound_rounds(run) == [0, 2, 4, 5]


@pytest.mark.parametrize("operation", ["rename", "rmdir"])
def test_a_failed_prune_warns_and_is_retried(run, log, monkeypatch, operation):
    real, failures = getattr(os, operation), []

    def busy(*paths, **options):
        if ".fedtrain-old-" in paths[-1] and len(failures) < 3:
            failures.append(paths)
            raise OSError(errno.EBUSY, "Device or resource busy")
        return real(*paths, **options)

    monkeypatch.setattr(os, operation, busy)
    toy.train(run, 8, keep_checkpoints=2)
    assert len(failures) == 3 and "will try again later" in log.text
    assert toy.entries(run) == ["ckpt_000000", "ckpt_000007", "ckpt_000008", "results.csv"]


def test_a_run_goes_on_under_the_prefix_that_it_began_with(run, log):
    toy.train(run, 2, checkpoint_prefix="step-")
    assert "goes on with" not in log.text
    before = snapshot(run / "step-000002")
    assert rounds_trained(run, 4) == [3, 4]
    assert f"such as {run}/step-000002" in log.text
    assert snapshot(run / "step-000002") == before
    assert toy.entries(run) == ["results.csv", *(f"step-00000{number}" for number in range(5))]


@pytest.mark.parametrize(("keep", "every"), [(2, 10), (20, 0), (15, 3)])
def test_retention_is_exact_after_every_save_however_many_are_kept(run, keep, every):
    def kept_by(last):
        return [r for r in range(last + 1) if not r or r > last - keep or (every and not r % every)]

    def check(state, metrics, round_num):
        found = [int(path.name[5:]) for path in run.glob("ckpt_*")]
        # The save of the round before may still be under way.
        assert set(found) <= {*kept_by(round_num - 2), round_num - 1}

    toy.train(run, 60, hooks=[check], keep_checkpoints=keep, keep_every=every)
    assert toy.sound_rounds(run) == kept_by(60)


def test_many_kept_checkpoints_are_not_listed_for_each_save(run, monkeypatch):
    names, listdir = [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: names.extend(found := listdir(path)) or found)
    toy.train(run, 200, keep_checkpoints=150)
    files_each = len(toy.entries(run / "ckpt_000200"))
    assert len(names) < 20 * 200 * (files_each / 3)


def test_keeping_fewer_frees_a_full_disk(run, monkeypatch):
    toy.train(run, 8, keep_checkpoints=9)
    write = os.write

    def write_if_there_is_room(descriptor, content):
        if len(list(run.glob("ckpt_*"))) > 5:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(descriptor, content)

    monkeypatch.setattr(os, "write", write_if_there_is_room)
    with pytest.raises(OSError, match="No space"):
        toy.train(run, 10, keep_checkpoints=9)
    assert rounds_trained(run, 10, keep_checkpoints=2) == [9, 10]


def test_keep_every_says_when_some_of_its_rounds_are_never_saved(run, log):
    toy.train(run, 1, keep_every=50, rounds_per_checkpoint=25)
    assert "--keep_every" not in log.text
    toy.train(run, 1, keep_every=10, rounds_per_checkpoint=25)
    assert "--rounds_per_checkpoint=5 " in log.text


@pytest.mark.parametrize("file", ["manifest.json", "arrays.safetensors", "history.jsonl"])
def test_a_strangers_folder_is_not_ours_for_the_names_of_its_files(run, file):
    toy.train(run, 4, rounds_per_checkpoint=2)
    for round_num in (1, 9):
        (run / f"ckpt_{round_num}").mkdir()
        (run / f"ckpt_{round_num}" / file).write_text('{"epochs": 3}\n')
    toy.train(run, 8, keep_checkpoints=2)
    for name in ("ckpt_1", "quarantine/ckpt_9"):
        assert (run / name / file).read_text() == '{"epochs": 3}\n'
