"""What the names of files and folders say: the format, the client, and train or test."""

import collections
import dataclasses
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path

from fedtrain.core.errors import UsageError
from fedtrain.data.fingerprints import digest_file
from fedtrain.data.names import listing, natural_order
from fedtrain.data.pairing import pairs_in
from fedtrain.data.records import ImageFile, Records, objects

_log = logging.getLogger(__name__)

COMPRESSIONS = (".gz", ".bz2", ".xz", ".lzma")
# These formats are read out of order, so a compressed file of theirs must be unpacked first.
SEEKABLE_KINDS = ("sqlite", "hdf5", "parquet", "npz", "excel")
_SUFFIXES = {
    "delimited": ".csv .tsv .tab .psv",
    "parquet": ".parquet .pq",
    "excel": ".xlsx .xlsm .xlsb .xls .ods",
    "json": ".json .jsonl .ndjson",
    "npz": ".npz .npy",
    "hdf5": ".h5 .hdf5 .hdf",
    "sqlite": ".sqlite .sqlite3 .db",
    "text": ".txt .text",
    "images": ".png .jpg .jpeg .jfif .bmp .gif .tif .tiff .webp .pgm .ppm",
}
_KINDS = {suffix: kind for kind, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
_SIGNATURES = {b"SQLite format 3": "sqlite", b"\x89HDF": "hdf5", b"PAR1": "parquet"}
_WORKBOOK_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_UTF16_MARKS = (b"\xff\xfe", b"\xfe\xff")
IDX_NAME = re.compile(r"(.*?)[-_.]?(images|labels)[-_.]idx\d[-_.]ubyte(\.gz)?", re.IGNORECASE)
_CLUTTER = re.compile(
    r"\..*|~\$.*|__macosx|__pycache__|@eadir|_success|thumbs\.db|desktop\.ini|icon\r"
    r"|(readme|licen[cs]e)(\.\w+)?",
    re.IGNORECASE,
)
_ROLE_WORDS = {
    "train": ("train", "training"),
    "test": ("test", "testing", "t10k"),
    "validation": ("validation", "valid", "val", "dev", "held_out", "heldout"),
}
_ROLE_OF = {word: role for role, words in _ROLE_WORDS.items() for word in words}
_WORD_START = r"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))"
_ROLE_WORD = re.compile(rf"{_WORD_START}(?i:{'|'.join(sorted(_ROLE_OF, reverse=True))})(?![a-z])")


@dataclasses.dataclass(frozen=True)
class DataFile:
    path: Path
    # The names of the folders above the file, then its stem, without words such as `train`.
    names: tuple[str, ...]

    @property
    def client(self) -> str:
        return self.names[0].rpartition("=")[2]  # Spark and Arrow write `hospital=Zurich`.


def uncompressed(path: Path) -> Path:
    """Returns the path without a suffix of compression: `a.csv` for `a.csv.gz`."""
    return path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path


def suffix_of(path: Path) -> str:
    """Returns the suffix that tells the format: `.csv` for `a.CSV.gz`."""
    return uncompressed(path).suffix.lower()


def kind_of(path: Path) -> str | None:
    return "idx" if IDX_NAME.fullmatch(path.name) else _KINDS.get(suffix_of(path))


def role_of(name: str) -> str | None:
    """Returns train, test or validation, if the name has a word for one. The last word wins."""
    words = _ROLE_WORD.findall(name)
    return _ROLE_OF[words[-1].lower()] if words else None


def survey(path: Path) -> tuple[str, dict[str, list[DataFile]]]:
    """Returns the format of a file or folder, and its files by role."""
    if not path.is_dir():
        return _kind_of_file(path), {"train": [DataFile(path, (uncompressed(path).stem,))]}
    by_kind: dict[str, list[Path]] = collections.defaultdict(list)
    for file in _walk(path):
        by_kind[kind_of(file) or ""].append(file)
    unknown = by_kind.pop("", [])
    # Beside other data, a workbook is its source or its notes.
    are_few = len(by_kind.get("excel", ())) <= len(by_kind.get("text", ()))
    if are_few or by_kind.keys() - {"excel", "text"}:
        unknown += by_kind.pop("excel", [])
    # Several suffixes, as in a.data, a.test and a.names, would mean several purposes.
    if not by_kind and len(set(map(suffix_of, unknown))) == 1 and all(map(_is_text, unknown)):
        by_kind, unknown = {"unknown": unknown}, []
    if not by_kind:
        found = f"only {listing(file.name for file in unknown)}" if unknown else "no files"
        raise UsageError(f"{path} holds {found}. {_formats()}")
    kind = max(by_kind, key=lambda kind: (kind == "idx", len(by_kind[kind]), kind != "text"))
    others = [file for other, files in by_kind.items() if other != kind for file in files]
    if kind not in ("idx", "images") and any(kind_of(file) != "text" for file in others):
        raise UsageError(
            f"{path} mixes formats: {listing(f.name for f in (by_kind[kind][0], others[0]))}. "
            "Give the path of one file, or keep one format in the folder."
        )
    ignored = others + unknown
    if ignored:
        _log.warning("%s: left out %s.", path, listing(f.relative_to(path) for f in ignored))
    files = [
        DataFile(file, (*file.relative_to(path).parts[:-1], uncompressed(file).stem))
        for file in by_kind[kind]
    ]
    return kind, {"train": files} if kind == "idx" else _by_role(path, files, kind)


def image_records(files: list[DataFile], name: str) -> Records:
    """Returns the paths of images, with the class or mask and the client that their folders name.

    The layout is client/class/image, class/image, or bare images; or client/images/image beside
    client/masks/image, where the client may be left out. No image is decoded yet.
    """
    depth = collections.Counter(len(file.names) for file in files).most_common(1)[0][0]
    for file in files:
        if len(file.names) != depth or depth > 3:
            raise UsageError(
                f"{file.path} is {len(file.names) - 1} folder(s) deep. Arrange all images of "
                f"{name} as class/image, or all as client/class/image. Masks go in a folder "
                "masks/, beside images/."
            )
    if pairs := pairs_in([(file.path, file.names) for file in files]):
        paths, masks, names = zip(*pairs, strict=True)
        return Records(
            "images",
            name,
            {"file": objects(map(str, paths)), "mask": objects(map(str, masks))},
            objects(file.client for file in map(DataFile, paths, names)) if depth == 3 else None,
            images=objects(map(_image_file, paths, map(_image_file, masks))),
        )
    columns = {"file": objects(str(file.path) for file in files)}
    if depth > 1:
        columns["label"] = objects(file.names[-2] for file in files)
    clients = objects(file.client for file in files) if depth == 3 else None
    images = objects(_image_file(file.path) for file in files)
    return Records("images", name, columns, clients, images=images)


def _image_file(path: Path, mask: ImageFile | None = None) -> ImageFile:
    return ImageFile(str(path.absolute()), digest_file(path), mask)


def entries_of(folder: Path) -> list[os.DirEntry[str]]:
    """Returns a folder's entries in a fixed order, without clutter like `.DS_Store`."""
    with os.scandir(folder) as listed:
        kept = [entry for entry in listed if not _CLUTTER.fullmatch(entry.name)]
    return sorted(kept, key=lambda entry: natural_order(entry.name))


def sibling(path: Path, role: str) -> Path | None:
    """Returns the file or folder named like `path`, with `role` in place of `train`."""
    path = Path(os.path.abspath(path)) if path.parent.name in ("", "..") else path
    folders = [path.parent, *_renamed(path.parent, path.parent.parent, role)]
    for folder in folders:
        found = _renamed(path, folder, role)
        if folder != path.parent and (folder / path.name).exists():
            found.append(folder / path.name)
        if found:
            return found[0]
    return None


def _renamed(path: Path, folder: Path, role: str) -> list[Path]:
    """Returns the entries of `folder` that are named like `path`, with `role` for `train`."""
    if role_of(path.name) != "train" or not folder.is_dir():
        return []
    word = list(_ROLE_WORD.finditer(path.name))[-1]
    before, after = path.name[: word.start()], path.name[word.end() :]
    wanted = {f"{before}{other}{after}".lower() for other in _ROLE_WORDS[role]}
    return [folder / name for name in sorted(os.listdir(folder)) if name.lower() in wanted]


def _by_role(root: Path, files: list[DataFile], kind: str) -> dict[str, list[DataFile]]:
    """Sorts files into train, test and validation by the words in their paths.

    The word may be at any depth, as in train/a.csv, a_train.csv or a/train/cat/1.png, but it must
    be at the same depth for all files.
    """
    for level in range(min(len(file.names) for file in files) - (kind == "images")):
        roles = [role_of(file.names[level]) for file in files]
        if set(roles) in ({"train"}, {"test"}):
            stripped = _without_roles(files, level)
            if stripped != files:
                return _by_role(root, stripped, kind)
        elif "train" in roles and None not in roles:
            by_role = collections.defaultdict(list)
            for file, role in zip(_without_roles(files, level), roles, strict=True):
                by_role[str(role)].append(file)
            return by_role
        elif "test" in roles and None in roles:
            stray, test = (files[roles.index(r)].path.relative_to(root) for r in (None, "test"))
            if "train" in roles or kind != "images":  # A class of images may be called `test_tube`.
                raise UsageError(
                    f"{root}: {str(test)!r} is named as test data, and {str(stray)!r} as neither "
                    "train nor test. Put `train` or `test` in every name, or in none."
                )
            _log.warning("%s: %r is read as training data.", root, str(test))
    return {"train": files}


def _without_roles(files: list[DataFile], level: int) -> list[DataFile]:
    """Removes the role's word from the files' names at `level`, leaving the clients' names.

    `train/a_train.csv` belongs to the client `a`. So does `a_train/1.csv`, provided that another
    folder such as `b_train` shows that `a` tells clients apart.
    """
    rests = [_without_role_word(file.names[level]) for file in files]
    are_names = len(set(rests)) > 1 and all(rests)
    stripped = []
    for file, rest in zip(files, rests, strict=True):
        *folders, stem = file.names
        if role_of(stem) == role_of(file.names[level]):
            stem = _without_role_word(stem) or stem
        if level < len(folders):
            folders[level : level + 1] = [rest] if are_names else []
        stripped.append(DataFile(file.path, (*folders, stem)))
    return stripped


def _without_role_word(name: str) -> str:
    word = list(_ROLE_WORD.finditer(name))[-1]
    return (name[: word.start()].rstrip(" _-.") + name[word.end() :]).strip(" _-.")


def _walk(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yields the files under a folder. Links are followed, unless they lead round in a loop."""
    real = folder.resolve()
    if real in above:
        return
    for entry in entries_of(folder):
        if entry.is_dir():
            yield from _walk(folder / entry.name, above | {real})
        else:
            yield folder / entry.name


def _kind_of_file(path: Path) -> str:
    if not path.is_file():
        raise UsageError(f"{path} is not a regular file. Save the data to a file first.")
    with path.open("rb") as file:
        start = file.read(4096)
    for signature, kind in _SIGNATURES.items():
        if start.startswith(signature):
            return kind
    if not start:
        raise UsageError(f"{path} is empty. Check that it was saved or copied in full.")
    named_kind = kind_of(path)
    if start.startswith(_WORKBOOK_STARTS) and named_kind != "npz":
        return "excel"
    if start.startswith(b"version https://git-lfs"):
        raise UsageError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    if named_kind and named_kind != "excel":  # Many programs write delimited text as .xls.
        return named_kind
    if b"\0" not in start and start.lstrip().startswith((b"{", b"[")):
        return "json"
    if b"\0" not in start and suffix_of(path) in ("", ".data", ".dat"):
        return "delimited"
    if _is_text(path):
        return "unknown"
    if named_kind:
        return named_kind
    raise unknown_format(path)


def _is_text(path: Path) -> bool:
    """Whether a file may hold text. Of a compressed one, only reading it will tell."""
    with path.open("rb") as file:
        start = file.read(4096)
    return path != uncompressed(path) or b"\0" not in start or start.startswith(_UTF16_MARKS)


def unknown_format(path: Path) -> UsageError:
    return UsageError(f"{path} is not in a format that fedtrain reads. {_formats()}")


def _formats() -> str:
    return (
        "Give CSV, TSV, Excel, Parquet, JSON Lines, LEAF JSON, .npz, IDX, TFF's SQLite or HDF5, "
        ".txt files or images."
    )
