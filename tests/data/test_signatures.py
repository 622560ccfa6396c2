"""How data is encoded for what a compiled model says that it takes. No Keras is needed."""

import json

import h5py
import numpy as np
import pandas as pd
import pytest

import fedtrain
from fedtrain.core.errors import UsageError
from fedtrain.data.clients import arrays_of, join_rows, layout_of
from fedtrain.data.conversion import as_client
from fedtrain.data.loading import load_data
from fedtrain.data.settings import DataSettings
from fedtrain.data.signature import Input, Output, Signature

RNG = np.random.default_rng(0)
X = RNG.normal(size=(20, 3)).astype(np.float32)
CLASSES = np.arange(20) % 3
ONE_HOT = np.eye(3, dtype=np.float32)[CLASSES]
SERIES = RNG.normal(size=(20, 4, 2)).astype(np.float32)
PIXELS = RNG.integers(0, 3, (20, 4, 4)).astype(np.uint8)
TABLE = pd.DataFrame(
    {
        "age": np.arange(20.0),
        "ward": ["a", "b"] * 10,
        "kind": np.array(["cat", "dog", "eel"])[CLASSES],
        "price": np.arange(20) + 0.5,
    }
)


def one(loss, *shape, **more):
    return Signature(outputs=(Output("", (), shape, loss),), **more)


def load(data, signature, **flags):
    """Also checks that a resumed run, which has only the stored encoders, gets the same."""
    settings = DataSettings(**{"num_clients": 1, "test_fraction": 0.0, **flags})
    first = load_data(settings, data=data, signature_fn=lambda task: signature)
    again = load_data(settings, data=data, assets=json.loads(json.dumps(first.assets)))
    assert (again.task, again.assets) == (first.task, first.assets)
    np.testing.assert_equal(again.train[0].load(), first.train[0].load())
    return first


@pytest.mark.parametrize(
    ("y", "signature", "expected"),
    [
        (ONE_HOT, one("one_hot", 3), ONE_HOT),
        (ONE_HOT, one("own", 3), ONE_HOT),
        (ONE_HOT, one("binary", 3), ONE_HOT),
        (CLASSES, one("one_hot", 4), np.eye(4)[CLASSES]),
        (CLASSES + 5, one("distance", 1), CLASSES[:, None] + 5),
        (CLASSES + 5, one("own", 2), CLASSES[:, None] + 5),
        (np.sign(X[:, 0]), one("distance", 1), np.sign(X[:, :1])),
        (CLASSES - 1, Signature(outputs=(Output("", (), (2,), "sparse", -1),)), CLASSES - 1),
        (SERIES, one("distance", 4, 2), SERIES),
        (SERIES[..., :1], one("own", 4, 1), SERIES[..., :1]),
        (PIXELS, one("sparse", 4, 4, 3), PIXELS),
        (PIXELS, one("one_hot", 4, 4, 3), np.eye(3)[PIXELS]),
        (PIXELS[:, 0] % 2, one("sparse", 4, 2), PIXELS[:, 0] % 2),
    ],
)
def test_the_loss_and_the_output_decide(y, signature, expected):
    found = load((X, y), signature).train[0].load()[1]
    assert found.shape == expected.shape
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    ("data", "signature"),
    [
        ((X, CLASSES), one("sparse", 3)),
        ((X, CLASSES), one("own", 8)),
        ((X, ONE_HOT), one("sparse", 3)),
        ((X, CLASSES % 2), one("distance", 1)),
        ((X, SERIES), one("distance", 8)),
        ((PIXELS[:, 0], PIXELS[:, 1]), one("sparse", 4, 3)),
        (TABLE.rename(columns={"kind": "label"}), one("sparse", 3)),
        (TABLE.rename(columns={"price": "label"}), one("distance", 1)),
    ],
)
def test_a_guess_that_suits_the_model_stays(data, signature):
    assert load(data, signature).assets == load(data, Signature()).assets


def test_targets_that_were_flattened_keep_their_holdout():
    data = X, SERIES[..., :1]
    before, now = (load(data, s, test_fraction=0.3) for s in (Signature(), one("distance", 4, 1)))
    np.testing.assert_array_equal(before.test[0].load()[0], now.test[0].load()[0])


def test_one_hot_classes_are_still_dealt_and_weighed_by_class():
    flags = {"label_column": "kind", "class_weight": "dog=9", "partition": "shards"}
    data = load(TABLE[:18], one("one_hot", 3), **flags, num_clients=3, shards_per_client=1)
    assert data.task.class_names == ("cat", "dog", "eel")
    for client in data.train:
        _, y, weights = client.load()
        assert sorted(y.sum(axis=0)) == [0, 0, 6]
        np.testing.assert_array_equal(weights, 1 + 8 * y[:, 1])


@pytest.mark.parametrize(("loss", "label"), [("amount", "price"), ("own", "age,price")])
def test_labels_are_not_scaled_for_a_loss_that_needs_their_scale(loss, label):
    y = load(TABLE, one(loss, 1), label_column=label).train[0].load()[1]
    np.testing.assert_array_equal(y, TABLE[label.split(",")])


@pytest.mark.parametrize("flags", [{}, {"label_column": "price,kind"}])
def test_columns_go_to_the_outputs_of_their_names(flags):
    outputs = Output("kind", (0,), (3,), "one_hot"), Output("price", (1,), (1,), "distance")
    _, (kind, price) = load(TABLE, Signature(outputs=outputs), **flags).train[0].load()
    np.testing.assert_array_equal(kind, ONE_HOT)
    np.testing.assert_allclose(price[:, 0], (np.arange(20) - 9.5) / np.arange(20).std(), 1e-6)
    with pytest.raises(UsageError, match="has the outputs 'kind', 'price'"):
        load(TABLE, Signature(outputs=outputs), label_column="age,price")
    renamed = TABLE.rename(columns={"kind": "animal", "price": "cost"})
    with pytest.raises(UsageError, match="a column for each of the model's outputs"):
        load(renamed, Signature(outputs=outputs))
    y = load(renamed, Signature(outputs=outputs), label_column="animal,cost").train[0].load()[1]
    np.testing.assert_equal(y, (kind, price))


def test_columns_go_to_the_inputs_of_their_names():
    inputs = Input("Ward", (2,), False), Input("kind", (1,), True), Input("features", (1,), False)
    signature = one("distance", 1, inputs=inputs, has_named_inputs=True)
    x = load(TABLE, signature, label_column="price").train[0].load()[0]
    np.testing.assert_array_equal(x["Ward"], [[1, 0], [0, 1]] * 10)
    np.testing.assert_array_equal(x["kind"][:, 0], CLASSES)
    np.testing.assert_allclose(x["features"][:, 0], (np.arange(20) - 9.5) / np.arange(20).std())


NESTED = (X, SERIES), {"kind": CLASSES, "both": (SERIES, X)}, {"kind": X[:, 0] ** 2}


@pytest.mark.parametrize(
    "data",
    [
        {"a": NESTED},
        {"a": (list(NESTED[0]), *NESTED[1:])},
        [fedtrain.ArrayClient("a", *NESTED[:2], sample_weight=NESTED[2])],
        dict(zip(("x", "y", "sample_weight"), NESTED, strict=True)),
    ],
)
def test_nests_from_python_arrive_as_they_were_given(data):
    found = load(data, Signature()).train[0].load()
    assert layout_of(found) == layout_of(NESTED)
    np.testing.assert_equal(found, NESTED)


def test_a_client_of_nests_or_of_their_batches_is_taken_by_a_loop_of_ones_own():
    np.testing.assert_equal(as_client(NESTED, "a").load(), NESTED)
    np.testing.assert_equal(as_client([NESTED, NESTED], "a").load(), join_rows(NESTED, NESTED))


def test_a_list_of_rows_is_no_nest_and_dicts_of_x_and_y_are_no_clients():
    np.testing.assert_array_equal(load((list(X), CLASSES), Signature()).train[0].load()[0], X)
    given = {"x": {"a": X, "b": SERIES}, "y": {"c": X, "d": SERIES}}
    np.testing.assert_equal(load(given, Signature()).train[0].load(), (given["x"], given["y"]))


def test_hdf5_has_several_targets_and_an_empty_client_has_their_shapes(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for client, count in (("empty", 0), ("full", 20)):
            for name, values in {"x": X, "mask": PIXELS, "next": SERIES}.items():
                file[f"examples/{client}/{name}"] = values[:count]
    outputs = Output("mask", ("mask",), (4, 4, 3), "sparse"), Output("next", ("next",), None, "own")
    data = load(str(tmp_path / "a.h5"), Signature(outputs=outputs), num_clients=None)
    empty, full = (client.load() for client in data.train)
    np.testing.assert_equal(full, (X, {"mask": PIXELS, "next": SERIES}))
    assert layout_of(empty) == layout_of(full)
    assert not any(map(len, arrays_of(empty)))


def test_whole_numbers_are_not_taken_for_pixels_where_the_model_shows_otherwise():
    counts = PIXELS.astype(np.int64)
    np.testing.assert_equal(load((counts, counts), one("amount", 4, 4)).train[0].load()[0], counts)
    np.testing.assert_equal(load((counts, CLASSES), one("amount", 1)).train[0].load()[0], counts)
    x = load((PIXELS[:, 0], CLASSES), one("sparse", 3, has_embeddings=True)).train[0].load()[0]
    np.testing.assert_array_equal(x, PIXELS[:, 0])


def test_an_examples_weight_covers_all_positions_of_its_target():
    data = {"x": X, "y": PIXELS, "sample_weight": np.arange(20)}
    weights = load(data, one("sparse", 4, 4, 3)).train[0].load()[2]
    np.testing.assert_array_equal(weights, np.arange(20).reshape(20, 1, 1))


@pytest.mark.parametrize(
    ("data", "signature", "message"),
    [
        ((X, PIXELS), one("sparse", 4, 4, 2), "2 is not a class from 0 to 1"),
        ((X, PIXELS % 2 * 255), one("binary", 4, 4, 1), "255 is not from 0 to 1"),
        ((X, SERIES * np.nan), one("distance", 4, 2), "is no label"),
        ((X, TABLE["kind"]), one("distance", 1), "holds 3 classes"),
    ],
)
def test_labels_that_the_loss_cannot_take_are_refused(data, signature, message):
    with pytest.raises(UsageError, match=message):
        load(data, signature)


def test_an_autoencoder_whose_output_is_not_flat_gets_its_input_as_it_is():
    data = load(SERIES, one("distance", 4, 2), preprocessing="reconstruction")
    np.testing.assert_equal(data.train[0].load(), (SERIES, SERIES))


def test_one_label_goes_to_the_only_output_that_has_a_loss():
    signature = Signature(outputs=(Output("out", ("out",), (3,), "sparse", is_first=False),))
    np.testing.assert_equal(load((X, CLASSES), signature).train[0].load()[1], {"out": CLASSES})


def test_an_autoencoders_targets_are_judged_once():
    def task(x, assets=None):
        return fedtrain.federated_data(x, model="autoencoder", assets=assets, num_clients=1).task

    assert not task(X).has_unit_targets
    assert not task(TABLE).has_unit_targets
    assert task(PIXELS).has_unit_targets
    released = fedtrain.federated_data(ONE_HOT, model="autoencoder", num_clients=1).assets
    assert "has_unit_targets" not in released
    assert task(X, released).has_unit_targets
