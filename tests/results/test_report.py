"""Reports of runs of a scripted process, whose every number is known beforehand."""

import html
import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import fedtrain
from fedtrain.core.settings import OnChange
from fedtrain.report import summaries
from fedtrain.report.comparison import group_runs
from fedtrain.report.runs import Best, Run
from fedtrain.report.table import Estimate, Table
from tests.results.support import read_table
from tests.support import REPO, read_results, run_cli, snapshot

AWKWARD = "<img src=x> $a_1$ & 5%"
FIGURES = [
    *("learning_curves", "best_so_far", "against_bytes"),
    *("client_spread", "label_mix", "time_spent"),
]

# Loads the page in a frame, and writes down what the browser made of it.
PROBE = """<!DOCTYPE html>
<iframe src="report.html" width="{width}" height="800"></iframe><pre></pre>
<script>onload = () => {{
  const page = frames[0].document, all = query => [...page.querySelectorAll(query)];
  document.querySelector("pre").textContent = JSON.stringify({{
    title: page.querySelector("h1").textContent,
    drawn: all("img").filter(image => image.naturalWidth).map(image => image.parentNode.id),
    foreign: all("script, link, iframe, b, [src]:not([src^='data:'])").length,
    broken: all("a").filter(link => !page.querySelector(link.getAttribute("href"))).length,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    clients: all("#clients_accuracy td:first-child").map(cell => cell.textContent),
  }});
}}</script>"""


class Climb:
    def __init__(self, step):
        self.step = step

    def initialize(self):
        return 0

    def next(self, state, _):
        return state + 1, {"bytes_down": 3000, "bytes_up": 1000}

    def evaluate(self, state, metrics, round_num):
        return None if round_num % 2 else {"eval/accuracy": min(self.step * state, 0.9)}


def climb(folder, step, seed=0, hooks=(), total_rounds=10, **config):
    process = Climb(step)
    fedtrain.run(
        *(process, lambda round_num: None, total_rounds, folder),
        hooks=[process.evaluate, *hooks],
        config={name: (value, OnChange.FREE) for name, value in {**config, "seed": seed}.items()},
        rounds_per_checkpoint=4,
    )


def chromium(folder, *arguments):
    if not shutil.which("chromium"):
        pytest.skip("chromium is not installed")
    command = [
        *("chromium", "--headless", "--no-sandbox", "--disable-gpu", "--no-first-run"),
        *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
        *("--host-resolver-rules=MAP * ~NOTFOUND", "--no-proxy-server"),
        *("--allow-file-access-from-files", f"--user-data-dir={folder}/profile", *arguments),
    ]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.fixture(scope="module")
def real(clinics, tmp_path_factory):
    """A report of two real runs with awkward names in them."""
    root = tmp_path_factory.mktemp("real")
    flags = ["train", *clinics, f"--root_output_dir={root}", "--total_rounds=4"]
    run_cli(*flags, "--exp_name=tuned", "--finetune_epochs=1", "--best_metric=accuracy")
    run_cli(*flags, "--exp_name=majority", "--baseline=majority")
    before = snapshot(root / "tuned")
    run_cli("report", root, f"--title={AWKWARD}")
    assert snapshot(root / "tuned") == before
    return root


def test_tables_average_seeds_and_interpolate_the_rounds_to_a_target(tmp_path):
    for rate, seed, step in ((1, 0, 0.02), (1, 1, 0.04), (2, 0, 0.1), (2, 1, 0.2)):
        climb(tmp_path / f"{rate}_{seed}", step, seed, rate=rate, model="same")
    run_cli("report", tmp_path, "--target=0.3")

    slow, fast = read_table(tmp_path / "report" / "summary.csv")
    assert (slow["configuration"], fast["rate"], slow["finished"]) == ("rate=1", "2", "2 of 2")
    assert float(slow["eval/accuracy"]) == pytest.approx(0.3)
    assert float(slow["eval/accuracy (std)"]) == pytest.approx(np.std([0.2, 0.4], ddof=1))
    slow, fast = read_table(tmp_path / "report" / "rounds_to_target.csv")
    assert (slow["reached"], fast["reached"]) == ("1 of 2", "2 of 2")
    assert [float(row["rounds"]) for row in (slow, fast)] == pytest.approx([7.5, (3 + 1.5) / 2])
    assert [float(row["kB sent"]) for row in (slow, fast)] == pytest.approx([30, 9])
    assert read_table(tmp_path / "report" / "settings.csv") == [
        {"configuration": f"rate={rate}", "rate": rate, "seeds": "0, 1"} for rate in "12"
    ]


@pytest.mark.parametrize("make", [summaries.summary, summaries.at_best_round])
def test_latex_marks_the_best_method_in_each_column(make):
    columns = ["eval/accuracy", "eval/spread", "eval/loss"]
    scores = {"a": [0.7, 1.0, 0.2], "b": [0.9, 2.0, 0.4], "c": [0.8, 3.0, 0.6]}
    runs = [
        Run(
            *(name, {"algorithm": name}, "finished", True, pd.DataFrame([row], [1], columns)),
            best=Best(1, "eval/loss"),
        )
        for name, row in scores.items()
    ]
    lines = make(group_runs(runs), "eval/accuracy").to_latex().splitlines()
    assert [line.removesuffix(r" \\").split(" & ")[3:] for line in lines if " & " in line] == [
        columns,  # The name `spread` does not tell which way is better.
        ["0.700", "1.000", r"\textbf{0.200}"],
        [r"\textbf{0.900}", "2.000", "0.400"],
        ["0.800", "3.000", "0.600"],
    ]


@pytest.mark.parametrize("make", [summaries.summary, summaries.at_best_round])
def test_a_seed_that_diverged_is_not_left_out_of_the_mean(make):
    losses = {("a", "0"): 0.1, ("a", "1"): float("nan"), ("b", "0"): 0.4, ("b", "1"): 0.6}
    runs = [
        Run(
            *(name + seed, {"algorithm": name, "seed": seed}, "finished", True),
            pd.DataFrame([[loss]], [1], ["eval/loss"]),
            best=Best(1, "eval/loss"),
        )
        for (name, seed), loss in losses.items()
    ]
    rows = make(group_runs(runs), "eval/loss").rows
    assert [str(row[-1]) for row in rows] == ["", "0.500 \N{PLUS-MINUS SIGN} 0.141"]


def test_a_run_under_way_is_shown_so_far_with_its_restarts_and_without_tensorflow(tmp_path):
    code = (
        "import sys; from fedtrain.cli.main import run_command as run; "
        f"sys.exit(run(['report', {str(tmp_path)!r}]) or 'tensorflow' in sys.modules)"
    )

    def report(state, metrics, round_num):
        if round_num == 11:
            subprocess.run([sys.executable, "-c", code], cwd=REPO, check=True)

    climb(tmp_path, 0.05, total_rounds=8)
    (tmp_path / "ckpt_000008" / "manifest.json").write_text("damaged")
    climb(tmp_path, 0.05, total_rounds=20, hooks=[report])
    (row,) = read_table(tmp_path / "report" / "summary.csv")
    assert (row["finished"], row["rounds"], row["eval/accuracy"]) == ("0 of 1 *", "10", "0.5")
    assert "has not finished" in (tmp_path / "report.html").read_text(encoding="utf-8")
    happened = [row["what happened"] for row in read_table(tmp_path / "report" / "events.csv")]
    assert sorted(text.partition(":")[0] for text in happened) == ["Fallback", "Restart"]


def test_a_sweep_that_has_not_begun_has_a_report(tmp_path):
    cells = {f"model={name},seed=0": {"model": name, "seed": "0"} for name in ("2nn", "cnn")}
    (tmp_path / "sweep.json").write_text(json.dumps({"cells": cells}))
    assert run_cli("report", tmp_path).stdout.count("0 of 1 *") == 2


@pytest.mark.parametrize("width", [1200, 380])
def test_the_page_stands_alone_in_a_browser_and_text_stays_text(real, tmp_path, width):
    shutil.copy(real / "report.html", tmp_path)
    (tmp_path / "probe.html").write_text(PROBE.format(width=width))
    dom = chromium(tmp_path, "--dump-dom", (tmp_path / "probe.html").as_uri())
    found = json.loads(html.unescape(re.search("<pre>(.*?)</pre>", dom)[1]))
    assert sorted(found.pop("clients")) == ["007", "<b>$x_1$ & 50%</b>", "=1+1", "north"]
    assert found == {"title": AWKWARD, "drawn": FIGURES, "foreign": 0, "broken": 0, "overflow": 0}


def test_figures_and_tables_are_files_too_and_text_stays_text_there(real):
    for name in FIGURES:
        assert np.asarray(Image.open(real / "report" / f"{name}.png").convert("L")).std() > 5
        assert (real / "report" / f"{name}.pdf").read_bytes().startswith(b"%PDF")
    rows = read_table(real / "report" / "clients_accuracy.csv")
    assert "'=1+1" in [row["client"] for row in rows]
    pooled = np.average(
        [float(row["federated"]) for row in rows], weights=[int(row["examples"]) for row in rows]
    )
    assert pooled == pytest.approx(float(read_results(real / "tuned")[-1]["eval/accuracy"]))
    latex = (real / "report" / "clients_accuracy.tex").read_text()
    assert r"\textless{}b\textgreater{}\$x\_1\$ \& 50\%" in latex
    if not shutil.which("pdftotext"):
        pytest.skip("pdftotext is not installed")
    pdf = real / "report" / "label_mix.pdf"
    assert "<b>$x_1$ & 50%</b>" in subprocess.check_output(["pdftotext", pdf, "-"], text=True)


def test_latex_and_the_terminal_get_no_commands_from_a_cell():
    table = Table("t", "", "", ["a", "b"], [["\\input{x}\n\x1b[2J", Estimate(0.5, 0.25)]])
    assert r"\textbackslash{}input\{x\} {[}2J & 0.500 $\pm$ 0.250 \\" in table.to_latex()
    assert table.to_text().splitlines()[1] == "\\input{x} [2J  0.500 ± 0.250"


@pytest.mark.parametrize(
    ("argument", "advice"),
    [
        ("--metric=eval/acuracy", "Did you mean eval/accuracy?"),
        ("--output=page.pdf", "ends in .html"),
        ("no/such/run", "There is no run at"),
    ],
)
def test_a_mistake_is_explained_and_writes_nothing(tmp_path, argument, advice):
    climb(tmp_path, 0.1)
    before = snapshot(tmp_path)
    outcome = run_cli("report", tmp_path, argument, status=None)
    assert outcome.status
    assert advice in outcome.stderr
    assert snapshot(tmp_path) == before
