"""Crashes a job at each of its operations in turn, on a disk or in a bucket."""

import itertools
import re
import signal

from fedtrain.checkpoint.format import read_manifest
from fedtrain.storage.folder import open_folder
from tests.recovery import toy

KEEP = 2


def start_afresh(folder):
    return []


def start_over_damage(folder):
    toy.train(folder, 3, keep_checkpoints=KEEP)
    toy.damage(folder, 3)
    return [0, 2]


def start_over_shared_damage(folder):
    """The file is that of an idle client, which rounds 1 and 3 would both have."""
    toy.train(folder, 3, keep_checkpoints=KEEP)
    toy.damage(
        folder,
        3,
        read_manifest(open_folder(folder), "ckpt_000003")["by_client"]["state/clients"][0],
    )
    return [0, 2]


def assert_nothing_kept_is_lost(folder, saved):
    """`saved` are the rounds known to have been committed. One more may have been."""
    sound = toy.sound_rounds(folder)
    committed = sorted({*saved, *sound})
    assert {*committed[:1], *committed[-KEEP:]} <= set(sound), (saved, sound)


def rounds_saved_by(job):
    return [int(digits) for digits in re.findall(r"^Saved .*ckpt_(\d{6})$", job.log, re.M)]


def sweep(parent, crash, new_folder, prepare, rounds, **options):
    """Returns the operations that were crashed at. `new_folder` makes a name into a location."""
    options["keep_checkpoints"] = KEEP
    saved = prepare(original := new_folder("original"))
    files, crashed = toy.files_in(original), []
    for number in itertools.count():
        toy.write_files(folder := new_folder(str(number)), files)
        job = parent.start(crash, folder, rounds, number, **options)
        if (status := job.wait()) == 0:
            return crashed
        assert status == -signal.SIGKILL, job.log
        crashed += re.findall(r"crashed at (\w+)", job.log)
        assert_nothing_kept_is_lost(folder, saved + rounds_saved_by(job))

        toy.train(folder, rounds, **options)
        toy.assert_ends_like_an_unbroken_run(folder, rounds)
        assert toy.sound_rounds(folder) == [0, rounds - 1, rounds]
        assert [name for name in toy.entries(folder) if name != "quarantine"] == [
            *(f"ckpt_{round_num:06d}" for round_num in (0, rounds - 1, rounds)),
            "results.csv",
        ], job.log
