"""Padding is given up where examples are large, and the results stay."""

import functools

import numpy as np
import pytest

from fedtrain.backends import batching
from tests.backends.rounds import first_round, make_clients, mean_delta, open_engine
from tests.backends.test_round import numpy_client, two_layers
from tests.support import BACKEND, run_python


@pytest.mark.parametrize(
    ("shape", "rows", "expected"),
    [((28, 28), 3, 128), ((224, 224, 3), 3, 32), ((224, 224, 3), 70, 96), ((2048, 2048, 3), 3, 3)],
)
def test_padding_stays_under_32_mib(shape, rows, expected):
    examples = {"image": np.zeros((0, *shape), "float32")}, np.zeros(0, "int32")
    assert batching.padded_rows(examples, rows, 128) == expected


@pytest.mark.slow
@pytest.mark.parametrize("inputs", [6, 130])
@pytest.mark.parametrize("spare_rows", [1, 16])
def test_a_round_with_little_room_for_padding_is_numpys(backend, monkeypatch, inputs, spare_rows):
    monkeypatch.setattr(batching, "MOST_PADDING_BYTES", spare_rows * 4 * (inputs + 1))
    clients = make_clients([1, 5, 11, 43], (inputs,))
    with open_engine(functools.partial(two_layers, inputs), batch_size=5) as engine:
        start = list(engine.initial_weights().trainable.values())
        result = first_round(engine, clients)
    trained = [numpy_client(start, client, 5, 1)[0] for client in clients]
    for position, delta in enumerate(mean_delta(result)):
        expected = np.average([one[position] for one in trained], axis=0, weights=[1, 5, 11, 43])
        np.testing.assert_allclose(start[position] + delta, expected, atol=1e-5)


PEAK = """
    import pathlib, re, sys
    from fedtrain.cli.main import run_command

    data, folder, backend = sys.argv[1:]
    flags = "--model=linear", "--total_rounds=1", "--workers=2", "--holdout=clients"
    flags += (f"--backend={backend}",)
    assert not run_command(
        ["train", f"--data={data}", f"--root_output_dir={folder}", "--exp_name=run", *flags]
    )
    assert not run_command(["predict", f"{folder}/run", data])
    print(re.search(r"VmHWM:\\s*(\\d+) kB", pathlib.Path("/proc/self/status").read_text())[1])
"""


@pytest.mark.slow
def test_fourteen_images_of_the_largest_size_train_and_predict_in_little_memory(backend, tmp_path):
    """They are 0.66 GiB as floats. Padded to two batches of 20, one client's would be 1.9 GiB."""
    from PIL import Image

    for number in range(14):
        (folder := tmp_path / "images" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (2048, 2048), (number, 0, 0)).save(folder / f"{number}.png")
    outcome = run_python(PEAK, tmp_path / "images", tmp_path, BACKEND)
    assert outcome.status == 0, outcome.stderr
    assert int(outcome.stdout.split()[-1]) < 4.75 * 2**20  # With no padding at all, 3.9 GiB.
