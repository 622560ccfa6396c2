"""`export`, `evaluate` and `predict`, against plain Keras, NumPy and results.csv."""

import csv
import io
import json
import shutil

import numpy as np
import pytest

from fedtrain.checkpoint.reading import load_checkpoint
from tests.support import read_results, run_cli, snapshot

pytestmark = pytest.mark.usefixtures("tensorflow", "here")


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text)))


def scores(*arguments):
    return json.loads(run_cli("evaluate", *arguments, "--json").stdout)


def best_round(study):
    return int(np.argmin([float(row["validation/loss"]) for row in read_results(study)]))


def test_evaluate_gives_what_training_recorded(study):
    rows, best = read_results(study), best_round(study)
    assert best % 4, "the best round should be one that has no checkpoint of its own"
    for choice, round_num in (("latest", 12), ("4", 4), ("best", best)):
        found = scores(study, f"--round={choice}")
        assert (found["round"], found["loss"]) == (round_num, float(rows[round_num]["eval/loss"]))
    assert scores(study, "--split=validation")["loss"] == float(rows[-1]["validation/loss"])


def test_predict_agrees_with_evaluate_on_raw_rows(study, patients):
    before = snapshot(study)
    rows = rows_of(run_cli("predict", study, patients).stdout)
    assert [row["id"] for row in rows] == [f"{number:03d}" for number in range(150)]
    surprise = [-np.log(float(row[f"probability_{row['outcome']}"])) for row in rows]
    found = scores(study, patients)
    assert found["loss"] == pytest.approx(np.mean(surprise), rel=1e-4)
    assert found["accuracy"] > 0.8

    by_site = rows_of(run_cli("evaluate", study, f"--data={patients}", "--per_client").stdout)
    assert [site["client_id"] for site in by_site] == ["a", "b", "c"]
    for site in by_site:
        right = [
            row["prediction"] == row["outcome"] for row in rows if row["site"] == site["client_id"]
        ]
        assert float(site["accuracy"]) == pytest.approx(np.mean(right))
    assert snapshot(study) == before


def test_predict_needs_no_label_and_keeps_text_as_text(study, here):
    (here / "new.csv").write_text("smokes,age,id\ndaily,79,=1+1\nnever,21,007\nweekly,30,x\n")
    outcome = run_cli("predict", study, "new.csv")
    found = [(row["id"], row["prediction"]) for row in rows_of(outcome.stdout)]
    assert found == [("'=1+1", "ill"), ("007", "well"), ("x", "well")]
    assert "weekly" in outcome.stderr


def test_logits_between_0_and_1_are_not_taken_for_probabilities(study_flags, patients, here):
    (here / "flat.py").write_text(
        "import keras\n"
        "def net():\n"
        "    bias = keras.initializers.Constant([0.25, 0.75])\n"
        "    model = keras.Sequential([keras.layers.Dense(2, None, True, 'zeros', bias)])\n"
        "    model.compile(loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True))\n"
        "    return model\n"
    )
    run_cli("train", *study_flags, "--model=flat.py:net", "--total_rounds=0", "--exp_name=flat")
    row = rows_of(run_cli("predict", "runs/flat", patients).stdout)[0]
    assert float(row["probability_well"]) == pytest.approx(1 / (1 + np.exp(-0.5)))


@pytest.mark.parametrize("choice", ["latest", "4"])
def test_an_exported_keras_file_holds_that_rounds_weights(study, choice):
    import keras

    run_cli("export", study, f"--round={choice}", "--output=out/net.keras")
    saved = load_checkpoint(study, 4 if choice == "4" else None)
    found = keras.models.load_model("out/net.keras").get_weights()
    for array, expected in zip(found, saved.state.model.trainable.values(), strict=True):
        np.testing.assert_array_equal(array, expected)
    with open("out/net.preprocessing.json") as file:
        assert json.load(file)["labels"]["names"] == ["ill", "well"]


def test_the_best_model_exports_as_a_saved_model_that_computes_the_same(study, here, tensorflow):
    run = shutil.copytree(study, here / "run")
    path = run_cli("export", run, "--round=best", "--format=saved_model").stdout.strip()
    assert path == f"{run}/exports/round_{best_round(study)}"

    kernel, bias = load_checkpoint(run).hook_results["best_model"]["trainable"].values()
    x = np.random.default_rng(0).normal(size=(5, len(kernel))).astype("float32")
    odds = np.exp(x @ kernel + bias)
    loaded = tensorflow.saved_model.load(path)
    np.testing.assert_allclose(loaded.serve(x), odds / odds.sum(axis=1, keepdims=True), atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["export", "--round=5"], "It has rounds 0, 4, 8, 12"),
        (["export", "--round=last"], "latest, best"),
        (["export", "--output=mine.keras"], "--overwrite"),
        (["export", "--output=papers", "--overwrite"], "is no such model"),
        (["export", "--output=net.h5"], "End it in .keras"),
        (["export", "--output=net", "--format=keras"], "must end in .keras"),
        (["export", "--output=net.keras", "--model=2nn"], "is not the model that"),
        (["predict"], "FILE is missing"),
        (["predict", "missing.csv"], "missing.csv"),
        (["predict", "ageless.csv"], "age"),
        (["evaluate", "unlabelled.csv"], "outcome"),
        (["evaluate", "fewer.csv", "--split=test"], "not the data that the run was trained on"),
    ],
)
def test_a_mistake_is_explained_and_writes_nothing(study, patients, here, arguments, message):
    (here / "papers").mkdir()
    for name, text in {
        "mine.keras": "precious",
        "papers/draft.txt": "precious",
        "ageless.csv": "id,smokes\n1,daily\n",
        "unlabelled.csv": "age,smokes\n50,daily\n",
        "fewer.csv": "".join(patients.read_text().splitlines(True)[:-1]),
    }.items():
        (here / name).write_text(text)
    before = snapshot(here)
    outcome = run_cli(arguments[0], study, *arguments[1:], status=2)
    assert message in outcome.stderr.partition("error: ")[2]
    assert (outcome.stdout, snapshot(here)) == ("", before)
