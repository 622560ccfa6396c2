"""The recovery table of docs/recovery.md, row by row."""

import errno
import json
import os
import shutil

import numpy as np
import pytest

from fedtrain.checkpoint import manifest
from fedtrain.checkpoint.errors import IncompatibleCheckpointError
from fedtrain.checkpoint.reading import load_checkpoint
from fedtrain.core.errors import FedtrainError, StorageError
from fedtrain.storage.local_folder import LocalFolder
from tests.recovery import toy
from tests.recovery.restarts import refused, rounds_trained
from tests.support import snapshot

pytestmark = pytest.mark.usefixtures("both_formats")


def reseal(checkpoint, **changes):
    members = json.loads((checkpoint / "manifest.json").read_text())
    del members["digest"]
    (checkpoint / "manifest.json").write_bytes(manifest.seal(members | changes))


DAMAGE = {
    "does not match its digest": lambda path: toy.damage(path.parent, 4),
    "has 10 bytes": lambda path: os.truncate(path / "arrays.safetensors", 10),
    "history.jsonl is missing": lambda path: (path / "history.jsonl").unlink(),
    "manifest.json is missing": lambda path: (path / "manifest.json").unlink(),
    "its own digest": lambda path: (path / "manifest.json").write_text("{"),
    "is missing": lambda path: [file.unlink() for file in path.iterdir()],
}


@pytest.mark.parametrize("reason", DAMAGE)
def test_a_corrupt_checkpoint_is_deleted_and_the_one_before_used(run, log, reason):
    toy.train(run, 4)
    DAMAGE[reason](run / "ckpt_000004")
    assert rounds_trained(run, 6) == [4, 5, 6]
    assert f"Deleted the corrupt checkpoint {run}/ckpt_000004" in log.text and reason in log.text
    assert f"Loaded {run}/ckpt_000003" in log.text
    assert [event["kind"] for event in load_checkpoint(run).events] == ["restart", "fallback"]


def test_several_corrupt_ones_above_a_sound_one_go(run):
    toy.train(run, 4)
    for round_num in (2, 3, 4):
        toy.damage(run, round_num)
    assert rounds_trained(run, 4) == [2, 3, 4]


def test_quarantine_keeps_each_damaged_copy(run):
    toy.train(run, 4)
    for name in ("ckpt_000004", "ckpt_000004.2"):
        toy.damage(run, 4)
        damaged = snapshot(run / "ckpt_000004")
        assert rounds_trained(run, 4, on_corrupt="quarantine") == [4]
        assert snapshot(run / "quarantine" / name) == damaged


def test_on_corrupt_fail(run):
    toy.train(run, 4)
    toy.damage(run, 4)
    refused(run, FedtrainError, "ckpt_000004: arrays", on_corrupt="fail")


def failing_reads(monkeypatch, times, fault):
    read, failures = LocalFolder.read_exactly, []

    def flaky(self, name, size):
        if name.endswith("safetensors") and len(failures) < times:
            failures.append(name)
            if fault == "garbage":
                return bytes(size)
            raise OSError(fault, os.strerror(fault))
        return read(self, name, size)

    monkeypatch.setattr(LocalFolder, "read_exactly", flaky)
    return failures


@pytest.mark.parametrize(
    ("fault", "times"), [(errno.EIO, 3), (errno.ESTALE, 2), (errno.ENOENT, 1), ("garbage", 1)]
)
def test_a_passing_read_error_costs_nothing(run, monkeypatch, fault, times):
    toy.train(run, 4)
    failures = failing_reads(monkeypatch, times, fault)
    assert rounds_trained(run, 5) == [5]
    assert len(failures) == times


@pytest.mark.parametrize("fault", [errno.EACCES, errno.EIO, errno.ETIMEDOUT])
def test_a_lasting_read_error_stops_the_run(run, monkeypatch, fault):
    toy.train(run, 4)
    toy.damage(run, 4, "manifest.json")
    failing_reads(monkeypatch, 100, fault)
    refused(run, StorageError, "Could not read .*ckpt_000003.*Nothing was deleted")


class OtherOptimizer(toy.Toy):
    def initialize(self):
        return super().initialize() | {"squares": np.zeros(self.size)}


@pytest.mark.parametrize(
    ("process", "message"),
    [
        (OtherOptimizer(), r"squares: absent in the checkpoint, float64\[8\] here"),
        (toy.Toy(9), r"weights: float32\[8\] in the checkpoint, float32\[9\] here"),
    ],
)
def test_the_same_name_with_another_optimizer_or_model_deletes_nothing(run, process, message):
    toy.train(run, 4)
    toy.damage(run, 4)
    refused(run, IncompatibleCheckpointError, message, process=process)


def test_a_newer_format_stops_the_run(run):
    toy.train(run, 4)
    reseal(run / "ckpt_000004", format=3)
    refused(run, IncompatibleCheckpointError, "format 3.*Upgrade")
    (run / "ckpt_000004/manifest.json").write_text('{"format": 7, "sha512": "sealed otherwise"}')
    refused(run, IncompatibleCheckpointError, "format 7.*Upgrade")


def test_one_that_matches_its_digests_and_will_not_decode_stops_the_run(run):
    toy.train(run, 4)
    reseal(run / "ckpt_000004", state={"hologram": 1})
    refused(run, IncompatibleCheckpointError, "cannot be decoded.*hologram")


def test_one_under_another_rounds_name_stops_the_run(run):
    toy.train(run, 4)
    shutil.copytree(run / "ckpt_000002", run / "ckpt_5")
    refused(run, IncompatibleCheckpointError, "holds round 2")


def test_another_programs_checkpoint_is_never_deleted(run):
    toy.train(run, 2)
    (run / "ckpt_3").mkdir()
    (run / "ckpt_3/_CHECKPOINT_METADATA").write_text("{}")
    refused(run, IncompatibleCheckpointError, "Orbax")
    (run / "ckpt_3").rename(run / "ckpt_1")
    toy.train(run, 9, keep_checkpoints=2)
    assert (run / "ckpt_1/_CHECKPOINT_METADATA").exists()


def test_strays_are_moved_aside_and_links_never_followed(run, tmp_path):
    toy.train(run, 4)
    (run / "ckpt_5").mkdir()
    (run / "ckpt_5/notes.txt").write_text("mine")
    (run / "ckpt_6").write_text("a file")
    elsewhere = shutil.copytree(run / "ckpt_000004", tmp_path / "elsewhere")
    (elsewhere / "manifest.json").unlink()
    (run / "ckpt_7").symlink_to(elsewhere)
    (run / "ckpt_8").symlink_to(tmp_path / "nowhere")
    toy.damage(run, 4)
    (run / "ckpt_000004/plot.png").write_text("mine too")
    before = snapshot(elsewhere)

    assert rounds_trained(run, 5) == [4, 5]
    assert (run / "quarantine/ckpt_5/notes.txt").read_text() == "mine"
    assert (run / "quarantine/ckpt_6").read_text() == "a file"
    assert (run / "quarantine/ckpt_000004/plot.png").read_text() == "mine too"
    assert (run / "quarantine/ckpt_7").is_symlink() and snapshot(elsewhere) == before


@pytest.mark.parametrize("damaged", [(1, 2), (0, 1, 2)])
def test_a_bad_copy_is_not_taken_for_a_crash(run, damaged):
    toy.train(run, 2)
    for round_num in damaged:
        toy.damage(run, round_num)
    refused(run, FedtrainError, "bad copy or mount.*--allow_fresh_start")
    assert rounds_trained(run, 3, allow_fresh_start=True) == [1, 2, 3]


def test_one_damaged_above_round_0_falls_back_to_it(run):
    toy.train(run, 3, rounds_per_checkpoint=3)
    toy.damage(run, 3)
    assert rounds_trained(run, 3) == [1, 2, 3]


def test_the_only_checkpoint_is_corrupt(run, tmp_path):
    toy.train(run, 0)
    toy.damage(run, 0)
    assert rounds_trained(run, 1) == [1]
    shutil.rmtree(run / "ckpt_000000")
    toy.damage(run, 1)
    refused(run, FedtrainError, "--allow_fresh_start")
