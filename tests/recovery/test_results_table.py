"""results.csv, as a view of the checkpoint."""

import collections
import json
import shutil

import numpy as np
import pytest

import fedtrain
from fedtrain.checkpoint.reading import load_checkpoint
from fedtrain.core.csv_text import csv_cell, original_text
from fedtrain.storage.local_folder import LocalFolder
from tests.recovery import toy


def test_metrics_become_columns_and_hooks_see_those_of_earlier_hooks(run):
    metrics = {
        "loss": np.float32(0.1),
        "inner": collections.namedtuple("Inner", "count flag")(np.int64(3), np.array(True)),
        "ids": ["a", "b"],
        "vector": np.ones(2),
        "nan": float("nan"),
    }
    seen = []

    def first(state, given, round_num):
        return {"eval": {"accuracy": 1 / 3}, "round": 99} if round_num else None

    def second(state, given, round_num):
        if round_num:
            seen.extend([given["ids"], given["loss"], given["train/loss"], given["eval/accuracy"]])

    fedtrain.run(toy.process_of(int, lambda *_: (0, metrics)), int, 1, run, hooks=[first, second])
    assert seen == [["a", "b"], np.float32(0.1), float(np.float32(0.1)), 1 / 3]
    header, _, row = (run / "results.csv").read_text().splitlines()
    assert header == (
        "round,train/loss,train/inner/count,train/inner/flag,train/nan,eval/accuracy,"
        "train/prepare_datasets_secs,train/training_secs,train/total_round_secs,"
        "train/write_checkpoint_secs,train/elapsed_secs"
    )
    assert row.startswith("1,0.10000000149011612,3,True,nan,0.3333333333333333,")


def test_a_late_metric_gets_its_column_while_the_run_goes(run):
    tables = {}

    def hook(state, metrics, round_num):
        tables[round_num] = toy.table(run) if round_num else None
        return {"late": round_num} if round_num in (5, 7) else None

    toy.train(run, 8, hooks=[hook], rounds_per_checkpoint=100)
    assert "late" not in tables[5][0]
    assert [row["late"] for row in tables[8]] == ["", "", "", "", "", "5", "", "7"]


@pytest.mark.parametrize("text", ["=1+1", "+cmd|x", "-2+3", "@SUM(A1)", "\t=1", "\r=1", " =1"])
def test_text_that_a_spreadsheet_would_run_stays_text(run, text):
    toy.train(run, 2, hooks=[lambda *_: {text: text, "note": 'a,"b"\rc\nd', "gain": -0.5}])
    for row in toy.table(run):
        assert (row["'" + text], row["note"], row["gain"]) == ("'" + text, 'a,"b"\rc\nd', "-0.5")
    assert load_checkpoint(run).rows[-1][text] == text


def test_harmless_cells_are_left_alone():
    cells = ["-1", "+1.5e3", "007", "a=b", -3, np.float32(0.5), float("-inf"), None, True]
    assert [csv_cell(cell) for cell in cells] == [*cells[:4], "-3", "0.5", "-inf", "", "True"]


@pytest.mark.parametrize("fate", [None, "", "round,junk\n0,1\n1,2\n2,3\n3,"])
def test_results_are_rebuilt_from_the_checkpoint_also_for_a_finished_run(run, fate):
    toy.train(run, 6)
    original = (run / "results.csv").read_bytes()
    (run / "results.csv").unlink() if fate is None else (run / "results.csv").write_text(fate)
    toy.train(run, 6)
    assert (run / "results.csv").read_bytes() == original


def test_results_that_no_checkpoint_accounts_for_are_kept(run):
    toy.train(run, 3)
    original = (run / "results.csv").read_bytes()
    for checkpoint in run.glob("ckpt_*"):
        shutil.rmtree(checkpoint)
    toy.train(run, 1)
    assert (run / "quarantine/results.csv").read_bytes() == original


def test_a_table_that_an_editor_replaced_during_the_run_is_whole_at_the_end(run):
    def save_in_an_editor(state, metrics, round_num):
        if round_num == 5:
            shutil.copy(run / "results.csv", run / "edited").replace(run / "results.csv")

    toy.train(run, 8, hooks=[save_in_an_editor])
    toy.assert_ends_like_an_unbroken_run(run, 8)


def test_a_column_for_each_sampled_client_costs_few_rewrites(run, monkeypatch):
    def values(round_num):
        ids = np.random.default_rng(round_num).choice(5000, 10, replace=False)
        return {f"client/{i}": [i / 7, f"null,{i}"][i % 2] for i in ids.tolist()}

    writes, write = [], LocalFolder.write
    monkeypatch.setattr(LocalFolder, "write", lambda *a: writes.append(a[1]) or write(*a))
    for total in (150, 300):
        toy.train(run, total, hooks=[lambda s, m, r: values(r)], rounds_per_checkpoint=100)
    assert len(writes) < 75
    rows = zip(toy.table(run), load_checkpoint(run).rows, strict=True)
    for round_num, (written, saved) in enumerate(rows):
        expected = values(round_num)
        assert {k: v for k, v in saved.items() if k.startswith("client/")} == expected
        assert {k: v for k, v in written.items() if k.startswith("client/") and v} == {
            name: str(value) for name, value in expected.items()
        }
    lines = (run / "ckpt_000300/history.jsonl").read_text().splitlines()
    assert sum(value is not None for value in json.loads(lines[-1])) == len(saved)


def test_no_two_texts_share_a_cell():
    texts = ["=a", "'=a", "''=a", "'a", "a", "'", "-1", "'-1", " +x"]
    assert [original_text(csv_cell(text)) for text in texts] == texts


def test_a_hook_cannot_change_the_round_column_and_is_told_so_once(run, log):
    toy.train(run, 3, hooks=[lambda state, metrics, round_num: {"round": 10 * round_num}])
    toy.assert_ends_like_an_unbroken_run(run, 3)
    assert log.text.count("Give it another name") == 1
