"""The arguments of a user's algorithm or sampler are flags."""

import csv
import dataclasses
import enum
import pathlib
import sys
from typing import Literal

import numpy as np
import pytest
from absl import flags as absl_flags

import fedtrain
from fedtrain.assembly.own_classes import prefixes_of
from fedtrain.assembly.process import method_of_keywords
from fedtrain.assembly.sweep_cells import make_cells
from fedtrain.cli import binaries
from fedtrain.storage.folder import open_folder
from tests.cli.test_own_settings import changes
from tests.support import BACKEND, read_results, run_cli

pytestmark = pytest.mark.usefixtures("here")

CODE = """
import fedtrain

class MyMethod(fedtrain.FedAvg):
    def __init__(self, scale: float, floor=0.0, loud=True):
        self.scale, self.floor, self.loud = scale, floor, loud

    def server_update(self, state, aggregate):
        return state, [change * self.scale for change in aggregate.delta]

class Fixed(fedtrain.Sampler):
    def __init__(self, chosen=(0,)):
        self.chosen = chosen

    def sample(self, state, draw):
        return None, self.chosen

made = MyMethod(1)
"""
QUICK = ["--model=linear", "--rounds_per_eval=0", "--clients_per_round=2", "--notensorboard"]
MINE = ["--algorithm=mine.py:MyMethod", *QUICK]


class Mode(enum.Enum):
    FAST, SLOW = 1, 2


@dataclasses.dataclass
class APFL(fedtrain.FedAvg):
    steps: int
    alpha: float = 1
    cap: "float | None" = None
    sizes: list[int] = dataclasses.field(default_factory=list)
    kind: Literal["a", "b"] = "a"
    mode: Mode = Mode.FAST
    where: pathlib.Path | None = None
    rule: object = np.tanh


@dataclasses.dataclass
class Client(fedtrain.FedAvg):
    learning_rate: float = 3.0
    patience: int = 1


@dataclasses.dataclass
class MinSeparation(fedtrain.Sampler):
    rounds: int = 1


@pytest.fixture
def mine(here, backend):
    (here / "mine.py").write_text(CODE)
    return here / "mine.py"


def test_a_prefix_is_the_name_in_lower_case_words():
    names = ["MyMethod", "APFL", "PerFedAvg", "FedSAM", "SGDPlus", "Top2Mean", "_Mine"]
    wanted = "my_method_ apfl_ per_fed_avg_ fed_sam_ sgd_plus_ top2_mean_ mine_"
    assert [prefixes_of(name)[0] for name in names] == wanted.split()


def test_values_take_the_type_of_the_annotation_or_the_default():
    texts = {"steps": "3", "alpha": "0.5", "cap": "2", "sizes": "1,2", "kind": "B", "mode": "slow"}
    flags = {f"apfl_{name}": text for name, text in {**texts, "where": "x"}.items()}
    method = method_of_keywords({"algorithm": APFL, **flags})
    wanted = APFL(3, 0.5, 2.0, [1, 2], "b", Mode.SLOW, pathlib.Path("x"))
    assert repr(method.algorithm) == repr(wanted)
    recorded = {name: value for name, value in method.flags().items() if name in flags}
    assert method_of_keywords({"algorithm": APFL, **recorded}).algorithm == wanted


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ({}, "Add --apfl_steps=VALUE"),
        ({"apfl_steps": 0.5}, "takes a whole number"),
        ({"apfl_steps": np.sin}, "give an instance"),
        ({"apfl_steps": 1, "apfl_kind": "c"}, "The choices are a, b"),
        ({"apfl_alpah": 1}, "Did you mean --apfl_alpha"),
        ({"alpha": 1}, "APFL has --apfl_steps, --apfl_alpha"),
        ({"apfl_rule": 1}, "No flag can spell the default of rule"),
        ({"algorithm": APFL(1), "apfl_alpha": 1}, "an instance of APFL"),
        ({"apfl_steps": 1, "sampler": MinSeparation, "min_separation_rounds": 2}, "--own_min_sep"),
    ],
)
def test_a_mistake_is_explained(flags, advice):
    with pytest.raises(fedtrain.UsageError, match=advice):
        method_of_keywords({"algorithm": APFL, **flags})


def test_our_flag_keeps_its_meaning_and_the_class_gets_another(caplog):
    flags = {"algorithm": Client, "client_learning_rate": 0.5, "client_patience": 2}
    method = method_of_keywords(flags)
    assert (method.client.learning_rate, method.algorithm) == (0.5, Client(3.0, 2))
    assert "--own_client_learning_rate sets it" in caplog.text
    assert method_of_keywords({**flags, "own_client_learning_rate": 7}).algorithm == Client(7, 2)


@pytest.mark.slow
def test_flags_are_recorded_repeated_and_guarded(mine):
    words = ["train", *MINE, "--sampler", "mine.py:Fixed", "--fixed_chosen=1,2,3", "--exp_name=a"]
    shown = run_cli(*words, "--my_method_scale=0", "--nomy_method_loud", "--total_rounds=1")
    assert "my_method_scale=0.0" in shown.stdout + shown.stderr
    run = fedtrain.load("runs/a")
    names = ("my_method_scale", "my_method_floor", "my_method_loud", "fixed_chosen")
    assert [run.settings[name] for name in names] == [0.0, 0.0, False, [1, 2, 3]]
    assert run.results["train/num_finished"][1] == 3
    first = fedtrain.load("runs/a", 0).state.model.trainable
    assert all(map(np.array_equal, first, run.state.model.trainable))

    refusal = run_cli("resume", "runs/a", "--my_method_scale=1", "--my_method_loud", status=2)
    assert "my_method_scale: 0.0 before, 1.0 now" in refusal.stderr
    run_cli("resume", "runs/a", "--total_rounds=2", "--nomy_method_loud")
    run_cli("train", "--flagfile=runs/a/config.flags", "--exp_name=b")
    assert read_results("runs/b") == read_results("runs/a") and not changes("runs/a")
    run_cli("evaluate", "runs/a")

    mine.write_text(CODE.replace("floor=0.0", "floor=0.5"))
    run_cli("resume", "runs/a", "--total_rounds=3")
    assert changes("runs/a") == ["my_method_floor: 0.0 before, 0.5 now"]
    run_cli("resume", "runs/a", "--total_rounds=4", "--sampler=uniform", "--allow_config_change")


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (["--mymethod_scale=1"], "MyMethod has --my_method_scale, --my_method_floor"),
        (["--total_round=1", "--data=absent.csv"], "Did you mean --total_rounds?"),
        (["--algorithm=mine.py:made", "--my_method_scale=1"], "an instance of MyMethod"),
        (["--algorithm=fedavg", "--my_method_scale=1"], "There is no flag --my_method_scale"),
    ],
)
def test_a_wrong_flag_is_explained(mine, here, words, advice):
    assert advice in run_cli("train", *MINE, *words, status=2).stderr
    assert not (here / "runs").exists()


@pytest.mark.slow
def test_a_class_and_an_instance_from_python_are_compared(backend):
    def train(rounds, **flags):
        quick = {"model": "linear", "rounds_per_eval": 0, "clients_per_round": 2}
        fedtrain.train(exp_name="a", total_rounds=rounds, backend=BACKEND, **quick, **flags)

    train(0, algorithm=APFL(2))
    with pytest.raises(fedtrain.FedtrainError, match="apfl_steps: 2 before, 3 now"):
        train(1, algorithm=APFL, apfl_steps=3)
    train(1, algorithm=APFL, apfl_steps=2)
    train(2, algorithm=APFL, flagfile="runs/a/config.flags")
    train(3, algorithm=APFL(5))
    assert changes("runs/a") == ["algorithm.steps: 2 before, 5 now"]


def test_a_binary_takes_the_flags_of_a_class_that_it_defines_later(backend, monkeypatch):
    monkeypatch.setattr(absl_flags, "FLAGS", registry := absl_flags.FlagValues())
    monkeypatch.setattr(binaries, "_defaults", {})
    words = [f"--backend={BACKEND}", *QUICK, "--total_rounds=0", "--exp_name=a", "--later_x=4"]
    monkeypatch.setattr(sys, "argv", ["exp.py", *words, "--for_argparse=1"])
    program = "class Later(fedtrain.FedAvg):\n  def __init__(self, x=1, y=1): pass"
    exec(f"import fedtrain\nfedtrain.define_flags(later_y=2)\n{program}", names := {})
    assert registry(sys.argv, known_only=True) == ["exp.py", "--for_argparse=1"]
    fedtrain.train_from_flags(algorithm=names["Later"])
    settings = fedtrain.load("runs/a").settings
    assert (settings["later_x"], settings["later_y"]) == (4, 2)


def cells_of(*grids, **fixed):
    return make_cells(open_folder("sweep"), grids, (), fixed)


@pytest.mark.parametrize(
    ("choice", "flag"),
    [
        ("algorithm=fedavg,fedprox", "proximal_strength=0,0.1"),
        ("sampler=uniform,min_separation", "min_separation_rounds=2,3"),
        ("aggregator=mean,robust+krum", "krum_selected=1,2"),
        ("dp_noise_multiplier=,1", "dp_clip_norm=1,2"),
        ("server_optimizer=sgd,adam", "server_adam_beta_2=0.9,0.99"),
        ("server_optimizer=adam,sgd", "server_momentum=0.5,0.9"),
        ("algorithm=fedavg,mine.py:APFL", "apfl_alpha=1,2"),
    ],
)
def test_a_sweep_gives_a_flag_only_to_the_cells_that_use_it(choice, flag):
    name, values = flag.split("=")
    cells = cells_of(flag, choice)
    assert [cell.given().get(name) for cell in cells] == [None, *values.split(",")]
    plain = cells_of(choice, **{name: values.split(",")[1]})
    assert [name in cell.given() for cell in plain] == [False, True]
    assert not any(cell.mistake() for cell in cells + plain)


def test_a_flag_that_no_cell_uses_is_still_refused():
    cells = cells_of("algorithm=fedavg,scaffold", proximal_strength=0.1)
    assert all("no effect without" in cell.mistake() for cell in cells)
    with pytest.raises(fedtrain.UsageError, match="begin with --apfl_"):
        cells_of("algorithm=fedavg,mine.py:APFL", "alpha=1,2")


def test_a_cell_that_began_under_its_full_name_keeps_it(here):
    (here / "sweep" / (name := "algorithm=fedavg,proximal_strength=0,seed=0")).mkdir(parents=True)
    cells = cells_of("algorithm=fedavg,fedprox", "proximal_strength=0.1,0")
    assert [cell.name for cell in cells if "fedavg" in cell.name] == [name]


@pytest.mark.slow
def test_a_models_flag_goes_to_the_models_that_have_it(here):
    (here / "nets.py").write_text("def wide(width=1): pass\ndef deep(depth=1): pass")
    grids = "model=linear,resnet18_gn,nets.py:wide,nets.py:deep", "model_width=2,3"
    cells = cells_of(*grids, model_depth="4", model_norm_groups="2", backend=BACKEND)
    found = [(cell.given().get("model_width"), cell.given().get("model_depth")) for cell in cells]
    assert found == [(None, None), (None, None), ("2", None), ("3", None), (None, "4")]
    assert [c.varied["model"] for c in cells if "model_norm_groups" in c.given()] == ["resnet18_gn"]


@pytest.mark.slow
def test_a_report_labels_each_method_by_its_own_flags(mine):
    grids = ["algorithm=fedavg,fedprox,mine.py:MyMethod", "my_method_scale=1,2"]
    words = [*QUICK, "--total_rounds=0", "--proximal_strength=0.5"]
    for index in range(4):
        run_cli("sweep", *(f"--grid={grid}" for grid in grids), *words, f"--cell={index}")
    run_cli("report", "runs/sweep")
    with open("runs/sweep/report/summary.csv", newline="") as file:
        assert [row["configuration"] for row in csv.DictReader(file)] == [
            *("fedavg", "fedprox"),
            *(f"mine.py:MyMethod, my_method_scale={scale}" for scale in (1, 2)),
        ]
