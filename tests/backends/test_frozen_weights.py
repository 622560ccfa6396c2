"""A frozen base is in memory once, is not sent, and trains as it does in Keras."""

import gc

import numpy as np
import pytest

import fedtrain
from fedtrain.core import frozen
from tests.support import BACKEND, read_results, run_python

TRAINED_BYTES, MOVING_BYTES = 4 * (2 * 512 + 512 * 3 + 3), 4 * 2 * 512


def with_a_base():
    import keras

    base = keras.layers.Dense(512, "tanh", trainable=False, name="base")
    layers = [base, keras.layers.BatchNormalization(), keras.layers.Dense(3)]
    model = keras.Sequential([keras.Input((64,)), *layers])
    model.compile(keras.optimizers.SGD(0.1), "mse")
    return model


def test_equal_arrays_share_one_copy_until_nobody_has_it():
    array = np.random.default_rng(0).random((200, 300), np.float32)
    copy = frozen.shared(array)
    assert frozen.shared(np.asfortranarray(array)) is copy and copy.tobytes() == array.tobytes()
    for other in (array.reshape(300, 200), array.view(np.int32), array + np.eye(200, 300, 299)):
        assert frozen.shared(other) is not copy
    with pytest.raises(ValueError, match="WRITEABLE"):
        copy.flags.writeable = True
    known = len(frozen._by_content)
    del copy
    gc.collect()
    assert len(frozen._by_content) < known


def test_a_base_that_a_program_fills_in_is_used_and_is_not_counted_as_sent(backend):
    rng = np.random.default_rng(0)
    x, y = rng.random((8, 64), np.float32), rng.random((8, 3), np.float32)
    process = fedtrain.create_process(with_a_base)
    state, expected = process.initialize(), with_a_base()
    state.model.non_trainable["base/kernel"][...] = rng.normal(0, 0.2, (64, 512))
    state.model.assign_weights_to(expected)
    for _ in range(2):
        state, metrics = process.next(state, [fedtrain.ArrayClient("only", x, y)])
        expected.train_on_batch(x, y)

    for variables, part in zip(
        (expected.trainable_weights, expected.non_trainable_weights), state.model, strict=True
    ):
        for variable, found in zip(variables, part.values(), strict=True):
            np.testing.assert_allclose(found, variable.numpy(), rtol=1e-3, atol=1e-4)
    assert metrics["bytes_down"] == metrics["bytes_up"] == TRAINED_BYTES + MOVING_BYTES


_PROGRAM = """
import sys
import numpy as np
import fedtrain

models = []

def model():
    import keras

    base = keras.layers.Dense(512, trainable=False, name="base")
    models.append(keras.Sequential([keras.layers.Flatten(), base, keras.layers.Dense(10)]))
    return models[-1]

def address(tensor):
    if hasattr(tensor, "unsafe_buffer_pointer"):
        return tensor.unsafe_buffer_pointer()
    return np.asarray(memoryview(tensor.read_value())).ctypes.data

def count_copies(state, metrics, round_num):
    built = [each for each in models if each.built]  # One is only asked what data it takes.
    places = {address(each.get_layer("base").kernel.value) for each in built}
    if round_num:
        return {"copies": len(places | {state.model.non_trainable["base/kernel"].ctypes.data})}

for rounds in (2, 4):
    models.clear()
    fedtrain.train(
        model=model, hooks=[count_copies], total_rounds=rounds, best_metric="loss",
        validation_fraction=0.1, root_output_dir=sys.argv[1], exp_name="run", backend=sys.argv[2],
    )
    assert sum(each.built for each in models) == {"jax": 3, "tensorflow": 1}[sys.argv[2]]
"""


@pytest.mark.slow
def test_every_model_of_a_run_has_the_states_own_base_also_after_a_restart(backend, tmp_path):
    done = run_python(_PROGRAM, tmp_path, BACKEND)
    assert done.status == 0, done.stderr
    assert [row["copies"] for row in read_results(tmp_path / "run")[1:]] == ["1"] * 4
