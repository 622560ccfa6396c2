"""A library call leaves its caller's process as it found it."""

import contextlib
import csv
import gc
import json
import logging
import os
import random
import signal
import sys
import threading
import warnings

import numpy as np
import pytest

import fedtrain
from fedtrain.core import caller
from fedtrain.core.randomness import derive_seed
from tests.support import BACKEND, run_python

CLIENTS = [(np.eye(2, dtype=np.float32), np.arange(2))]
MODEL_FILE = """
def build():
    import keras
    import {neighbour}
    return keras.Sequential([keras.layers.Dense({neighbour}.WIDTH)])
"""


def fail(*args):
    raise RuntimeError("on purpose")


def net():
    import keras

    model = keras.Sequential([keras.Input((2,)), keras.layers.Dropout(0.1), keras.layers.Dense(2)])
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def train(hook=None, **settings):
    settings = {"model": net, "total_rounds": 0, "hooks": [hook] if hook else [], **settings}
    return fedtrain.train(data={"a": CLIENTS[0]}, test_fraction=0, backend=BACKEND, **settings)


def loop_of_2019(hook=None):
    import keras

    return fedtrain.training_loops.federated_averaging_training_loop(
        net, keras.optimizers.SGD, lambda _: CLIENTS, 0, metrics_hook=hook, root_output_dir=None
    )


def create_process(hook=None):
    fedtrain.create_process(lambda: hook(net()) if hook else net()).close()


def settings_of_the_process():
    loggers = [logging.getLogger(name) for name in ("", "fedtrain", "tensorflow")]
    return {
        "environment": dict(os.environ),
        "path": list(sys.path),
        "filters": list(warnings.filters),
        "loggers": [(each.level, each.propagate, list(each.handlers)) for each in loggers],
        "signals": [signal.getsignal(number) for number in signal.Signals],
        "csv": csv.field_size_limit(),
        "numpy": np.geterr(),
        "folder": os.getcwd(),
        "collector": (gc.isenabled(), gc.get_freeze_count() > 0),
    }


def next_draws(keras):
    draws = [random.random(), np.random.normal(), float(keras.random.normal(()))]
    if tf := sys.modules.get("tensorflow"):
        draws.append(float(tf.random.uniform(())))
    return draws


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.mark.parametrize("hook", [None, fail])
@pytest.mark.parametrize("call", [train, loop_of_2019, create_process])
def test_generators_and_names_go_on_where_they_were(call, hook, keras, monkeypatch):
    import tensorboardX  # noqa: F401  Its first import sets a variable.

    keras.layers.ReLU()
    number = int(keras.layers.ReLU().name.removeprefix("re_lu_"))
    keras.utils.set_random_seed(5)
    expected = [next_draws(keras) for _ in range(2)]
    keras.utils.set_random_seed(5)
    assert next_draws(keras) == expected[0]
    monkeypatch.delenv("TF_FORCE_GPU_ALLOW_GROWTH", raising=False)
    before = settings_of_the_process()

    with pytest.raises(Exception, match="on purpose") if hook else contextlib.nullcontext():
        call(hook)

    # The first import of a module may add warning filters, so a test further down checks those.
    assert {**settings_of_the_process(), "filters": None} == {**before, "filters": None}
    assert keras.layers.ReLU().name == f"re_lu_{number + 1}"
    assert next_draws(keras) == expected[1]


@pytest.mark.parametrize("call", [train, loop_of_2019])
def test_a_hooks_draws_still_follow_from_the_seed(call, backend):
    drawn = []
    call(lambda *args: drawn.append(np.random.random()))
    seed = derive_seed(0, purpose="initial weights") % 2**32
    assert drawn == [np.random.RandomState(seed).random()]


def test_run_leaves_the_callers_own_draws_alone():
    class Process:
        def initialize(self):
            return 0.0

        def next(self, state, drawn):
            return drawn, {}

    np.random.seed(3)
    before = settings_of_the_process()
    found = [fedtrain.run(Process(), lambda _: np.random.random(), 1, name) for name in "ab"]
    assert [*found, np.random.random()] == list(np.random.RandomState(3).random(3))
    assert settings_of_the_process() == before


def test_a_files_folder_is_on_the_path_for_each_call_and_no_longer(tmp_path, backend):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/widths.py").write_text("WIDTH = 2")
    (tmp_path / "code/model.py").write_text(MODEL_FILE.format(neighbour="widths"))
    before = list(sys.path)
    for name in "ab":
        train(model="code/model.py:build", exp_name=name)
        assert sys.path == before
        del sys.modules["widths"]


@pytest.mark.parametrize("label", ["label", "no such column"])
def test_reading_a_table(label, tmp_path):
    (tmp_path / "a.csv").write_text(f"client,size,label\na,1,{'x' * 200_000}\na,2,y\n")
    limit = csv.field_size_limit(1000)
    try:
        with contextlib.nullcontext() if label == "label" else pytest.raises(fedtrain.UsageError):
            fedtrain.federated_data("a.csv", label_column=label, test_fraction=0)
        assert csv.field_size_limit() == 1000
    finally:
        csv.field_size_limit(limit)


def test_overlapping_calls_are_undone_by_the_last():
    undone, has_begun, may_end = [], threading.Event(), threading.Event()

    def change(name):
        caller.before_changing("thing", lambda: lambda: undone.append(name))

    @caller.left_as_found()
    def second():
        change("second")
        has_begun.set()
        may_end.wait(60)

    thread = threading.Thread(target=second)
    with caller.left_as_found():
        change("first")
        thread.start()
        has_begun.wait(60)
    assert not undone
    may_end.set()
    thread.join()
    assert undone == ["first"]


@pytest.mark.slow
def test_the_first_call_which_starts_the_framework(tmp_path, backend):
    program = """
        import gc, json, logging, os, random
        import numpy as np
        import fedtrain
        from tests.test_callers_process import CLIENTS, net, settings_of_the_process, train

        def search():
            random.seed(1), np.random.seed(1)
            draws = []
            for trial in range(2):
                train(exp_name=str(trial), total_rounds=1)
                draws.append([random.random(), np.random.random()])
            return draws

        draws = search()
        assert gc.isenabled() and not gc.get_freeze_count()
        before = settings_of_the_process()
        process = fedtrain.create_process(net)
        fedtrain.run(process, lambda _: CLIENTS, 2, "own")
        assert settings_of_the_process() == before
        assert logging.getLogger("tensorflow").level != logging.ERROR
        draws.append([random.random(), np.random.random()])
        print(json.dumps([draws, list(os.environ)]))
    """
    outcome = run_python(program, cwd=tmp_path)
    assert outcome.status == 0, outcome.stderr
    draws, variables = json.loads(outcome.stdout)
    python, numpy = random.Random(1), np.random.RandomState(1)
    assert draws == [[python.random(), numpy.random()] for _ in range(3)]
    ours = {"XLA_FLAGS", "TF_ENABLE_ONEDNN_OPTS", "TF_OVERRIDE_GLOBAL_THREADPOOL", "KERAS_BACKEND"}
    assert ours & set(variables) <= set(os.environ)


@pytest.mark.slow
@pytest.mark.tensorflow
def test_xla_keeps_its_flags_after_create_process(tmp_path):
    program = """
        import os, sys
        os.environ.pop("XLA_FLAGS", None)
        import fedtrain
        from fedtrain.backends.tensorflow import backend
        from tests.test_callers_process import net

        backend._XLA_FLAGS += f" --xla_dump_to={sys.argv[1]}"
        fedtrain.create_process(net)
        assert "XLA_FLAGS" not in os.environ
        import tensorflow as tf
        tf.function(tf.math.lgamma, jit_compile=True)(tf.ones(2))
    """
    outcome = run_python(program, tmp_path)
    assert outcome.status == 0, outcome.stderr
    assert list(tmp_path.glob("*lgamma*"))
