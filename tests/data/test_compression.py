"""A file is decompressed as its name says, and one that is misnamed is told its right name."""

import bz2
import functools
import gzip
import lzma
import re

import numpy as np
import pandas as pd
import pytest

from fedtrain.core.errors import UsageError
from tests.data.writers import contents, idx_bytes, load, pooled, write

TABLE = b"client,a,label\nx,1,0\ny,3,1\n"
EXPECTED = {"x": ([[-1]], [0]), "y": ([[1]], [1])}
PARQUET = pd.DataFrame({"client": ["x", "y"], "a": [1, 3], "label": [0, 1]}).to_parquet()
PACKERS = {
    ".gz": gzip.compress,
    ".GZ": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".lzma": functools.partial(lzma.compress, format=lzma.FORMAT_ALONE),
}


@pytest.mark.parametrize("suffix", PACKERS)
@pytest.mark.parametrize(
    ("name", "content"), [("t.csv", TABLE), ("t.parquet", PARQUET)], ids=["CSV", "Parquet"]
)
def test_each_compression(name, content, suffix, tmp_path):
    path = write(tmp_path / f"{name}{suffix}", PACKERS[suffix](content))
    assert contents(load(path).train) == EXPECTED


@pytest.mark.parametrize("suffix", PACKERS)
def test_a_file_that_is_cut_short(suffix, tmp_path):
    with pytest.raises(UsageError, match="damaged or cut short"):
        load(write(tmp_path / f"t.csv{suffix}", PACKERS[suffix](TABLE)[:-20]))


@pytest.mark.parametrize(
    ("name", "content", "problem", "right_name"),
    [
        ("t.csv", gzip.compress(TABLE), "is compressed as a .gz file", "t.csv.gz"),
        ("t.csv", bz2.compress(TABLE), "is compressed as a .bz2 file", "t.csv.bz2"),
        ("t.csv", PACKERS[".lzma"](TABLE), "is compressed as a .xz file", "t.csv.xz"),
        ("t.csv.gz", TABLE, "is not compressed, but its name ends in .gz", "t.csv"),
        ("t.csv.gz", lzma.compress(TABLE), "as a .xz file, but its name ends in .gz", "t.csv.xz"),
        ("t.parquet", gzip.compress(PARQUET), "its name does not say so", "t.parquet.gz"),
        ("t.parquet.gz", PARQUET, "is not compressed", "t.parquet"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_misnamed_file_loads_once_renamed(name, content, problem, right_name, tmp_path):
    path = write(tmp_path / name, content)
    with pytest.raises(UsageError, match=re.escape(problem)) as refusal:
        load(path)
    assert str(refusal.value).endswith(f"Rename it to {right_name}.")
    assert contents(load(path.rename(tmp_path / right_name)).train) == EXPECTED


def test_idx_files_that_a_browser_unpacked_but_did_not_rename(tmp_path):
    images = write(tmp_path / "a-images-idx3-ubyte.gz", idx_bytes(np.zeros((2, 3, 3), np.uint8)))
    write(tmp_path / "a-labels-idx1-ubyte", idx_bytes(np.array([0, 1], np.uint8)))
    with pytest.raises(UsageError, match=r"not compressed.*Rename it to a-images-idx3-ubyte\.$"):
        load(tmp_path)
    images.rename(images.with_suffix(""))
    assert pooled(load(tmp_path, num_clients=1).train)[1].tolist() == [0, 1]


@pytest.mark.parametrize("stem", ["a::b", "zip::b", "file:b", "t[1]", "t*", "t?", "a::b/t"])
@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_a_path_is_never_taken_for_a_pattern_or_a_url(stem, suffix, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pack = PACKERS.get(suffix, bytes)
    write(tmp_path / f"t1.csv{suffix}", pack(b"client,a,label\nwrong,1,0\nfile,3,1\n"))
    write(tmp_path / f"{stem}.csv{suffix}", pack(TABLE))
    assert contents(load(f"{stem}.csv{suffix}").train) == EXPECTED
