"""The preprocessing of the six tasks of Reddi et al., "Adaptive Federated Optimization"."""

import numpy as np
import pandas as pd
import pytest

from fedtrain.data.loading import federated_data
from tests.data.writers import contents, load, pooled, write_hdf5, write_sqlite

ALPHABET = bytes.fromhex(
    "64686c7074784044484c5054582024282c30343863676b6f737743474b4f53575b5f23272f33373b3f62666a6e72"
    "767a42464a4e52565a22262a2e32363a0a6165696d7175794145494d5155595d2125292d3135390d"
)


def store(folder, **features):
    return write_sqlite(folder / "a.sqlite", {"train": {"a": features}})


def character_rows(snippets):
    ids = []
    for snippet in snippets:
        ids += [88, *(ALPHABET.find(byte) + 1 or 87 for byte in snippet), 89]
        ids += [0] * (-len(ids) % 81)
    rows = np.reshape(ids, (-1, 81))
    return rows[:, :-1].tolist(), rows[:, 1:].tolist()


def test_shakespeare(tmp_path):
    snippets = [ALPHABET * 20, b"", b"a" * 79, b"b" * 80, b"Ay~"]
    data = load(write_hdf5(tmp_path / "a.h5", {"a": {"snippets": snippets}}), model="char_lstm")
    assert contents(data.train) == {"a": character_rows(snippets)}
    assert data.train[0].num_examples == 22 + 1 + 1 + 2 + 1


def test_the_real_shakespeare_roles(shared_data):
    import h5py

    path = shared_data / "shakespeare/shakespeare_train.h5"
    data = federated_data(path)
    assert (len(data.train), len(data.test), data.task.num_outputs) == (715, 715, 90)
    sizes = [client.num_examples for client in data.train]
    assert (min(sizes), np.median(sizes), max(sizes)) == (1, 17, 1003)
    with h5py.File(path, locking=False) as file:
        for role, rows in contents(data.train[::50]).items():
            assert rows == character_rows(file["examples"][role]["snippets"])


def test_emnist_characters_and_autoencoder(tmp_path):
    pixels = np.random.default_rng(0).random((3, 784), np.float32)
    path = store(tmp_path, pixels=pixels, label=[0, 61, 5])
    x, y = pooled(load(path, model="cnn_dropout").train)
    np.testing.assert_array_equal(x, pixels.reshape(3, 28, 28, 1))
    assert y.tolist() == [0, 61, 5]
    for part in pooled(load(path, model="autoencoder").train):
        np.testing.assert_array_equal(part, 1 - pixels)


def standardized(image):
    return (image - image.mean()) / max(image.std(), image.size**-0.5)


def test_cifar100(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(12, 32, 32, 3))
    images[0] = 7
    path = store(tmp_path, image=images, label=range(12), coarse_label=[0] * 12)
    client = load(path, model="resnet18_gn").train[0]
    centres = [standardized(image[4:28, 4:28]) for image in images]
    np.testing.assert_allclose(client.load()[0], centres, atol=1e-5)

    crops = client.load(np.random.default_rng(1))[0]
    np.testing.assert_array_equal(crops, client.load(np.random.default_rng(1))[0])
    choices = []
    for image, crop in zip(images[1:], crops[1:], strict=True):
        (choice,) = (
            (top, left, step)
            for top, left in np.ndindex(9, 9)
            for step in (1, -1)
            if abs(standardized(image[top:, left:][:24, :24][:, ::step]) - crop).max() < 1e-4
        )
        choices.append(choice)
    assert all(len(set(values)) > 1 for values in zip(*choices, strict=True))

    steady = load(path, model="resnet18_gn", distort_train_images=False).train[0]
    np.testing.assert_allclose(steady.load(np.random.default_rng(1))[0], centres, atol=1e-5)


@pytest.fixture
def posts(tmp_path):
    return store(
        tmp_path,
        tokens=["b a rare b", " ".join("a" * 19), " ".join("a" * 20), " ".join("a" * 25)],
        title=["b odd", "", "", ""],
        tags=["go|c", "c", "c|lisp", "go"],
        score=[1, 2, 3, 4],
    )


def test_stack_overflow_words(posts):
    data = load(posts, model="word_lstm", vocabulary_size=2)
    a, b, unknown, begin, end = range(1, 6)
    short = [begin, b, a, unknown, b, end] + [0] * 15
    rows = np.array([short, [begin, *[a] * 19, end], [begin, *[a] * 20], [begin, *[a] * 20]])
    assert contents(data.train) == {"a": (rows[:, :-1].tolist(), rows[:, 1:].tolist())}
    assert data.task.num_outputs == 6


def test_stack_overflow_tags(posts):
    data = load(posts, model="tag_regression", vocabulary_size=2, num_tags=2)
    assert data.task.class_names == ("c", "go")
    x = [[0.25, 0.75], [1, 0], [1, 0], [1, 0]]
    assert contents(data.train) == {"a": (x, [[1, 1], [1, 0], [1, 0], [0, 1]])}


def test_stack_overflow_tags_over_all_words_as_in_the_papers_code(posts):
    flags = {"model": "tag_regression", "vocabulary_size": 2, "num_tags": 2}
    data = load(posts, count_unknown_words=True, **flags)
    expected = np.float32([[1 / 6, 3 / 6], [1, 0], [1, 0], [1, 0]])  # "rare" and "odd" count too.
    for found in (data, load(posts, assets=data.assets, **flags)):
        np.testing.assert_array_equal(pooled(found.train)[0], expected, strict=True)
    assert load(posts, **flags).assets["inputs"] == {
        "encoder": "bag_of_words",
        "columns": ["tokens", "title"],
        "vocabulary": ["a", "b"],
    }


def test_a_saved_vocabulary_is_reused_and_test_text_stays_out_of_it():
    def texts(*lines):
        return pd.DataFrame({"client": "a", "review": lines, "label": [0, 1]})

    data = federated_data(texts("Good, good", "bad"), texts("new bad", ""), text_column="review")
    assert data.assets["inputs"]["vocabulary"] == ["good", ",", "bad"]
    assert pooled(data.test)[0].tolist() == [[0, 0, 1], [0, 0, 0]]
    again = load(texts("bad bad", "new GOOD"), text_column="review", assets=data.assets)
    assert pooled(again.train)[0].tolist() == [[0, 0, 1], [1, 0, 0]]
