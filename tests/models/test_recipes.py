"""Each recipe runs, on a little made-up data of its task's kind, and leaves a usable model."""

import csv
import io
import json
import re

import numpy as np
import pytest

from fedtrain.assembly import config
from fedtrain.cli import flags
from tests.support import REPO, read_results, run_cli

RECIPES = REPO / "experiments" / "recipes"


def pictures(shape):
    def write(folder):
        rng = np.random.default_rng(0)
        y = np.arange(20) % 2
        x = rng.integers(100, size=(20, *shape)) + 100 * y.reshape(-1, 1, 1, 1)
        np.savez(folder / "data.npz", x=x.astype("uint8"), y=y, client=np.arange(20) // 10)
        return folder / "data.npz"

    return write


def posts(folder):
    texts = [("how do i sort a list", "python|list"), ("why is my join slow", "sql")]
    with (folder / "data.jsonl").open("w") as file:
        for number in range(20):
            text, tags = texts[number % 2]
            print(json.dumps({"client": number // 10, "text": text, "tags": tags}), file=file)
    return folder / "data.jsonl"


# Some of the paper's rates overshoot on twenty tiny examples.
TASKS = {
    "cifar100_resnet": (pictures((8, 8, 3)), ["--client_learning_rate=0.001"]),
    "emnist_autoencoder": (pictures((8, 8, 1)), ["--client_learning_rate=0.1"]),
    "emnist_characters": (pictures((8, 8, 1)), []),
    "shakespeare_characters": (posts, ["--sequence_length=24"]),
    "stackoverflow_words": (posts, ["--sequence_length=8"]),
    "stackoverflow_tags": (
        posts,
        ["--label_column=tags", "--text_column=text", "--client_learning_rate=0.1"],
    ),
}


@pytest.mark.parametrize("name", TASKS)
def test_a_task_trains_and_predicts(name, tensorflow, tmp_path):
    import keras

    write, more = TASKS[name]
    data, run = write(tmp_path), tmp_path / name
    run_cli(
        *("train", f"--flagfile={RECIPES / name}.flags", f"--root_output_dir={tmp_path}"),
        *(f"--data={data}", "--clients_per_round=2", "--total_rounds=2", "--rounds_per_eval=2"),
        *more,
    )
    rows = read_results(run)
    assert float(rows[-1]["eval/loss"]) < float(rows[0]["eval/loss"])
    if name.endswith("words") or name.startswith("shakespeare"):
        for split in ("train", "eval"):
            expected = np.exp(float(rows[-1][f"{split}/loss"]))
            assert float(rows[-1][f"{split}/perplexity"]) == pytest.approx(expected, rel=0.02)
    assert keras.models.load_model(run / "model.keras").loss is not None
    predicted = list(csv.DictReader(io.StringIO(run_cli("predict", run, data).stdout)))
    assert len(predicted) == 20
    assert {"prediction", "mean_squared_error"} & predicted[0].keys()


@pytest.mark.parametrize("name", TASKS)
def test_the_other_optimizers_that_a_recipe_lists_are_valid_flags(name):
    from fedtrain.optimizers.catalog import build_optimizer

    path = RECIPES / f"{name}.flags"
    groups = re.findall(r"^#   (--.*)", path.read_text().replace("\n#       ", " "), re.M)
    assert len(groups) == 4
    for group in groups:
        given = flags.parse([f"--flagfile={path}", *group.split()], *config.SETTINGS).given
        training = config.Config.from_flags(given).training
        build_optimizer("server", training.server_optimizer, training.arguments("server"))


@pytest.mark.parametrize("partition", ["iid", "shards"])
def test_the_mnist_recipes_are_mcmahans_setting(partition):
    path = RECIPES / f"mnist_2nn_{partition}.flags"
    values = config.Config.from_flags(flags.parse([f"--flagfile={path}"], *config.SETTINGS).given)
    expected = {"partition": partition, "model": "2nn", "num_clients": 100, "clients_per_round": 10}
    expected |= {"client_epochs_per_round": 1, "client_batch_size": 10, "client_learning_rate": 0.1}
    assert expected.items() <= values.values().items()


def test_the_iid_recipe_reaches_97_percent_within_the_papers_rounds(
    shared_data, tensorflow, tmp_path
):
    run_cli(
        *("train", f"--flagfile={RECIPES}/mnist_2nn_iid.flags", f"--root_output_dir={tmp_path}"),
        *(f"--data={shared_data}/mnist", "--best_metric=accuracy", "--stop_at=0.97"),
    )
    last = read_results(tmp_path / "mnist_2nn_iid")[-1]
    assert float(last["eval/accuracy"]) >= 0.97
    assert int(last["round"]) <= 87
