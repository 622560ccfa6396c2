"""Sample and class weights, as loaded clients give them."""

import numpy as np
import pandas as pd
import pytest

from fedtrain.core.errors import UsageError
from fedtrain.data import inference
from fedtrain.data.conversion import as_client
from fedtrain.data.loading import federated_data
from tests.data.writers import contents, load, pooled, write, write_hdf5

X = np.arange(20, dtype=np.float32)[:, None]
Y = (np.arange(20) % 5 == 0).astype(int)
W = X[:, 0] / 2
BY_CLIENT = {"a": (X[:10], Y[:10], W[:10]), "b": (X[10:], Y[10:], W[10:])}
EXPECTED = {key: tuple(part.tolist() for part in parts) for key, parts in BY_CLIENT.items()}
ARRAYS = {"x": X, "y": Y, "sample_weight": W, "client": np.repeat(["a", "b"], 10)}
FRAME = pd.DataFrame({"n": X[:, 0], "label": np.where(Y, "Yes", "no"), "client": ["a", "b"] * 10})


def test_every_source_of_arrays(tmp_path):
    np.savez(tmp_path / "a.npz", **ARRAYS)
    named = {key: dict(zip(ARRAYS, parts, strict=False)) for key, parts in BY_CLIENT.items()}
    for data in (
        BY_CLIENT,
        ARRAYS,
        named,
        tmp_path / "a.npz",
        write_hdf5(tmp_path / "a.h5", named),
    ):
        assert contents(load(data).train) == EXPECTED
        split = federated_data(data, validation_fraction=0.2)
        for part in (split.train, split.validation, split.test):
            x, _, weights = pooled(part)
            assert weights.dtype == np.float32
            np.testing.assert_array_equal(weights, x[:, 0] / 2)


def test_tf_data(tensorflow):
    sets = {k: tensorflow.data.Dataset.from_tensor_slices(v) for k, v in BY_CLIENT.items()}
    assert contents(load(sets).train) == EXPECTED
    assert contents(load({key: each.batch(3) for key, each in sets.items()}).train) == EXPECTED
    assert contents([as_client(each.batch(3), key) for key, each in sets.items()]) == EXPECTED


def test_a_triple_is_a_client():
    assert contents(as_client(parts, key) for key, parts in BY_CLIENT.items()) == EXPECTED


def test_weights_beside_frames_and_for_some_clients_only():
    inputs = pd.DataFrame({"n": X[:10, 0]})
    for x in (inputs, X[:10]):
        data = load({"a": (x, Y[:10], W[:10]), "b": (x, Y[:10])})
        assert data.task.input_shape == (1,)
        assert pooled(data.train)[2].tolist() == [*W[:10], *[1] * 10]


def test_a_bare_triple_names_clients(warnings_logged):
    load((X, Y, Y))
    assert not warnings_logged()
    assert list(contents(load((X, Y, np.where(Y, 9.0, 1.0))).train)) == ["1", "9"]
    assert "'sample_weight': w" in warnings_logged()


def test_a_weight_column_is_no_input_and_travels_with_the_run(tmp_path, warnings_logged):
    data = load(FRAME.assign(w=W), weight_column="W")
    assert data.task.input_shape == (1,)
    assert data.train[1].load()[2].tolist() == W[1::2].tolist()
    assert contents(inference.load_clients(FRAME.assign(w=W), data.assets)) == contents(data.train)
    assert len(inference.load_inputs(FRAME, data.assets).x) == 20
    assert len(federated_data(FRAME.assign(w=W), FRAME, weight_column="w").test[0].load()) == 2
    assert "test data has no 'w'" in warnings_logged()


def test_what_had_no_weights_still_has_none(warnings_logged):
    table = load(FRAME.assign(sample_weight=W))
    assert (table.task.input_shape, len(table.train[0].load())) == ((2,), 2)
    assert "unless --weight_column" in warnings_logged()
    plain = load(ARRAYS, drop_columns="sample_weight")
    assert "weights" not in plain.assets
    assert len(load(ARRAYS, assets=plain.assets).train[0].load()) == 2
    advised = load(ARRAYS, assets=plain.assets, weight_column="sample_weight")
    assert contents(advised.train) == EXPECTED


def test_each_row_of_a_long_text_has_its_weight():
    frame = pd.DataFrame({"text": ["abcdef", "a"], "w": [2, 3], "client": "a"})
    data = load(frame, weight_column="w", preprocessing="characters", sequence_length=3)
    assert data.train[0].load()[2].tolist() == [[2], [2], [3]]  # An axis for the positions.


def test_weights_for_each_position():
    tokens = np.arange(12).reshape(4, 3)
    arrays = {"x": tokens, "y": tokens + 1, "sample_weight": tokens / 2, "client": [0] * 4}
    assert load(arrays).train[0].load()[2].tolist() == (tokens / 2).tolist()
    with pytest.raises(UsageError, match=r"weights have shape \(4, 3\)"):
        load({**arrays, "y": [0, 1, 0, 1]})


@pytest.mark.parametrize("cell", ["-1", "", "heavy", "inf"])
def test_a_bad_weight_is_refused_with_its_place(cell, tmp_path):
    path = write(tmp_path / "a.csv", f"a,w,label\n1,2,x\n2,{cell},z\n")
    with pytest.raises(UsageError, match=r"row 3, column 'w'.* is no weight"):
        load(path, weight_column="w")


@pytest.mark.parametrize(
    ("given", "no", "yes"),
    [
        ("balanced", 16 / 24, 16 / 8),
        ("yes=9,no=0.5", 0.5, 9),
        ("YES = 9", 1, 9),
        ({"Yes": 9}, 1, 9),
        ({np.int64(0): np.float64(2), np.int64(1): np.float64(9)}, 2, 9),
    ],
)
def test_class_weights_count_in_training_only(given, no, yes):
    flags = {"class_weight": given, "holdout": "last_examples"}
    data = federated_data(FRAME, **flags)
    _, y, weights = pooled(data.train)
    assert np.bincount(y).tolist() == [12, 4]
    np.testing.assert_allclose(weights, np.where(y, yes, no))
    assert len(data.test[0].load()) == 2
    assert len(inference.load_clients(FRAME, data.assets)[0].load()) == 2
    resumed = federated_data(FRAME, assets=data.assets, **flags)
    assert contents(resumed.train) == contents(data.train)


def test_a_resumed_store_has_the_same_balance(tmp_path):
    clients = {"a": {"x": X[:6], "y": Y[:6]}, "b": {"x": X[6:], "y": Y[6:]}}
    path = write_hdf5(tmp_path / "a.h5", clients)
    data = load(path, class_weight="balanced")
    assert set(pooled(data.train)[2]) == {20 / 32, 20 / 8}
    resumed = load(path, class_weight="balanced", assets=data.assets)
    assert contents(resumed.train) == contents(data.train)


@pytest.mark.parametrize(
    ("data", "given", "message"),
    [
        (FRAME, "maybe=2", "'maybe', which is no class"),
        (FRAME, "9,1", "takes `balanced`"),
        (FRAME, "yes=-1", "from 0 up"),
        (FRAME, "yes=0,no=0", "every training example"),
        (FRAME, "yes=2,Yes=3", "twice"),
        (FRAME.assign(label=Y + 1), "0=2", "'0', which is no class"),
        (FRAME.assign(label=W), "balanced", "one class for each example"),
        (ARRAYS, "balanced", "cannot go with --class_weight"),
    ],
)
def test_class_weights_that_do_not_fit(data, given, message):
    with pytest.raises(UsageError, match=message):
        load(data, class_weight=given)
