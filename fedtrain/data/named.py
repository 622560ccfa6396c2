"""The sets that --data knows by name. All but digits are downloaded once, into the cache."""

import dataclasses
import functools
import json
import logging
import os
from pathlib import Path

import numpy as np

from fedtrain.core.errors import StorageError, UsageError
from fedtrain.data import archives, cache, layout
from fedtrain.data.failures import damaged
from fedtrain.data.readers import idx, npz, sqlite
from fedtrain.data.readers.files import read_text
from fedtrain.data.records import Records, array_records
from fedtrain.data.settings import DataSettings
from fedtrain.data.stores import Source

_log = logging.getLogger(__name__)

_DIGITS_FILE = Path(__file__).parent / "digits" / "digits.csv.gz"  # Credited in its README.
_KERAS = "https://storage.googleapis.com/tensorflow/tf-keras-datasets/"
_TFF = "https://storage.googleapis.com/tff-datasets-public/"


@dataclasses.dataclass(frozen=True)
class NamedSet:
    """A published set: its folder in the cache, and the files to download into it."""

    folder: str
    base_url: str
    files: dict[str, str | None]  # Each file's name, and its hash where one is published.
    num_classes: int | None = None
    split_prefix: str = ""


_EMNIST = {
    "emnist_all.sqlite.lzma": (
        "sha256:c3aaf91b4cf4e69d53d81627ad119eccdc878ff906f68e66063ff10f67faad48"
    )
}
SETS = {
    "mnist": NamedSet(
        "mnist",
        _KERAS,
        {"mnist.npz": "sha256:731c5ac602752760c8e48fbffcf8c3b850d9dc2a2aedcf2cc48468fc17b673d1"},
    ),
    "fashion_mnist": NamedSet(
        "fashion_mnist",
        _KERAS,
        {
            "train-images-idx3-ubyte.gz": "md5:8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "train-labels-idx1-ubyte.gz": "md5:25c81989df183df01b3e8a0aad5dffbe",
            "t10k-images-idx3-ubyte.gz": "md5:bef4ecab320f06d8554ea6380940ec79",
            "t10k-labels-idx1-ubyte.gz": "md5:bb300cfdad3c16e7a12a480ee83cd310",
        },
    ),
    "emnist": NamedSet("emnist", _TFF, {**_EMNIST}, 62, "all_"),
    "emnist_digits": NamedSet("emnist", _TFF, {**_EMNIST}, 10, "digits_only_"),
    "shakespeare": NamedSet(
        "shakespeare",
        _TFF,
        {
            "shakespeare.sqlite.lzma": (
                "sha256:d3d11fceb9e105439ac6f4d52af6efafed5a2a1e1eb24c5bd2dd54ced242f5c4"
            )
        },
    ),
    "cifar100": NamedSet(
        "cifar100",
        _TFF,
        {
            "cifar100.sqlite.lzma": (
                "sha256:23d3916c9caa33395737ee560cc7cb77bbd05fc7b73647ee7be3a7e764172939"
            )
        },
    ),
    "stackoverflow": NamedSet(
        "stackoverflow",
        _TFF,
        {
            "stackoverflow.word_count.tar.bz2": (
                "sha256:1dc00256d6e527c54b9756d968118378ae14e6692c0b3b6cad470cdd3f0c519c"
            ),
            "stackoverflow.tag_count.tar.bz2": (
                "sha256:6fe281cec490d9384a290d560072438e7e2b377bbb823876ce7bd6f82696772d"
            ),
            "stackoverflow.sqlite.lzma": None,
        },
    ),
}
NAMES = ("digits", *SETS)


def cache_dir(settings: DataSettings) -> Path:
    chosen = settings.data_cache_dir or os.environ.get("FEDTRAIN_CACHE_DIR")
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "fedtrain"
    return Path(chosen or usual).expanduser()


def read(name: str, settings: DataSettings) -> Source:
    if os.path.exists(name):
        _log.warning("%r means the published set. For the path here, write ./%s", name, name)
    if name == "digits":
        return Source(_digits())
    known = SETS[name]
    folder = _fetched(known, settings)
    if databases := sorted(folder.rglob("*.sqlite")):
        source = sqlite.read(databases[0], known.split_prefix)
        source = with_vocabularies(source, folder, "utf-8")
    elif (folder / "mnist.npz").exists():
        source = npz.read(folder / "mnist.npz")
        for part in (source.train, source.test):
            if isinstance(part, Records):  # Adds the channel axis, as the IDX reader does.
                part.columns["x"] = part.columns["x"][..., None]
    else:
        source = idx.read(folder)
    return dataclasses.replace(source, num_classes=known.num_classes)


def with_vocabularies(source: Source, folder: Path, encoding: str | None) -> Source:
    """Adds the word and tag counts that are published with Stack Overflow, if they are there."""
    if "stackoverflow" not in Path(source.train.name).name:
        return source
    for file in folder.rglob("stackoverflow.*_count"):
        # Some words differ from a common one only by a U+FEFF.
        text = read_text(file, encoding, keeps_marks=True)
        try:
            if file.suffix == ".word_count":
                pairs = (line.split() for line in text.split("\n") if line.strip())
                source = dataclasses.replace(source, words=_by_count(dict(pairs)))
            else:
                source = dataclasses.replace(source, tags=_by_count(json.loads(text)))
        except ValueError as error:
            raise damaged(file, error) from error
    return source


def _by_count(counts: dict[str, str]) -> list[str]:
    return sorted(counts, key=lambda entry: -int(counts[entry]))


def _fetched(known: NamedSet, settings: DataSettings) -> Path:
    """Returns the set's folder in the cache, after downloading the set if it is not there."""
    base_url = settings.data_mirror or known.base_url
    if not base_url.startswith(("http://", "https://", "file://")):
        raise UsageError(f"--data_mirror={base_url} must start with https://, http:// or file://.")
    folder = cache_dir(settings) / known.folder
    cache.fill(folder, functools.partial(_download, known, base_url))
    if not any(layout.kind_of(file) in ("sqlite", "npz", "idx") for file in folder.rglob("*")):
        raise UsageError(
            f"{folder} is where the cache keeps this set, and holds none of its files. "
            "Move that folder away, or choose another --data_cache_dir."
        )
    return folder


def _download(known: NamedSet, base_url: str, folder: Path) -> None:
    from fedtrain.data.download import download

    for name, digest in known.files.items():
        url, file = f"{base_url.rstrip('/')}/{name}", folder / name
        download(url, file, digest, is_mirror=base_url != known.base_url)
        if archives.needs_unpacking(file):
            try:
                archives.unpack(file, folder)
            except UsageError as error:  # The user has not made this file.
                raise StorageError(
                    f"{url} gave a file that cannot be unpacked, so it was not kept. "
                    "Try again, or pass another --data_mirror."
                ) from error
            file.unlink()


def _digits() -> Records:
    """Returns the 1,797 UCI digits of 8x8 that come with the package."""
    table = np.loadtxt(_DIGITS_FILE, delimiter=",")
    pixels = (table[:, :-1] / 16).astype(np.float32).reshape(-1, 8, 8, 1)
    return array_records("digits", {"x": pixels, "y": table[:, -1].astype(np.int64)})
