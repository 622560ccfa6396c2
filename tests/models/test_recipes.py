"""Each recipe runs, on a little made-up data of its task's kind, and leaves a usable model."""

import csv
import io
import json
import os
import re
import signal

import numpy as np
import pytest

from fedtrain.assembly import config
from fedtrain.checkpoint.reading import load_checkpoint
from fedtrain.cli import flags
from tests.algorithms.problem import bits
from tests.support import REPO, read_results, run_cli, start_cli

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


@pytest.mark.slow
@pytest.mark.parametrize("name", TASKS)
def test_a_task_trains_and_predicts(name, backend, tmp_path):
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
        # Training's loss counts padding too. test_paper_arithmetic.py has both of its values.
        expected = np.exp(float(rows[-1]["eval/loss"]))
        assert float(rows[-1]["eval/perplexity"]) == pytest.approx(expected, rel=0.02)
    model = keras.models.load_model(run / "model.keras")
    assert model.loss is not None
    if name == "cifar100_resnet":
        assert {layer.groups for layer in model.layers if "_norm" in layer.name} == {2}
    if name == "stackoverflow_tags":
        assert load_checkpoint(run).assets["inputs"]["encoder"] == "bag_of_all_words"
    predicted = list(csv.DictReader(io.StringIO(run_cli("predict", run, data).stdout)))
    assert len(predicted) == 20
    assert {"prediction", "mean_squared_error"} & predicted[0].keys()


@pytest.mark.parametrize("name", TASKS)
def test_the_other_optimizers_that_a_recipe_lists_are_valid_flags(name):
    path = RECIPES / f"{name}.flags"
    groups = re.findall(r"^#   (--.*)", path.read_text().replace("\n#       ", " "), re.M)
    assert len(groups) == 4
    for group in groups:
        given = flags.parse([f"--flagfile={path}", *group.split()], *config.SECTIONS).given
        method = config.Config.from_flags(given).method
        chosen = type(method.server_optimizer).__name__.lower()
        assert chosen == given.get("server_optimizer", "sgd")
        assert method.server.rate(1) == given["server_learning_rate"]
        assert chosen != "adagrad" or method.server_optimizer.epsilon_outside_root


@pytest.mark.slow
@pytest.mark.parametrize(("partition", "most_labels"), [("iid", 10), ("shards", 2)])
def test_an_mnist_recipe_runs_mcmahans_setting(partition, most_labels, backend, tmp_path):
    """100 clients of equal size, a tenth of them a round, one epoch, and the 2NN."""
    images = np.random.default_rng(0).integers(256, size=(3000, 28, 28), dtype=np.uint8)
    np.savez(tmp_path / "data.npz", x=images, y=np.arange(3000) % 10)
    run_cli(
        *("train", f"--flagfile={RECIPES}/mnist_2nn_{partition}.flags", "--total_rounds=1"),
        *(f"--root_output_dir={tmp_path}", "--exp_name=run", f"--data={tmp_path}/data.npz"),
        f"--test_data={tmp_path}/data.npz",
    )
    row = read_results(tmp_path / "run")[1]
    assert (row["train/num_finished"], row["train/num_examples"]) == ("10", "300")
    assert (int(row["train/bytes_up"]), row["train/client_learning_rate"]) == (
        10 * 4 * 199_210,
        "0.1",
    )
    saved = load_checkpoint(tmp_path / "run")
    assert saved.config["client_batch_size"] == 10
    labels_held = np.count_nonzero(saved.hook_results["label_mix"]["counts"], axis=1)
    assert (len(labels_held), labels_held.max()) == (100, most_labels)


def iid_command(shared_data, run):
    return (
        *("train", f"--flagfile={RECIPES}/mnist_2nn_iid.flags", f"--data={shared_data}/mnist"),
        *(f"--root_output_dir={run.parent}", f"--exp_name={run.name}"),
        *("--rounds_per_checkpoint=10", "--clients_per_block=10"),
        *("--best_metric=accuracy", "--stop_at=0.97"),
    )


@pytest.fixture(scope="module")
def iid_run(shared_data, backend, tmp_path_factory):
    run = tmp_path_factory.mktemp("iid") / "unbroken"
    run_cli(*iid_command(shared_data, run))
    return run


@pytest.mark.slow
def test_the_iid_recipe_reaches_97_percent_in_the_papers_rounds(iid_run):
    last = read_results(iid_run)[-1]
    assert float(last["eval/accuracy"]) >= 0.97
    assert int(last["round"]) <= 87


@pytest.mark.slow
@pytest.mark.tensorflow  # Recovery is the same on JAX, whose killed runs are in tests/gpu.
def test_it_gets_there_with_the_same_bits_through_a_kill_and_damage(iid_run, shared_data, tmp_path):
    killed = tmp_path / "killed"
    with start_cli(*iid_command(shared_data, killed)) as job:
        assert any("ckpt_000020" in line for line in job.stderr)
        job.kill()
    assert job.returncode == -signal.SIGKILL
    newest = max(killed.glob("ckpt_??????"))
    os.truncate(newest / "arrays.safetensors", 1000)
    log = run_cli(*iid_command(shared_data, killed)).stderr
    assert f"Deleted the corrupt checkpoint {newest}" in log
    assert read_results(killed) == read_results(iid_run)
    assert bits(load_checkpoint(killed).state) == bits(load_checkpoint(iid_run).state)


@pytest.mark.parametrize(
    ("name", "cell", "count"),
    [
        ("fashion_personalisation", r"algorithm=\w+,baseline=\w+,seed=\d", 5 * 2),
        ("mnist_attacks_and_defences", r"attack=\w+,aggregator=\w+,seed=0", 6 * 6),
    ],
)
def test_a_study_has_all_its_cells(name, cell, count, tmp_path):
    flagfile = f"--flagfile={RECIPES / name}.flags"
    listed = run_cli("sweep", flagfile, f"--root_output_dir={tmp_path}", "--list_cells").stdout
    assert len(set(re.findall(cell, listed))) == count
