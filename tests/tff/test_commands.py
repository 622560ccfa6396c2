"""Data, models, hooks and the other commands, on this environment's older libraries."""

import collections
import csv
import io
import re

import numpy as np
import pytest

import fedtrain
from fedtrain.checkpoint.reading import load_checkpoint
from fedtrain.data.clients import Task
from fedtrain.models.model_fn import ModelFn
from tests.support import REPO, read_results, run_cli
from tests.tff.checks import assert_same_bits


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    """A finished run, and its test data as a file."""
    from sklearn.datasets import load_digits

    root = tmp_path_factory.mktemp("digits")
    x, y = load_digits(return_X_y=True)
    x = (x / 16).astype("float32")
    np.savez(root / "train.npz", x=x[:1500], y=y[:1500])
    np.savez(root / "test.npz", x=x[1500:], y=y[1500:])
    run_cli(
        *("train", "--engine=tff", f"--root_output_dir={root}", "--exp_name=run"),
        *(f"--data={root / 'train.npz'}", f"--test_data={root / 'test.npz'}"),
        *("--validation_fraction=0.1", "--best_metric=accuracy", "--client_learning_rate=0.3"),
        *("--total_rounds=6", "--rounds_per_eval=3"),
    )
    run_cli("resume", root / "run", "--total_rounds=9")
    return root / "run", x[1500:], y[1500:]


def test_it_learns_and_plain_keras_agrees_with_its_evaluation(digits):
    import keras

    run, x, y = digits
    last = read_results(run)[-1]
    outputs = keras.models.load_model(run / "model.keras")(x).numpy()
    assert last["round"] == "9" and float(last["eval/accuracy"]) > 0.75
    assert float(last["eval/accuracy"]) == pytest.approx(np.mean(outputs.argmax(axis=1) == y))
    loss = -np.log(outputs[np.arange(len(y)), y]).mean()
    assert float(last["eval/loss"]) == pytest.approx(loss, rel=1e-4)
    assert list(run.glob("tensorboard/events*"))


def test_evaluate_predict_and_export_agree(digits, tmp_path):
    import tensorflow as tf

    run, x, y = digits
    accuracy = float(read_results(run)[-1]["eval/accuracy"])
    assert f"{accuracy:.3f}"[:4] in run_cli("evaluate", run).stdout
    rows = csv.DictReader(io.StringIO(run_cli("predict", run, run.parent / "test.npz").stdout))
    predicted = np.array([int(row["prediction"]) for row in rows])
    assert np.mean(predicted == y) == pytest.approx(accuracy)

    run_cli("export", run, f"--output={tmp_path / 'saved'}")
    serve = tf.saved_model.load(tmp_path / "saved").signatures["serving_default"]
    (outputs,) = serve(tf.constant(x)).values()
    np.testing.assert_array_equal(outputs.numpy().argmax(axis=1), predicted)


def test_status_verify_and_report(digits):
    run = digits[0]
    assert "finished" in run_cli("status", run).stdout
    assert "ckpt_000009" in run_cli("verify", run).stdout
    run_cli("report", run)
    assert 'src="data:image/svg+xml' in (run / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("name", "task", "size"),
    [
        ("2nn", Task("classification", (28, 28, 1), "float32", 10), 199_210),
        ("cnn", Task("classification", (28, 28, 1), "float32", 10), 1_663_370),
        ("cnn_dropout", Task("classification", (28, 28, 1), "float32", 62), 1_206_590),
        ("autoencoder", Task("reconstruction", (784,), "float32", 784), 2_837_314),
        ("char_lstm", Task("next_token", (80,), "int32", 90), 820_522),
        ("word_lstm", Task("next_token", (20,), "int32", 10_004), 4_050_748),
        ("resnet18_gn", Task("classification", (24, 24, 3), "float32", 100), 11_227_812),
    ],
)
def test_the_built_in_models_have_their_sizes(name, task, size):
    assert ModelFn(name, task)().count_params() == size


def test_client_data_trains_as_the_same_arrays_do(tff, tmp_path):
    rng = np.random.default_rng(0)
    arrays = {
        writer: collections.OrderedDict(
            pixels=rng.random((size, 28, 28), "float32"),
            label=rng.integers(3, size=size, dtype="int32"),
        )
        for writer, size in (("a", 30), ("b", 12), ("c", 21))
    }
    client_data = tff.simulation.datasets.TestClientData(arrays)
    pairs = {writer: (own["pixels"][..., None], own["label"]) for writer, own in arrays.items()}

    flags = {"engine": "tff", "model": "linear", "total_rounds": 2, "root_output_dir": tmp_path}
    first, second = (
        fedtrain.train(data=data, test_data=data, exp_name=name, **flags)
        for name, data in (("client_data", client_data), ("arrays", pairs))
    )
    assert_same_bits(first.model, second.model)
    assert read_results(tmp_path / "client_data") == read_results(tmp_path / "arrays")


def test_an_lstm_learns_from_client_data_of_text(tff, tmp_path):
    snippets = {role: {"snippets": [f"{role} speaks"] * 4} for role in ("king", "fool")}
    data = tff.simulation.datasets.TestClientData(snippets)
    flags = {"sequence_length": 16, "client_learning_rate": 1, "total_rounds": 3}
    fedtrain.train(engine="tff", data=data, test_data=data, root_output_dir=tmp_path, **flags)
    (run,) = tmp_path.iterdir()
    rows = read_results(run)
    assert load_checkpoint(run).config["model"] == "char_lstm"
    assert float(rows[3]["eval/loss"]) < float(rows[0]["eval/loss"])
    # Each client takes one step, so a round's training loss is that of the model before it.
    assert float(rows[3]["train/loss"]) == pytest.approx(float(rows[2]["eval/loss"]), rel=1e-4)


def test_the_manuals_examples_for_this_environment_run(tmp_path, monkeypatch):
    page = (REPO / "docs/tff.md").read_text(encoding="utf-8")
    blocks = re.findall(r"^<!-- test-tff -->\n+```python\n(.*?)^```", page, re.M | re.S)
    monkeypatch.chdir(tmp_path)
    exec(compile("".join(blocks), "tff.md", "exec"), {})
    assert {len(read_results(run)) for run in tmp_path.glob("runs/*")} == {4}
