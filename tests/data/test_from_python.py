"""Arrays, DataFrames and tf.data."""

import types

import numpy as np
import pandas as pd
import pytest

from fedtrain.core.errors import UsageError
from fedtrain.data.conversion import as_client
from fedtrain.data.loading import federated_data
from tests.data.writers import HEADER, PATIENTS, contents, load, load_patients, write, write_image

X = np.arange(12, dtype=np.float32).reshape(6, 2)
Y = np.array([0, 1, 1, 0, 1, 0])
CLIENTS = {"0": (X[:4], Y[:4]), "1": (X[4:], Y[4:])}
EXPECTED = {key: (x.tolist(), y.tolist()) for key, (x, y) in CLIENTS.items()}


@pytest.mark.parametrize(
    "data",
    [
        (X, Y, [0, 0, 0, 0, 1, 1]),
        {"x": X.tolist(), "y": Y, "client": list("000011")},
        CLIENTS,
        list(CLIENTS.values()),
    ],
    ids=["tuple", "named arrays", "dict of clients", "list of clients"],
)
def test_arrays(data):
    assert contents(load(data).train) == EXPECTED


def test_a_frame_reads_like_its_file(tmp_path):
    expected = contents(load_patients(write(tmp_path / "t.csv", [HEADER, *PATIENTS])).train)
    frame = pd.DataFrame(PATIENTS, columns=HEADER)
    for form in (
        frame,
        frame.convert_dtypes(),
        frame.astype({"pain": "category", "site": "category"}),
        frame.set_index(["site", "id"]),
    ):
        assert contents(load_patients(form).train) == expected
    by_site = {site: rows.drop(columns=["site", "id"]) for site, rows in frame.groupby("site")}
    assert contents(load(by_site, label_column="outcome").train) == expected
    inputs = frame.drop(columns=["id", "site", "outcome"])
    assert contents(load((inputs, frame["outcome"], frame["site"])).train) == expected


def test_test_data_of_its_own():
    data = federated_data(CLIENTS, {"new": (X[:1], Y[:1])})
    assert (contents(data.train), contents(data.test)) == (EXPECTED, {"new": ([[0, 1]], [0])})


def test_tf_data_batched_or_not(tensorflow):
    slices = tensorflow.data.Dataset.from_tensor_slices
    for form in (
        slices,
        lambda pair: slices(pair).batch(3),
        lambda pair: slices(pair).batch(2, drop_remainder=True).prefetch(1),
        lambda pair: slices(pair).batch(2).unbatch(),
        lambda pair: slices({"features": pair[0], "label": pair[1]}),
    ):
        assert contents(load({key: form(pair) for key, pair in CLIENTS.items()}).train) == EXPECTED
    with pytest.raises(UsageError, match="repeats for ever"):
        load(slices((X, Y)).repeat())


def test_anything_with_the_methods_of_client_data_is_read(tensorflow):
    slices = tensorflow.data.Dataset.from_tensor_slices
    client_data = types.SimpleNamespace(
        client_ids=list(CLIENTS), create_tf_dataset_for_client=lambda key: slices(CLIENTS[key])
    )
    assert contents(load(client_data).train) == EXPECTED


def test_a_batched_dataset_is_a_client_as_it_is(tensorflow):
    dataset = tensorflow.data.Dataset.from_tensor_slices((X, Y))
    client = as_client(dataset.repeat(2).batch(5), "a")
    assert client.batch_sizes == (5, 5, 2)
    np.testing.assert_array_equal(client.load()[0], np.tile(X, (2, 1)))
    with pytest.raises(UsageError, match="Batch them"):
        as_client(dataset, "a")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (42, "Cannot read the data, a int"),
        (([[1], [1, 2]], [0, 1]), "differ in shape"),
        ({"a": (X, Y), "b": (X.T, Y[:2])}, r"client 'b': an example of 'x' has shape \(6,\)"),
    ],
)
def test_what_cannot_be_read_is_explained(data, message):
    with pytest.raises(UsageError, match=message):
        load(data)


def test_the_advice_for_an_unseeded_shuffle_works(tensorflow, tmp_path, warnings_logged, caplog):
    import keras

    for row in range(6):
        write_image(tmp_path / f"{row % 2}/{row}.png", np.full((2, 2), row, np.uint8))

    def images(seed):
        return keras.utils.image_dataset_from_directory(tmp_path, image_size=(2, 2), seed=seed)

    def slices(seed):
        return tensorflow.data.Dataset.from_tensor_slices((X, Y)).shuffle(6, seed).batch(2)

    tensorflow.random.set_seed(None)
    np.random.seed(0)  # Keras draws its seed from here.
    for make in (images, slices):
        assert load(make(0)).fingerprint == load(make(0)).fingerprint
        assert not warnings_logged()
        load(make(None))
        assert "seed=0" in warnings_logged()
        caplog.clear()
