"""How a table's cells become numbers, against values worked out here."""

import json

import numpy as np
import pandas as pd
import pytest

from fedtrain.core.errors import UsageError
from fedtrain.data import inference
from fedtrain.data.loading import federated_data
from tests.data.writers import HEADER, PATIENTS, contents, load, load_patients, pooled, write


@pytest.fixture
def patients(tmp_path):
    return write(tmp_path / "patients.csv", [HEADER, *PATIENTS])


def one_client(**columns):
    return pd.DataFrame({"client": "a", **columns})


def test_inputs_match_pandas(patients):
    frame = pd.DataFrame(PATIENTS, columns=HEADER)
    expected = []
    for name in ("age", "income", "smoker"):
        values = frame[name].astype(float)
        expected.append(((values - values.mean()) / values.std(ddof=0)).fillna(0))
        expected += [values.isna()] if values.isna().any() else []
    expected += [frame["pain"] == pain for pain in ("dull", "légère", "sharp, sudden")]
    expected = np.column_stack([*expected, frame["pain"].isna()]).astype(float)

    data = load_patients(patients)
    assert data.task.class_names == ("sick", "well")
    assert [client.id for client in data.train] == ["007", "St Mary", "Zürich"]
    for client in data.train:  # St Mary lacks a class.
        x, y = client.load()
        rows = (frame["site"] == client.id).to_numpy()
        assert (x.dtype, y.dtype) == (np.float32, np.int32)
        np.testing.assert_allclose(x, expected[rows], atol=1e-6)
        np.testing.assert_array_equal(y, frame["outcome"][rows] == "well")


def test_encoders_are_fitted_on_training_rows_alone(warnings_logged):
    frame = one_client(size=np.arange(20.0) ** 2, kind=list("abcdefghijklmnopqrst"), label=0)
    frame["label"] = frame["size"] + 0.5
    data = federated_data(frame, test_fraction=0.25, validation_fraction=0.25)
    x, y = pooled(data.train)
    assert x.shape == (10, 1 + 10)
    for values in (x[:, 0], y):
        assert (values.mean(), values.std()) == pytest.approx((0, 1), abs=1e-6)
    assert not pooled(data.test)[0][:, 1:].any()
    assert "no training row has" in warnings_logged()


def test_saved_encoders_are_used_as_they_are(patients, tmp_path, warnings_logged):
    assets = json.loads(json.dumps(load_patients(patients).assets))
    known = inference.load_inputs(patients, assets).x
    new = "Pain;Income;ID;Smoker;Age;note\nDULL;1234,5;0042;yes;63;=1+1\nitchy;0,5;0043;y;58;\n"
    inputs = inference.load_inputs(write(tmp_path / "new.csv", new), assets)
    np.testing.assert_array_equal(inputs.x[0], known[0])
    np.testing.assert_array_equal(inputs.x[1], [*known[3, :-1], 0])
    assert inputs.y is None
    assert inputs.identifiers == {"ID": ["0042", "0043"], "note": ["=1+1", ""]}
    assert "new.csv, row 3, column 'Pain': no training row has 'itchy'" in warnings_logged()

    fewer = write(tmp_path / "fewer.csv", [HEADER, PATIENTS[1], PATIENTS[2]])
    again = load_patients(fewer, assets=assets)
    assert again.assets == assets
    assert contents(again.train)["007"] == ([known[1].tolist()], [1])
    assert contents(inference.load_clients(fewer, assets)) == contents(again.train)


def test_new_data_must_have_the_inputs_and_known_classes(patients, tmp_path):
    assets = load_patients(patients).assets
    renamed = [["incomes" if title == "income" else title for title in HEADER], *PATIENTS]
    with pytest.raises(UsageError, match=r"no column 'income'.*Did you mean 'incomes'"):
        inference.load_inputs(write(tmp_path / "new.csv", renamed), assets)
    new = write(tmp_path / "new.csv", [HEADER, *PATIENTS, [*PATIENTS[0][:-1], "welll"]])
    with pytest.raises(UsageError, match=r"row 10, column 'outcome'.*Did you mean 'well'"):
        inference.load_clients(new, assets)
    assert load_patients(new, assets=assets, num_classes=3).task.num_outputs == 3


def test_a_resumed_run_splits_a_regression_as_the_first_did():
    frame = one_client(a=np.arange(200), label=1e9 + np.random.default_rng(0).random(200) * 99)
    first = federated_data(frame)
    assert contents(federated_data(frame, assets=first.assets).test) == contents(first.test)


def test_missing_codes_apply_everywhere_or_to_one_column():
    frame = one_client(a=[0, 2, 4, -9], b=[0, 2, 4, -9], c=["x", "-9", "y", "x"], label=[0, 1] * 2)
    x, _ = pooled(load(frame, missing_values=["-9", "b=0"]).train)
    a = np.array([-2, 0, 2, 0]) / np.std([0, 2, 4])
    b, c = [[0, -1, 1, 0], [1, 0, 0, 1]], [[1, 0, 0, 1], [0, 0, 1, 0], [0, 1, 0, 0]]
    np.testing.assert_allclose(x.T, [a, [0, 0, 0, 1], *b, *c], atol=1e-6)


def test_codes_are_categories_when_declared(tmp_path, warnings_logged):
    path = write(tmp_path / "t.csv", "client,zip,label\na,01234,0\na,99999,1\na,1234,0\n")
    assert load(path).task.input_shape == (1,)
    assert "row 2, column 'zip': '01234' is read as a number" in warnings_logged()
    assert load(path, categorical_columns="zip").task.input_shape == (3,)


def test_a_forgotten_identifier_is_no_input(warnings_logged):
    data = load(one_client(patient_id=[1, 2, 3, 4], a=[5, 1, 1, 7], label=[0, 0, 1, 1]))
    assert data.task.input_shape == (1,)
    assert "'patient_id' identifies each row" in warnings_logged()


def test_rows_with_no_label_are_left_out_with_a_warning(tmp_path, warnings_logged):
    data = load(write(tmp_path / "t.csv", "client,a,label\nc,1,0\nc,2,\nc,3,1\nc,4,NA\n"))
    assert contents(data.train) == {"c": ([[-1], [1]], [0, 1])}
    assert "row 3, column 'label': left out 2 row(s)" in warnings_logged()


@pytest.mark.parametrize(
    ("labels", "flags", "names", "expected"),
    [
        (["b", "a", "B", "c"], {}, ("a", "B", "c"), [1, 0, 1, 2]),
        (["<=50K", ">50K.", "<=50K.", ">50K"], {}, ("<=50K", ">50K"), [0, 1, 0, 1]),
        ([10, 2, -1, 2], {}, ("-1", "2", "10"), [2, 1, 0, 1]),
        (["Yes", "No", "TRUE", "No"], {}, ("No", "Yes"), [1, 0, 1, 0]),
        ([0, 3, 1, 0], {"num_classes": 5}, tuple("01234"), [0, 3, 1, 0]),
        ([0, 3, 1, 0], {"positive_above": 0}, ("no", "yes"), [0, 1, 1, 0]),
        ([0, 1, 1, 0], {"positive_labels": "0"}, ("no", "yes"), [1, 0, 0, 1]),
        (["ok", "Bad", "worse", "ok"], {"positive_labels": "bad,WORSE"}, None, [0, 1, 1, 0]),
    ],
)
def test_class_labels(labels, flags, names, expected):
    data = load(one_client(a=range(4), label=labels), **flags)
    assert data.task.kind == "classification"
    assert data.task.class_names == (names or ("no", "yes"))
    assert pooled(data.train)[1].tolist() == expected


def test_a_regression_label_comes_back_in_its_own_units():
    prices = [[1500.5], [20.0], [310.25], [99.0]]
    frame = one_client(a=range(4), label=np.ravel(prices))
    data = load(frame)
    assert (data.task.kind, data.task.num_outputs) == ("regression", 1)
    y = pooled(data.train)[1]
    np.testing.assert_allclose(inference.labels_of(data.assets).unscaled(y), prices, rtol=1e-5)
    assert pooled(load(frame, standardize_label=False).train)[1].tolist() == prices


def test_tags_in_a_column():
    frame = one_client(a=range(3), label=["cat|dog", "Dog", ""])
    data = load(frame, label_column="label", label_type="multilabel")
    assert data.task.class_names == ("dog", "cat")
    assert pooled(data.train)[1].tolist() == [[1, 1], [1, 0], [0, 0]]


@pytest.mark.parametrize(
    ("columns", "flags", "message"),
    [
        ({"label": range(40)}, {}, "could be classes or an amount"),
        ({"label": 1}, {}, "every example has this one label"),
        ({"label": [0, 1] * 19 + [1, "O"]}, {}, "row 40, column 'label': 'O' is not a number"),
        ({"label": ["a", "b"] * 20}, {"num_classes": 3}, "--num_classes=3, but 'label'"),
        ({"label": ["ill", "ok"] * 20}, {"positive_labels": "il"}, "Did you mean 'ill'"),
        ({}, {"positive_above": 5}, "makes every label"),
        ({"name": [f"person {i}x" for i in range(40)]}, {}, "names or free text"),
        ({"weight": [f"{i} kg" for i in range(40)]}, {}, "numbers with units"),
        ({}, {"drop_columns": "a"}, "no input column left"),
        ({}, {"drop_columns": "lable"}, "--drop_columns asks for. Did you mean 'label'"),
        ({}, {"client_colum": "a"}, "Did you mean client_column"),
    ],
)
def test_a_column_that_cannot_be_used_is_explained(columns, flags, message):
    with pytest.raises(UsageError, match=message):
        load(one_client(**{"a": range(40), "label": [0, 1] * 20, **columns}), **flags)


def test_the_fingerprint_follows_content_not_path_or_encoding(patients, tmp_path):
    text = patients.read_text(encoding="utf-8")
    moved = write(tmp_path / "moved.csv", text.replace("\n", "\r\n").encode("utf-16"))
    edited = write(tmp_path / "edited.csv", text.replace("63", "64"))
    first, second, third = (load_patients(path).fingerprint for path in (patients, moved, edited))
    assert first == second != third
