"""`report --tune`, on runs whose every score is written down here."""

import html
import io
import json
import math
import os
import re
import shutil
import statistics
import subprocess

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import fedtrain
from fedtrain.core.errors import UsageError
from fedtrain.core.settings import OnChange
from fedtrain.report import drawing, tuned_tables
from fedtrain.report.grid_figure import tuning_grid
from fedtrain.report.runs import STOPPED, Best, Run, load_runs
from fedtrain.report.table import Estimate, Table
from fedtrain.report.tuning import tune
from fedtrain.report.tuning_warnings import warnings_about
from tests.results.support import read_table
from tests.support import run_cli, snapshot

AWKWARD = r"<b>$x_1$ & 50% #{\relax}~^"
# For each seed, the accuracy on validation data and on test data. The best on test data, the best
# single seed, and the best for seed 0 are each another rate than the best mean on validation data.
SCORES = {
    ("plain", "0.1"): [(0.90, 0.60), (0.40, 0.62)],
    ("plain", "1"): [(0.70, 0.71), (0.72, 0.75)],
    ("plain", "10"): [(0.60, 0.99), (0.62, 0.98)],
    (AWKWARD, "0.1"): [(0.50, 0.97), (0.52, 0.96)],
    (AWKWARD, "1"): [(0.60, 0.50), (0.60, 0.52)],
    (AWKWARD, "10"): [(0.80, 0.66), (0.84, 0.70)],
}


class Idle:
    def initialize(self):
        return 0

    def next(self, state, _):
        return state, {}


def save_run(folder, columns, **settings):
    config = {name: (value, OnChange.FREE) for name, value in settings.items()}
    fedtrain.run(Idle(), lambda _: None, 1, folder, hooks=[lambda *_: columns], config=config)


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """Has one more rate, which has not begun."""
    root, cells = tmp_path_factory.mktemp("tuned"), {}
    for (method, rate), seeds in SCORES.items():
        for seed, (validation, test) in enumerate(seeds):
            name, flags = str(len(cells)), {"algorithm": method, "rate": rate, "seed": seed}
            columns = {"validation/accuracy": validation, "eval/accuracy": test, "eval/loss": test}
            save_run(root / name, columns, **flags)
            cells[name] = flags
    cells["late"] = {"algorithm": "plain", "rate": "100", "seed": 0}
    (root / "sweep.json").write_text(json.dumps({"cells": cells}))
    return root, run_cli("report", root, "--tune=rate")


def run_of(validation, test=0.5, *, finished=True, best=None, also=None, **settings):
    """A score may be a list, with one for each round from 1."""
    columns = {"validation/accuracy": validation, "eval/accuracy": test, **(also or {})}
    rounds = range(1, 1 + max(np.size(values) for values in columns.values()))
    rows = pd.DataFrame({"validation/num_examples": 10, **columns}, rounds)
    texts = {name: str(value) for name, value in {"seed": 0, **settings}.items()}
    status = STOPPED if "early_stopping_patience" in settings else ""
    return Run(str(texts), texts, status, finished, rows, best=best)


def choices(runs, *flags, metric="eval/accuracy"):
    """Returns the table's rows by label, and the warnings."""
    tuning = tune(runs, flags, metric)
    table = tuned_tables.tuned(tuning)
    rows = {row[0]: dict(zip(table.header, map(str, row), strict=True)) for row in table.rows}
    return rows, "\n".join(warnings_about(tuning))


def test_the_best_mean_on_validation_data_is_reported_on_test_data(sweep):
    root, outcome = sweep
    rows = read_table(root / "report" / "tuned.csv")
    assert [(row["configuration"], row["rate"]) for row in rows] == [
        ("plain *", "1"),
        (AWKWARD, "10"),
    ]
    for row, key in zip(rows, [("plain", "1"), (AWKWARD, "10")], strict=True):
        validation, test = zip(*SCORES[key], strict=True)
        assert float(row["validation/accuracy"]) == pytest.approx(statistics.mean(validation))
        assert float(row["eval/accuracy"]) == pytest.approx(statistics.mean(test))
        assert float(row["eval/accuracy (std)"]) == pytest.approx(statistics.stdev(test))
    assert "0.730 ± 0.028" in outcome.stdout
    assert "0.985" not in outcome.stdout
    tried = read_table(root / "report" / "tuning_scores.csv")
    assert [row["outcome"] for row in tried] == ["", "chosen", "", "unfinished", "", "", "chosen"]
    drawn = [row["configuration"] for row in read_table(root / "report" / "rounds_to_target.csv")]
    assert drawn == ["plain, rate=1", f"{AWKWARD}, rate=10"]


def test_the_terminal_and_the_page_warn_of_the_edge_and_of_what_is_unfinished(sweep):
    root, outcome = sweep
    unfinished, edge = outcome.stderr.splitlines()
    assert re.match("warning: plain: Left out, .* not finished: rate=100", unfinished)
    assert edge.startswith(f"warning: {AWKWARD}: The best --rate, 10, lies at the edge of the grid")
    page = (root / "report.html").read_text(encoding="utf-8")
    assert html.escape(edge.removeprefix("warning: ")) in page
    assert "<b>" not in page
    assert re.findall('class="number best">(.*?)<', page) == [
        *("0.730 ± 0.028", "0.820 ± 0.028", "0.680 ± 0.028"),  # Among the methods' choices.
        *("0.985 ± 0.007", "0.510 ± 0.014"),  # Among all settings.
    ]


def test_latex_compiles_every_table_and_sets_the_best_in_bold(sweep, tmp_path):
    if not (shutil.which("pdflatex") and shutil.which("pdftohtml")):
        pytest.skip("LaTeX or poppler is not installed")
    tables = sorted((sweep[0] / "report").glob("*.tex"))
    body = "".join(rf"\input{{{shutil.copy(path, tmp_path)}}}\newpage" "\n" for path in tables)
    (tmp_path / "paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs}\pdfpagewidth=50cm"
        rf"\begin{{document}}{body}\end{{document}}"
    )
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper.tex"]
    environment = {**os.environ, "TEXMFVAR": str(tmp_path / "fonts")}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    typeset = subprocess.check_output(
        ["pdftohtml", "-xml", "-stdout", "paper.pdf"], cwd=tmp_path, text=True
    )
    font = re.search(r'<fontspec id="(\d+)"[^>]*CMBX', typeset)[1]  # Computer Modern, bold.
    bold = re.findall(f'font="{font}">(.*?)<', typeset)
    # summary.tex has the highest accuracy and the lowest loss of all settings.
    assert bold[:4] == ["0.985", "0.007", "0.510", "0.014"]
    # tuned.tex has the higher accuracy on test data, then on validation data, and the lower loss.
    assert bold[4:] == ["0.730", "0.028", "0.820", "0.028", "0.680", "0.028"]
    assert "&amp; 50% #" in typeset


def test_values_that_are_printed_alike_are_both_marked_and_blanks_never():
    means = [(0.9004, 2.0), (0.8996, math.nan), (0.8994, 0.0012), (math.nan, math.inf)]
    rows = [[Estimate(score), Estimate(loss), Estimate(score)] for score, loss in means]
    table = Table("t", "", "", ["a", "b", "c"], rows, signs={"a": 1, "b": -1})
    assert table.best_cells == {(0, 0), (1, 0), (2, 1)}
    assert r"\textbf{0.900} & 2.000 & 0.900 \\" in table.to_latex()


def test_the_grid_has_every_score_and_is_darker_where_it_is_better():
    runs = [
        run_of(score, rate=rate, epochs=epochs)
        for rate, epochs, score in [(10, 1, 0.25), (9, 1, 0.75), (9, 2, 0.5), (1, 2, math.nan)]
    ]
    with drawing.house_style():
        picture = tuning_grid(tune(runs, ["epochs", "rate"], "eval/accuracy"))
    svg = picture.files["svg"].decode()
    place = {
        text: (round(float(x)), round(float(y)))
        for x, y, text in re.findall(r'<text [^>]* x="([\d.]+)" y="([\d.]+)"[^>]*>([^<]*)<', svg)
    }
    assert place["1"][0] < place["9"][0] < place["10"][0]
    assert place["0.750"][0] == place["0.500"][0] == place["9"][0]
    assert place["0.750"][1] == place["0.250"][1] < place["0.500"][1] == place["diverged"][1]
    grey = Image.open(io.BytesIO(picture.files["png"])).convert("L")
    beside = [np.add(place[text], (22, 0)) * 160 / 72 for text in ("0.750", "0.500", "0.250")]
    darkest, middle, lightest = (grey.getpixel((int(x), int(y))) for x, y in beside)
    assert darkest < middle < lightest


@pytest.mark.parametrize("metric", ["eval/loss", "validation/loss"])
def test_a_loss_is_minimised(metric):
    runs = [
        run_of(loss, rate=rate, also={"validation/loss": loss, "eval/loss": rate})
        for rate, loss in [(1, 0.5), (2, 0.3), (3, 0.4)]
    ]
    rows, warnings = choices(runs, "rate", metric=metric)
    assert (rows["tuned"]["rate"], rows["tuned"]["eval/loss"], warnings) == ("2", "2.000", "")


@pytest.mark.parametrize(("mode", "rate"), [("min", "1"), ("max", "2")])
def test_the_runs_own_best_mode_settles_a_name_that_does_not_tell(mode, rate):
    how = {"best": Best(1, "validation/dice"), "best_mode": mode}
    runs = [run_of(0.5, rate=n, also={"validation/dice": n, "eval/dice": 0}, **how) for n in (1, 2)]
    assert choices(runs, "rate", metric="eval/dice")[0]["tuned"]["rate"] == rate


@pytest.mark.parametrize(
    ("bad_seed", "cause"),
    [
        ({"validation": [0.99, math.nan]}, "NaN or infinite"),
        ({"validation": math.inf}, "NaN or infinite"),
        ({"validation": 0.99, "also": {"validation/loss": math.nan}}, "NaN or infinite"),
        ({"validation": 0.99, "finished": False}, "failed or has not finished"),
    ],
)
def test_a_setting_does_not_win_on_the_seeds_that_survived(bad_seed, cause):
    runs = [run_of(s, rate=r, seed=seed) for r, s in [(1, 0.5), (2, 0.6)] for seed in (0, 1)]
    runs += [run_of(0.99, rate=3), run_of(**bad_seed, rate=3, seed=1)]
    rows, warnings = choices(runs, "rate")
    assert [row["rate"] for row in rows.values()] == ["2"]
    assert f"{cause}: rate=3" in warnings
    assert "edge" not in warnings


def test_a_method_with_no_sound_setting_keeps_an_empty_row():
    runs = [run_of(0.5, algorithm="a", rate=1), run_of(math.nan, algorithm="b", rate=2)]
    row = choices(runs, "rate")[0]["b"]
    assert (row["rate"], row["seeds"], row["eval/accuracy"]) == ("", "0", "")


def test_a_test_score_of_nan_changes_no_choice_and_is_not_averaged_away():
    runs = [run_of(0.9, math.nan, rate=1), run_of(0.9, 0.8, rate=1, seed=1), run_of(0.5, rate=2)]
    rows, warnings = choices(runs, "rate")
    assert (rows["tuned"]["rate"], rows["tuned"]["eval/accuracy"]) == ("1", "")
    assert "different seeds" in warnings


def test_runs_of_different_lengths_count_at_their_best_round_on_validation_data():
    def stopped(validation, test, **settings):
        best = Best(1 + int(np.nanargmax(validation)), "validation/accuracy")
        return run_of(validation, test, best=best, early_stopping_patience=1, **settings)

    runs = [
        stopped([0.8, 0.1], [0.6, 0.9], rate=1),
        stopped([0.5, 0.6, 0.8, math.nan], [0.9, 0.9, 0.7, 0.1], rate=1, seed=1),
        *(stopped([0.7, 0.7], [0.2, 0.2], rate=2, seed=seed) for seed in (0, 1)),
    ]
    row = choices(runs, "rate")[0]["tuned"]
    assert (row["rate"], row["round"], row["eval/accuracy"]) == ("1", "1 to 3", "0.650 ± 0.071")


def test_a_best_round_chosen_on_test_data_is_not_used():
    best = Best(1, "eval/accuracy")
    runs = [
        run_of([0.9, 0.5], [0.9, 0.3], best=best, rate=1),
        run_of([0.1, 0.6], [0.9, 0.4], best=best, rate=2),
    ]
    rows, warnings = choices(runs, "rate")
    assert (rows["tuned"]["rate"], rows["tuned"]["eval/accuracy"]) == ("2", "0.400")
    assert "best round on test data" in warnings


def test_a_sweep_that_is_half_extended_does_not_compare_lengths():
    runs = [run_of(0.5, rate=1, total_rounds=9), run_of(0.9, rate=2, total_rounds=20)]
    rows, warnings = choices(runs, "rate")
    assert list(rows) == ["total_rounds=9", "total_rounds=20"]
    assert "let it finish first" in warnings


def test_a_tie_goes_to_the_lower_validation_loss_and_never_to_the_test_score():
    runs = [
        run_of(validation, test, rate=rate, seed=seed, also={"validation/loss": loss})
        for rate, seeds, test, loss in [(1, (0.1, 0.2), 0.9, 0.6), (2, (0.25, 0.05), 0.1, 0.5)]
        for seed, validation in enumerate(np.float32(seeds))
    ]
    rows, warnings = choices(runs, "rate")
    assert rows["tuned"]["rate"] == "2"
    assert "rate=2 ties on validation/accuracy with rate=1" in warnings


def test_several_flags_are_chosen_together_and_a_method_may_lack_one():
    pairs = {(1, 0): 0.1, (1, 5): 0.7, (2, 0): 0.6, (2, 5): 0.6, (3, 0): 0.5, (3, 5): 0.1}
    runs = [run_of(score, algorithm="prox", rate=r, pull=p) for (r, p), score in pairs.items()]
    runs += [run_of(s, algorithm="avg", rate=r) for r, s in [(1, 0.1), (2, 0.3), (3, 0.2)]]
    rows, warnings = choices(runs, "rate", "pull")
    assert {label: (row["rate"], row["pull"]) for label, row in rows.items()} == {
        "prox": ("1", "5"),
        "avg": ("2", ""),
    }
    assert re.findall(r"(\w+): The best --(\w+).*Add (\w+)", warnings) == [
        ("prox", "rate", "lower"),
        ("prox", "pull", "higher"),
    ]
    assert list(choices(runs, "rate")[0]) == ["prox, pull=0", "prox, pull=5", "avg"]


def test_words_have_no_edge_and_each_has_its_own_range_of_numbers():
    scores = {("sgd", 1): 0.5, ("sgd", 3): 0.4, ("adam", 0.01): 0.6, ("adam", 0.1): 0.7}
    runs = [run_of(score, rule=rule, rate=rate) for (rule, rate), score in scores.items()]
    rows, warnings = choices(runs, "rule", "rate")
    assert (rows["tuned"]["rule"], rows["tuned"]["rate"]) == ("adam", "0.1")
    assert re.findall("best --(.*) lies .*grid (.*) Add", warnings) == [
        ("rate, 0.1,", "(0.01, 0.1).")
    ]
    assert "The rows differ in rate. Add to --tune" in choices(runs, "rule")[1]


def test_a_flag_with_one_value_is_said_not_to_be_tuned():
    runs = [run_of(0.5, algorithm="a", rate=1, size=8), run_of(0.5, algorithm="b", rate=1, size=8)]
    runs.append(run_of(0.6, algorithm="b", rate=2, size=8))
    warnings = choices(runs, "rate", "size")[1]
    assert "Every run has the same --size" in warnings
    assert "a: --rate=1 is the only value" in warnings


def test_a_run_that_two_sweeps_both_made_counts_once():
    runs = [run_of(0.9, rate=1), run_of(0.9, rate=1), run_of(0.1, rate=1, seed=1)]
    row = choices(runs, "rate")[0]["tuned"]
    assert (row["seeds"], row["validation/accuracy"]) == ("2", "0.500 ± 0.566")


def test_a_number_is_one_setting_however_it_is_spelt():
    runs = [run_of(0.9, rate="1e-1"), run_of(0.1, rate="0.1", seed=1), run_of(0.6, rate=1)]
    assert choices(runs, "rate")[0]["tuned"]["rate"] == "1"


@pytest.mark.parametrize(
    ("flag", "record"),
    [
        ("model_width", lambda n: {"model_width": n, "model_fingerprint": f"print{n}"}),
        ("my_method_pull", lambda n: {"my_method_pull": n, "algorithm.inverse": 1 / n}),
        ("server_adam_epsilon", lambda n: {"optimizer_arguments": f"server_adam_epsilon={n}"}),
    ],
)
def test_what_follows_from_a_tuned_flag_makes_no_other_method(flag, record):
    rows, _ = choices([run_of(n / 10, **record(n)) for n in (1, 2)], flag)
    assert [row[flag] for row in rows.values()] == ["2"]


def test_another_model_is_another_method_though_its_rates_differ_too():
    runs = [run_of(0.5, rate=n, model_fingerprint=f"print{n}") for n in (1, 2)]
    assert len(choices(runs, "rate")[0]) == 2


@pytest.mark.parametrize(
    ("flag", "metric", "how", "advice"),
    [
        ("rte", "eval/accuracy", {}, "Did you mean rate?"),
        ("seed", "eval/accuracy", {}, "repeats of one setting"),
        ("split_seed", "eval/accuracy", {"split_seed": 1}, "changes the validation data"),
        ("rate", "train/loss", {"also": {"train/loss": 1}}, "Set --metric to one of: accuracy."),
        ("rate", "eval/auc", {"also": {"eval/auc": 1}}, "Set --metric to one of: accuracy."),
        ("rate", "eval/x", {"also": {"eval/x": 1, "validation/x": 1}}, "--best_mode=max or min"),
        ("rate", "eval/accuracy", {"finished": False}, "Finish the runs"),
        (
            *("rate", "eval/accuracy"),
            {"best": Best(1, "eval/loss"), "early_stopping_patience": 2},
            "stopped early by their test scores",
        ),
    ],
)
def test_a_mistake_is_refused_with_its_fix(flag, metric, how, advice):
    with pytest.raises(UsageError, match=re.escape(advice)):
        tune([run_of(0.5, rate=rate, **how) for rate in (1, 2)], [flag], metric)


@pytest.mark.parametrize(
    ("column", "fix"),
    [("eval/accuracy", "--validation_fraction=0.1"), ("validation/accuracy", "--test_fraction")],
)
def test_without_validation_or_test_data_it_says_what_to_add(tmp_path, column, fix):
    for rate in (1, 2):
        save_run(tmp_path / str(rate), {column: 0.5}, rate=rate)
    before = snapshot(tmp_path)
    assert fix in run_cli("report", tmp_path, "--tune=rate", status=2).stderr
    assert snapshot(tmp_path) == before


def test_a_seed_that_has_not_begun_counts_against_its_setting_among_several_sweeps(tmp_path):
    cells = {f"{r}_{seed}": {"rate": r, "seed": seed} for r in (1, 2, 3) for seed in (0, 1)}
    for algorithm, begun in (("a", 3), ("b", 4)):
        for name, flags in list(cells.items())[:begun]:
            columns = {"validation/accuracy": flags["rate"] / 10, "eval/accuracy": 0.5}
            save_run(tmp_path / algorithm / name, columns, algorithm=algorithm, size=8, **flags)
        (tmp_path / algorithm / "sweep.json").write_text(json.dumps({"cells": cells}))
    rows, _ = choices([run for _, run in load_runs([str(tmp_path)], dict)], "rate", "size")
    assert {label: row["rate"] for label, row in rows.items()} == {"a *": "1", "b *": "2"}


def test_a_sweep_that_has_not_begun_has_nothing_to_choose_from(tmp_path):
    (tmp_path / "sweep.json").write_text(json.dumps({"cells": {"a": {"rate": "1"}}}))
    assert "Finish the runs" in run_cli("report", tmp_path, "--tune=rate", status=2).stderr
