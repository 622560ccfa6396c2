"""What format 2 shares, and what it must not. Most recovery tests run on it too: see conftest.py.

Every release must open the run in format_2/. Never write that folder again. It is the last
checkpoint of `train(folder, 4)`, with the sizes of the fixture `small`.
"""

import copy
import dataclasses
import errno
import gc
import itertools
import json
import os
import pickle
import shutil
import tracemalloc
import types
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import safetensors.numpy
import xxhash

import fedtrain
from fedtrain.algorithms import kept
from fedtrain.assembly import run as assembly
from fedtrain.checkpoint import inspection, loading, manifest, sharing, shelf, snapshot
from fedtrain.checkpoint.errors import CorruptCheckpointError, IncompatibleCheckpointError
from fedtrain.checkpoint.reading import find_checkpoint, load_checkpoint
from fedtrain.core.arrays import read_only
from fedtrain.core.client_states import ClientStates
from fedtrain.core.errors import StorageError
from fedtrain.core.state import ModelWeights, ServerState
from fedtrain.report.runs import load_runs
from fedtrain.storage.folder import open_folder
from fedtrain.storage.local_folder import LocalFolder
from tests.recovery import toy
from tests.recovery.nests import assert_identical
from tests.support import read_results, run_cli

SAMPLE = Path(__file__).with_name("format_2")
SAMPLE_STATES = {
    "id:0": (1, 1),
    "id:1": (2, 1),
    "id:2": (9, 3),
    "id:3": (4, 1),
    "id:4": (8, 2),
}  # First values, visits.
MIB = 2**20


@dataclasses.dataclass
class Tuning:
    """A frozen base and clients' states, in whole numbers that any processor gets alike."""

    base: int = 100
    clients: int = 5
    each: int = 30
    cohort: int = 1

    def initialize(self):
        frozen = {"base": np.arange(self.base, dtype="f4")}
        return ServerState(ModelWeights({"head": np.zeros(2)}, frozen), None, {"clients": {}})

    def next(self, state, round_num):
        rng = np.random.default_rng(round_num)
        drawn = (
            range(self.clients) if round_num == 1 else rng.permutation(self.clients)[: self.cohort]
        )
        ids = [f"id:{number}" for number in drawn]
        old = kept.kept_by(state, ids)
        first = {i: [np.arange(self.each, dtype="i4") + int(i[3:]), 0] for i in ids}
        own = {i: old[i]["clients"] if i in old else first[i] for i in ids}
        new = {
            i: {"clients": [values + round_num, visits + 1]} for i, (values, visits) in own.items()
        }
        head = state.model.trainable["head"] + sum(int(values[0]) for values, _ in own.values())
        model = state.model._replace(trainable={"head": head})
        return kept.keeping(dataclasses.replace(state, model=model), new), {}

    def after(self, rounds):
        """With plain dicts, and no checkpoints."""
        state = self.initialize()
        for round_num in range(1, rounds + 1):
            state = self.next(state, round_num)[0]
        return state


class Best:
    name = "best"

    def __call__(self, state, metrics, round_num):
        self.results = {"base": read_only(state.model.non_trainable["base"])}


def train(folder, rounds, process=None, hooks=(), **options):
    """Runs it as our own processes are run."""
    with pytest.MonkeyPatch.context() as patch:
        run = assembly.rounds.run
        ours = {"changeable": lambda state: None, "client_slots": kept.SLOTS}
        patch.setattr(assembly.rounds, "run", lambda *args, **given: run(*args, **given | ours))
        options = {"rounds_per_checkpoint": 1, "hooks": [Best(), *hooks], **options}
        return fedtrain.run(process or Tuning(), int, rounds, folder, **options)


def assert_same(found, wanted):
    assert_identical(found.model, wanted.model)
    assert_identical(dict(found.algorithm_state["clients"]), wanted.algorithm_state["clients"])


@pytest.fixture
def small(monkeypatch):
    toy.use_format_2(monkeypatch.setattr)
    monkeypatch.setattr(snapshot, "_SMALLEST_UNCOPIED", 256)
    monkeypatch.setattr(loading, "SMALL_BYTES", 0)
    monkeypatch.setattr(shelf, "_SMALLEST_ON_DISK", 0)


def files_of(checkpoint):
    return {path.stat().st_ino: path.stat().st_size for path in checkpoint.iterdir()}


def bytes_on_disk(run):
    return sum({i: n for each in run.glob("ckpt_*") for i, n in files_of(each).items()}.values())


def assert_neighbours_share_nothing(run):
    *_, before, last = sorted(run.glob("ckpt_*"))
    assert not files_of(before).keys() & files_of(last).keys()


def members_of(checkpoint):
    return json.loads((checkpoint / "manifest.json").read_text())


def test_the_sample_opens_and_resumes(run):
    assert "Sound: 1 of 1." in run_cli("verify", SAMPLE).stdout
    saved = load_checkpoint(SAMPLE)
    assert saved.state.model.non_trainable["base"].tolist() == list(range(100))
    assert saved.hook_results["best"]["base"].tolist() == list(range(100))
    states = saved.state.algorithm_state["clients"]
    assert {i: (int(own[0][0]), own[1]) for i, own in states.items()} == SAMPLE_STATES
    shutil.copytree(SAMPLE, run)
    train(run, 7)
    visits = [own[1] for own in load_checkpoint(run).state.algorithm_state["clients"].values()]
    assert sum(visits) == 5 + 6


@pytest.mark.parametrize("written", ["then", "now"])
def test_the_documented_format_is_enough_to_check_and_read_one(run, small, written):
    train(run, 4)
    folder = (SAMPLE if written == "then" else run) / "ckpt_000004"
    members = members_of(folder)
    assert members["format"] == 2
    assert {*members["files"], "manifest.json"} == set(os.listdir(folder))
    for name, record in members["files"].items():
        assert record["xxh3_128"] == xxhash.xxh3_128_hexdigest((folder / name).read_bytes())
    assert members["aliases"] == {"hook_results/best/base": "state/model/non_trainable/base"}
    file, key = members["shared"]["state/model/non_trainable/base"]
    assert safetensors.numpy.load_file(folder / file)[key].tolist() == list(range(100))
    records = {}
    for file in members["by_client"]["state/algorithm_state/clients"]:
        records |= safetensors.numpy.load_file(folder / file)
    assert sorted(records) == [f"{place}:id:{place}" for place in range(5)]
    record = records["2:id:2"].tobytes()
    start = 8 + int.from_bytes(record[:8], "little")
    (array, visits), sizes = json.loads(record[8:start])
    assert (array, sizes) == ({"array": ["/0", "<i4", [30], "C"]}, {"/0": 120})
    assert (np.frombuffer(record[start:], "<i4")[0], visits) == SAMPLE_STATES["id:2"]


@pytest.mark.parametrize("keep", [2, 9])
def test_a_base_is_stored_twice_over_restarts_and_is_never_copied(run, keep):
    process = Tuning(base=MIB, clients=0)
    first = process.initialize()
    process.initialize = lambda: first
    tracemalloc.start()
    train(run, 4, process, keep_checkpoints=keep)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * MIB
    for rounds in (5, 7, 8):
        train(run, rounds, process, keep_checkpoints=keep)
        assert_neighbours_share_nothing(run)
        assert bytes_on_disk(run) < 2.02 * 4 * MIB
    saved = load_checkpoint(run)
    assert_same(saved.state, process.after(8))
    assert np.shares_memory(saved.hook_results["best"]["base"], saved.state.model[1]["base"])


def test_scattered_changes_cost_what_changed(run):
    process, size = Tuning(base=1, clients=100, each=5000), 100 * 20_000
    train(run, 6, process)
    for rounds in (7, 9):
        before = files_of(run / f"ckpt_{rounds - 2:06d}")
        train(run, rounds, process)
        now = files_of(run / f"ckpt_{rounds:06d}")
        assert sum(now[file] for file in now.keys() - before.keys()) < 0.05 * size
    assert bytes_on_disk(run) < 2.2 * size
    assert_same(load_checkpoint(run).state, process.after(9))


def test_tiny_states_are_packed_and_stale_ones_do_not_pile_up(run, monkeypatch):
    monkeypatch.setattr(shelf, "WORTH_SHARING_BYTES", 256)
    monkeypatch.setattr(sharing, "_ON_A_DISK", sharing._Packing(20, 1, MIB))
    process = Tuning(base=1, clients=200, each=50, cohort=6)

    def check(state, metrics, round_num):
        if round_num > 2:
            saved = find_checkpoint(run)
            assert_same(saved.state, history[saved.round_num])
        history.append(process.next(history[-1], round_num + 1)[0])

    history = [process.initialize()]
    train(run, 24, process, [check], keep_checkpoints=30)
    whole, last = (files_of(run / f"ckpt_{round_num:06d}") for round_num in (1, 24))
    assert len(last) < 40 and sum(last.values()) < 1.25 * sum(whole.values())
    assert last.keys() & files_of(run / "ckpt_000022").keys()


@pytest.mark.slow
def test_any_one_damaged_file_costs_at_most_one_checkpoint_and_is_not_handed_on(tmp_path, small):
    process = Tuning(clients=3)
    train(tmp_path / "whole", 4, process)
    names = [path.relative_to(tmp_path / "whole") for path in tmp_path.glob("whole/*_00000[34]/*")]
    assert len(names) == 14
    for number, name in enumerate(names):
        run, trained = tmp_path / str(number), []
        train(run, 4, process)
        path = sorted((run / name.parent).iterdir())[number % 7]
        with path.open("r+b") as file:  # In place, so for all checkpoints that share it.
            file.seek(-3, os.SEEK_END)
            file.write(b"\xfe")
        train(run, 6, process, [lambda state, metrics, r, seen=trained: seen.append(r)])
        assert trained == ([4, 5, 6] if name.parent.name.endswith("4") else [5, 6])
        assert toy.sound_rounds(run)[-2:] == [5, 6]
        assert_neighbours_share_nothing(run)
        assert_same(load_checkpoint(run).state, process.after(6))


@pytest.mark.parametrize("kind", ["arrays", "clients"])
def test_a_job_checks_even_the_files_that_it_wrote_before_sharing_them(run, small, kind, caplog):
    def damage(state, metrics, round_num):
        if round_num == 5:  # Round 3 is durable by now, and round 5 would share its files.
            for path in run.glob(f"ckpt_000003/{kind}-*"):
                with path.open("r+b") as file:
                    file.seek(-3, os.SEEK_END)
                    file.write(b"\xfe")

    train(run, 5, hooks=[damage])
    assert "is damaged, so the new checkpoint does without it" in caplog.text
    assert toy.sound_rounds(run)[-3:] == [2, 4, 5]
    assert_same(load_checkpoint(run).state, Tuning().after(5))


def test_a_save_reads_no_file_that_it_leaves_behind(run, small, monkeypatch):
    read, read_range = [], LocalFolder.read_range
    monkeypatch.setattr(
        LocalFolder, "read_range", lambda *given: read.append(given[1]) or read_range(*given)
    )
    train(run, 6, Tuning(cohort=5))
    assert any("/arrays-" in name for name in read)
    assert not any("/clients-" in name for name in read)


@pytest.mark.parametrize("needs", [loading.EVERYTHING, loading.A_LOOK, loading.A_VERDICT])
@pytest.mark.parametrize("kind", ["arrays", "clients"])
def test_any_flipped_byte_truncation_or_missing_part_is_caught(run, small, kind, needs):
    train(run, 1, Tuning(clients=2))
    path = next(run.glob(f"ckpt_000001/{kind}-*"))
    original = path.read_bytes()
    places = [*range(0, 140), len(original) - 1]
    versions = [
        original[:n] + bytes([original[n] ^ 1 << n % 8]) + original[n + 1 :] for n in places
    ]
    with path.open("r+b", buffering=0) as writer:
        for content in [*versions, b"", original[:-1], original + b" "]:
            os.pwrite(writer.fileno(), content, 0)
            writer.truncate(len(content))
            with pytest.raises(CorruptCheckpointError, match=path.name):
                load_checkpoint(run, 1, needs=needs)
    path.unlink()
    with pytest.raises(CorruptCheckpointError, match="is missing"):
        load_checkpoint(run, 1, needs=needs)


def test_damage_to_the_formats_number_is_no_newer_format(run, small):
    train(run, 1)
    content = (run / "ckpt_000001/manifest.json").read_bytes()
    for digit in b"013456789":
        with pytest.raises(CorruptCheckpointError):
            manifest.unseal(content.replace(b'"format": 2', b'"format": %c' % digit), "here")


def test_a_manifest_cannot_name_a_file_outside_its_folder(run, small):
    train(run, 1)
    folder = run / "ckpt_000001"
    part = next(folder.glob("clients-*")).rename(run / "elsewhere")
    members = members_of(folder)
    (name,) = members["files"].keys() - set(os.listdir(folder))
    members = json.loads(json.dumps(members).replace(name, f"../{part.name}"))
    del members["digest"]
    (folder / "manifest.json").write_bytes(manifest.seal(members))
    with pytest.raises(IncompatibleCheckpointError, match="cannot be decoded"):
        load_checkpoint(run)


def test_neighbours_share_nothing_after_a_deletion_or_a_moved_end(run, small):
    train(run, 5)
    shutil.rmtree(run / "ckpt_000004")
    train(run, 6)
    assert_neighbours_share_nothing(run)

    def fail(state, metrics, round_num):
        assert round_num < 8

    with pytest.raises(fedtrain.FedtrainError):
        train(run, 20, hooks=[fail])
    train(run, 7)
    assert_neighbours_share_nothing(run)
    assert files_of(run / "ckpt_000007").keys() & files_of(run / "ckpt_000005").keys()
    assert load_checkpoint(run).finished


def test_neighbours_share_nothing_where_many_are_kept_and_one_has_a_users_file(run, small):
    train(run, 15, Tuning(clients=1), keep_checkpoints=99)
    (run / "ckpt_000015/notes.txt").touch()
    train(run, 19, Tuning(clients=1), keep_checkpoints=99)
    files = [files_of(each).keys() for each in sorted(run.glob("ckpt_*"))]
    assert not any(one & other for one, other in itertools.pairwise(files))
    assert files[0] & files[18] and files[1] & files[19]


def test_without_hard_links_files_are_written(run, small, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "no links here")

    monkeypatch.setattr(os, "link", refuse)
    train(run, 4)
    assert toy.sound_rounds(run) == [0, 1, 2, 3, 4]
    assert {path.stat().st_nlink for path in run.glob("ckpt_*/*")} == {1}


def test_a_checkpoint_that_is_deleted_while_it_is_shared_from_fails_no_save(
    run, small, monkeypatch
):
    train(run, 2)
    link = os.link

    def late_link(source, target):
        shutil.rmtree(os.path.dirname(source))
        link(source, target)

    monkeypatch.setattr(os, "link", late_link)
    train(run, 3)
    assert toy.sound_rounds(run) == [0, 2, 3]


def test_a_users_process_shares_by_content_and_may_change_arrays_in_place(run):
    def step(state, round_num):
        state["rare"][0] += round_num == 5
        state["twin"][1] += round_num == 7
        state["step"] += 1
        return state, {}

    def initialize():
        rare = np.arange(100.0)
        return {"base": np.arange(2.0**17), "rare": rare, "twin": rare.copy(), "step": np.zeros(1)}

    for rounds in (4, 6, 8):
        process = toy.process_of(initialize, step)
        fedtrain.run(process, int, rounds, run, rounds_per_checkpoint=1, keep_checkpoints=9)
    for round_num in range(9):
        state = load_checkpoint(run, round_num).state
        assert state["rare"][:2].tolist() == [round_num >= 5, 1]
        assert state["twin"][:2].tolist() == [0, 1 + (round_num >= 7)]
    assert [members_of(run / f"ckpt_00000{n}")["format"] for n in (0, 1)] == [1, 2]
    assert bytes_on_disk(run) < 2.1 * MIB
    assert_neighbours_share_nothing(run)


def test_a_large_state_that_all_changes_stays_in_format_1(run):
    def fail(state, metrics, round_num):
        assert round_num < 4

    toy.train(run, 2, toy.Toy(2**17))
    with pytest.raises(fedtrain.FedtrainError):
        toy.train(run, 9, toy.Toy(2**17), [fail])
    toy.train(run, 3, toy.Toy(2**17))
    assert {members_of(each)["format"] for each in run.glob("ckpt_*")} == {1}


def test_a_run_of_format_1_goes_on_in_format_2(run, monkeypatch):
    train(run, 2)
    toy.use_format_2(monkeypatch.setattr)
    assert_same(train(run, 5), Tuning().after(5))
    assert [members_of(each)["format"] for each in sorted(run.glob("ckpt_*"))] == [1, 1, 1, 2, 2, 2]
    assert_same(load_checkpoint(run).state, Tuning().after(5))


def test_old_states_outlive_their_checkpoints(run, small):
    seen = []
    train(run, 3, hooks=[lambda state, *_: seen.append(state)], keep_checkpoints=2)
    loaded = fedtrain.load(run).state
    last = train(run, 9, hooks=[lambda state, *_: seen.append(state)], keep_checkpoints=2)
    shutil.rmtree(run)
    for round_num, state in [*enumerate(seen), (3, loaded), (9, last)]:
        assert_same(state, Tuning().after(round_num))
    states = last.algorithm_state["clients"]
    assert isinstance(states, ClientStates) and "id:1" in states and states.get("nobody") is None
    for twin in (pickle.loads(pickle.dumps(states)), copy.deepcopy(states), {} | states):
        assert_identical(twin, dict(states))


def test_idle_states_take_no_memory_whenever_checkpoints_come(run, monkeypatch):
    monkeypatch.setattr(shelf, "_WAITING_BYTES", MIB)
    monkeypatch.setattr(loading, "SMALL_BYTES", 0)

    def step(state, round_num):
        return kept.keeping(state, {str(round_num): {"clients": np.full(2**15, round_num)}}), {}

    process = toy.process_of(Tuning().initialize, step)
    tracemalloc.start()
    for rounds in (64, 66):
        state = train(run, rounds, process, rounds_per_checkpoint=0)
    assert inspection.verify(open_folder(run))[-1].status == "sound"
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * MIB  # Of 16.
    assert [own[0] for own in state.algorithm_state["clients"].values()] == list(range(1, 67))


def test_the_room_of_replaced_states_is_used_again(tmp_path):
    store, state = shelf.Shelf(open_folder(tmp_path)), Tuning().initialize()
    for round_num in range(20):
        state = kept.keeping(state, {"a": {"clients": np.full(2**17, round_num)}})
        state = store.take_over(state, kept.SLOTS, at_once=True)
    assert os.fstat(store._descriptor).st_size < 3.5 * MIB and not os.listdir(tmp_path)
    descriptor = store._descriptor
    del store, state
    gc.collect()
    with pytest.raises(OSError, match="Bad file"):
        os.fstat(descriptor)


class Memory(NamedTuple):
    values: np.ndarray
    rng: np.random.Generator

    def total(self):
        return self.values.sum()


def test_a_stored_state_keeps_its_classes_and_its_order_in_memory(tmp_path):
    own = {"memory": Memory(np.ones((512, 512)).T, np.random.default_rng(1))}
    state = kept.keeping(Tuning().initialize(), {"a": {"clients": own}})
    state = shelf.Shelf(open_folder(tmp_path)).take_over(state, kept.SLOTS, at_once=True)
    own["memory"].values[:] = own["memory"].rng.random()
    for _ in range(2):
        found = state.algorithm_state["clients"]["a"]["memory"]
        assert found.total() == 512**2 and found.values.flags.f_contiguous
        assert found.rng.random() == np.random.default_rng(1).random()


def test_damage_under_a_running_job_stops_it_and_a_restart_goes_on(run, small, monkeypatch):
    train(run, 3)
    with monkeypatch.context() as patch:
        patch.setattr(shelf.Shelf, "read", lambda self, start, size: bytes(size))
        with pytest.raises(StorageError, match=r"damaged.*same command again"):
            train(run, 6)
    assert_same(train(run, 6), Tuning().after(6))

    looked_at = find_checkpoint(run).state.algorithm_state["clients"]
    for part in run.glob("ckpt_000006/clients-*"):
        part.write_bytes(part.read_bytes()[:-1] + b"\xfe")
    with pytest.raises(StorageError, match="damaged"):
        looked_at["id:0"]


def test_states_stay_in_memory_if_the_disk_refuses_them(run, small, monkeypatch, log):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left")

    monkeypatch.setattr(os, "pwrite", refuse)
    assert_same(train(run, 4), Tuning().after(4))
    assert log.text.count("stay in memory") == 1


def test_status_and_report_read_no_weights(run, small, monkeypatch):
    class Labels:
        name = "label_mix"
        results = {"counts": np.eye(2), "client_ids": ["a", "b"], "class_names": ["x", "y"]}  # noqa: RUF012

        def __call__(self, *_):
            pass

    train(run, 3, hooks=[Labels()])
    read, names = LocalFolder.read_range, set()
    monkeypatch.setattr(
        LocalFolder, "read_range", lambda self, name, *at: names.add(name) or read(self, name, *at)
    )
    assert "3 of 3 is saved" in run_cli("status", run).stdout
    assert {name.partition("/")[2] for name in names} == {"manifest.json", "history.jsonl"}
    ((_, shown),) = load_runs([str(run)], dict)
    assert shown.label_mix.to_numpy().tolist() == [[1, 0], [0, 1]]
    assert not any("-" in name for name in names)
    next(run.glob("ckpt_000003/clients-*")).unlink()
    assert "2 of 3 is saved" in run_cli("status", run).stdout


def test_a_mapping_of_states_behaves_as_a_dict_does():
    rng, states, plain, earlier = np.random.default_rng(0), ClientStates(), {}, []
    for step in range(200):
        changed = dict.fromkeys(map(str, rng.integers(0, 150, 3)), step)
        states, plain = states | changed, plain | changed
        earlier.append((states, plain))
    for states, plain in earlier:
        assert [*states.items()] == [*plain.items()] and len(states) == len(plain)


@pytest.mark.slow
@pytest.mark.parametrize(
    "method", [{"algorithm": "ditto", "aggregator": "top_k"}, {"personal_layers": "bias"}], ids=str
)
def test_real_methods_resume_with_the_same_bits(tmp_path, monkeypatch, method):
    flags = {"model": "linear", "clients_per_round": 4, "rounds_per_checkpoint": 1, **method}
    flags |= {"root_output_dir": tmp_path, "rounds_per_eval": 2}
    wanted = fedtrain.train(exp_name="plain", total_rounds=5, **flags)
    toy.use_format_2(monkeypatch.setattr)
    monkeypatch.setattr(loading, "SMALL_BYTES", 0)
    for rounds in (3, 5):
        fedtrain.train(exp_name="shared", total_rounds=rounds, **flags)
    found = fedtrain.load(tmp_path / "shared")
    assert members_of(tmp_path / "shared/ckpt_000005")["by_client"]
    assert_identical(found.state.model, wanted.model)
    for slot in kept.SLOTS:
        assert_identical(*(dict(s.algorithm_state.get(slot, {})) for s in (found.state, wanted)))
    assert read_results(tmp_path / "shared") == read_results(tmp_path / "plain")
    ((_, shown),) = load_runs([str(tmp_path / "shared")], dict)
    assert len(shown.client_scores["eval"]) == 10 and shown.label_mix.shape == (10, 10)


@pytest.mark.slow
def test_a_run_says_how_large_its_states_can_grow(tmp_path, monkeypatch, log):
    data = {str(i): (np.eye(4, dtype="f4"), np.arange(4) % 3) for i in range(6)}
    flags = {"model": "linear", "data": data, "total_rounds": 1, "root_output_dir": tmp_path}
    fedtrain.train(exp_name="stateless", **flags)
    fedtrain.train(exp_name="roomy", algorithm="ditto", **flags)
    assert log.text.count("Clients' states") == 1 and "free" not in log.text
    assert "can grow to 360 bytes (6 clients of 60 bytes)" in log.text
    monkeypatch.setattr(shutil, "disk_usage", lambda path: types.SimpleNamespace(free=900))
    fedtrain.train(exp_name="tight", algorithm="ditto", **flags)
    assert "has 900 bytes free" in log.text
