"""From raw files to predictions, with the commands alone."""

import csv
import io
import json

import numpy as np
import pytest

from tests.data.writers import write, write_image
from tests.support import read_results, run_cli

pytestmark = pytest.mark.usefixtures("backend")


def train(folder, *flags, name="run"):
    run_cli("train", f"--root_output_dir={folder}", f"--exp_name={name}", *flags)
    return folder / name


def predictions(run, file):
    return list(csv.DictReader(io.StringIO(run_cli("predict", run, file).stdout)))


def scores(run, *arguments):
    return json.loads(run_cli("evaluate", run, *arguments, "--json").stdout)


def last(run, column):
    return float(read_results(run)[-1][column])


@pytest.mark.slow
def test_the_heart_table(shared_data, tmp_path):
    table = shared_data / "heart_disease_uci.csv"
    flags = (
        f"--data={table} --client_column=dataset_location --label_column=heart_disease_status "
        "--drop_columns=id --model=linear --clients_per_round=4 --client_batch_size=20 "
        "--client_learning_rate=0.1 --total_rounds=30 --rounds_per_eval=30"
    ).split()
    runs = [train(tmp_path, *flags, f"--seed={seed}", name=f"seed{seed}") for seed in range(5)]
    assert np.mean([last(run, "eval/accuracy") for run in runs]) >= 0.53

    rows = predictions(runs[0], table)
    assert [row["id"] for row in rows] == [str(number) for number in range(1, 921)]
    truth = [row["heart_disease_status"] for row in rows]
    right = [row["prediction"] == label for row, label in zip(rows, truth, strict=True)]
    shares = [float(row[f"probability_{label}"]) for row, label in zip(rows, truth, strict=True)]
    evaluated = scores(runs[0], table)
    assert np.mean(right) == pytest.approx(evaluated["accuracy"], abs=1e-6)
    assert -np.log(shares).mean() == pytest.approx(evaluated["loss"], abs=1e-5)
    assert scores(runs[0])["accuracy"] == last(runs[0], "eval/accuracy")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags", "least"),
    [
        ("mnist", "--model=linear --total_rounds=3", 0.75),
        ("leaf_synthetic", "--model=linear --total_rounds=20 --rounds_per_eval=20", 0.4),
        ("shakespeare", "--total_rounds=1 --clients_per_round=2 --num_eval_clients=5", 0.05),
    ],
)
def test_the_other_real_sets_train(name, flags, least, shared_data, tmp_path):
    run = train(tmp_path, f"--data={shared_data / name}", *flags.split())
    assert last(run, "eval/accuracy") > least
    assert last(run, "eval/loss") < float(read_results(run)[0]["eval/loss"])


def test_a_regression_predicts_in_the_labels_units(tmp_path):
    rng = np.random.default_rng(0)
    rows = [
        ["ab"[i % 2], area, town, 1000 * area + (50_000.5 if town == "Oslo" else 0.5)]
        for i, (area, town) in enumerate(
            zip(rng.integers(30, 200, 100), rng.choice(["Oslo", "Bergen"], 100), strict=True)
        )
    ]
    table = write(tmp_path / "homes.csv", [["client", "area", "town", "price"], *rows])
    run = train(tmp_path, f"--data={table}", "--label_column=price", "--model=linear")
    table.unlink()
    new = write(tmp_path / "new.csv", "ref;Town;Area\n007;OSLO;100,5\n=A1;bergen;50\n")
    found = predictions(run, new)
    assert [row["ref"] for row in found] == ["007", "'=A1"]
    assert [float(row["prediction"]) for row in found] == pytest.approx([150_500, 50_000], rel=0.01)


def test_images_are_predicted_by_name(tmp_path):
    rng = np.random.default_rng(0)
    for number in range(40):
        pixels = rng.integers(50, size=(4, 4), dtype=np.uint8)
        pixels[number % 2 * 3] += 200
        side = ("top", "bottom")[number % 2]
        write_image(tmp_path / f"photos/phone{number // 20}/{side}/{number}.png", pixels)
    run = train(tmp_path, f"--data={tmp_path / 'photos'}", "--model=linear", "--total_rounds=30")
    found = predictions(run, tmp_path / "photos/phone0/top")
    assert [row["prediction"] for row in found] == ["top"] * 10
    assert found[0]["file"].endswith("top/0.png")
