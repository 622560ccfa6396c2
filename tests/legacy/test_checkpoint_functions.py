"""`write_checkpoint`, `read_checkpoint` and `maybe_read_latest_checkpoint`."""

import os

import numpy as np
import pandas as pd
import pytest

import fedtrain
from fedtrain.checkpoint_utils import get_serial_number, latest_checkpoint
from fedtrain.training_loops import maybe_read_latest_checkpoint, read_checkpoint, write_checkpoint
from tests.legacy import toy
from tests.legacy.old_format import save_2019
from tests.support import snapshot

RESULTS = pd.DataFrame({"round": [0, 1], "eval/loss": [0.1 + 0.2, np.nan], "note": ["a,b", "c"]})


def state(value):
    return {"weights": np.full(3, value, "float32"), "count": int(value)}


def assert_state(found, value):
    np.testing.assert_equal(found, state(value))
    assert type(found["count"]) is int


def rounds_in(root):
    return sorted(map(get_serial_number, os.listdir(root)))


def damage(path):
    os.truncate(os.path.join(path, "arrays.safetensors"), 10)


def test_both_forms_come_back_as_written(tmp_path):
    write_checkpoint(tmp_path, state(1), np.int64(1))
    found, round_num = read_checkpoint(latest_checkpoint(tmp_path), state(0))
    assert_state(found, 1)
    assert (round_num, type(round_num)) == (1, int)

    write_checkpoint(tmp_path, state(2), round_num=2)
    assert read_checkpoint(latest_checkpoint(tmp_path), state(0))[1:] == (2,)

    write_checkpoint(str(tmp_path), state(3), RESULTS, 3)
    found, results, round_num = read_checkpoint(latest_checkpoint(tmp_path), state(0))
    assert_state(found, 3)
    pd.testing.assert_frame_equal(results, RESULTS, check_exact=True)
    assert round_num == 3


@pytest.mark.parametrize("arguments", [(), (RESULTS,), (-1,), (RESULTS, 1.5)])
def test_the_round_must_be_given(tmp_path, arguments):
    with pytest.raises(ValueError, match="last argument is the round"):
        write_checkpoint(tmp_path, state(1), *arguments)


def test_pruning_goes_by_number_past_round_1000(tmp_path):
    for round_num in [0, *range(850, 1051, 25)]:
        write_checkpoint(tmp_path, state(round_num), round_num)
    assert rounds_in(tmp_path) == [0, 950, 975, 1000, 1025, 1050]


def test_the_last_round_can_be_saved_again_with_its_row_but_not_with_another_state(tmp_path):
    write_checkpoint(tmp_path, state(5), RESULTS[:1], 5)
    write_checkpoint(tmp_path, state(5), RESULTS, 5)
    assert os.listdir(tmp_path) == ["ckpt_000005"]
    assert len(read_checkpoint(tmp_path / "ckpt_000005", state(0))[1]) == 2

    before = snapshot(tmp_path)
    with pytest.raises(FileExistsError):
        write_checkpoint(tmp_path, state(6), RESULTS, 5)
    assert snapshot(tmp_path) == before

    damage(tmp_path / "ckpt_000005")
    write_checkpoint(tmp_path, state(6), 5)
    assert_state(read_checkpoint(tmp_path / "ckpt_000005", state(0))[0], 6)


def test_with_no_checkpoint_round_0_is_written_unless_there_is_no_root(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    given = state(9)
    write_checkpoint(None, given, 3)
    assert maybe_read_latest_checkpoint(None, given) == (given, 0)
    assert not os.listdir()

    assert maybe_read_latest_checkpoint("run", given) == (given, 0)
    found, round_num = maybe_read_latest_checkpoint("run", state(0))
    assert_state(found, 9)
    assert (round_num, os.listdir("run")) == (0, ["ckpt_000000"])


def test_a_corrupt_checkpoint_is_deleted_and_another_models_is_not(tmp_path):
    for round_num in (0, 5, 10):
        write_checkpoint(tmp_path, state(round_num), RESULTS, round_num)
    damage(latest_checkpoint(tmp_path))

    before = snapshot(tmp_path)
    with pytest.raises(fedtrain.FedtrainError, match="another model"):
        maybe_read_latest_checkpoint(tmp_path, {"weights": np.zeros(4, "float32"), "count": 0})
    assert snapshot(tmp_path) == before

    found, round_num = maybe_read_latest_checkpoint(tmp_path, state(0))
    assert_state(found, 5)
    assert (round_num, rounds_in(tmp_path)) == (5, [0, 5])


def test_a_loop_of_ones_own_resumes_from_the_state_of_initialize(tmp_path):
    process = fedtrain.create_process(
        toy.model_fn, algorithm="scaffold", aggregator="clipping", num_clients=2
    )

    def train(total_rounds, root):
        state, done = maybe_read_latest_checkpoint(root, process.initialize())
        for round_num in range(done + 1, total_rounds + 1):
            pairs = zip("ab", toy.examples(round_num), strict=True)
            state, _ = process.next(state, [fedtrain.ArrayClient(id, *xy) for id, xy in pairs])
            write_checkpoint(root, state, round_num)
        return state

    train(2, tmp_path)
    unbroken = train(4, None)
    np.testing.assert_equal(vars(train(4, tmp_path)), vars(unbroken))
    found, _ = read_checkpoint(latest_checkpoint(tmp_path), process.initialize())
    np.testing.assert_equal(vars(found), vars(unbroken))


def test_each_2019_layout_is_read(tmp_path, tensorflow):
    save_2019((3, RESULTS.to_csv(), state(3)), tmp_path / "ckpt_003")
    save_2019((4, state(4)), tmp_path / "ckpt_0004")
    save_2019(state(5), tmp_path / "ckpt_5")

    found, results, round_num = read_checkpoint(tmp_path / "ckpt_003", state(0))
    assert_state(found, 3)
    pd.testing.assert_frame_equal(results, RESULTS, check_exact=True)
    assert (round_num, type(round_num)) == (3, int)
    for name, expected in (("ckpt_0004", 4), ("ckpt_5", 5)):
        found, round_num = read_checkpoint(tmp_path / name, state(0))
        assert_state(found, expected)
        assert round_num == expected


def test_recovery_reads_a_2019_checkpoint_and_never_deletes_one(tmp_path, tensorflow):
    save_2019((1, state(1)), tmp_path / "ckpt_0001")
    save_2019((2, state(2)), tmp_path / "ckpt_0002")
    found, round_num = maybe_read_latest_checkpoint(tmp_path, state(0))
    assert_state(found, 2)
    assert round_num == 2

    os.truncate(tmp_path / "ckpt_0002" / "saved_model.pb", 10)
    with pytest.raises(OSError, match="move it away"):
        maybe_read_latest_checkpoint(tmp_path, state(0))
    for round_num in range(3, 12):
        write_checkpoint(tmp_path, state(round_num), round_num)
    assert rounds_in(tmp_path)[:2] == [1, 2]
