"""The manual's NumPy program gets from an export's JSON what fedtrain gets from its own code."""

import csv
import functools
import io
import json
import re
import types

import numpy as np
import pytest
from PIL import Image

from fedtrain.data import inference
from fedtrain.data.clients import map_examples
from fedtrain.data.description import describe_encoding
from fedtrain.data.loading import federated_data
from fedtrain.data.signature import Input, Output, Signature
from tests.data import test_signatures as nested
from tests.data.writers import write, write_image
from tests.support import REPO, run_cli

MANUAL = (REPO / "docs/exports.md").read_text(encoding="utf-8")
PROGRAM = re.search(r"^# exported.py\n(.*?)^```", MANUAL, re.M | re.S)[1]
exported = types.ModuleType("exported")
exec(PROGRAM, vars(exported))

RNG = np.random.default_rng(0)
PIXELS = RNG.integers(256, size=(12, 6, 6, 3), dtype=np.uint8)
CLASSES = np.arange(12) % 3
TEXTS = ["It\u2019s a Cafe\u0301\u2026 isn't it?", "STRA\u1e9eE  a b", "b", "a " * 30 + "z"] * 3
TABLE = {
    "age": ["63", "41.5", "", "-9", "NA", "1e1", "-", "70", "0", "52", "45", "33"],
    "smoker": ["yes", "No", "TRUE", "n", "?", "1"] * 2,
    "pain": ["Dull.", " dull", "sharp \u2013 hot", "\uff33harp - hot", "none", "n/a"] * 2,
    "ward": ["2", "2.0", "007", "7", "-9.0", "1.50"] * 2,
}
TABLE_FLAGS = {"missing_values": "-9", "categorical_columns": "ward"}
GRADES = {**TABLE, "label": ["Mild", "severe.", "none"] * 4}
AMOUNTS = {**TABLE, "label": [str(1000 + 12.5 * row) for row in range(12)]}
NUMBERS = {"x": RNG.normal(size=(12, 4))}
SHORT = {"sequence_length": 5, "vocabulary_size": 6}

# Each case is a format, its columns or arrays, and the flags.
CASES = {
    "table": ("csv", GRADES, TABLE_FLAGS),
    "yes or no": ("csv", {**TABLE, "label": ["Yes", "no", "TRUE"] * 4}, TABLE_FLAGS),
    "positive labels": ("csv", GRADES, {"positive_labels": "mild,severe"}),
    "positive above": ("csv", AMOUNTS, {"positive_above": 1050}),
    "regression": ("csv", AMOUNTS, TABLE_FLAGS),
    "one id": ("csv", {"ward": TABLE["ward"], "label": CLASSES}, {"embedding_columns": "ward"}),
    "ids": ("csv", GRADES, {"embedding_columns": "ward,pain", "class_weight": "balanced"}),
    "label columns": ("csv", {**AMOUNTS, "ill": ["yes", "no"] * 6}, {"label_column": "ill,label"}),
    "weights": ("npz", {**NUMBERS, "y": CLASSES, "sample_weight": CLASSES + 1}, {}),
    "infinity": ("csv", {"a": ["1", "Infinity", "3"] * 4, "y": CLASSES}, {"missing_values": "inf"}),
    "tokens": ("csv", {"text": TEXTS, "label": CLASSES}, {"preprocessing": "tokens", **SHORT}),
    "table autoencoder": ("csv", TABLE, {"preprocessing": "reconstruction"}),
    "pixels": ("npz", {"x": PIXELS[..., 0], "y": CLASSES}, {}),
    "raw": ("npz", {"x": PIXELS, "y": CLASSES}, {"preprocessing": "raw"}),
    "crop": ("npz", {"x": PIXELS, "y": CLASSES}, {"preprocessing": "crop", "crop_size": 3}),
    "inverted": (
        "npz",
        {"pixels": RNG.random((12, 28, 28, 1))},
        {"preprocessing": "reconstruction"},
    ),
    "two inputs": ("npz", {"scan": PIXELS, "age": RNG.random(12), "y": CLASSES}, {}),
    "one-hot": ("npz", {**NUMBERS, "y": np.eye(3)[CLASSES]}, {}),
    "several amounts": ("npz", {**NUMBERS, "y": RNG.normal(size=(12, 2))}, {}),
    "several answers": ("npz", {**NUMBERS, "y": RNG.integers(2, size=(12, 3))}, {}),
    "token ids": ("npz", {key: RNG.integers(1, 9, (12, 4)) for key in "xy"}, {}),
    "image files": ("images", {"x": PIXELS}, {"image_size": 4}),
    "grey files": ("images", {"x": PIXELS[..., 0]}, {}),
    "characters": ("csv", {"text": TEXTS}, {"preprocessing": "characters", **SHORT}),
    "windows": ("npz", {"windows": ["abcabc", "cbacba"] * 6}, {"sequence_length": 5}),
    "words": ("csv", {"text": TEXTS}, {"preprocessing": "words", **SHORT}),
    "labelled text": ("csv", {"note": TEXTS, "label": CLASSES}, {"text_column": "note"}),
    "all words": (
        "csv",
        {"note": TEXTS, "label": CLASSES},
        {"text_column": "note", "vocabulary_size": 3, "count_unknown_words": True},
    ),
    "tags": (
        "npz",
        {"tokens": ["A b, c", "a b"] * 6, "title": ["c"] * 12, "tags": ["go| C", "c", "r"] * 4},
        {"num_tags": 2, "vocabulary_size": 3},
    ),
}


def write_case(name, folder):
    """Returns the path for fedtrain, the same data for the manual's program, and the flags."""
    kind, data, flags = CASES[name]
    flags = {**flags, "num_clients": 2, "test_fraction": 0}
    if kind == "csv":
        rows = [list(data), *zip(*data.values(), strict=True)]
        return write(folder / "a.csv", rows), data, flags
    if kind == "npz":
        np.savez(folder / "a.npz", **data)
        return folder / "a.npz", data, flags
    turned = Image.Exif()
    turned[0x0112] = 6
    images = list(data["x"])
    if images[0].ndim == 3:
        images[1] = np.dstack([images[1], images[2][..., 0]])  # Partly transparent.
    else:
        images[1] = images[1].astype(np.uint16) * 200
    files = [
        str(write_image(folder / f"a/class{row // 4}/{row}.png", image, exif=turned))
        for row, image in enumerate(images)
    ]
    return folder / "a", {"x": files, "label": [f"class{row // 4}" for row in range(12)]}, flags


def targets(encoding, data):
    """Follows the manual's table of labels."""
    label, outputs = encoding["label"], encoding["outputs"]
    if label["rule"] == "columns":
        columns = [[c["words"].get(v, v) for v in data[c["name"]]] for c in label["columns"]]
        values = np.array(columns, float).T
    else:
        values = data[label["column"]]
    if label["rule"] == "classes":
        return [label["classes"][exported.key_of(value, encoding)] for value in values]
    if label["rule"] == "tags":
        parts = [[p.strip().casefold() for p in v.split(label["separator"])] for v in values]
        return [[name in tags for name in outputs["names"]] for tags in parts]
    values = np.asarray(values, float)
    if label["rule"] == "above":
        return values > label["threshold"]
    if outputs["kind"] == "regression":
        return (values.reshape(len(values), -1) - outputs["mean"]) / outputs["deviation"]
    return values.argmax(1) if outputs["kind"] == "classification" and values.ndim > 1 else values


@pytest.mark.parametrize("name", CASES)
def test_inputs_and_targets(name, tmp_path):
    path, data, flags = write_case(name, tmp_path)
    assets = federated_data(path, **flags).assets
    written = json.loads(json.dumps(describe_encoding(assets, loss=None), allow_nan=False))
    encoding = written.pop("encoding")
    assert written == json.loads(json.dumps(assets))

    ours, theirs = inference.load_inputs(path, assets), exported.encode(encoding, data)
    for key, x in ours.x.items() if isinstance(ours.x, dict) else [(None, ours.x)]:
        found = theirs[key] if key else theirs
        assert (found.shape, found.dtype) == (x.shape, x.dtype)
        np.testing.assert_allclose(found, x, atol=1e-6)
    if encoding["label"]:
        np.testing.assert_allclose(np.asarray(targets(encoding, data), float), ours.y, atol=1e-6)
    keys = re.findall(r'"(\w+)":', json.dumps(without_data(encoding)))
    assert not [key for key in keys if f"`{key}`" not in MANUAL]


def without_data(value):
    if isinstance(value, list):
        return list(map(without_data, value))
    if not isinstance(value, dict):
        return value
    tables = ("words", "classes", "replacements", "key_replacements")
    return {key: None if key in tables else without_data(item) for key, item in value.items()}


@pytest.mark.parametrize("is_table", [True, False])
def test_nests_of_inputs_and_outputs(is_table):
    outputs = Output("kind", (0,), (3,), "one_hot"), Output("price", (1,), (1,), "distance")
    inputs = Input("ward", (1,), True), Input("age", (1,), False)
    signature = Signature(inputs, outputs, has_named_inputs=True)
    arrays = nested.X, nested.SERIES
    given = nested.TABLE if is_table else (arrays, (nested.CLASSES, nested.X))
    data = nested.load(given, signature)
    encoding = json.loads(json.dumps(describe_encoding(data.assets, loss=None)))["encoding"]
    x, y = data.train[0].load()
    found = exported.encode(encoding, given if is_table else {"x[0]": arrays[0], "x[1]": arrays[1]})
    map_examples(functools.partial(np.testing.assert_allclose, atol=1e-6), x, found)
    kind, price = exported.decode(encoding, y)
    np.testing.assert_array_equal(kind, nested.ONE_HOT)
    np.testing.assert_allclose(price, nested.TABLE[["price"]] if is_table else nested.X, atol=1e-5)
    keys = re.findall(r'"(\w+)":', json.dumps(without_data(encoding)))
    assert not [key for key in keys if f"`{key}`" not in MANUAL]


MODELS = """
import keras

def two_inputs():
    x = {"scan": keras.Input((6, 6, 3), name="scan"), "age": keras.Input((), name="age")}
    parts = [keras.layers.Flatten()(x["scan"]), keras.layers.Reshape((1,))(x["age"])]
    return keras.Model(x, keras.layers.Dense(3)(keras.layers.Concatenate()(parts)))

def net(width, activation=None):
    return lambda: keras.Sequential([keras.layers.Dense(width, activation)])

one_logit, one_share, logits = net(1), net(1, "sigmoid"), net(3)

def tokens():
    return keras.Sequential([keras.layers.Embedding(99, 4), keras.layers.Dense(10)])
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "model"),
    [
        *[(name, "linear") for name in ("table", "regression", "pixels", "image files", "crop")],
        *[(name, "linear") for name in ("several amounts", "labelled text", "tags")],
        ("inverted", "autoencoder"),
        ("two inputs", "models.py:two_inputs"),
        ("yes or no", "models.py:one_logit"),
        ("positive above", "models.py:one_share"),
        ("several answers", "models.py:logits"),
        ("words", "models.py:tokens"),
        ("characters", "models.py:tokens"),
    ],
)
def test_predictions(name, model, tmp_path, monkeypatch, keras):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "models.py", MODELS)
    path, data, flags = write_case(name, tmp_path)
    # Random weights tell one encoding from another as well as trained ones do.
    flags = {**flags, "data": path, "model": model, "total_rounds": 0, "exp_name": "run"}
    run_cli("train", *(f"--{key}={value}" for key, value in flags.items()))
    run_cli("export", "runs/run", "--output=net.keras")
    rows = list(csv.DictReader(io.StringIO(run_cli("predict", "runs/run", path).stdout)))

    encoding = json.loads((tmp_path / "net.preprocessing.json").read_text())["encoding"]
    x, outputs = exported.encode(encoding, data), encoding["outputs"]
    assert outputs.get("from_logits", False) == model.endswith(
        ("inputs", "logit", "logits", "tokens")
    )
    y = exported.decode(encoding, keras.models.load_model("net.keras").predict_on_batch(x))
    if outputs["kind"] == "reconstruction":
        columns, y = ["mean_squared_error"], np.square(y - x).mean(axis=1, keepdims=True)
    elif outputs["kind"] == "regression":
        columns = [column for column in rows[0] if column.startswith("prediction")]
    elif outputs["kind"] == "next_token":
        end = outputs["names"].index("<end>")
        last = [max([0, *np.flatnonzero((row != 0) & (row != end))]) for row in x]
        y = y[np.arange(len(x)), last]
        names = [outputs["names"][best] for best in y.argmax(axis=1)]
        assert [row["prediction"].removeprefix("'") for row in rows] == [
            name.removeprefix("'") for name in names
        ]
        columns, y = ["probability"], y.max(axis=1, keepdims=True)
    else:
        columns = [f"probability_{name}" for name in outputs["names"]]
    predicted = [[float(row[column]) for column in columns] for row in rows]
    np.testing.assert_allclose(y, predicted, rtol=1e-5, atol=1e-6)
