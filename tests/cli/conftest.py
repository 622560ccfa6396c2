import csv

import numpy as np
import pytest

from tests.support import run_cli


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(scope="session")
def patients(tmp_path_factory):
    """A table of three sites, with ids like 007, a category, a class and a number to predict."""
    rng = np.random.default_rng(0)
    path = tmp_path_factory.mktemp("table") / "patients.csv"
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "site", "age", "smokes", "outcome", "cost"])
        for number in range(150):
            age, smokes = int(rng.integers(20, 80)), rng.choice(["never", "daily"])
            risk = (age - 55) / 10 + (smokes == "daily") + rng.normal(0, 0.5)
            outcome = "ill" if risk > 0 else "well"
            writer.writerow([f"{number:03d}", "abc"[number % 3], age, smokes, outcome, 100.5 * age])
    return path


@pytest.fixture(scope="session")
def study_flags(patients):
    return [
        *(f"--data={patients}", "--client_column=site", "--label_column=outcome"),
        *("--drop_columns=id,cost", "--model=linear", "--validation_fraction=0.2"),
        *("--server_optimizer=adam", "--server_learning_rate=0.5", "--server_adam_beta_2=0.95"),
        *("--best_metric=loss", "--rounds_per_checkpoint=4", "--total_rounds=12"),
    ]


@pytest.fixture(scope="session")
def study(backend, study_flags, tmp_path_factory):
    """A finished run on that table. Copy it before changing it."""
    root = tmp_path_factory.mktemp("study")
    run_cli("train", *study_flags, f"--root_output_dir={root}", "--exp_name=study")
    return root / "study"
