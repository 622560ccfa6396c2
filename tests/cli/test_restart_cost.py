"""A restart does nothing twice, and a large model's weights are not copied without need."""

import weakref

import numpy as np
import pytest

import fedtrain
from fedtrain.checkpoint import reading
from fedtrain.storage.folder import open_folder
from fedtrain.storage.local_folder import LocalFolder
from tests.support import read_results

pytestmark = pytest.mark.usefixtures("here")


@pytest.mark.slow
def test_a_large_model_is_built_once_read_once_and_held_once(tensorflow, keras, monkeypatch):
    def net():
        layers = [keras.layers.Flatten(), keras.layers.Dense(4100, "relu"), keras.layers.Dense(10)]
        built.append(weakref.ref(model := keras.Sequential([keras.Input((8, 8, 1)), *layers])))
        return model

    def hook(state, metrics, round_num):
        (model,) = [alive for reference in built if (alive := reference())]
        kernels.append(next(iter(state.model.trainable.values())))
        assert np.array_equal(model.trainable_weights[0], kernels[-1])

    def train(name, total_rounds):
        built.clear()
        flags = {"clients_per_round": 1, "rounds_per_eval": 1, "rounds_per_checkpoint": 1}
        return fedtrain.train(
            model=net, hooks=[hook], exp_name=name, total_rounds=total_rounds, **flags
        )

    def read_exactly(self, name, size):
        read.append(name)
        return original(self, name, size)

    built, kernels, read, original = [], [], [], LocalFolder.read_exactly
    train("unbroken", 2)
    train("restarted", 1)
    monkeypatch.setattr(LocalFolder, "read_exactly", read_exactly)
    train("restarted", 2)
    assert len(built) == 1
    assert read.count("ckpt_000001/arrays.safetensors") == 1
    assert read_results("runs/restarted") == read_results("runs/unbroken")

    # Saves take such weights uncopied, and TensorFlow computes on them where they lie.
    saved = reading.load_checkpoint("runs/unbroken", 1).state.model.trainable
    assert np.array_equal(next(iter(saved.values())), kernels[1])
    assert not any(kernel.ctypes.data % 64 for kernel in kernels)
    assert np.array_equal(
        keras.saving.load_model("runs/restarted/model.keras").weights[0], kernels[2]
    )


class Counter:
    def initialize(self):
        return 0

    def next(self, state, step):
        return state + step, {}


@pytest.mark.parametrize("meanwhile", ["went on", "began again"])
def test_a_checkpoint_that_was_read_ahead_gives_way_to_another_jobs(meanwhile, here):
    fedtrain.run(Counter(), lambda _: 1, 2, "run")
    ahead = reading.ReadAhead(open_folder("run"), "ckpt_")
    if meanwhile == "went on":
        expected = fedtrain.run(Counter(), lambda _: 10, 3, "run") + 1
    else:
        (here / "run").rename("old")
        expected = fedtrain.run(Counter(), lambda _: 10, 2, "run") + 2
    assert fedtrain.run(Counter(), lambda _: 1, 4, "run", read_ahead=ahead) == expected
