"""The report on runs with a clock, from a scripted process whose numbers are known."""

import csv

import numpy as np
import pytest
from PIL import Image

import fedtrain
from fedtrain.assembly.config import with_later_defaults
from fedtrain.core.settings import OnChange
from fedtrain.report.comparison import group_runs
from fedtrain.report.runs import load_runs
from tests.support import REPO, run_cli


class Ticking:
    """Gains 0.1 in each round of `secs`. Its clock starts in `first_round`."""

    def __init__(self, secs, first_round=1):
        self.secs, self.first_round = secs, first_round

    def initialize(self):
        return 0

    def next(self, state, _):
        rounds = state + 2 - self.first_round
        return state + 1, {"simulated_time": self.secs * rounds} if rounds > 0 else {}

    def evaluate(self, state, metrics, round_num):
        return None if round_num % 2 else {"eval/accuracy": state / 10}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("clocks")
    for name, process, settings in (
        ("a0", Ticking(10), {"buffer_size": 5, "seed": 0, "client_profiles": "/here.csv"}),
        ("a1", Ticking(20), {"buffer_size": 5, "seed": 1, "client_profiles": "/moved.csv"}),
        ("b", Ticking(10, first_round=3), {"buffer_size": None, "client_profiles": "/here.csv"}),
    ):
        settings |= {"profiles_fingerprint": "same", "model": "same"}
        config = {flag: (value, OnChange.FREE) for flag, value in settings.items()}
        fedtrain.run(process, int, 4, root / name, hooks=[process.evaluate], config=config)
    return root


def test_seeds_are_averaged_at_equal_times_not_at_equal_rounds(runs):
    found = [run for _, run in load_runs([str(runs)], with_later_defaults)]
    both_seeds, clock_added_later = group_runs(found)
    curves = both_seeds.curves_by_time("eval/accuracy")
    assert curves.index.tolist() == [0, 20, 40, 80]
    np.testing.assert_allclose(curves.T, [[0, 0.2, 0.4, 0.4], [0, 0.1, 0.2, 0.4]])
    assert clock_added_later.curves_by_time("eval/accuracy").empty


def test_the_report_has_the_time_to_a_target_and_a_figure(runs):
    assert "simulated seconds" in run_cli("report", runs, "--target=0.15").stdout
    with open(runs / "report" / "rounds_to_target.csv") as file:
        timed, untimed = csv.DictReader(file)
    assert (timed["configuration"], untimed["configuration"]) == ("buffer_size=5", "synchronous")
    assert float(timed["simulated seconds"]) == pytest.approx((15 + 30) / 2)
    assert (untimed["reached"], untimed["simulated seconds"]) == ("1 of 1", "")
    assert np.asarray(Image.open(runs / "report" / "against_time.png").convert("L")).std() > 5
    assert "without a clock from their first round" in (runs / "report.html").read_text("utf-8")


def test_the_recipe_compares_waiting_deadlines_and_fedbuff(tmp_path):
    recipe = REPO / "experiments" / "recipes" / "mnist_time_to_accuracy.flags"
    listed = run_cli(
        "sweep", f"--flagfile={recipe}", f"--root_output_dir={tmp_path}", "--list_cells"
    )
    for deadline, buffer_size in (("", ""), (30, ""), (10, ""), ("", 10)):
        assert (
            listed.stdout.count(f"round_deadline_secs={deadline},buffer_size={buffer_size},") == 3
        )
