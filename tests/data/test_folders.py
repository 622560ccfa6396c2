"""What the names of files and folders say, and image files."""

import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from fedtrain.core.errors import UsageError
from fedtrain.data import inference, preprocessing
from fedtrain.data.loading import federated_data
from tests.data.writers import contents, load, pooled, write, write_image


def tables(folder, **sizes):
    """Writes tables with these names, with / as __, and so many rows."""
    for name, size in sizes.items():
        rows = [["a", "label"], *([i, i % 2] for i in range(size))]
        write(folder / f"{name.replace('__', '/')}.csv", rows)


def sizes_of(clients):
    return {client.id: client.num_examples for client in clients}


@pytest.mark.parametrize(
    "names",
    [
        ("a_train", "b_train", "a_test", "b_test"),
        ("Train-a", "Train-b", "Test-a", "Test-b"),
        ("train__a", "train__b", "test__a", "test__b"),
        ("train__a_train", "train__b_train", "test__a_test", "test__b_test"),
        ("a__train", "b__train", "a__test", "b__test"),
        ("a_train__0", "b_train__0", "a_test__0", "b_test__0"),
        ("train__site=a__0", "train__site=b__0", "test__site=a__0", "test__site=b__0"),
        tuple(f"training_data__{name}" for name in ("train__a", "train__b", "test__a", "test__b")),
    ],
    ids=lambda names: names[0],
)
def test_a_file_for_each_client(names, tmp_path):
    tables(tmp_path, **dict(zip(names, (5, 4, 3, 2), strict=True)))
    for clutter in (".DS_Store", "README.md", "._a.csv", "~$a.csv", "__MACOSX/a.csv"):
        write(tmp_path / clutter, b"\0\1")
    data = federated_data(tmp_path)
    assert (sizes_of(data.train), sizes_of(data.test)) == ({"a": 5, "b": 4}, {"a": 3, "b": 2})


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("train", "test"),
        ("heart_training_v2", "heart_testing_v2"),
        ("HeartTrain", "HeartTest"),
        ("train__heart", "test__heart"),
    ],
)
def test_the_test_sibling_is_found_by_name(train, test, tmp_path, monkeypatch):
    tables(tmp_path, **{train: 10, test: 3})
    path = tmp_path / f"{train.replace('__', '/')}.csv"
    monkeypatch.chdir(path.parent)
    for given in (path, path.name):
        assert sizes_of(federated_data(given, num_clients=1).test) == {"test": 3}
    assert sizes_of(federated_data(path, num_clients=1, test_fraction=0.5).test) == {"0": 5}


def test_a_word_that_only_contains_train_names_no_sibling(tmp_path):
    tables(tmp_path, strain=10, stest=3)
    assert sizes_of(federated_data(tmp_path / "strain.csv", num_clients=1).test) == {"0": 2}


def test_test_files_never_pass_for_training_clients(tmp_path):
    tables(tmp_path, a=5, b=4, a_test=3)
    with pytest.raises(UsageError, match=r"'a_test.csv' is named as test data"):
        federated_data(tmp_path)


def test_files_may_order_and_spell_columns_differently(tmp_path):
    write(tmp_path / "a.csv", "Heart Rate,age,label\n1.5,10,0\n")
    write(tmp_path / "b.csv", "label;age;heart_rate\n1;0;3,5\n")
    assert contents(load(tmp_path).train) == {"a": ([[-1, 1]], [0]), "b": ([[1, -1]], [1])}
    write(tmp_path / "c.csv", "Heart Rate,age,label\n2,1,0\n2,old,1\n")
    with pytest.raises(UsageError, match=r"c.csv, row 3, column 'age'"):
        load(tmp_path)
    write(tmp_path / "c.csv", "Heart Rate,label\n2,0\n")
    with pytest.raises(UsageError, match=r"c.csv has no column 'age'"):
        load(tmp_path)


def test_no_file_is_left_out_silently(tmp_path, warnings_logged):
    tables(tmp_path, a=2, b=2, c=0)
    write(tmp_path / "d.csv.bak", "a,label\n1,0\n")
    assert list(sizes_of(load(tmp_path).train)) == ["a", "b"]
    assert "left out 'd.csv.bak'" in warnings_logged()
    assert "c.csv has no examples" in warnings_logged()
    pd.DataFrame({"a": [1], "label": [0]}).to_parquet(tmp_path / "e.parquet")
    with pytest.raises(UsageError, match="mixes formats"):
        load(tmp_path)


@pytest.mark.parametrize("packing", ["zip", "gztar"])
def test_an_archive_reads_like_its_folder(packing, tmp_path):
    tables(tmp_path / "sites", a=3, b=2)
    archive = shutil.make_archive(tmp_path / "sites", packing, tmp_path, "sites")
    assert contents(load(archive).train) == contents(load(tmp_path / "sites").train)


def test_text_by_client(tmp_path):
    write(tmp_path / "hamlet/act1.txt", "To be, y, not\n\nAy.\n")
    write(tmp_path / "hamlet/act2.txt", '"' + "Words. " * 20_000)
    write(tmp_path / "ophelia.txt", "O!")
    assert sizes_of(load(tmp_path).train) == {"hamlet": 2 + 1729, "ophelia": 1}


def test_a_misspelt_path_suggests_the_right_one(tmp_path):
    tables(tmp_path, patients=2)
    with pytest.raises(UsageError, match=r"Did you mean 'patients.csv'"):
        load(tmp_path / "patient.csv")


def grey(value, shape=(4, 6)):
    return np.full(shape, value, np.uint8)


def shades(clients):
    return {
        key: ([round(255 * image[0][0][0]) for image in x], y)
        for key, (x, y) in contents(clients).items()
    }


@pytest.fixture
def photos(tmp_path):
    for name, value in {"007/cat/10": 1, "007/cat/9": 2, "007/dog/1": 3, "b/Dog /1": 4}.items():
        write_image(tmp_path / f"photos/{name}.png", grey(value))
    for clutter in (".DS_Store", "007/cat/.DS_Store", "b/Thumbs.db", "007/dog/._1.png"):
        write(tmp_path / "photos" / clutter, b"\0\1")
    return tmp_path / "photos"


@pytest.mark.parametrize("is_bulky", [False, True])
def test_images_by_client_and_class(is_bulky, photos, monkeypatch):
    if is_bulky:
        monkeypatch.setattr(preprocessing, "_MOST_BYTES_OF_DECODED_IMAGES", 0)
    data = load(photos)
    assert data.task.input_shape == (4, 6, 1)
    assert [name.lower() for name in data.task.class_names] == ["cat", "dog"]
    assert shades(data.train) == {"007": ([2, 1, 3], [0, 0, 1]), "b": ([4], [1])}


def test_images_by_class_take_a_partition(photos):
    (photos / "007/dog").rename(photos / "007/train")  # A class, not a role.
    data = load(photos / "007", num_clients=3)
    assert data.task.class_names == ("cat", "train")
    assert sorted(shades(data.train).values()) == [([1], [0]), ([2], [0]), ([3], [1])]


def test_images_of_one_class_are_refused(photos):
    shutil.rmtree(photos / "007/dog")
    with pytest.raises(UsageError, match=r"cat/9.png: every example has this one label"):
        load(photos / "007")


def test_images_to_predict_need_no_folders(photos, tmp_path):
    file = write_image(tmp_path / "new/a.BMP", np.dstack([grey(51)] * 3))
    for given in (file, file.parent):
        inputs = inference.load_inputs(given, load(photos).assets)
        np.testing.assert_allclose(inputs.x, np.full((1, 4, 6, 1), 0.2))
        assert inputs.identifiers == {"file": [str(file)]}


def test_kinds_of_image_give_the_same_pixels(tmp_path):
    pixels = np.arange(24, dtype=np.uint8).reshape(4, 6) * 10
    pixels[0, 0] = 255
    colour = np.dstack([pixels] * 3)
    see_through = np.dstack([colour, grey(255)])
    see_through[0, 0] = 0
    turned = Image.Exif()
    turned[0x0112] = 6
    write_image(tmp_path / "a/grey.png", pixels)
    write_image(tmp_path / "a/colour.tiff", colour)
    write_image(tmp_path / "a/palette.gif", pixels)
    write_image(tmp_path / "b/deep.png", pixels.astype(np.uint16) * 257)
    write_image(tmp_path / "b/transparent.png", see_through)
    write_image(tmp_path / "b/turned.png", np.rot90(colour), exif=turned)
    x, _ = pooled(load(tmp_path).train)
    np.testing.assert_allclose(x, [colour / 255] * 6, rtol=1e-6)


def test_images_of_another_size_need_a_flag(photos):
    write_image(photos / "b/cat/big.png", grey(9, (40, 30)))
    with pytest.raises(UsageError, match=r"big.png is 30x40 pixels.*--image_size"):
        load(photos)
    data = load(photos, image_size=5)
    assert data.task.input_shape == (5, 5, 1)
    assert shades(data.train)["b"] == ([9, 4], [0, 1])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("b/cat/bad.png", "bad.png cannot be read as an image"),
        ("b/stray.png", "stray.png is 1 fol"),
    ],
)
def test_a_wrong_image_is_named(name, message, photos):
    write(photos / name, (photos / "007/cat/9.png").read_bytes()[:45])
    with pytest.raises(UsageError, match=message):
        load(photos)


def test_the_fingerprint_of_images_follows_their_content(photos, tmp_path):
    moved = shutil.copytree(photos, tmp_path / "moved")
    assert load(moved).fingerprint == load(photos).fingerprint
    write_image(moved / "007/cat/9.png", grey(200))
    assert load(moved).fingerprint != load(photos).fingerprint
