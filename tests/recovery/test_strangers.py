"""A stranger's checkpoint has good digests and any content. It gets a clear error, or it loads."""

import builtins
import contextlib
import copy
import json
import os
import random
import sys
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import xxhash

from fedtrain.checkpoint.errors import CorruptCheckpointError, IncompatibleCheckpointError
from tests.recovery.nests import Box, Pair, load, save
from tests.support import run_cli

pytestmark = pytest.mark.usefixtures("both_formats_slowly")

ODD_VALUES = [
    *(None, True, -1, 0, 2**40, 10**30, 1.5, "", "x" * 1000, [], {}, [[]], [2**31, 2**31], [-1]),
    *("../secret", "/secret", "|O", "<U999999999", "|V0", "(99999,99999)f8", "T", "__class__"),
    {"array": ["state/w", "|O", [3], "C"]},
    {"array": ["state/w", "<f8", [2**40], "C"]},
    {"objects": [[2**40], []]},
    {"record": ["os.system", {"command": "true"}]},
    {"record": ["X", {"a=print('ran')": 1}]},
    {"named_tuple": ["X", {"a): pass\nprint('ran')#": 1}]},
    {"generator": {"dict": [["bit_generator", "seed"]]}},
    {"bytes": 2**40},
    {"../secret": {"size": 6, "xxh3_128": ""}},
]


def write_sealed(checkpoint, body):
    """Seals a manifest as docs/checkpoint-format.md says, without the code under test."""
    digest = xxhash.xxh3_128_hexdigest(body.encode())
    (checkpoint / "manifest.json").write_text(f'{{"digest": "{digest}",{body}')


def write_members(checkpoint, members):
    write_sealed(checkpoint, json.dumps(members)[1:])


@pytest.fixture
def sample(tmp_path):
    (tmp_path / "secret").write_text("secret")
    frame = pd.DataFrame({"a": [1, 2], "b": pd.Categorical(["x", "y"]), "c": ["p", None]})
    state = {"w": np.ones(3), "box": Box(Pair(b"x", np.float32(1))), "frame": frame}
    checkpoint = save(tmp_path / "ckpt", state | {"rng": np.random.default_rng(0)})
    members = json.loads((checkpoint / "manifest.json").read_text())
    del members["digest"]
    write_members(checkpoint, members)
    assert list(load(checkpoint)["w"]) == [1, 1, 1]
    return checkpoint, members


@contextlib.contextmanager
def confined_to(checkpoint):
    """Checks the files opened, the modules imported and the memory used."""
    opened, modules = [], set(sys.modules)

    def noting(function):
        return lambda path, *args, **kwargs: opened.append(path) or function(path, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "open", noting(os.open))
        patch.setattr(builtins, "open", noting(builtins.open))
        tracemalloc.start()
        try:
            yield
            assert tracemalloc.get_traced_memory()[1] < 20 * 2**20
        finally:
            tracemalloc.stop()
    folders = {os.path.dirname(path) for path in opened if not isinstance(path, int)}
    assert folders <= {str(checkpoint)}
    new_packages = {name.partition(".")[0] for name in sys.modules.keys() - modules}
    assert new_packages <= {"ml_dtypes", "numpy", "pandas", "pyarrow"}


def places(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


@pytest.mark.slow
def test_fuzzed_manifests(sample, capfd):
    checkpoint, original = sample
    rng, refusals = random.Random(0), 0
    with confined_to(checkpoint):
        for _ in range(800):
            members = copy.deepcopy(original)
            for _ in range(rng.choice([1, 1, 2])):
                node, key = rng.choice(list(places(members)))
                other, other_key = rng.choice(list(places(original)))
                if rng.random() < 0.1:
                    del node[key]
                else:
                    node[key] = copy.deepcopy(rng.choice([*ODD_VALUES, *[other[other_key]] * 5]))
            write_members(checkpoint, members)
            try:
                load(checkpoint)
            except (CorruptCheckpointError, IncompatibleCheckpointError) as error:
                assert str(checkpoint) in str(error) and len(str(error)) < 1000
                refusals += 1
    assert refusals > 500
    assert "ran" not in capfd.readouterr().out


@pytest.mark.parametrize(
    "body",
    ["", "}", '"format": 1}', '"format": 1, "a": ' + "[" * 10**5, '"format": ' + "9" * 10**5],
)
def test_sealed_nonsense(sample, body):
    write_sealed(sample[0], body)
    with confined_to(sample[0]), pytest.raises(IncompatibleCheckpointError):
        load(sample[0])


def test_random_bytes_are_corrupt(sample):
    rng = random.Random(0)
    for _ in range(100):
        (sample[0] / "manifest.json").write_bytes(rng.randbytes(rng.randrange(300)))
        with pytest.raises(CorruptCheckpointError):
            load(sample[0])


@pytest.mark.parametrize("file", ["manifest.json", "arrays.safetensors"])
def test_a_huge_file_is_refused_unread(sample, file):
    os.truncate(sample[0] / file, 2**36)
    with confined_to(sample[0]), pytest.raises(CorruptCheckpointError):
        load(sample[0])


def test_one_array_cannot_be_multiplied_into_many(sample):
    checkpoint, members = sample
    write_members(checkpoint, members | {"state": [{"array": ["state/w", "<f8", [3], "C"]}] * 2})
    with pytest.raises(IncompatibleCheckpointError):
        load(checkpoint)


@pytest.mark.parametrize("file", ["manifest.json", "history.jsonl"])
@pytest.mark.parametrize("kind", ["symbolic link", "special file"])
def test_links_and_pipes_are_not_opened(sample, tmp_path, file, kind):
    path = sample[0] / file
    path.rename(tmp_path / "outside")
    path.symlink_to(tmp_path / "outside") if kind == "symbolic link" else os.mkfifo(path)
    with confined_to(sample[0]), pytest.raises(IncompatibleCheckpointError, match=kind):
        load(sample[0])
    assert "unusable" in run_cli("verify", sample[0], status=1).stdout
