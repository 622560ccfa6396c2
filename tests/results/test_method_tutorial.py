"""Follows the second tutorial from the page's own text, and kills the sweep where it says to."""

import re
import shlex
from pathlib import Path

import pytest

from fedtrain.checkpoint.reading import load_checkpoint
from tests.results.support import kill, read_table, start_at_the_gate
from tests.support import REPO, read_results, run_cli

PAGE = (REPO / "docs" / "tutorial-method.md").read_text(encoding="utf-8")
SWEEP = Path("runs/lookahead")


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.M | re.S)


@pytest.mark.slow
def test_a_method_is_swept_killed_resumed_and_tuned(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (method,) = blocks("python")
    Path("lookahead.py").write_text(method, encoding="utf-8")
    start, resume, report = (shlex.split(b.replace("\\\n", " "))[1:] for b in blocks("bash"))
    assert start == resume

    for index in range(1, 9):  # These finish before the kill. Here, they need no new processes.
        run_cli(*start, f"--cell={index}")
    kill(start_at_the_gate(start, 25, tmp_path / "gate"))
    (killed,) = SWEEP.glob("algorithm=lookahead*,client_learning_rate=0.1,*")
    assert 0 < load_checkpoint(killed).round_num < 30
    run_cli(*resume)
    printed = run_cli(*report).stdout

    assert [event["kind"] for event in load_checkpoint(killed).events] == ["restart"]
    assert [int(row["round"]) for row in read_results(killed)] == list(range(31))

    rows = read_table(SWEEP / "report" / "tuned.csv")
    for row, name in zip(rows, ("lookahead", "fedavg", "fedprox"), strict=True):
        ends = {
            re.search("rate=(.*),", cell.name)[1]: read_results(cell)[-1]
            for cell in SWEEP.glob(f"algorithm={name}*")
        }
        best = ends[row["client_learning_rate"]]
        assert len(ends) == 3
        assert best is max(ends.values(), key=merit)
        assert float(row["eval/accuracy"]) == pytest.approx(float(best["eval/accuracy"]))
        assert re.search(rf"^{name}.* {float(best['eval/accuracy']):.3f} ", printed, re.M)
    assert float(rows[0]["eval/loss"]) < float(rows[1]["eval/loss"])


def merit(row):
    return float(row["validation/accuracy"]), -float(row["validation/loss"])
