"""What a user's own code adds to a run's settings is recorded, repeated and guarded."""

import csv
import dataclasses
import enum
import json
import sys

import numpy as np
import pytest
from absl import flags as absl_flags

import fedtrain
from fedtrain.checkpoint.reading import load_checkpoint
from tests.recovery import toy
from tests.support import BACKEND, read_results, run_cli

pytestmark = pytest.mark.usefixtures("backend", "here")

MODEL = """
def net(width=8, decay=0.0, activation="relu", extra=(), norm=False, scale=None):
    import keras

    sizes, l2 = (width, *extra), keras.regularizers.L2(decay)
    hidden = [keras.layers.Dense(size, activation, kernel_regularizer=l2) for size in sizes]
    return keras.Sequential([keras.layers.Flatten(), *hidden, keras.layers.Dense(10)])
"""
QUICK = ["--rounds_per_eval=0", "--clients_per_round=2"]


class Colour(enum.Enum):
    RED, BLUE = 1, 2


@pytest.fixture
def binary(monkeypatch):
    """Returns a function that runs a lab's binary, each time with a new registry of flags."""

    def run(*words, more=lambda **registry: None):
        monkeypatch.setattr(absl_flags, "FLAGS", registry := absl_flags.FlagValues())
        monkeypatch.setattr(sys, "argv", ["exp.py", f"--backend={BACKEND}", *QUICK, *words])
        main, lab = ({"flag_values": registry, "module_name": m} for m in ("exp.py", "lab.models"))
        absl_flags.DEFINE_integer("hidden", 32, "", **main)
        absl_flags.DEFINE_alias("units", "hidden", **main)
        fedtrain.define_flags()
        absl_flags.DEFINE_float("l2", 0.0, "", **lab)
        absl_flags.DEFINE_boolean("bias", True, "", **lab)
        absl_flags.DEFINE_multi_string("tag", [], "", **lab)
        absl_flags.DEFINE_list("sizes", [], "", **lab)
        absl_flags.DEFINE_enum_class("colour", Colour.RED, Colour, "", **lab)
        absl_flags.DEFINE_string("model_dir", None, "", **lab)
        absl_flags.DEFINE_string("api_key", "hunter2", "", **lab)
        absl_flags.DEFINE_boolean("alsologtostderr", False, "", registry, "absl.logging")
        more(**lab)
        registry(sys.argv)

        def build():
            import keras

            decay = keras.regularizers.L2(registry.l2)
            hidden = keras.layers.Dense(registry.hidden, kernel_regularizer=decay)
            return keras.Sequential([keras.layers.Flatten(), hidden, keras.layers.Dense(10)])

        fedtrain.train_from_flags(model=build)
        return registry

    return run


def changes(run):
    events = json.loads(run_cli("status", run, "--json").stdout)["events"]
    return [event["detail"] for event in events if event["kind"] == "settings_changed"]


@pytest.mark.slow
@pytest.mark.tensorflow
def test_a_binarys_flags_are_recorded_repeated_and_announced(binary, here, capsys, monkeypatch):
    own = ["--units=24", "--nobias", "--tag=a,b", "--tag=c\nd", "--sizes=1,2", "--colour=blue"]
    first = binary("--exp_name=lab", "--total_rounds=1", "--model_dir=x", *own)
    with open("runs/lab/hparams.csv", newline="") as file:
        recorded = dict(csv.reader(file))
    assert (recorded["hidden"], recorded["l2"], recorded["colour"]) == ("24", "0.0", "BLUE")
    assert not {"units", "api_key", "alsologtostderr"} & recorded.keys()
    assert not any(b"hunter2" in path.read_bytes() for path in here.rglob("*") if path.is_file())

    again = binary("--flagfile=runs/lab/config.flags", "--exp_name=again")
    for name in ("hidden", "bias", "tag", "sizes", "colour", "model_dir"):
        assert again[name].value == first[name].value
    assert read_results("runs/again") == read_results("runs/lab")

    def dropout(**registry):
        absl_flags.DEFINE_float("dropout", 0.0, "", **registry)

    capsys.readouterr()
    later = ["--flagfile=runs/lab/config.flags", "--total_rounds=2", "--l2=0.5", "--dropout=0.1"]
    binary(*later, more=dropout)
    assert changes("runs/lab") == ["dropout: 0.0 before, 0.1 now; l2: 0.0 before, 0.5 now"]
    assert "warning: Going on with changed settings: dropout" in capsys.readouterr().err

    with pytest.raises(SystemExit, match="2"):
        binary("--flagfile=runs/lab/config.flags", "--hidden=25")
    assert "hidden: 24 before, 25 now" in capsys.readouterr().err

    monkeypatch.setattr(absl_flags, "FLAGS", absl_flags.FlagValues())
    outcome = run_cli(
        "train", "--flagfile=runs/lab/config.flags", "--exp_name=plain", "--total_rounds=0"
    )
    assert "Passing over a binary's own flags: --bias" in outcome.stderr


def test_a_report_keeps_a_binarys_settings_apart_and_averages_seeds(binary):
    def own_seed(**registry):
        absl_flags.DEFINE_integer("data_seed", 0, "", **registry)

    for l2, seed in ((0, 0), (0, 1), (0.5, 0), (0.5, 1)):
        words = [f"--l2={l2}", f"--seed={seed}", f"--data_seed={seed}", f"--exp_name={l2}-{seed}"]
        binary(*words, "--total_rounds=0", more=own_seed)
    run_cli("report", "runs")
    with open("runs/report/summary.csv", newline="") as file:
        found = [(row["configuration"], row["finished"]) for row in csv.DictReader(file)]
    assert found == [("l2=0.0", "2 of 2"), ("l2=0.5", "2 of 2")]


@pytest.mark.slow
def test_a_models_arguments_are_flags(here, keras):
    (here / "mine.py").write_text(MODEL)
    words = ["train", "--model=mine.py:net", "--exp_name=run", *QUICK]
    given = ["--model_width=5", "--model_extra=4,3", "--model_norm", "--model_scale=1e-2"]
    run_cli(*words, *given, "--total_rounds=0")
    run = fedtrain.load("runs/run")
    assert {k: v for k, v in run.settings.items() if k.startswith("model_") and k[6] != "f"} == {
        **{"model_width": 5, "model_decay": 0.0, "model_activation": "relu"},
        **{"model_extra": [4, 3], "model_norm": True, "model_scale": 0.01},
    }
    assert [layer.units for layer in run.model().layers[1:]] == [5, 4, 3, 10]

    refusal = run_cli(*words, *given, "--model_decay=0.1", status=2).stderr
    assert "model_decay: 0.0 before, 0.1 now" in refusal and "--allow_config_change" in refusal
    assert "model_scale: 0.01 before, None now" in run_cli(*words, *given[:3], status=2).stderr
    run_cli("resume", "runs/run", "--total_rounds=1")
    fedtrain.train(flagfile="runs/run/config.flags", exp_name="again", model_extra=[4, 3])
    assert read_results("runs/again") == read_results("runs/run") and not changes("runs/run")

    (here / "mine.py").write_text(MODEL.replace("decay=0.0", "decay=0.25"))
    run_cli("resume", "runs/run", "--total_rounds=2")
    assert changes("runs/run") == ["model_decay: 0.0 before, 0.25 now"]
    sweep = ["--model=mine.py:net", "--grid=model_width=3,4", "--total_rounds=0", *QUICK]
    run_cli("sweep", *sweep, "--cell=1")
    assert fedtrain.load("runs/sweep/model_width=4,seed=0").model().layers[1].units == 4


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        (["--model_widht=3"], "Did you mean --model_width?"),
        (["--model_width=0.5"], "takes a whole number, not '0.5'. Its default is 8."),
        (["--model_norm=maybe"], "takes true or false"),
        (["--model=linear", "--model_width=3"], "This model has none."),
    ],
)
def test_a_wrong_model_flag_is_explained(here, flags, advice):
    (here / "mine.py").write_text(MODEL)
    assert advice in run_cli("train", "--model=mine.py:net", *flags, status=2).stderr
    assert not (here / "runs").exists()


@pytest.mark.slow
def test_config_flags_repeats_a_run_whatever_its_columns_are_called(here):
    label, dropped = "ill\nor not", "note, \nfree"
    with open("table.csv", "w", newline="") as file:
        rows = [(i, i % 3, "ab"[i % 2]) for i in range(40)]
        csv.writer(file).writerows([("x", dropped, label), *rows])
    flags = {"label_column": label, "drop_columns": [dropped], "num_clients": 2, "total_rounds": 1}
    fedtrain.train(data="table.csv", model="linear", exp_name="run", backend=BACKEND, **flags)
    run_cli("train", "--flagfile=runs/run/config.flags", "--exp_name=again")
    assert read_results("runs/again") == read_results("runs/run")
    assert load_checkpoint("runs/again").config["drop_columns"] == [dropped]


@pytest.mark.slow
@pytest.mark.tensorflow
def test_a_run_keeps_the_record_of_its_origin_and_a_fork_has_its_own_id():
    words = ["train", "--model=linear", *QUICK]
    for name in ("a", "b"):
        run_cli(*words, f"--exp_name={name}", "--total_rounds=0")
    fork = [*words, "--exp_name=fork", "--init_keep=metrics"]
    run_cli(*fork, "--init_from=runs/a", "--total_rounds=1")
    assert "runs/b is ignored" in run_cli(*fork, "--init_from=runs/b", "--total_rounds=1").stderr
    assert load_checkpoint("runs/fork").config["init_from"] == "runs/a"
    assert len({load_checkpoint(f"runs/{name}").run_id for name in ("a", "b", "fork")}) == 3


@pytest.mark.slow
@pytest.mark.tensorflow
def test_an_edited_algorithm_is_announced(here):
    code = """
import fedtrain

class Shrink(fedtrain.FedAvg):
    floor = {}

    def __init__(self, factor):
        self._by = factor

shrink = Shrink({})
"""
    words = ["train", "--model=linear", "--algorithm=mine.py:shrink", "--exp_name=run", *QUICK]
    for total, arguments in enumerate([(0, 0.5), (0, 0.5), (0, 0.25), (1, 0.25)]):
        (here / "mine.py").write_text(code.format(*arguments))
        run_cli(*words, f"--total_rounds={total}")
    assert changes("runs/run") == [
        *("algorithm.by: 0.5 before, 0.25 now", "algorithm.floor: 0 before, 1 now")
    ]


def test_processes_with_other_settings_are_announced(keras, caplog):
    def model():
        net = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        net.compile(loss="mse")
        return net

    clients = [(np.eye(2, dtype="float32"), np.ones(2, "float32"))]
    for total, (rate, momentum) in enumerate([(0.1, 0.5), (0.1, 0.5), (0.2, 0.5), (0.2, 0.9)], 1):
        server = keras.optimizers.SGD(1.0, momentum=momentum)
        process = fedtrain.create_process(model, client_learning_rate=rate, server_optimizer=server)
        fedtrain.run(process, lambda _: clients, total, "ours")
        process.close()
    rate, momentum = changes("ours")
    assert rate == "client_learning_rate: 0.1 before, 0.2 now" and rate in caplog.text
    assert momentum == "server_optimizer.config.momentum: 0.5 before, 0.9 now"

    @dataclasses.dataclass
    class Stepped(toy.Toy):
        step: float
        size = 8

    for total, step in enumerate([1.0, 1.0, 2.0], 1):
        fedtrain.run(Stepped(step), toy.noise, total, "theirs")
    assert changes("theirs") == ["process.step: 1.0 before, 2.0 now"]
