"""Data within the limits is read, and data past them is refused before it fills the memory."""

import gzip
import io
import struct
import tarfile
import zipfile
import zlib

import numpy as np
import pandas as pd
import pytest

from fedtrain.core.errors import UsageError
from fedtrain.data import limits
from tests.data.writers import load, write, write_image
from tests.support import REPO


def wide(width):
    return [[*(f"c{i}" for i in range(width - 1)), "label"], [0] * width, [1] * width]


def test_columns(tmp_path):
    assert load(write(tmp_path / "t.csv", wide(1000))).task.input_shape == (999,)
    with pytest.raises(UsageError, match="20,001 columns; the limit is 20,000"):
        load(write(tmp_path / "t.csv", wide(20_001)))


def test_categories():
    frame = pd.DataFrame({"town": [f"t{i}" for i in range(10_001)], "label": np.arange(10_001) % 2})
    with pytest.raises(UsageError, match="'town' has 10,001 categories; the limit is 10,000"):
        load(frame)


def test_classes():
    with pytest.raises(UsageError, match="1,000,000,001 classes; the limit is 100,000"):
        load((np.zeros((2, 1)), np.array([0, 10**9])))


def test_an_image_is_judged_by_its_header(tmp_path):
    path = write_image(tmp_path / "a/1.png", np.zeros((2, 2), np.uint8))
    write_image(tmp_path / "b/1.png", np.zeros((2, 2), np.uint8))
    png = path.read_bytes()
    for side in (13_000, 100_000):
        header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
        write(path, png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])
        with pytest.raises(UsageError, match=r"1.png has over 150,000,000 pixels"):
            load(tmp_path, image_size=8)


def test_photos_too_large_for_a_model_need_a_size(tmp_path):
    for name in "ab":
        write_image(tmp_path / name / "1.png", np.zeros((2, 4000), np.uint8))
    with pytest.raises(UsageError, match="--image_size=128"):
        load(tmp_path)
    assert load(tmp_path, image_size=16).task.input_shape == (16, 16, 1)


def zipped(name, content):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, content)
    return packed.getvalue()


@pytest.mark.parametrize("name", ["a.csv.gz", "a.sqlite.gz", "a.zip", "a.npz"])
def test_expansion(name, tmp_path, monkeypatch, own_cache):
    monkeypatch.setattr(limits, "EXPANSION_ALLOWANCE_BYTES", 1 << 20)
    content = b"0" * (4 << 20)
    packed = gzip.compress(content) if name.endswith(".gz") else zipped("x.npy", content)
    with pytest.raises(UsageError, match=r"the limits? for it"):
        load(write(tmp_path / name, packed))
    assert not [path for path in own_cache.rglob("*") if path.is_file() and path.stat().st_size]


def test_an_archive_writes_nothing_outside_its_folder(tmp_path, own_cache, warnings_logged):
    with pytest.raises(UsageError, match="outside its own folder"):
        load(write(tmp_path / "a.zip", zipped("../../a.csv", "a,label\n")))
    assert not list(own_cache.rglob("a.csv"))
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        link = tarfile.TarInfo("b.csv")
        link.type, link.linkname = tarfile.SYMTYPE, str(write(tmp_path / "b.csv", wide(2)))
        archive.addfile(link)
    with pytest.raises(UsageError, match="holds no files"):
        load(tmp_path / "a.tar")
    assert "left out the link b.csv" in warnings_logged()


def test_the_manual_states_the_limits():
    manual = (REPO / "docs/data.md").read_text(encoding="utf-8").partition("## Limits")[2]
    for name, value in vars(limits).items():
        if name.isupper():
            assert (limits.in_units(value) if "BYTES" in name else f"{value:,}") in manual, name
