"""Digits, .npz, IDX and LEAF's JSON."""

import ast
import concurrent.futures
import gc
import gzip
import json
import subprocess
import sys
import threading

import numpy as np
import pytest

from fedtrain.core.errors import UsageError
from fedtrain.data import inference
from fedtrain.data.loading import federated_data
from fedtrain.data.readers.npz import read as read_npz
from tests.data.writers import contents, idx_bytes, load, pooled, write
from tests.support import REPO

X = np.arange(24, dtype=np.float32).reshape(6, 4)
Y = np.array([0, 1, 2, 0, 1, 2])
IMAGES = np.arange(6 * 4 * 5, dtype=np.uint8).reshape(6, 4, 5)


def npz(folder, **arrays):
    np.savez(folder / "a.npz", **arrays)
    return folder / "a.npz"


def test_digits_are_those_of_scikit_learn():
    from sklearn.datasets import load_digits

    x, y = pooled(load("digits", num_clients=1).train)
    np.testing.assert_array_equal(x[..., 0] * 16, load_digits().images)
    np.testing.assert_array_equal(y, load_digits().target)


def test_digits_keep_the_fingerprint_that_release_0_1_0_gave_them():
    assert federated_data("digits").fingerprint == "1d9df5a25b1b58b8b846fdb85b0a55fc"


def test_reading_data_needs_neither_tensorflow_nor_scikit_learn():
    code = (
        "import pkgutil, sys\n"
        "sys.modules['sklearn'] = None\n"  # As if it were not installed.
        "import fedtrain.data as data\n"
        "for module in pkgutil.walk_packages(data.__path__, 'fedtrain.data.'):\n"
        "    __import__(module.name)\n"
        "data.loading.federated_data('digits').train[0].load()\n"
        "data.readers.example_protos.decode_examples([b''], '')\n"
        "print({'tensorflow', 'keras'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=REPO, text=True) == "set()\n"


def test_npz_with_clients(tmp_path):
    data = load(npz(tmp_path, x=X, y=Y, client=["10", "9", "10", "9", "9", "007"]))
    assert contents(data.train) == {
        "007": (X[[5]].tolist(), [2]),
        "9": (X[[1, 3, 4]].tolist(), [1, 0, 1]),
        "10": (X[[0, 2]].tolist(), [0, 2]),
    }


def test_threads_may_read_npz_files_at_once(tmp_path):
    def let_another_thread_in(*_):  # As a finalizer may, in the middle of parsing a header.
        if sys._getframe(1).f_code is ast.parse.__code__ and threading.get_ident() == ours:
            others.append(pool.submit(read_npz, path))
            concurrent.futures.wait(others, timeout=0.01)

    path, thresholds = npz(tmp_path, x=X, y=Y), gc.get_threshold()
    ours, others = threading.get_ident(), []
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        gc.callbacks.append(let_another_thread_in)
        gc.set_threshold(1, 10**6, 10**6)
        try:
            first = read_npz(path)
        finally:
            gc.set_threshold(*thresholds)
            gc.callbacks.remove(let_another_thread_in)
    for source in (first, *(other.result() for other in others)):
        np.testing.assert_equal(source.train.columns, {"x": X, "y": Y})


def test_npz_with_a_test_part_and_pixels(tmp_path):
    path = npz(tmp_path, x_train=IMAGES[:4], y_train=Y[:4], x_test=IMAGES[4:], y_test=Y[4:])
    data = federated_data(path, num_clients=1)
    np.testing.assert_allclose(pooled(data.test)[0], IMAGES[4:] / 255, rtol=1e-6)
    raw = federated_data(path, num_clients=1, preprocessing="raw")
    np.testing.assert_array_equal(pooled(raw.train)[0], IMAGES[:4])


@pytest.mark.parametrize(
    ("y", "kind", "outputs", "expected"),
    [
        (Y.astype(float), "classification", 3, Y),
        (Y[:, None], "classification", 3, Y),
        (np.eye(3)[Y], "classification", 3, Y),
        (np.array(list("abcabc")), "classification", 3, Y),
        (np.array([-1, 1] * 3), "classification", 2, [0, 1] * 3),
        (Y > 0, "classification", 2, Y > 0),
        (Y / 2, "regression", 1, Y[:, None] / 2),
        (X[:, :2], "regression", 2, X[:, :2]),
        (1 - np.eye(3)[Y], "multilabel", 3, 1 - np.eye(3)[Y]),
    ],
)
def test_the_task_follows_the_labels(y, kind, outputs, expected, tmp_path):
    data = load(npz(tmp_path, x=X, y=y), num_clients=1)
    assert (data.task.kind, data.task.num_outputs) == (kind, outputs)
    np.testing.assert_array_equal(pooled(data.train)[1], expected)


def test_token_ids_stored_as_bytes_are_not_scaled_like_pixels(tmp_path):
    ids = X.astype(np.uint8)
    data = load(npz(tmp_path, x=ids, y=ids + 1), model="char_lstm", num_clients=1)
    assert (data.task.kind, data.task.num_outputs) == ("next_token", 25)
    np.testing.assert_array_equal(pooled(data.train)[0], ids)


def test_several_arrays_make_dict_inputs(tmp_path):
    data = load(npz(tmp_path, image=IMAGES, ward=Y + 300, label=Y), num_clients=1)
    assert data.task.input_shape == {"image": (4, 5), "ward": ()}
    assert data.task.input_dtype == {"image": "float32", "ward": "int32"}
    x, _ = data.train[0].load()
    np.testing.assert_allclose(x["image"], IMAGES / 255, rtol=1e-6)
    np.testing.assert_array_equal(x["ward"], Y + 300)


def test_one_number_an_example_is_a_vector_of_one(tmp_path):
    assert pooled(load(npz(tmp_path, x=X[:, 0], y=Y)).train)[0].shape == (6, 1)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X}, "no 'label', 'target' or 'y' to predict"),
        ({"y": Y}, "has no inputs"),
        ({"x": X, "y": Y[:5]}, "'x' has 6, 'y' has 5"),
        ({"x": np.where(X == 9, np.nan, X), "y": Y}, "example 3 of 'x'.* not a finite"),
        ({"x": X, "y": np.where(Y == 1, np.nan, Y)}, "example 2 of 'y'.* is no label"),
        ({"x": X.astype(object), "y": Y}, "loading those could run code"),
        ({"x": X.astype(complex), "y": Y}, "Give real numbers"),
    ],
)
def test_wrong_arrays_are_explained(arrays, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        load(npz(tmp_path, **arrays))


def test_new_arrays_are_never_reshaped_into_another_meaning(tmp_path):
    assets = load(npz(tmp_path, x=IMAGES, y=Y)).assets
    flat = inference.load_inputs(npz(tmp_path, x=IMAGES.reshape(6, 20)), assets)
    np.testing.assert_allclose(flat.x, IMAGES / 255, rtol=1e-6)
    with pytest.raises(UsageError, match=r"shape \(5, 4\), and the model takes \(4, 5\)"):
        inference.load_inputs(npz(tmp_path, x=IMAGES.transpose(0, 2, 1)), assets)
    with pytest.raises(UsageError, match="not a whole number from 0 to 255, as in training"):
        inference.load_inputs(npz(tmp_path, x=IMAGES / 255), assets)


@pytest.fixture
def idx_folder(tmp_path):
    write(tmp_path / "train-images-idx3-ubyte.gz", gzip.compress(idx_bytes(IMAGES[:4])))
    write(tmp_path / "train-labels-idx1-ubyte", idx_bytes(Y[:4].astype(np.int16)))
    write(tmp_path / "t10k-images.idx3-ubyte", idx_bytes(IMAGES[4:]))
    write(tmp_path / "t10k-labels-idx1-ubyte", idx_bytes(Y[4:].astype(np.uint8)))
    return tmp_path


@pytest.mark.parametrize("given", ["", "train-labels-idx1-ubyte"])
def test_idx(given, idx_folder):
    data = federated_data(idx_folder / given, num_clients=1)
    x, y = pooled([*data.train, *data.test])
    assert data.test[0].num_examples == 2
    np.testing.assert_allclose(x, IMAGES[..., None] / 255, rtol=1e-6)
    np.testing.assert_array_equal(y, Y)


def test_incomplete_idx_is_refused(idx_folder):
    write(idx_folder / "t10k-images.idx3-ubyte", idx_bytes(IMAGES[4:])[:-1])
    with pytest.raises(UsageError, match=r"t10k-images.*takes 56 bytes, and it has 55"):
        federated_data(idx_folder)
    (idx_folder / "t10k-images.idx3-ubyte").unlink()
    with pytest.raises(UsageError, match="has no file of images beside it"):
        federated_data(idx_folder)


def leaf(path, users, /, **changes):
    document = {
        "users": list(users),
        "num_samples": [len(y) for _, y in users.values()],
        "user_data": {user: {"x": x, "y": y} for user, (x, y) in users.items()},
    }
    return write(path, json.dumps({**document, **changes}))


def test_leaf_merges_files_and_finds_the_test_folder(tmp_path):
    a, b, test = ((X[i : i + 2].tolist(), [float(y) for y in Y[i : i + 2]]) for i in (0, 2, 4))
    first = leaf(tmp_path / "train/all_data_0_train_9.json", {"a": a})
    leaf(tmp_path / "train/all_data_1_train_9.json", {"b": b})
    leaf(tmp_path / "test/all_data_0_test_9.json", {"a": test})
    for given in (tmp_path, tmp_path / "train", first):
        data = federated_data(given)
        assert contents(data.train) == ({"a": a} if given == first else {"a": a, "b": b})
        assert contents(data.test) == {"a": test}


def test_leaf_images_and_text(tmp_path):
    femnist = leaf(tmp_path / "a.json", {"w": ([[1] * 784, [0.5] * 784], [0, 61])})
    task = load(femnist).task
    assert (task.input_shape, task.num_outputs) == ((28, 28, 1), 62)
    data = load(leaf(tmp_path / "b.json", {"r": (["to be " * 13 + "or"], ["!"])}))
    x, y = (np.array(inference.token_names(data.assets))[ids[0]] for ids in pooled(data.train))
    assert ("".join(x), "".join(y)) == ("to be " * 13 + "or", "o be " + "to be " * 12 + "or!")


def test_leaf_that_disagrees_about_its_users_is_refused(tmp_path):
    with pytest.raises(UsageError, match="disagree about"):
        load(leaf(tmp_path / "a.json", {"a": ([[1], [2]], [0, 1])}, users=["b"]))


def test_leaf_with_wrong_counts_is_read_with_a_warning(tmp_path, warnings_logged):
    data = load(leaf(tmp_path / "a.json", {"a": ([[1], [2]], [0, 1])}, num_samples=[81]))
    assert data.train[0].load()[1].tolist() == [0, 1]
    assert "says 81, and there are 2" in warnings_logged()
