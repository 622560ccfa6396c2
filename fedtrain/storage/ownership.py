"""The one place that decides whether a file is ours, and so may be replaced or deleted.

Our files are known by their content, which any tool copies and which release 0.1.0 wrote too.
"""

import contextlib
import csv
import io
import itertools
import json
import logging
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import xxhash

from fedtrain.core.errors import FedtrainError, StorageError, UsageError
from fedtrain.core.messages import as_list
from fedtrain.storage.folder import RunFolder

Proof = Callable[[bytes], bool]  # Says from a file's content whether we wrote it.

# Ends each model file. Both Keras formats allow such bytes, and saving over the file drops them.
_MODEL_MARK = b"Written by fedtrain.\n"
LOG_MARK = b"# The output of a fedtrain sweep's cell.\n"
# Holds the digests of a report's figures and tables, which cannot all carry a mark.
LEDGER = ".fedtrain-files"

_HEAD_BYTES = 8 * 2**20
_HISTORY_HEAD = re.compile(rb"\[0[,\]]|\0{8}")
_ARRAYS_HEAD = re.compile(rb'.{8}\{(\} |"(state|hook_results|assets|before_hooks)[/"])|\0{8}', re.S)
_log = logging.getLogger(__name__)


def _starts(start: bytes) -> Proof:
    return lambda content: content.startswith(start)


def _has_keys(*keys: str) -> Proof:
    return lambda content: isinstance(found := _json(content), dict) and found.keys() >= {*keys}


def _json(content: bytes) -> Any:
    try:
        return json.loads(content)
    except (ValueError, RecursionError):
        return None


def _is_results(content: bytes) -> bool:
    """Recognises results.csv by its column of training times, or by holding round 0 alone."""
    try:
        lines = csv.reader(io.StringIO(content.decode(errors="replace"), newline=""))
        header, *rows = itertools.islice(lines, 3)
    except csv.Error:
        return False
    is_unbegun = [row[:1] for row in rows] == [["0"]]
    return header[:1] == ["round"] and ("train/training_secs" in header or is_unbegun)


def _begins_like(start: bytes) -> Proof:
    """Recognises a file by its start, even if a crash has cut it short or left zeros."""
    return lambda content: start.startswith(content[: len(start)].rstrip(b"\0"))


def _is_holder(content: bytes) -> bool:
    return _begins_like(b'{"host": "')(content) or _has_keys("secs")(content)


# By name. Most are judged by their first bytes.
_PROOFS: dict[str, Proof] = {
    r"results\.csv": _is_results,
    r"clients\.csv": _starts(b"round,split,client_id,num_examples"),
    r"participation\.csv": _starts(b"round,client_id,finished"),
    r"hparams\.csv": _starts(b"name,value\nroot_output_dir,"),
    r"config\.flags": lambda content: all(
        b"\n--%s=" % flag in content for flag in (b"lease_secs", b"init_strict", b"best_mode")
    ),
    r"tensorboard/.*": lambda content: b"brain.Event:2" in content[:64],
    r"sweep\.json": _starts(b'{\n "cells": {'),
    r"summary\.csv": _starts(b"configuration,finished,rounds"),
    r"logs/.*\.log": _starts(LOG_MARK),
    r"logs/.*\.finished": _has_keys("asked", "inputs"),
    r".*\.(keras|weights\.h5)": lambda content: content.endswith(_MODEL_MARK),
    r".*preprocessing\.json": _has_keys("inputs", "labels", "finishing", "client_column"),
    r".*\.html": lambda content: b'<footer class="note">Made by fedtrain ' in content[-500:],
    rf".*/{LEDGER}": _has_keys("digests"),
    r".*/manifest\.json": _begins_like(b'{"digest": "'),
    r".*/history\.jsonl": lambda content: _HISTORY_HEAD.match(content) is not None,
    r".*/arrays\.safetensors": lambda content: _ARRAYS_HEAD.match(content) is not None,
    r"\.lock|\.lease-[0-9]+": _is_holder,
}


def marked(model_file: Path) -> bytes:
    """Marks a scratch file as ours, and returns its content."""
    if model_file.suffix == ".keras":
        with zipfile.ZipFile(model_file, "a") as archive:
            archive.comment = _MODEL_MARK
    else:
        with model_file.open("ab") as file:
            file.write(_MODEL_MARK)
    return model_file.read_bytes()


def ledger_of(files: Mapping[str, bytes]) -> bytes:
    digests = {name: xxhash.xxh3_128_hexdigest(content) for name, content in files.items()}
    return json.dumps({"digests": digests}, indent=1).encode()


class OwnFiles:
    """Writes in a folder, and never over a file that is not ours.

    `check_lock` is called before each change, and raises if the folder is now another job's. A
    method's `also` is a further proof, which the caller has the means for.
    """

    def __init__(self, folder: RunFolder, check_lock: Callable[[], None] = lambda: None) -> None:
        self.folder, self._check_lock = folder, check_lock

    def is_ours(self, name: str, also: Proof | None = None) -> bool:
        entry = self.folder.entry(name)
        if entry is None or entry.kind != "file" or not entry.size:
            return False
        proofs = [proof for names, proof in _PROOFS.items() if re.fullmatch(names, name, re.S)][:1]
        is_whole_needed = also or name.endswith((".keras", ".h5", ".html", "preprocessing.json"))
        is_long = entry.size > _HEAD_BYTES and not is_whole_needed
        try:
            content = self.folder.read(name, _HEAD_BYTES if is_long else None)
        except FileNotFoundError:  # A job that ends removes its lock.
            return False
        return any(proof(content) for proof in filter(None, [*proofs, also]))

    def holds_any_of_ours(self, folder_name: str, names: Iterable[str]) -> bool:
        """For a damaged checkpoint: one file that is still ours shows whose the folder is."""
        entries = self.folder.list(folder_name)
        filled = [name for name in names if name in entries and entries[name].size]
        return not filled or any(self.is_ours(f"{folder_name}/{name}") for name in filled)

    def in_the_way(self, name: str, also: Proof | None = None) -> str | None:
        """Returns the name of someone else's file that is at `name` or at a folder above it."""
        for parent in itertools.accumulate(name.split("/")[:-1], "{}/{}".format):
            if (entry := self.folder.entry(parent)) and entry.kind in ("file", "special file"):
                return parent
        entry = self.folder.entry(name)
        if entry in (None, ("file", 0)) or self.is_ours(name, also):
            return None
        # Another job may have been taking or leaving its lock just then.
        is_stranger = self.folder.entry(name) == entry and not self.is_ours(name, also)
        return name if is_stranger else None

    def claim(self, names: Iterable[str], advice: str, also: Proof | None = None) -> None:
        """Refuses, before anything is written, if a stranger has any of these names."""
        self.refuse([self.in_the_way(name, also) for name in names], advice)

    def refuse(self, strangers: Iterable[str | None], advice: str) -> None:
        if paths := [self.folder.location(name) for name in dict.fromkeys(strangers) if name]:
            raise UsageError(
                f"fedtrain would write over what it did not write, or what was changed since:"
                f"{as_list(paths)}\nNothing was changed. Move that away, or {advice}."
            )

    def listed_in(self, ledger: str) -> dict[str, Proof]:
        """Returns the files that a ledger lists, each with the proof that it is still the same."""

        def has(digest: object) -> Proof:
            return lambda content: xxhash.xxh3_128_hexdigest(content) == digest

        digests = _json(self.folder.read(ledger))["digests"] if self.is_ours(ledger) else {}
        return {name: has(digest) for name, digest in dict(digests).items() if "/" not in name}

    def write(self, name: str, content: bytes, also: Proof | None = None) -> None:
        """Makes or replaces a file. One that somebody has put there since `claim` is set aside."""
        with self.reporting_failure(name):
            entry = self.folder.entry(name)
            if entry == ("file", len(content)) and self.folder.read(name) == content:
                return
            self._check_lock()
            if stranger := entry and self.in_the_way(name, also):
                self.set_aside(stranger, "is not as fedtrain wrote it")
            self.folder.write(name, content)

    def remove(self, name: str, also: Proof | None = None) -> None:
        """Removes a file if it is ours."""
        with self.reporting_failure(name):
            if self.is_ours(name, also):
                self._check_lock()
                self.folder.remove(name)

    def set_aside(self, name: str, reason: str) -> None:
        with self.reporting_failure(name):
            self._check_lock()
            moved_to = self.folder.set_aside(name)
        _log.warning("Moved %s, which %s, to %s.", name, reason, moved_to)

    @contextlib.contextmanager
    def reporting_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except FedtrainError:
            raise
        except OSError as error:
            raise StorageError(
                f"Could not write {self.folder.location(name)}: {error.strerror or error}. Free "
                "some space or restore access, then run the same command again."
            ) from error
