"""Every release must open the run in format_1/. Never write that folder again.

It is `toy.train(folder, 3, rounds_per_checkpoint=3, assets=every_kind_of_node())`, with the
settings and environment below, less round 0 and results.csv.
"""

import collections
import datetime
import json
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import xxhash

from fedtrain.checkpoint.reading import load_checkpoint
from fedtrain.core import nest
from fedtrain.core.state import ModelWeights, ServerState
from tests.recovery import toy
from tests.recovery.nests import Box, Pair, assert_identical
from tests.support import run_cli

RUN = Path(__file__).with_name("format_1")


def every_kind_of_node():
    weights = ModelWeights({"dense/kernel": np.arange(6, dtype="f4").reshape(2, 3)}, {})
    return {
        "plain": [None, True, -7, 0.1, "é"],
        "numbers": (2**70, float("-inf"), 1 + 2j, np.float32(0.1)),
        "arrays": [
            np.arange(6).reshape(2, 3).T,
            np.array([1.5], ml_dtypes.bfloat16),
            np.array([1, 2], ">i2"),
            np.array(["ab", "c"]),
            np.array([(1, 2.5)], [("id", "u1"), ("x", "<f8")]),
            np.array([b"a", 1], object),
            np.array(["long", "text"], "T"),
        ],
        "bytes": b"\0\xff",
        "containers": [{1}, frozenset("a"), collections.deque([1], 2), {(1, 2): 3}],
        "ordered": collections.OrderedDict(b=1, a=2),
        "dates": [datetime.date(2020, 1, 2), datetime.datetime(2020, 1, 2, 3)],
        "frame": pd.DataFrame({"round": [0, 1], "loss": [0.5, np.nan]}),
        "server": ServerState(weights, {"step": 3}, seed=5, round_num=3),
        "records": Box(Pair(1, 2)),
        "generator": np.random.Generator(np.random.PCG64(1)),
    }


def test_it_opens_with_every_value_as_it_was():
    assert "Sound: 1 of 1." in run_cli("verify", RUN).stdout
    saved, wanted = load_checkpoint(RUN), every_kind_of_node()
    assert (saved.round_num, saved.total_rounds, saved.stopped) == (3, 3, False)
    assert (saved.config, saved.environment) == ({"rate": 0.1}, {"machine": "any"})
    assert [row["round"] for row in saved.rows] == [0, 1, 2, 3]
    found = saved.assets
    assert found.pop("generator").random() == wanted.pop("generator").random()
    found["records"] = nest.restore(found["records"], wanted["records"])
    assert_identical(found, wanted)


def test_it_resumes(run):
    shutil.copytree(RUN, run)
    trained = []
    state = toy.train(run, 5, cohort=lambda r: trained.append(r) or toy.noise(r))
    assert trained == [4, 5]
    assert [row["round"] for row in toy.table(run)] == list("012345")
    assert load_checkpoint(run).hook_results["recorder"]["rounds"] == list(range(6))
    # Another processor's tanh may round differently from the one that wrote the first rounds.
    assert state["weights"] == pytest.approx(toy.train(None, 5)["weights"], rel=1e-5)


@pytest.mark.parametrize("written", ["then", "now"])
def test_the_documented_format_is_enough_to_check_and_read_one(run, written):
    toy.train(run, 3)
    checkpoint = (RUN if written == "then" else run) / "ckpt_000003"
    content = (checkpoint / "manifest.json").read_bytes()
    manifest = json.loads(content)
    assert manifest["digest"] == xxhash.xxh3_128_hexdigest(content[46:])
    assert (manifest["format"], manifest["round"], manifest["prefix"]) == (1, 3, "ckpt_")
    for name, record in manifest["files"].items():
        content = (checkpoint / name).read_bytes()
        assert record == {"size": len(content), "xxh3_128": xxhash.xxh3_128_hexdigest(content)}
    last_line = (checkpoint / "history.jsonl").read_text().splitlines()[-1]
    row = dict(zip(manifest["columns"], json.loads(last_line), strict=True))
    name, *description = dict(manifest["state"]["dict"])["weights"]["array"]
    assert description == ["<f4", [8], "C"]
    weights = safetensors.numpy.load_file(checkpoint / "arrays.safetensors")[name]
    assert row["train/loss"] == pytest.approx(np.square(weights).mean())
