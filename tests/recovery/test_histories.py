"""Whatever happens to a run, it ends equal to an unbroken one in every file."""

import random

import numpy as np
import pytest

from fedtrain.checkpoint.reading import load_checkpoint
from tests.recovery import histories, jobs, toy
from tests.recovery.forks import WarmParent
from tests.support import BACKEND, on_backend

SAVING = {"rounds_per_checkpoint": (0, 1, 2, 3), "keep_checkpoints": (2, 5), "keep_every": (0, 4)}
FEATURES = {
    "scaffold": ["--algorithm=scaffold", "--server_optimizer=adam", "--best_metric=accuracy"],
    "private": [
        *("--dp_noise_multiplier=0.1", "--quantization_bits=6"),
        *("--server_momentum=0.9", "--client_lr_schedule=cosine", "--client_lr_decay_steps=20"),
    ],
    "stopping": [
        *("--early_stopping_patience=2", "--early_stopping_min_delta=0.3", "--best_metric=loss"),
        *("--client_dropout_rate=0.3", "--model=noisy.py:build"),
    ],
}
NOISY = """
def build(spread=0.3):
    import keras

    class Noise(keras.layers.Layer):
        def call(self, x):
            return x + spread * keras.random.normal(keras.ops.shape(x))

        def compute_output_shape(self, shape):
            return shape

    layers = [keras.layers.Flatten(), Noise(), keras.layers.Dense(10)]
    return keras.Sequential(layers)
"""


def compare(start, tmp_path, seeds, total_rounds, **options):
    def finish(directory):
        directory.mkdir(exist_ok=True)
        job = start(directory, [f"--total_rounds={total_rounds}"], None)
        assert job.wait() == 0, job.log
        found = histories.contents(directory / "runs/run")
        for name in options["free_flags"]:  # The checkpoint has those of the job that saved it.
            found["settings"].pop(name, None)
        if load_checkpoint(directory / "runs/run").stopped:  # Likewise, since no later job saves.
            del found["settings"]["total_rounds"]
        return found

    unbroken = finish(tmp_path / "unbroken")
    for seed in seeds:
        (directory := tmp_path / str(seed)).mkdir()
        told = histories.live(
            random.Random(seed),
            lambda *job, directory=directory: start(directory, *job),
            directory / "runs/run",
            total_rounds,
            **options,
        )
        found = finish(directory)
        assert found.keys() == unbroken.keys(), (seed, told)
        for name in found:
            assert found[name] == unbroken[name], (seed, name, told)


@pytest.mark.slow
def test_histories_of_a_process_that_rarely_changes_its_state_in_place(parent, tmp_path):
    def start(*job):
        return parent.start(jobs.rare_changes, *job)

    compare(start, tmp_path, range(25), 18, jobs=5, free_flags=SAVING, round_secs=0.002)

    process = histories.RareChanges()
    state = process.initialize()
    for round_num in range(1, 19):
        state, _ = process.next(state, toy.noise(round_num))
    saved = load_checkpoint(tmp_path / "0/runs/run").state
    assert all(np.array_equal(saved[name], state[name]) for name in state)


@pytest.fixture(scope="module")
def trainer(backend, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERAS_BACKEND", BACKEND)
        preload = ("keras", "fedtrain.assembly.training", "tests.recovery.histories")
        with WarmParent(tmp_path_factory.mktemp("logs"), *preload) as warm:
            yield warm


@pytest.mark.slow
@pytest.mark.parametrize(
    "feature", ["scaffold", pytest.param("private", marks=pytest.mark.tensorflow), "stopping"]
)
def test_histories_of_real_training(trainer, tmp_path, feature):
    (tmp_path / "noisy.py").write_text(NOISY)
    flags = [
        *("train", "--exp_name=run", "--model=linear", "--num_clients=8", "--clients_per_round=3"),
        *("--validation_fraction=0.2", "--rounds_per_eval=4", "--client_batch_size=100"),
        "--hooks=tests.recovery.histories:Scores,tests.recovery.histories:interrupt",
        *(flag.replace("noisy", f"{tmp_path}/noisy") for flag in FEATURES[feature]),
    ]

    def start(directory, words, interruption):
        return trainer.start(jobs.command, directory, on_backend([*flags, *words]), interruption)

    free = {**SAVING, "workers": (1, 2), "tensorboard": ("true", "false")}
    compare(start, tmp_path, [feature], 18, jobs=6, free_flags=free, round_secs=0.01)
